"""Instructions per element of AdamW's kernels for sm_90: `python -m tests.targets.triton.instructions`.

It counts what one thread runs for a whole, aligned block, without the slow paths of division and roots.
"""

import argparse
import collections
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

import pytest
import torch

import compiled_optim as co
from compiled_optim.targets.triton.source import BLOCK
from tests.support.configurations import FORMATS
from tests.support.twins import give_gradients, parameters
from tests.targets.triton.driver import stand_in
from tests.targets.triton.install import triton_folder

KINDS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "stochastic": FORMATS["stochastic"],
    "fp32_int8": (torch.float32, {"state_dtype": torch.int8}),
    "stochastic_int8": FORMATS["stochastic_int8"],
}
_LINE = re.compile(r"^(\.L\w+):|/\*\w{4,}\*/\s+(@\S+ )?([\w.]+)(?:.*`\((\.L\w+)\))?", re.MULTILINE)


class Instruction(NamedTuple):
    """Or a label, which has no `op`."""

    label: str
    condition: str
    op: str
    target: str


def compiled_kernels(monkeypatch, gpu, name, dtype, options, max_norm=None, shape=(5,)):
    """Each function that a step loads, by its name."""
    import triton

    kernels, compile_kernel = {}, triton.compiler.compile

    def compile_and_keep(*args, **kwargs):
        kernel = compile_kernel(*args, **kwargs)
        kernels[kernel.name] = kernel
        return kernel

    stand_in(monkeypatch, gpu)
    monkeypatch.setattr(triton.compiler, "compile", compile_and_keep)
    give_gradients(params := parameters([shape], dtype))
    co.compile_step(getattr(co, name)(params, fused=True, **options), "triton", max_norm, True).step()
    return kernels


def disassembled(kernel):
    """The instructions, and the number of registers."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        code = subprocess.check_output([tools.nvdisasm.path, "-c", file.name], text=True)
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
    return list(map(Instruction._make, _LINE.findall(code))), int(re.search(r"REG:(\d+)", usage)[1])


def loops(code):
    """The places of each loop's instructions."""
    labels = {line.label: place for place, line in enumerate(code)}
    ends = [(labels[line.target], place) for place, line in enumerate(code) if line.op == "BRA"]
    return [range(start, end + 1) for start, end in ends if start < end - 1]


def aligned_path(code):
    """The places of the instructions up to the first exit. A branch is taken if it skips only a slow path."""
    labels, place, path = {line.label: place for place, line in enumerate(code)}, 0, []
    while code[place][1:3] != ("", "EXIT"):
        line = code[place]
        path += [place] * bool(line.op)
        skipped = {other.op.split(".")[0] for other in code[place : labels[line.target]] if line.op == "BRA"}
        is_taken = skipped and (not line.condition or ("CALL" in skipped and "STG" not in skipped))
        place = labels[line.target] if is_taken else place + 1
    return [*path, place]


def per_element(kernel):
    """How often each instruction runs for one element, and the number of registers."""
    code, registers = disassembled(kernel)
    elements, path = BLOCK // (32 * kernel.metadata.num_warps), aligned_path(code)
    repeated, counts = {place for loop in loops(code) for place in loop}, collections.Counter()
    for place in path:  # A round of a loop takes eight elements.
        counts[code[place].op.split(".")[0]] += 1 / (8 if place in repeated else elements)
    assert counts["MUFU"] == 2, "an element takes one root and one division, so this is another path"
    return counts, registers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    sys.path.insert(0, str(triton_folder()))
    for kind in parser.parse_args().kinds:
        with pytest.MonkeyPatch.context() as monkeypatch:
            counts, registers = per_element(
                compiled_kernels(monkeypatch, "sm_90", "AdamW", *KINDS[kind])["body"]
            )
        print(f"{kind}: {counts.total():.1f} instructions per element, {registers} registers")
        print("   ", ", ".join(f"{op} {count:.1f}" for op, count in counts.most_common(16)))


if __name__ == "__main__":
    main()

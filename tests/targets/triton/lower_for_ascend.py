"""Lowers every rule and format for A2 and A3 with Huawei's compilers: `make triton-ascend`.

Without CANN they stop after planning buffers and synchronisation, and make no binary.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import compiled_optim as co
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.kernel.split_stages import split_stages
from compiled_optim.targets.triton import npu
from tests.support.configurations import EVERY_RULE, FORMATS, build
from tests.support.folders import CHECKOUT, installed
from tests.support.twins import parameters, train

CHIPS = ("Ascend910B1", "Ascend910_9391")
PACKAGES = ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11")
SIGNATURE = {"table": "*i64", "rows": "i32", "coefficients": "*fp32", "partials": "*fp32"}


def keys():
    cases = [(name, torch.float32, options) for name, options in EVERY_RULE]
    cases += [("AdamW", torch.bfloat16, {"master_weights": torch.float16, "state_dtype": torch.int8})]
    cases += [("Lamb", torch.float32, {"weight_decay": 0.1, "track_norms": True})]
    for name, dtype, options in [*cases, *(("AdamW", *form) for form in FORMATS.values())]:
        optimizer = build(name, parameters([(4,)], dtype), None, **options)
        (bucket,) = co.explain(train(co.compile_step(optimizer, "eager", 1.0), range(1))).buckets
        if not bucket._key.reduces:
            yield bucket._key, ()
            continue
        stages = split_stages(bucket._key, (4,)).runs[0].key.formula
        yield from ((npu.stage_key(stages, stage), stage.results) for stage in stages.stages)


def to_linalg(key, results, chip):
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend

    backend, context, stages = make_backend(GPUTarget("npu", chip, 0)), ir.context(), {}
    options = backend.parse_options({})
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options)
    source = ASTSource(npu._function(build_kernel(key), results), SIGNATURE, {})
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = {**vars(options), "hash": "lowering"}
    return stages["ttadapter"](stages["ttir"](module, metadata), metadata)


def problem_with(key, results, chip, compiler):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(to_linalg(key, results, chip))
        flags = ("auto-multi-buffer", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
        command = [compiler, "kernel.mlir", f"--target={chip}", *(f"--enable-{flag}=true" for flag in flags)]
        done = subprocess.run(
            [*command, f"--save-temps={folder}", "-o", "kernel"], cwd=folder, capture_output=True, text=True
        )
        planned = next(Path(folder).rglob("module.hivm.opt.mlir"), None)
        if planned is None or "multi-buffer to false" in done.stderr:
            return done.stderr[:600]
        return None if "call @v" in planned.read_text() else "it has no vector instruction"


def main():
    folder = installed(CHECKOUT / ".triton" / f"ascend-{sys.implementation.cache_tag}", *PACKAGES)
    sys.path.insert(0, str(folder))
    failures = 0
    for key, results in keys():
        for chip in CHIPS:
            problem = problem_with(key, results, chip, folder / "ascendnpuir" / "bin" / "bishengir-compile")
            print(f"{chip}, {key}: {problem or 'ok'}", flush=True)
            failures += problem is not None
    return failures


if __name__ == "__main__":
    sys.exit(main())

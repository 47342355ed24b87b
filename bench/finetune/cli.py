"""Fine-tunes a language model through `torch.compile(opt.step)`, and checks the loss against torch's AdamW.

It also trains the model in bf16, and checks that our low-precision formats learn as much as fp32 AdamW.
"""

import argparse
import copy
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

import compiled_optim as co
from bench.finetune.corpus import DEFAULT_CREDIT, draw_batches, read_text, split_into_blocks
from bench.finetune.outcomes import check_curve, check_quality, format_outcomes, summarise
from bench.finetune.training import OptimizerFactory, Training
from bench.shared.case import DTYPES
from bench.shared.command_line import CommandLine
from bench.shared.devices import multiplies_bf16
from bench.shared.errors import BenchError
from bench.shared.machine import describe_machine
from bench.shared.preflight import at_least, positive, prepare_output_folder
from bench.shared.report import write_report
from bench.shared.rows import require_our_kernel
from bench.shared.storage import STORAGE

REFERENCE = "torch AdamW"
OURS = "ours compiled"
# Its rounding loses small updates, so it is shown for contrast and held to nothing.
PLAIN_BF16 = "torch AdamW, bf16"
OURS_BF16 = {
    "ours, bf16, remainder + int8": "remainder-int8",
    "ours, bf16, stochastic + int8": "stochastic-int8",
}
MAX_HELD_OUT_BLOCKS = 16


def main(argv: list[str] | None = None) -> int:
    return build_parser().run(run, argv)


def build_parser() -> CommandLine:
    parser = CommandLine("bench.finetune", __doc__, lacks=("--rounds",))
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a causal language model: a hub name or a folder")
    add("--text", type=Path, metavar="FILE", help=f"UTF-8 text (default: {DEFAULT_CREDIT})")
    add("--steps", type=at_least(3), default=30)
    add("--batch-size", type=at_least(1), default=2)
    add("--length", type=at_least(2), default=64, help="tokens per block")
    add("--lr", type=positive, default=1e-4, help="peak learning rate")
    add("--seed", type=at_least(0), default=0)
    add("--fp32-only", action="store_true", help="leave out the variants with bf16 weights")
    add(
        "--arithmetic",
        choices=("bf16", "fp32"),
        help="of the bf16 variants' forward and backward passes (default: bf16 if the device has it)",
    )
    add(
        "--rounded-masters",
        action="store_true",
        help="start masters from the bf16 weights, not the fp32 ones",
    )
    return parser


def ours(target: str, groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
    return co.compile_step(co.AdamW(groups, **options), target=target, strict=True)


def optimizer_factories(target: str) -> dict[str, OptimizerFactory]:
    fused = partial(torch.optim.AdamW, fused=True)
    own = co.AdamW if target == "auto" else partial(ours, target)
    return {REFERENCE: torch.optim.AdamW, "torch fused": fused, OURS: own}


def bf16_factories(target: str) -> dict[str, OptimizerFactory]:
    formats = {name: partial(ours, target, **STORAGE[row]) for name, row in OURS_BF16.items()}
    return {**formats, PLAIN_BF16: torch.optim.AdamW}


def load_model(name: str, length: int) -> tuple[torch.nn.Module, Any]:
    transformers.utils.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise BenchError(f"cannot load --model {name}: {error}") from error
    positions = getattr(model.config, "max_position_embeddings", length)
    if length > positions:
        raise BenchError(f"--length {length} is more than the {positions} positions of {name}")
    return model, tokenizer


def train_interleaved(trainings: dict[str, Training], batches: list[torch.Tensor], seed: int) -> None:
    order = deque(trainings.values())
    with tqdm(batches, unit="step", leave=False, disable=None) as progress:
        for step, batch in enumerate(progress):
            for training in order:
                training.step(batch, dropout_seed=seed + step)
            order.rotate(-1)
            progress.set_postfix_str(f"loss {trainings[OURS].losses[-1]:.3f}")


def run(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.text)
    prepare_output_folder(arguments.out)
    model, tokenizer = load_model(arguments.model, arguments.length)
    tokens = tokenizer(text, verbose=False)["input_ids"]
    blocks, held_out = split_into_blocks(tokens, arguments.length, arguments.batch_size)
    held_out = held_out[:MAX_HELD_OUT_BLOCKS]

    machine = describe_machine(arguments.device)
    source = arguments.text or DEFAULT_CREDIT
    print(f"{machine}\n{arguments.model} on {source}")
    print(f"{arguments.steps} steps of {arguments.batch_size} x {arguments.length} tokens", flush=True)

    def start(factories: dict[str, OptimizerFactory], *dtypes: torch.dtype) -> dict[str, Training]:
        settings = arguments.lr, arguments.steps, arguments.device
        return {
            name: Training(copy.deepcopy(model), make, *settings, *dtypes) for name, make in factories.items()
        }

    in_fp32 = start(optimizer_factories(arguments.target))
    in_fp32[OURS].optimizer_step = torch.compile(in_fp32[OURS].optimizer.step)
    trainings, before = dict(in_fp32), dict.fromkeys(in_fp32, in_fp32[REFERENCE].evaluate(held_out))
    arithmetic = arguments.arithmetic or ("bf16" if multiplies_bf16(arguments.device) else "fp32")
    if not arguments.fp32_only:
        print(f"The bf16 variants train with {arithmetic} arithmetic.")
        in_bf16 = start(bf16_factories(arguments.target), torch.bfloat16, DTYPES[arithmetic])
        for training in in_bf16.values():
            if training.has_masters and not arguments.rounded_masters:
                training.load_masters(model)
        trainings |= in_bf16
        before |= dict.fromkeys(in_bf16, in_bf16[PLAIN_BF16].evaluate(held_out))
    batches = draw_batches(blocks, arguments.batch_size, arguments.steps, arguments.seed)
    train_interleaved(trainings, batches, arguments.seed)
    if arguments.target != "eager":
        require_our_kernel(OURS, trainings[OURS].optimizer)
    outcomes = summarise(trainings, REFERENCE, before, held_out)

    json_path = arguments.out / f"finetune-{arguments.device}.json"
    write_report(
        json_path,
        machine=machine,
        settings={**vars(arguments), "text": source, "arithmetic": arithmetic},
        explain=str(co.explain(trainings[OURS].optimizer)),
        outcomes=outcomes,
    )
    print(f"\n{format_outcomes(outcomes)}\n\nWrote {json_path}")

    for name, outcome in outcomes.items():
        if name in in_fp32:
            check_curve(name, outcome)
        elif name in OURS_BF16:
            check_quality(name, outcome)
    print("Every checked variant is within its bounds.")

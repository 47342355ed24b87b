"""Fine-tunes a language model with compiled AdamW beside torch's, and checks that the loss curves agree."""

import argparse
import copy
import json
import math
import sys
from collections import deque
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

if not __package__:
    # Run as a file, Python puts this folder on the path and not the one that holds the package.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch
import transformers
from tqdm import tqdm

import compiled_optim as co
from bench.corpus import DEFAULT_CREDIT, draw_batches, read_text, split_into_blocks
from bench.devices import DEVICES, open_device
from bench.errors import BenchError, Disagreement, exit_status
from bench.machine import describe_machine
from bench.preflight import TARGETS, at_least, prepare_output_folder, require_compiling_enabled
from bench.timing import Timing
from bench.training import OptimizerFactory, Training

REFERENCE = "torch AdamW"
OURS = "ours compiled"
# In nats. Rounding alone separates the curves by about 1e-6, a learning rate 5% off by over 1e-3.
LOSS_TOLERANCE = 2e-4
MAX_HELD_OUT_BLOCKS = 16


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    held_out_after: float
    largest_loss_gap: float
    first_optimizer_step_s: float
    # Both leave out the first step, which compiles and allocates.
    optimizer: Timing
    whole_step: Timing


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    return exit_status("bench.finetune", lambda: run(arguments))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.finetune", description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a causal language model: a hub name or a folder")
    add("--text", type=Path, metavar="FILE", help=f"UTF-8 text (default: {DEFAULT_CREDIT})")
    add("--steps", type=at_least(3), default=30)
    add("--batch-size", type=at_least(1), default=2)
    add("--length", type=at_least(2), default=64, help="tokens per block")
    add("--lr", type=float, default=1e-4, help="peak learning rate")
    add("--seed", type=at_least(0), default=0)
    add("--device", choices=DEVICES, default="cpu")
    add("--target", choices=TARGETS, default="auto")
    add("--out", type=Path, default=Path("bench-results"), help="folder for the JSON")
    return parser


def optimizer_factories(target: str) -> dict[str, OptimizerFactory]:
    def ours(groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
        return co.compile_step(co.AdamW(groups, lr=lr), target=target, strict=True)

    return {REFERENCE: torch.optim.AdamW, "torch fused": partial(torch.optim.AdamW, fused=True), OURS: ours}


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


def summarise(trainings: dict[str, Training], held_out: torch.Tensor) -> dict[str, Outcome]:
    # The held-out loss ends each curve, since no training loss shows the last update.
    curves = {name: [*each.losses, each.evaluate(held_out)] for name, each in trainings.items()}
    return {
        name: Outcome(
            losses=training.losses,
            held_out_after=curves[name][-1],
            largest_loss_gap=largest_gap(curves[name], curves[REFERENCE]),
            first_optimizer_step_s=training.optimizer_s[0],
            optimizer=Timing.of(training.optimizer_s[1:]),
            whole_step=Timing.of(training.whole_step_s[1:]),
        )
        for name, training in trainings.items()
    }


def largest_gap(curve: list[float], reference: list[float]) -> float:
    gaps = [abs(loss - expected) for loss, expected in zip(curve, reference, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def format_outcomes(outcomes: dict[str, Outcome], held_out_before: float) -> str:
    lines = [f"{'':13}  {'held-out loss':>16}  largest loss gap  optimizer ms  whole step ms  first update s"]
    lines += [
        f"{name:13}  {f'{held_out_before:.4f} -> {outcome.held_out_after:.4f}':>16}  "
        f"{outcome.largest_loss_gap:16.1e}  {outcome.optimizer.median_s * 1e3:12.1f}  "
        f"{outcome.whole_step.median_s * 1e3:13.1f}  {outcome.first_optimizer_step_s:14.2f}"
        for name, outcome in outcomes.items()
    ]
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.lr < math.inf:
        raise BenchError(f"--lr must be positive and finite, not {arguments.lr}")
    require_compiling_enabled()
    open_device(arguments.device)
    text = read_text(arguments.text)
    prepare_output_folder(arguments.out)
    model, tokenizer = load_model(arguments.model, arguments.length)
    tokens = tokenizer(text, verbose=False)["input_ids"]
    blocks, held_out = split_into_blocks(tokens, arguments.length, arguments.batch_size)
    held_out = held_out[:MAX_HELD_OUT_BLOCKS]

    machine = describe_machine(arguments.device)
    source = arguments.text or DEFAULT_CREDIT
    print(f"{machine}\n{arguments.model} on {source}")
    print(f"{arguments.steps} steps of {arguments.batch_size} x {arguments.length} tokens\n", flush=True)

    trainings = {
        name: Training(copy.deepcopy(model), factory, arguments.lr, arguments.steps, arguments.device)
        for name, factory in optimizer_factories(arguments.target).items()
    }
    held_out_before = trainings[REFERENCE].evaluate(held_out)
    batches = draw_batches(blocks, arguments.batch_size, arguments.steps, arguments.seed)
    train_interleaved(trainings, batches, arguments.seed)
    outcomes = summarise(trainings, held_out)

    report = {
        "machine": asdict(machine),
        "settings": {**vars(arguments), "text": source},
        "held_out_before": held_out_before,
        "explain": str(co.explain(trainings[OURS].optimizer)),
        "outcomes": {name: asdict(outcome) for name, outcome in outcomes.items()},
    }
    json_path = arguments.out / f"finetune-{arguments.device}.json"
    json_path.write_text(json.dumps(report, indent=2, default=str) + "\n")
    print(f"{format_outcomes(outcomes, held_out_before)}\n\nTimes in ms are medians. Wrote {json_path}")

    for name, outcome in outcomes.items():
        if outcome.largest_loss_gap > LOSS_TOLERANCE:
            raise Disagreement(
                f"the loss curve of {name!r} is up to {outcome.largest_loss_gap:.2g} from that of "
                f"{REFERENCE!r}, above the tolerance of {LOSS_TOLERANCE:g}"
            )
    print(f"The loss curves agree within {LOSS_TOLERANCE:g}.")


if __name__ == "__main__":
    sys.exit(main())

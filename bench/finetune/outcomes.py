"""What each fine-tuning run came to, and the bounds that it is held to."""

import math
from dataclasses import dataclass

import torch

from bench.finetune.training import Training
from bench.shared.errors import Disagreement
from bench.shared.footprint import Footprint
from compiled_optim.measure.table import align, format_ms
from compiled_optim.measure.timing import Timing

# In nats. Rounding alone separates the curves by about 1e-6, a learning rate 5% off by over 1e-3.
LOSS_TOLERANCE = 2e-4
MAX_DISTANCE = 0.01
# A short run changes the loss by a few percent, so the distance alone would pass one that learnt much less.
MIN_RECOVERED = 0.95

LEGEND = """\
held-out   the loss of the model's own weights, computed in fp32
masters    the final held-out loss with the masters in their place
distance   of the final held-out loss from fp32 AdamW's
recovered  the fall in held-out loss from the variant's own start, as a share of fp32 AdamW's
gap        the largest difference from fp32 AdamW's loss at any step
bytes      per parameter, in weights, gradients and state
times      medians without the first step; share is the optimizer's part of the whole step"""


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    held_out_before: float
    held_out_after: float
    held_out_of_masters: float | None
    distance: float
    # None if the reference did not improve.
    recovered: float | None
    largest_loss_gap: float
    bytes_per_parameter: float
    first_optimizer_step_s: float
    # Both leave out the first step, which compiles and allocates.
    optimizer: Timing
    whole_step: Timing


def summarise(
    trainings: dict[str, Training], reference: str, before: dict[str, float], held_out: torch.Tensor
) -> dict[str, Outcome]:
    after = {name: training.evaluate(held_out) for name, training in trainings.items()}
    # The held-out loss ends each curve, since no training loss shows the last update.
    curves = {name: [*training.losses, after[name]] for name, training in trainings.items()}
    improvement = before[reference] - after[reference]
    return {
        name: Outcome(
            losses=training.losses,
            held_out_before=before[name],
            held_out_after=after[name],
            held_out_of_masters=training.evaluate(held_out, masters=True) if training.has_masters else None,
            distance=after[name] / after[reference] - 1,
            recovered=(before[name] - after[name]) / improvement if improvement > 0 else None,
            largest_loss_gap=largest_gap(curves[name], curves[reference]),
            bytes_per_parameter=_bytes_per_parameter(training),
            first_optimizer_step_s=training.optimizer_s[0],
            optimizer=Timing.of(training.optimizer_s[1:]),
            whole_step=Timing.of(training.whole_step_s[1:]),
        )
        for name, training in trainings.items()
    }


def largest_gap(curve: list[float], reference: list[float]) -> float:
    gaps = [abs(loss - expected) for loss, expected in zip(curve, reference, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def check_curve(name: str, outcome: Outcome) -> None:
    if outcome.largest_loss_gap > LOSS_TOLERANCE:
        raise Disagreement(
            f"the loss curve of {name!r} is up to {outcome.largest_loss_gap:.2g} from that of fp32 AdamW, "
            f"above the tolerance of {LOSS_TOLERANCE:g}"
        )


def check_quality(name: str, outcome: Outcome) -> None:
    if not abs(outcome.distance) <= MAX_DISTANCE:
        raise Disagreement(
            f"the held-out loss of {name!r} is {outcome.distance:+.2%} from that of fp32 AdamW, "
            f"beyond {MAX_DISTANCE:.0%}"
        )
    if outcome.recovered is None:
        raise Disagreement(f"fp32 AdamW did not lower the held-out loss, so {name!r} cannot be judged")
    if not outcome.recovered >= MIN_RECOVERED:
        raise Disagreement(
            f"{name!r} recovers {outcome.recovered:.1%} of fp32 AdamW's improvement, "
            f"below {MIN_RECOVERED:.0%}"
        )


def format_outcomes(outcomes: dict[str, Outcome]) -> str:
    header = ["", "held-out loss", "masters", "distance", "recovered", "gap", "bytes"]
    header += ["optimizer ms", "whole step ms", "share", "first update s"]
    return f"{align([header, *([name, *_cells(outcome)] for name, outcome in outcomes.items())])}\n\n{LEGEND}"


def _cells(outcome: Outcome) -> list[str]:
    return [
        f"{outcome.held_out_before:.4f} -> {outcome.held_out_after:.4f}",
        "-" if outcome.held_out_of_masters is None else f"{outcome.held_out_of_masters:.4f}",
        f"{outcome.distance:+.2%}",
        "-" if outcome.recovered is None else f"{outcome.recovered:.1%}",
        f"{outcome.largest_loss_gap:.1e}",
        f"{outcome.bytes_per_parameter:.1f}",
        format_ms(outcome.optimizer.median_s),
        format_ms(outcome.whole_step.median_s),
        f"{outcome.optimizer.median_s / outcome.whole_step.median_s:.1%}",
        f"{outcome.first_optimizer_step_s:.2f}",
    ]


def _bytes_per_parameter(training: Training) -> float:
    parameters: list[torch.Tensor] = list(training.model.parameters())
    footprint = Footprint.of(parameters, training.optimizer)
    # The gradients were freed after the last step. Each is the size of its weight.
    return (2 * footprint.weights + footprint.state) / sum(param.numel() for param in parameters)

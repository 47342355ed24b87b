"""A clipped step: ours in one call, against `clip_grad_norm_` followed by torch's `fused=True`."""

import torch

import compiled_optim as co
from bench.shared.case import Case
from bench.shared.errors import Disagreement
from bench.shared.optimizers import OPTIMIZERS
from bench.shared.tensors import as_parameters, random_gradients, random_weights
from compiled_optim.measure.timing import Timing, time_interleaved

MAX_NORM = 1.0
# Both work in fp32, in which torch also sums the norm. A step without clipping is off by a factor.
_BOUND = 1e-3


def time_clipped_steps(case: Case, rounds: int) -> dict[str, Timing]:
    weights, gradients = random_weights(case), list(random_gradients(case))
    own = as_parameters(weights, gradients)
    theirs = as_parameters(weights, [gradient.clone() for gradient in gradients])  # torch clips in place.
    options = OPTIMIZERS[case.optimizer].options
    ours = co.compile_step(co.AdamW(own, **options), case.target, MAX_NORM, strict=True)
    fused = torch.optim.AdamW(theirs, fused=True, **options)

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(theirs, MAX_NORM)
        fused.step()

    for _ in range(3):
        ours.step()
        clip_and_step()
    for index, (found, expected) in enumerate(zip(own, theirs, strict=True)):
        # Adam's update hardly depends on the gradients' scale, but its first moment does.
        pairs = (found, expected), (ours.state[found]["exp_avg"], fused.state[expected]["exp_avg"])
        if not all(torch.dist(a, b) <= _BOUND * b.norm() for a, b in pairs):
            raise Disagreement(f"{case}: the clipped steps disagree on tensor {index}")
    return time_interleaved(
        {"fused": clip_and_step, "compiled": ours.step}, case.device, lambda: None, rounds
    )

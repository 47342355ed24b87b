"""`doctor --report`: each way that a step can run on this device, checked against eager and timed."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from compiled_optim.frontends.compile_step import compile_step, explain
from compiled_optim.measure import training
from compiled_optim.measure.table import format_ms
from compiled_optim.measure.timing import seconds_taken, time_interleaved
from compiled_optim.optim.classes import AdamW
from compiled_optim.optim.layerwise import Lamb
from compiled_optim.targets.base import FallbackWarning, is_mismatch, summary
from compiled_optim.targets.registry import AUTOMATIC

# Two of GPT-2's blocks.
SHAPES = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6] * 2
ROUNDS = 15
_SETTINGS: dict[str, Any] = {"lr": 0.05, "weight_decay": 0.5}
_STEPS = 3


class _Case(NamedTuple):
    dtype: torch.dtype
    options: dict[str, Any]
    max_grad_norm: float | None = None
    optimizer: Any = AdamW


CASES = {
    "fp32": _Case(torch.float32, {}),
    "fp32, clipped, capturable": _Case(torch.float32, {"capturable": True}, 1.0),
    "bf16": _Case(torch.bfloat16, {}),
    "bf16, master": _Case(torch.bfloat16, {"master_weights": True}),
    "bf16, remainder": _Case(torch.bfloat16, {"master_weights": "remainder"}),
    "bf16, stochastic": _Case(torch.bfloat16, {"stochastic_rounding": True}),
    "fp32, int8 state": _Case(torch.float32, {"state_dtype": torch.int8}),
    "Lamb, fp32": _Case(torch.float32, {}, optimizer=Lamb),
}
TRAINING = "a model with attention, in compile_train_step"
HEADER = ("AdamW, unless named", "target", "route", "check", "ms", "fused=True ms", "NpuFusedAdamW ms")


def targets_for(device: str) -> list[str]:
    return [AUTOMATIC.get(device, "inductor"), *["triton"] * (device == "npu")]


def report_rows(device: str) -> Iterator[tuple[str, ...]]:
    """A row under `HEADER` for each case and target, and then one for training a model."""
    targets = targets_for(device)
    for label, case in CASES.items():
        for target in targets:
            yield label, target, *_cells(functools.partial(_measure, case, target, device))
    yield TRAINING, targets[0], *_cells(functools.partial(_train, targets[0], device))


def _cells(measure: Callable[[], tuple[str, ...]]) -> tuple[str, ...]:
    """The route, the check and the times. An error takes the place of the route."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        try:
            return measure()
        except Exception as error:  # The report is for machines on which something is wrong.
            return _cell(error), "MISMATCH" if is_mismatch(error) else "unavailable", "", "", ""


def _cell(error: Exception) -> str:
    return summary(error).replace("|", "/")


def _check(error: float, tolerance: float) -> str:
    return f"{'ok' if error < tolerance else 'MISMATCH'} {error:.0e}"


def _train(target: str, device: str) -> tuple[str, ...]:
    return "one graph", _check(training.training_error(target, device), training.TOLERANCE), "", "", ""


def _measure(case: _Case, target: str, device: str) -> tuple[str, ...]:
    def ours(target: str, device: str) -> Any:
        optimizer = case.optimizer(_parameters(case.dtype, device), **_SETTINGS, **case.options)
        return compile_step(optimizer, target, case.max_grad_norm, strict=True)

    optimizer, reference = ours(target, device), ours("eager", "cpu")
    start = _weights(reference)
    for _ in range(_STEPS):
        optimizer.step()
        reference.step()
    expected = _weights(reference)
    error = ((_weights(optimizer) - expected).norm() / (expected - start).norm()).item()
    # Tolerances are relative to the update. A narrow value that rounds the other way is off by about 5% of
    # it.
    is_narrow = case.dtype != torch.float32 or "state_dtype" in case.options
    check = _check(error, 1e-2 if is_narrow else 1e-4)

    peers = {}
    if case.optimizer is AdamW:
        peers["fused"] = _Peer(functools.partial(torch.optim.AdamW, fused=True), case, device)
        if device == "npu" and case.dtype == torch.float32:  # It refuses bf16.
            peers["npu"] = _Peer(_npu_fused_adamw, case, device)
    steps = {"ours": optimizer.step, **{name: peer.step for name, peer in peers.items()}}
    timings = time_interleaved(steps, device, lambda: None, ROUNDS)
    times = {name: format_ms(timing.median_s) for name, timing in timings.items()}
    times.update({name: f"it failed: {peer.error}" for name, peer in peers.items() if peer.error})
    route = ", ".join(bucket.route or bucket.target for bucket in explain(optimizer).buckets)
    return route, check, *(times.get(name, "") for name in ("ours", "fused", "npu"))


def _npu_fused_adamw(params: list[torch.Tensor], **settings: Any) -> torch.optim.Optimizer:
    return importlib.import_module("torch_npu.optim").NpuFusedAdamW(params, **settings)


class _Peer:
    """Another library's step, without masters or narrow state. An error is recorded, and not raised."""

    def __init__(self, make: Callable[..., torch.optim.Optimizer], case: _Case, device: str) -> None:
        self._params, self._max_norm, self.error = _parameters(case.dtype, device), case.max_grad_norm, ""
        with self._noting_errors():
            self._optimizer = make(self._params, **_SETTINGS)
            seconds_taken(self.step, device)  # A device reports an error only once it is waited for.

    def step(self) -> None:
        if self.error:
            return
        with self._noting_errors():
            if self._max_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._params, self._max_norm)
            self._optimizer.step()

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = _cell(error)


def _parameters(dtype: torch.dtype, device: str) -> list[torch.Tensor]:
    generator, params = torch.Generator().manual_seed(0), []
    for shape in SHAPES:
        weight, grad = (torch.randn(shape, generator=generator).to(device, dtype) for _ in range(2))
        params.append(weight.requires_grad_())
        weight.grad = grad
    return params


def _weights(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    return torch.cat(
        [param.detach().flatten().cpu() for param in optimizer.param_groups[0]["params"]]
    ).float()

"""The gradient sums between the calls of an accumulation. It counts, watches and saves them."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import fsdp2
from compiled_optim._torch.tensors import version_of
from compiled_optim.frontends.training.buckets import grad_dtype
from compiled_optim.frontends.training.call import Call, is_cleared, scale_of
from compiled_optim.frontends.training.runner import Runner
from compiled_optim.state.shards import local

# A parameter and its sum, with their versions.
_Left = tuple[Tensor, Tensor, int, int]
# That of a weight of 0.
_SMALLEST_UNIT = 2.0**-64


class _ManualSteps:
    """Notes calls to `optimizer.step()` that the user makes between calls of `train`."""

    taken = False
    # How many accumulations in a row they have ended after one call.
    after_one_call = 0

    def note(self, *_: Any) -> None:
        self.taken = True


class Accumulation:
    """Each call adds its gradient, times its weight and over `length`, to the sums.

    Weights count in a unit that none of them exceeds, since thousands of tokens would overflow fp16.
    """

    def __init__(self, length: int, runner: Runner, is_weighted: bool, syncs_each_batch: bool) -> None:
        self.length, self.calls, self.syncs_each_batch = length, 0, syncs_each_batch
        self._runner, self._is_weighted = runner, is_weighted
        # The sum of the calls' weights, in that unit. It is a power of two, so changing it rounds nothing.
        self._total: Tensor | float = 0.0
        self._unit = _number(1.0)
        # Whether other ranks have yet to get the sums.
        self._is_deferred = False
        # The loss scale that the sums carry, and the version of the scaler's when they were last compared.
        self._scale: Tensor | None = None
        self._scale_version: int | None = None
        self._left: list[_Left] = []
        self._manual_steps = _ManualSteps()
        self._hooks = contextlib.ExitStack()
        weakref.finalize(self, self._hooks.close)

    def is_last_call(self) -> bool:
        return self.calls + 1 >= self.length

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """A context in which the training step may change the sums. Outside it, changes are detected."""
        self._hooks.close()
        try:
            self._check_manual_clearing()
            self._follow_scale()
            yield
        finally:
            self._watch()

    def count(self, call: Call) -> None:
        if call.updates:
            return self._restart()
        self.calls += 1
        self._total = self._total + (1.0 if call.weight is None else call.weight)
        self._is_deferred = call.defers and self._runner.parallel.exists
        self._follow_scale()

    def announce_call(self, call: Call) -> None:
        if self.length > 1:  # Otherwise a flush has nothing to do, and sends nothing.
            call.parallel.announce_call(call.defers, is_first=not self.calls)

    def announce_flush(self) -> float:
        """How many calls the ranks have summed, on average."""
        return self._runner.parallel.announce_flush(self.calls) if self.length > 1 else self.calls

    def weighted(self, call: Call, weight: Tensor) -> Call:
        """The call with its weight, and with its factor if it updates."""
        if not self.calls and any(_is_nonzero(param.grad) for param in call.params):
            raise _unweighted_gradients()
        self._fit_unit(call, weight.abs().clamp(min=_SMALLEST_UNIT).log2().ceil().exp2())
        weight = (weight / self._unit).to(call.params[0].device)
        factor = self._factor(call, self._total + weight) if call.updates else None
        # A new call, so that it notes the sums as they are now.
        return dataclasses.replace(call, weight=weight, factor=factor)

    def flushing_factor(self, call: Call, calls: float) -> Tensor:
        """What turns the sums into their mean. The ranks have summed `calls` on average."""
        if not self._is_weighted:
            return torch.tensor(self.length / calls, dtype=torch.float64, device="cpu")
        self._fit_unit(call, self._unit)
        return self._factor(call, self._total)

    def _factor(self, call: Call, total: Tensor | float) -> Tensor:
        total = call.parallel.mean(torch.as_tensor(total, device=call.params[0].device))
        return torch.where(total > 0, self.length / total, 0.0)

    def _fit_unit(self, call: Call, at_least: Tensor) -> None:
        """Raise the unit, and lower the sums with it. Ranks that add theirs up need the same unit."""
        device, unit = call.params[0].device, at_least
        if self.calls:
            place = unit.device if self._unit.is_cpu else self._unit.device
            unit = torch.maximum(unit.to(place), self._unit.to(place))
        if call.parallel.sends_gradients(call.defers):
            unit = call.parallel.largest(unit, device)
        # The host does not wait for a device to learn whether the unit has changed.
        if self.calls and not (unit.is_cpu and unit == self._unit):
            self._multiply_sums(ratio := self._unit / unit)
            self._total = self._total * ratio
        self._unit = unit

    def _multiply_sums(self, ratio: Tensor) -> None:
        self._runner.multiply_gradients(ratio)
        for whole in fsdp2.unreduced_gradients(self._runner.parallel.shard_groups).values():
            whole.mul_(ratio.to(whole.device))

    def reduce(self) -> None:
        """Give the other ranks the sums, without another backward pass."""
        if self._is_deferred:
            self._runner.parallel.reduce_deferred()
            self._is_deferred = False

    def _restart(self) -> None:
        self.calls, self._total, self._is_deferred, self._left = 0, 0.0, False, []
        self._manual_steps.taken, self._manual_steps.after_one_call = False, 0
        self._scale = self._scale_version = None

    def _follow_scale(self) -> None:
        """Keep the sums at the scaler's scale, which another training step's update or a load may change."""
        if not self.calls or self._runner.scaler is None:
            return
        scale = scale_of(self._runner.scaler, self._runner.params()[0].device)
        if version_of(scale) == self._scale_version:
            return
        if self._scale is not None:
            self._multiply_sums(scale / self._scale.to(scale.device))
        self._scale, self._scale_version = scale.clone(), version_of(scale)

    def _watch(self) -> None:
        summed = [param for param in self._runner.params() if param.grad is not None] if self.calls else []
        self._left = [(param, param.grad, version_of(param), version_of(param.grad)) for param in summed]  # type: ignore[arg-type, misc]
        for optimizer in self._runner.optimizers if self.calls else ():
            self._hooks.enter_context(optimizer.register_step_post_hook(self._manual_steps.note))
            if self._is_deferred or self._is_weighted:
                cause = "are not on the other ranks yet" if self._is_deferred else "are not a mean yet"
                refuse = functools.partial(_refuse_step, self._left, cause)
                self._hooks.enter_context(optimizer.register_step_pre_hook(refuse))

    def _check_manual_clearing(self) -> None:
        """End the accumulation if the user has called both `step()` and `zero_grad()`. Raise if only one."""
        left, steps = self._left, self._manual_steps
        if left and all(is_cleared(param, grad, version) for param, grad, _, version in left):
            has_stepped = steps.taken or any(version_of(param) != version for param, _, version, _ in left)
            # A step by hand that was skipped for an overflow has moved no weight.
            is_lost = not has_stepped and all(g.is_sparse or local(g).isfinite().all() for _, g, _, _ in left)
            after_one_call = steps.after_one_call + 1 if self.calls == 1 else 0
            self._restart()
            fsdp2.replace_unreduced_gradients(self._runner.parallel.shard_groups, {})
            steps.after_one_call = after_one_call
            if is_lost:
                raise self._interference("the gradients were cleared before their update", "zero_grad()")
            if after_one_call > 1:
                raise self._interference("a step by hand follows every call", "step() and zero_grad()")
        elif left and steps.taken:
            raise self._interference("a step by hand has used gradients that are still summed", "step()")
        elif self._is_weighted and any(p.grad is not g or version_of(g) != v for p, g, _, v in left):
            raise _unweighted_gradients()

    def _interference(self, what: str, cause: str) -> RuntimeError:
        return RuntimeError(
            f"With accumulate={self.length}, {what}. Remove {cause} from the loop: each update steps and "
            "clears, and train.flush() updates early"
        )

    def _key(self) -> str:
        """The checkpoint's key for the sums. It names the rank if they differ between ranks."""
        parallel = self._runner.parallel
        defers = parallel.exists and not self.syncs_each_batch
        return f"sums of {parallel.rank}" if defers or self._is_weighted else "sums"

    def state_dict(self) -> dict[str, Any]:
        with self.resumed():
            params, key = self._runner.params() if self.calls else [], self._key()
            sums = {place: param.grad.clone() for place, param in enumerate(params) if param.grad is not None}
            held = fsdp2.unreduced_gradients(self._runner.parallel.shard_groups)
            whole = {place: held[param].clone() for place, param in enumerate(params) if param in held}
        # A distributed checkpoint loads a tuple whole, but of a dict only the keys that it is given.
        unit = (float(self._unit) if self.calls else 1.0,) if self._is_weighted else ()
        saved = sums if key == "sums" else (sums, whole, float(self._total), *unit)
        scale = {} if self._scale is None else {"scale": float(self._scale)}
        return {"accumulate": self.length, "calls": self.calls, key: saved, **scale}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        names = [name for name in saved if str(name).startswith("sums")] if isinstance(saved, Mapping) else []
        if len(names) != 1 or saved.keys() - {"scale"} != {"accumulate", "calls", *names}:
            raise ValueError("This is not the state_dict of a training step")
        (name,), calls, params = names, saved["calls"], self._runner.params()
        parts: Any = (saved[name], {}, float(calls)) if name == "sums" else saved[name]
        sums, whole, total, *unit = parts
        if calls:
            if (unit or total != calls) and not self._is_weighted:
                raise ValueError("The checkpoint is part of the way through an accumulation with weight=")
            if "scale" in saved and self._runner.scaler is None:
                raise ValueError("The checkpoint is part of the way through an accumulation with a scaler")
            self._require_fit(saved["accumulate"], name, {**sums, **whole})
        grads = {i: grad.to(params[i].device, grad_dtype(params[i]), copy=True) for i, grad in sums.items()}
        self._hooks.close()
        for place, param in enumerate(params):
            param.grad = grads.get(place)
        parallel = self._runner.parallel
        fsdp2.replace_unreduced_gradients(parallel.shard_groups, {params[i]: g for i, g in whole.items()})
        self._restart()
        self.calls, self._total, self._unit = calls, total, _number(unit[0] if unit else 1.0)
        if calls and self._runner.scaler is not None:
            self._scale = _number(saved.get("scale", 1.0))
        self._is_deferred = bool(calls) and parallel.exists and name != "sums"
        self._watch()

    def _require_fit(self, length: int, name: str, sums: dict[int, Tensor]) -> None:
        params = self._runner.params()
        if length != self.length:
            raise ValueError(f"The checkpoint is part of the way through accumulate={length}")
        if self._is_weighted and name == "sums":
            raise ValueError("The checkpoint is part of the way through an accumulation without weight=")
        if name != self._key() and name != "sums":
            raise ValueError(
                f"The checkpoint is part of the way through an accumulation, and holds the {name}, where "
                f"this training step needs the {self._key()}. Save on every rank, or right after an update"
            )
        if not sums:
            raise ValueError(
                "The checkpoint is part of the way through an accumulation, but has no sums. If "
                "torch.distributed.checkpoint has left them out, save train.state_dict() with torch.save"
            )
        for place, total in sums.items():
            if place >= len(params) or total.shape != params[place].shape:
                raise ValueError(f"The checkpoint's sum of gradients does not fit parameter {place}")


def _number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _is_nonzero(grad: Tensor | None) -> bool:
    return grad is not None and (grad.is_sparse or bool(local(grad).any()))


def _unweighted_gradients() -> RuntimeError:
    return RuntimeError(
        "With weight=, every gradient needs a weight, but .grad was written outside the training step. "
        "Add that loss inside the function, or clear or freeze what another backward pass reaches"
    )


def _refuse_step(left: list[_Left], cause: str, *_: Any) -> None:
    """A step pre-hook that raises unless the sums have been dropped, which FSDP2's cannot be."""
    if not left or any(param.grad is grad for param, grad, _, _ in left):
        raise RuntimeError(
            f"This accumulation's gradients {cause}. Call train.flush() in place of a step by hand"
        )

"""A rule joined with its storage: the function that is traced, or run as it is."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Advance, KernelKey
from compiled_optim.ir.ops import portable_lerp
from compiled_optim.rules.rule import call_rule
from compiled_optim.state.spec import StateSpec
from compiled_optim.step.purity import is_elementwise, stand_in_for
from compiled_optim.storage.formats import widened
from compiled_optim.storage.noise import Noise
from compiled_optim.storage.storage import EMA, NORMS, new_scale_name, scale_key

Scalars = dict[str, Tensor]


def new_values(spec: StateSpec, scalars: Scalars, row: Sequence[Tensor]) -> Sequence[Tensor]:
    """The next parameter and state of `(weight, grad, *stored)`. `grad_factor` and `skip` are optional."""
    return _new_values(spec, scalars, row)[0]


def _new_values(
    spec: StateSpec, scalars: Scalars, row: Sequence[Tensor]
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    """Also the next values of the rule's `group_keys`."""
    old, grad = spec.storage.load(row[0], row[2:], scalars), widened(row[1])
    if any(value.dtype == torch.float64 for value in (*old, grad)):
        old, grad = [value.double() for value in old], grad.double()
    if "grad_factor" in scalars:
        grad = grad * scalars["grad_factor"]
    rule, watching = spec.rule, spec.storage.watching
    state = old[1 : len(old) - len(watching)]
    new = list(call_rule(rule, "update", scalars, old[0], -grad if rule.maximize else grad, *state))
    by_key = zip(rule.group_keys, new[1 + len(state) :], strict=False)
    shared = tuple(
        [unless_skipped(scalars.get("skip"), scalars[key], value.double()) for key, value in by_key]
    )
    new = new[: len(new) - len(shared)]
    if EMA in watching:
        new.append(portable_lerp(old[len(new)], new[0], 1 - scalars["ema_decay"]))
    if NORMS[0] in watching:
        new += [(value * value).sum().sqrt() for value in (new[0] - old[0], new[0])]
    if "skip" not in scalars:
        return new, shared
    # Every format stores a value that it has just loaded as the same bits.
    skip = scalars["skip"] != 0
    pairs = zip(old, new, strict=True)
    return [after if after is before else torch.where(skip, before, after) for before, after in pairs], shared


def store(
    spec: StateSpec,
    scalars: Scalars,
    row: Sequence[Tensor],
    values: Sequence[Tensor],
    position: Tensor | None,
) -> None:
    noise = None if position is None else Noise(scalars["steps_taken"], scalars["seed"], position)
    spec.storage.store(row[0], row[2:], values, scalars, noise)


def unless_skipped(skip: Tensor | None, old: Tensor, new: Tensor) -> Tensor:
    return new if skip is None else torch.where(skip != 0, old, new)


@dataclasses.dataclass(frozen=True)
class RuleFormula:
    spec: StateSpec
    scalar_names: tuple[str, ...]
    # Instead of storing the new values, return the magnitudes that their scales must cover.
    measures: bool = False
    # Whether the last operand is a buffer, which receives the new weight in its dtype.
    copies: bool = False

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...] | None:
        scalars, row = (
            dict(zip(self.scalar_names, inputs, strict=False)),
            list(inputs[len(self.scalar_names) :]),
        )
        position = row.pop() if self.spec.storage.stochastic and not self.measures else None
        buffer = row.pop() if self.copies else None
        if self.measures:
            return self.spec.storage.magnitudes(new_values(self.spec, scalars, row))
        values, shared = _new_values(self.spec, scalars, row)
        store(self.spec, scalars, row, values, position)
        if buffer is not None:
            buffer.copy_(row[0].to(buffer.dtype))
        return shared or None

    def __str__(self) -> str:
        rule = self.spec.rule
        values = [(f.name, getattr(rule, f.name), f.default) for f in dataclasses.fields(rule)]
        values = [own for own in values if not (rule.name == "AdamW" and own[0] == "decoupled_weight_decay")]
        values = [(name, on, usual) for name, on, usual in values if type(usual) is not int]
        flags = [(name, on, usual) for name, on, usual in values if isinstance(on, int) and on in (0, 1)]
        choices = [name if on else f"no {name}" for name, on, usual in flags if bool(on) != (usual is True)]
        scaling = [name for name in self.scalar_names if name in ("grad_factor", "skip")]
        scaling += ["16-bit copy"] * self.copies
        return f"{rule.name}({', '.join(filter(None, [*choices, *scaling, str(self.spec.storage)]))})"


@functools.cache
def has_stages(spec: StateSpec) -> bool:
    return not is_elementwise(spec.rule) or NORMS[0] in spec.storage.watching


@functools.cache
def kernel_key(
    spec: StateSpec,
    shared_scalars: tuple[str, ...],
    dtypes: tuple[torch.dtype, ...],
) -> KernelKey:
    """The key of a step's kernel. Its scalars are the group's, the row's own, and the row's new scales."""
    storage = spec.storage
    names = (*shared_scalars, *spec.row_scalars, *map(new_scale_name, storage.scaled))
    scales = [name(key) for key in storage.scaled for name in (scale_key, new_scale_name)]
    special = {"skip": 0.0, "steps_taken": 7.0, "seed": 3.0, **dict.fromkeys(scales, 0.5)}
    small = [(index, kept.shape_for) for index, kept in enumerate(storage.formats, 2) if kept.shape]
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    return KernelKey(
        RuleFormula(spec, names),
        len(names),
        dtypes,
        writes=(0, *range(2, len(dtypes))),
        positioned=storage.stochastic,
        examples={index: special[name] for index, name in enumerate(names) if name in special},
        blocked=tuple(range(2 + len(storage.keys), 2 + len(storage.tensor_keys))),
        stand_in=functools.partial(stand_in_for, spec.rule, dtype) if has_stages(spec) else None,
        small=tuple(small),
    )


@functools.cache
def copying_key(key: KernelKey, dtype: torch.dtype) -> KernelKey:
    """The key of an element-wise update that also writes the new weight into a buffer of this dtype."""
    formula = dataclasses.replace(key.formula, copies=True)  # type: ignore[type-var]
    operands: dict[str, Any] = {"dtypes": (*key.dtypes, dtype), "writes": (*key.writes, len(key.dtypes))}
    return dataclasses.replace(key, formula=formula, **operands)


@functools.cache
def amax_key(key: KernelKey) -> KernelKey:
    """The key of the pass that precedes an update with scaled state, and finds each tensor's amax."""
    formula = key.formula
    assert isinstance(formula, RuleFormula)
    amax = len(formula.spec.storage.scaled)
    names = formula.scalar_names[:-amax]
    measuring: dict[str, Any] = {"writes": (), "positioned": False, "amax": amax, "scalar_count": len(names)}
    return dataclasses.replace(
        key, formula=RuleFormula(formula.spec, names, True, formula.copies), **measuring
    )


@dataclasses.dataclass(frozen=True)
class AdvanceFormula:
    """The next values of the scalars named in `changed`, and then the new scales once more."""

    spec: StateSpec
    scalar_names: tuple[str, ...]
    changed: tuple[str, ...]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        rule, scaled = self.spec.rule, self.spec.storage.scaled
        scalars = dict(zip(self.scalar_names, inputs, strict=False))
        new = {"steps_taken": scalars["steps_taken"] + 1} if "steps_taken" in self.changed else {}
        if any(key in self.changed for key in rule.number_keys):
            new.update(zip(rule.number_keys, call_rule(rule, "advance", scalars), strict=True))
        for (key, kept), amax in zip(scaled.items(), inputs[len(scalars) :], strict=False):
            new[scale_key(key)] = kept.scale_for(amax).double()
        new = {name: unless_skipped(scalars.get("skip"), scalars[name], new[name]) for name in self.changed}
        return (*new.values(), *(new[scale_key(key)] for key in scaled))


@functools.cache
def advance_of(key: KernelKey, dtypes: tuple[torch.dtype, ...]) -> Advance:
    """How a kernel advances the last of its spec's `number_keys`, which have these dtypes."""
    formula = key.formula
    assert isinstance(formula, RuleFormula)
    spec, scaled = formula.spec, len(formula.spec.storage.scaled)
    names = formula.scalar_names[: key.scalar_count - scaled]
    changed = tuple("steps_taken" if name == "step" else name for name in spec.number_keys[-len(dtypes) :])
    cells = tuple(zip(map(names.index, changed), dtypes, strict=True))
    return Advance(AdvanceFormula(spec, names, changed), cells, amax_key(key) if scaled else None)

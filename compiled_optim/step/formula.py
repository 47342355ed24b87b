"""A rule joined with its storage: the function that is traced, or run as it is."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Advance, KernelKey
from compiled_optim.ir.ops import portable_lerp
from compiled_optim.ir.stages import any_vector
from compiled_optim.rules.rule import call_rule
from compiled_optim.state.spec import StateSpec
from compiled_optim.step.purity import is_elementwise, stand_in_for
from compiled_optim.storage.formats import widened
from compiled_optim.storage.noise import Noise
from compiled_optim.storage.storage import EMA, NORMS, unless_skipped

Scalars = dict[str, Tensor]


def update_row(
    spec: StateSpec, scalars: Scalars, row: Sequence[Tensor], position: Tensor | None
) -> tuple[Tensor, ...]:
    """Update `(weight, grad, *stored)`, and return the next values of the rule's `group_keys`.

    `grad_factor` and `skip` are optional.
    """
    old, grad = spec.storage.load(row[0], row[2:]), widened(row[1])
    if any(value.dtype == torch.float64 for value in (*old, grad)):
        old, grad = [value.double() for value in old], grad.double()
    if "grad_factor" in scalars:
        grad = (grad * scalars["grad_factor"]).to(grad.dtype)  # A 0-d gradient would turn fp64.
    rule, tracked = spec.rule, spec.storage.tracked
    state = old[1 : len(old) - len(tracked)]
    new = list(call_rule(rule, "update", scalars, old[0], -grad if rule.maximize else grad, *state))
    by_key = zip(rule.group_keys, new[1 + len(state) :], strict=False)
    shared = tuple(
        [unless_skipped(scalars.get("skip"), scalars[key], value.double()) for key, value in by_key]
    )
    new = new[: len(new) - len(shared)]
    if EMA in tracked:
        new.append(portable_lerp(old[len(new)], new[0], 1 - scalars["ema_decay"]))
    if NORMS[0] in tracked:
        new += [(value * value).sum().sqrt() for value in (new[0] - old[0], new[0])]
    if "skip" in scalars:
        # Every format stores a value that it has just loaded as the same bits.
        skip, pairs = scalars["skip"] != 0, zip(old, new, strict=True)
        new = [after if after is before else torch.where(skip, before, after) for before, after in pairs]
    noise = None if position is None else Noise(scalars["steps_taken"], scalars["seed"], position)
    spec.storage.store(row[0], row[2:], new, scalars.get("skip"), noise)
    return shared


@dataclasses.dataclass(frozen=True)
class RuleFormula:
    spec: StateSpec
    scalar_names: tuple[str, ...]
    # Whether the last operand is a buffer, which receives the new weight in its dtype.
    copies: bool = False

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...] | None:
        scalars, row = (
            dict(zip(self.scalar_names, inputs, strict=False)),
            list(inputs[len(self.scalar_names) :]),
        )
        position = row.pop() if self.spec.storage.stochastic else None
        buffer = row.pop() if self.copies else None
        shared = update_row(self.spec, scalars, row, position)
        if buffer is not None:
            buffer.copy_(row[0].to(buffer.dtype))
        return shared or None

    def __str__(self) -> str:
        rule = self.spec.rule
        values = [(f.name, getattr(rule, f.name), f.default) for f in dataclasses.fields(rule)]
        values = [
            entry for entry in values if not (rule.name == "AdamW" and entry[0] == "decoupled_weight_decay")
        ]
        values = [(name, on, usual) for name, on, usual in values if type(usual) is not int]
        flags = [(name, on, usual) for name, on, usual in values if isinstance(on, int) and on in (0, 1)]
        choices = [name if on else f"no {name}" for name, on, usual in flags if bool(on) != (usual is True)]
        scaling = [name for name in self.scalar_names if name in ("grad_factor", "skip")]
        scaling += ["16-bit copy"] * self.copies
        return f"{rule.name}({', '.join(filter(None, [*choices, *scaling, str(self.spec.storage)]))})"


@functools.cache
def needs_whole_tensors(spec: StateSpec) -> bool:
    """Whether the update reduces across a tensor's shards.

    Scaled state does not: each shard has its scale.
    """
    return not is_elementwise(spec.rule) or NORMS[0] in spec.storage.tracked


@functools.cache
def kernel_key(
    spec: StateSpec,
    shared_scalars: tuple[str, ...],
    dtypes: tuple[torch.dtype, ...],
) -> KernelKey:
    """The key of a step's kernel. Its scalars are the group's and then the row's."""
    storage, names = spec.storage, (*shared_scalars, *spec.row_scalars)
    special = {"skip": 0.0, "steps_taken": 7.0, "seed": 3.0}
    formats = storage.operand_formats
    small = [(index, fmt.shape_for) for index, fmt in enumerate(formats, 2) if fmt.shape]
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    stand_in: Any = (
        any_vector if is_elementwise(spec.rule) else functools.partial(stand_in_for, spec.rule, dtype)
    )
    return KernelKey(
        RuleFormula(spec, names),
        len(names),
        dtypes,
        writes=(0, *range(2, len(dtypes))),
        positioned=storage.stochastic,
        examples={index: special[name] for index, name in enumerate(names) if name in special},
        blocked=tuple(range(2 + len(formats), 2 + len(storage.tensor_keys))),
        stand_in=stand_in if storage.scaled or needs_whole_tensors(spec) else None,
        small=tuple(small),
    )


@functools.cache
def copying_key(key: KernelKey, dtype: torch.dtype) -> KernelKey:
    """The key of an element-wise update that also writes the new weight into a buffer of this dtype."""
    formula = dataclasses.replace(key.formula, copies=True)  # type: ignore[type-var]
    operands: dict[str, Any] = {"dtypes": (*key.dtypes, dtype), "writes": (*key.writes, len(key.dtypes))}
    return dataclasses.replace(key, formula=formula, **operands)


@dataclasses.dataclass(frozen=True)
class AdvanceFormula:
    """The next values of the spec's `number_keys`."""

    spec: StateSpec
    scalar_names: tuple[str, ...]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Stages have sizes after these scalars.
        rule, scalars = self.spec.rule, dict(zip(self.scalar_names, inputs, strict=False))
        new = {"steps_taken": scalars["steps_taken"] + 1} if self.spec.counted else {}
        if rule.number_keys:
            new.update(zip(rule.number_keys, call_rule(rule, "advance", scalars), strict=True))
        return tuple([unless_skipped(scalars.get("skip"), scalars[name], new[name]) for name in new])


@functools.cache
def advance_of(key: KernelKey, dtypes: tuple[torch.dtype, ...]) -> Advance:
    """How a kernel advances its spec's `number_keys`, which have these dtypes."""
    formula = key.formula
    assert isinstance(formula, RuleFormula)
    spec, names = formula.spec, formula.scalar_names
    changed = [names.index("steps_taken" if name == "step" else name) for name in spec.number_keys]
    return Advance(AdvanceFormula(spec, names), tuple(zip(changed, dtypes, strict=True)))

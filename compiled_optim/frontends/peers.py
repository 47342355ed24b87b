"""Finds which parameters and gradients other ranks hold, and refuses a step whose norms would miss them."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from compiled_optim._torch.dynamo import is_being_traced, run_while_tracing
from compiled_optim._torch.sharding import flattened, is_flattened
from compiled_optim.frontends import owners, wrappers
from compiled_optim.frontends.replaced import refuse_replaced
from compiled_optim.rules.lars import LarsRule
from compiled_optim.rules.prodigy import ProdigyRule
from compiled_optim.rules.terms import CautiousRule
from compiled_optim.state.groups import params_of
from compiled_optim.state.shards import FLAT_PARTS, FlatPart, is_sharded
from compiled_optim.state.spec import StateSpec, spec_of
from compiled_optim.state.spread import Cut, Spread, cut_of, reduced
from compiled_optim.state.validate import describe
from compiled_optim.step.begin import Step, begin
from compiled_optim.step.formula import needs_whole_tensors
from compiled_optim.step.purity import is_elementwise, takes_totals
from compiled_optim.step.stand_ins import stand_ins
from compiled_optim.step.stepper import STEPPER, stepper_of

_has_ranks: Callable[[], bool] = dist.is_initialized if dist.is_available() else bool
_FSDP1 = "FullyShardedDataParallel"


def begin_with_peers(optimizer: Any, scaled: bool = False) -> Step:
    """`begin`, once the gradients are there. `scaled` says that a scaler will check them."""
    step = begin(optimizer)
    if not _has_ranks() and step.stepper.norm_group is None:
        return step
    refuse_replaced(optimizer, step.spec.grad)
    ranks = _RankLayout(optimizer, scaled or _needs_norm(optimizer), has_rule=True)
    if ranks.spans_ranks:
        step.spread, zeros = ranks.exchange(step.spec.grad)
        step.stand_ins = zeros if zeros or ranks.reduced else None
    return step


def spread_for_clipping(optimizer: Any) -> Spread | None:
    """The spread for clipping a step that is not ours. Gradients that only other ranks have become zeros."""
    if _is_alone(optimizer):
        return None
    ranks = _RankLayout(optimizer, True, has_rule=False)
    if not ranks.spans_ranks:
        return None
    spread, zeros = ranks.exchange(lambda param: param.grad)
    for param in (param for param in ranks.params if id(param) in zeros):
        param.grad = zeros[id(param)]
    return spread


def spread_for_flag(optimizer: Any) -> Spread | None:
    """The spread for an overflow check, which needs no stand-ins."""
    if _is_alone(optimizer):
        return None
    ranks = _RankLayout(optimizer, True, has_rule=False)
    return ranks.spread([None] * len(ranks.params))


def spread_of_shards(params: list[Tensor]) -> Spread:
    """A spread over only the ranks that hold shards or copies of these parameters."""
    return Spread(params, [None] * len(params), list(map(_cut_of, params)))


def why_no_graph(optimizer: Any, scaled: bool, has_rule: bool = True) -> str | None:
    """Why the step cannot be in a graph, or None. A graph reaches other ranks only through DTensors."""
    if _is_alone(optimizer):
        return None
    return _RankLayout(optimizer, scaled or _needs_norm(optimizer), has_rule).beyond_meshes


def needs_python(optimizer: Any, scaled: bool, has_rule: bool = True) -> bool:
    """Whether `why_no_graph` gives a reason. Dynamo can trace this form."""
    _give_stepper(optimizer)
    stepper = getattr(optimizer, STEPPER)
    needs_norm = scaled or stepper.max_grad_norm is not None or stepper.skip_nonfinite
    return (needs_norm and stepper.norm_group is not None) or _needs_python(optimizer, needs_norm, has_rule)


@run_while_tracing
def _give_stepper(optimizer: Any) -> None:
    stepper_of(optimizer)


@run_while_tracing
def _needs_python(optimizer: Any, needs_norm: bool, has_rule: bool) -> bool:
    if _has_ranks() and needs_norm:
        owners.owner_of(optimizer, searches=True)  # Dynamo may have inlined its frame.
    return why_no_graph(optimizer, needs_norm, has_rule) is not None


def _is_alone(optimizer: Any) -> bool:
    return not _has_ranks() and _named_group(optimizer) is None


def _needs_norm(optimizer: Any) -> bool:
    stepper = getattr(optimizer, STEPPER, None)
    return stepper is not None and (stepper.max_grad_norm is not None or stepper.skip_nonfinite)


def _named_group(optimizer: Any) -> Any:
    named = getattr(getattr(optimizer, STEPPER, None), "norm_group", None)
    if named is None and wrappers.is_zero_redundancy(optimizer):  # It passes its keywords on.
        return _named_group(getattr(optimizer, "optim", None))
    return named


def _cut_of(param: Tensor) -> Cut:
    if is_flattened(param) and (held := flattened(param)) is not None:
        axes = (held.split, True), (held.copied, False)
        return tuple([(group, is_split) for group, is_split in axes if group is not None])
    return cut_of(param)


class _RankLayout:
    """Where an optimizer's parameters are among the ranks. Building it needs no communication."""

    def __init__(self, optimizer: Any, needs_norm: bool, has_rule: bool) -> None:
        self._optimizer, self._needs_norm = optimizer, needs_norm
        self.params = params_of(optimizer)
        self._others: list[Any] = []
        self._flat_parts: dict[int, FlatPart] = {}
        self.beyond_meshes: str | None = None
        # By their places, the parameters whose updates take a norm or the like.
        self.reduced = _with_reductions(optimizer) if has_rule else {}
        self._replicas = spec_of(optimizer).fixed.get("process_group") if has_rule else None
        self.spans_ranks = False
        if has_rule and self.params:
            self._refuse_before_the_first_group()
        if not (needs_norm or self.reduced):
            return
        if (owner := owners.owner_of(optimizer)) is not None:
            self._read_owner(owner)
        if owner is not None or _named_group(optimizer) is not None:
            self._refuse_totals()
        for place in [place for place, param in enumerate(self.params) if is_flattened(param)]:
            self._read_flattened(place)
        if needs_norm and (named := _named_group(optimizer)) is not None:
            self._others.append(named.resolve())
            self.beyond_meshes = "norm_group spans ranks"
        self.spans_ranks = bool(self.beyond_meshes or self._replicas) or any(map(is_sharded, self.params))

    def spread(self, grads: list[Any]) -> Spread | None:
        cuts = list(map(_cut_of, self.params))
        return Spread(self.params, grads, cuts, tuple(self._others)) if self._others or any(cuts) else None

    @torch.no_grad()
    def exchange(self, grad_of: Callable[[Tensor], Any]) -> tuple[Spread | None, dict[int, Tensor]]:
        """Learn which gradients the other ranks have. Their stand-ins are by the parameters' ids."""
        grads = list(map(grad_of, self.params))
        spread = self.spread(grads)
        if is_being_traced():
            return spread, {}
        self._share_flat_parts()
        cuts = [self._exchanged(place, spread) for place in range(len(grads))]
        zeros = stand_ins(self.params, grads, cuts, self.reduced.__contains__)
        for place, grad in zeros.items():
            grads[place] = grad
        return spread, {id(self.params[place]): grad for place, grad in zeros.items()}

    def _exchanged(self, place: int, spread: Spread | None) -> Cut:
        """The ranks with which the step may exchange this parameter's gradient, or values made from it."""
        if place in self._flat_parts:
            return ((self._flat_parts[place].group, True),)
        if is_sharded(self.params[place]):
            return spread.cuts[place] if spread and (self._needs_norm or place in self.reduced) else ()
        return ((self._replicas, False),) if self._replicas and place in self.reduced else ()

    def _refuse_before_the_first_group(self) -> None:
        for number, group in enumerate(owners.groups_to_come(self._optimizer)):
            if needs_whole_tensors(spec_of(self._optimizer).state_spec(group, self.params[0])):
                owner = owners.name_of(owners.owner_of(self._optimizer))
                raise self._not_whole(f"group {number}", f"{owner} gives it flat partitions")

    def _read_owner(self, owner: Any) -> None:
        if wrappers.is_zero_redundancy(owner):
            if self._replicas is not None:
                raise RuntimeError(
                    "process_group needs replicas, but ZeroRedundancyOptimizer shares weights out"
                )
            if self._needs_norm:
                self._others.append(owner.process_group)
                self.beyond_meshes = "ZeroRedundancyOptimizer spreads the gradients over ranks"
            return
        if self._needs_norm and owners.hides_gradients(owner):
            raise RuntimeError(
                f"max_grad_norm and skip_nonfinite need all gradients, but {owners.name_of(owner)} shows a "
                "step only some. Use the framework's own clipping and overflow check"
            )
        for place in (place for place in self.reduced if owners.cuts_tensors(owner, self.params[place])):
            raise self._not_whole(
                self._describe(place), f"{owners.name_of(owner)} gives it flat or partial ones"
            )

    def _refuse_totals(self) -> None:
        for place, spec in self.reduced.items():
            if takes_totals(spec.rule, tuple(self.params[place].shape)):
                raise RuntimeError(
                    f"{spec.rule.name} takes a total over all parameters, but other ranks may step some of "
                    "them. A total spans only DTensors: use fully_shard or DistributedDataParallel"
                )

    def _read_flattened(self, place: int) -> None:
        held, is_reduced = flattened(self.params[place]), place in self.reduced
        if not (is_reduced or self._needs_norm):
            return
        if held is None:
            if is_reduced or _named_group(self._optimizer) is None:
                raise RuntimeError(
                    f"{self._describe(place)} is a shard of {_FSDP1}, whose group cannot be found, as "
                    "after gc.freeze(). Take a step before that, or, for clipping and skips, give norm_group"
                )
            return
        if held.was_cut:
            raise RuntimeError(
                f"{self._describe(place)}: norms cannot span {_FSDP1} on tensor parallelism. Use fully_shard"
            )
        if is_reduced and held.original is None:
            raise self._not_whole(
                self._describe(place), f"{_FSDP1} joins them into one. Pass it use_orig_params=True"
            )
        if held.split is None:
            return
        self.beyond_meshes = f"{_FSDP1} spreads the gradients over ranks"
        if is_reduced and held.original is not None:
            if not _ignores_shape(self.reduced[place]):
                raise self._not_whole(self._describe(place), f"{_FSDP1} flattens them. Use fully_shard")
            self._flat_parts[place] = FlatPart(*held.original, held.split, place)

    def _share_flat_parts(self) -> None:
        """Register new flat parts for the stages, after checking that all ranks list the same parameters."""
        parts = self._flat_parts
        if all(FLAT_PARTS.get(self.params[place]) == part for place, part in parts.items()):
            return
        for group in dict.fromkeys(part.group for part in parts.values()):
            listed = [(part.name, part.size) for part in parts.values() if part.group is group]
            mark = zlib.crc32(repr(listed).encode()) >> 1
            largest = reduced(torch.tensor([mark, -mark], dtype=torch.int32), "max", [group])
            if largest.sum().item():
                raise RuntimeError(
                    f"Under {_FSDP1}, per-tensor norms need every rank to give the optimizer the same "
                    "parameters in the same order, empty ones included"
                )
        for place, part in parts.items():
            FLAT_PARTS[self.params[place]] = part

    def _describe(self, place: int) -> str:
        return describe(self._optimizer.param_groups, self.params[place])

    def _not_whole(self, where: str, cause: str) -> RuntimeError:
        name = type(self._optimizer).__name__
        return RuntimeError(
            f"{where}: with these options, {name} takes norms or means of whole weights, but {cause}"
        )


def _with_reductions(optimizer: Any) -> dict[int, StateSpec]:
    spec, found, first = spec_of(optimizer), {}, 0
    for group in optimizer.param_groups:
        # Whether a rule reduces is a choice of the group's, unless the rule asks each parameter.
        params, asks = group["params"], spec.rule_type._asks_params
        state_specs = [spec.state_spec(group, param) for param in (params if asks else params[:1])]
        if any(map(needs_whole_tensors, state_specs)):
            pairs = enumerate(state_specs if asks else state_specs * len(params), first)
            found.update(
                {place: chosen for place, chosen in pairs if not asks or needs_whole_tensors(chosen)}
            )
        first += len(params)
    return found


def _ignores_shape(spec: StateSpec) -> bool:
    """Whether flattening a weight leaves its update the same. False for a user's rule with reductions."""
    return is_elementwise(spec.rule) or (
        isinstance(spec.rule, CautiousRule | LarsRule | ProdigyRule)
        and type(spec.rule).__module__.startswith("compiled_optim.")
        and not spec.rule.state_shapes
    )

"""What an optimizer keeps between steps: its settings and its caches."""

from typing import Any

from compiled_optim._torch.dynamo import is_being_traced
from compiled_optim._torch.optimizer import named_range
from compiled_optim._torch.optimizer_variable import patch_optimizer_tracing
from compiled_optim.state.bookkeeping import Bookkeeping
from compiled_optim.state.early_averages import EarlyAverages
from compiled_optim.state.early_state import EarlyState
from compiled_optim.state.named_group import NamedGroup
from compiled_optim.state.shards import is_sharded
from compiled_optim.step.emit import check_all, emit
from compiled_optim.step.execute import Executor, StalePlan
from compiled_optim.step.folding import Folded
from compiled_optim.step.formula import needs_whole_tensors
from compiled_optim.step.native_scan import NativeScan
from compiled_optim.step.plan import Plan
from compiled_optim.step.prepare import Planner
from compiled_optim.step.scaling import GradScaling, norm_buffer, skip_counter
from compiled_optim.step.selection import GroupSlice
from compiled_optim.step.stage_parts import spans_params

# The only attribute of ours on an optimizer.
STEPPER = "_compiled_optim_stepper"
# A `max_grad_norm` and a `skip_nonfinite`.
NormOptions = tuple[float | None, bool]
NO_NORM_OPTIONS: NormOptions = (None, False)


class Stepper:
    """An optimizer's settings and caches. Between steps it holds no parameter and no optimizer."""

    def __init__(self, norm_options: NormOptions = NO_NORM_OPTIONS) -> None:
        patch_optimizer_tracing()
        self.constructor_norm_options = norm_options
        # The options in force. `compile_step` may change them.
        self.max_grad_norm, self.skip_nonfinite = norm_options
        # The ranks that hold the rest of the model, if the user has named them.
        self.norm_group: NamedGroup | None = None
        # The arguments that `compile_step` was last given, and the executor that it made for them.
        self.settings: dict[str, Any] = {}
        self.compiled: Executor | None = None
        # `compiled` again if the optimizer takes our step. None if Dynamo traces the optimizer's step.
        self.chosen: Executor | None = None
        # All other executors, by their settings.
        self.executors: dict[Any, Executor] = {}
        # Set while `step_in_backward` serves this optimizer.
        self.steps_in_backward = False
        # The bookkeeping of a step that began in the backward pass, until `step` ends it.
        self.unfinished: Bookkeeping | None = None
        # Set around one step, by `step_and_copy` or for an offloading engine.
        self.folded: Folded | None = None
        # Set inside `ema_weights`, whose end would undo a step.
        self.has_ema_weights = False
        # While a schedule-free optimizer is in eval mode, the training value of each weight, by its id.
        self.training_weights: dict[int, Any] = {}
        # What `explain` reports on: an executor, or the number of a trace that ran without one.
        self.last: Executor | int | None = None
        # Keeps alive what compiled graphs refer to by number.
        self.traces: list[Any] = []
        self.early_averages, self.early_state = EarlyAverages(), EarlyState()
        # For our classes: the norm options that no group came with. A step refuses a group that gains one.
        self.absent_norm_options: tuple[str, ...] = ()
        self.planner, self.scan = Planner(), NativeScan()

    def executor(self, optimizer: Any) -> Executor:
        """The executor for a plain call to `step`."""
        if self.chosen is not None:
            return self.chosen
        fused = optimizer.defaults.get("fused") or any(group.get("fused") for group in optimizer.param_groups)
        target = "auto" if fused else "eager"
        return self.executors.get(target) or self.executors.setdefault(target, Executor(target))

    def make_buffers(self, optimizer: Any) -> None:
        """Give the optimizer the `grad_norm` and `skipped_steps` that clipping and skipping need."""
        if self.max_grad_norm is not None:
            norm_buffer(optimizer)
        if self.skip_nonfinite:
            skip_counter(optimizer)

    def update(
        self, slices: list[GroupSlice], scaling: GradScaling, executor: Executor, closing: Plan | None = None
    ) -> None:
        """Check and update some parameters of a step that has begun. `closing` is committed with them."""
        self.last = executor
        if is_being_traced():
            check_all(slices)
            if any(needs_whole_tensors(part.spec) and any(map(is_sharded, part.params)) for part in slices):
                raise NotImplementedError("A rule with reductions cannot be traced by make_fx on DTensors")
            for part in slices:
                emit(part, scaling)
            return None if closing is None else closing.commit()
        with named_range("check"):
            plan = self.planner.prepare(slices, scaling, executor.target_for)
        if self.steps_in_backward:
            for bucket in (bucket for bucket in plan.buckets if spans_params(bucket.key, bucket.shapes)):
                raise ValueError(
                    f"step_in_backward cannot serve {bucket.key}, which needs all gradients first"
                )
        if self.folded is not None:
            self.folded.add_to(plan)
        if closing is not None:
            plan.include(closing)
        try:
            executor.run(plan, slices.copy)
        except StalePlan:
            self.update(slices, scaling, executor, closing)


def stepper_of(optimizer: Any) -> Stepper:
    if (stepper := getattr(optimizer, STEPPER, None)) is None:
        setattr(optimizer, STEPPER, stepper := Stepper())
    return stepper


def steps_in_backward(optimizer: Any) -> bool:
    return getattr(getattr(optimizer, STEPPER, None), "steps_in_backward", False)


def constructor_norm_options(optimizer: Any) -> NormOptions:
    """The `max_grad_norm` and `skip_nonfinite` that one of our constructors was given."""
    return stepper_of(optimizer).constructor_norm_options if hasattr(optimizer, STEPPER) else NO_NORM_OPTIONS

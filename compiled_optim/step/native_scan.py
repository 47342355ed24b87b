"""A faster way to the `Plan` of an ordinary step: all checks in one native pass.

In Python the checks cost about 3 microseconds per tensor, which is more than updating a small one.
"""

import collections
import ctypes
import functools
import os
from array import array
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from compiled_optim._torch.dtensor import is_sharded, local, shard_of, spread_of
from compiled_optim._torch.tensors import impl_offset, version_of
from compiled_optim.ir.kernel import KernelKey, Scalar
from compiled_optim.ir.layout import PLAIN
from compiled_optim.ir.ops import FLOATS
from compiled_optim.ir.stages import Shape
from compiled_optim.ir.whole_ops import BLOCK
from compiled_optim.passes.kernel.split_stages import split_stages
from compiled_optim.state.bookkeeping import Bookkeeping
from compiled_optim.state.empty_master import holds_master
from compiled_optim.state.groups import params_of
from compiled_optim.state.scalars import ScalarState, as_scalar, as_scalars, cell_type, host_value
from compiled_optim.state.shards import FLAT_PARTS
from compiled_optim.state.spec import OptimizerSpec, StateSpec
from compiled_optim.step.execute import Executor
from compiled_optim.step.formula import advance_of, kernel_key, needs_whole_tensors
from compiled_optim.step.plan import Plan, next_numbers
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.stage_parts import is_one_launch, needs_row_major
from compiled_optim.step.steady import SteadyRun, SteadyStep, scalar_sets
from compiled_optim.storage.formats import FP8, SHAPES
from compiled_optim.targets.base import Bucket, TargetError, is_disabled
from compiled_optim.targets.cpu.build import load_library
from compiled_optim.targets.device_graphs import is_recording

# Above this many elements per tensor, checks in Python are under 2% of a CPU step, which needs no scan.
_LARGE = 1 << 18
_DICTS = (dict, collections.defaultdict)
_CPU = torch.device("cpu")
_DTYPES = (*FLOATS, torch.int16, torch.int8, FP8)
_constants: list[Any] = [None, "grad", dict, torch.Tensor, torch.nn.Parameter, spread_of, shard_of]


class _Shape(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("alike", "blocked", "numbers", "in_kernel", "counted")),
        *((name, ctypes.c_int64) for name in ("lists_shapes", "smaller")),
        ("sharded", ctypes.py_object),
    )


class _Run(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("group", "device", "dtypes", "rows")),
        ("numbers", ctypes.c_double * 4),
        *((name, ctypes.c_void_p) for name in ("sizes", "ends", "indices", "addresses", "shapes")),
        ("shape_numbers", ctypes.c_int64),
    )

    def dtypes_of(self, columns: int) -> tuple[torch.dtype, ...]:
        return tuple([_DTYPES[self.dtypes >> 3 * column & 7] for column in range(columns)])


_Runs = ctypes.POINTER(_Run)


class _Form:
    """What the scan needs to know about a `StateSpec`.

    It is worked out once. After a backward pass no code is in cache, and each call costs microseconds.
    """

    def __init__(self, spec: StateSpec) -> None:
        storage = spec.storage
        self.spec, self.keys, self.is_whole = spec, list(spec.keys), needs_whole_tensors(spec)
        self.has_master, self.has_stages = storage.master is not None, self.is_whole or bool(storage.scaled)
        self.sizes = len(storage.operand_formats), len(storage.blocked), len(spec.number_keys)
        shapes = {index: fmt.shape for index, fmt in enumerate(storage.operand_formats, 2) if fmt.shape}
        self.has_other_shapes = any(shape not in SHAPES for shape in shapes.values())
        self.smaller = sum(SHAPES.index(shape) + 1 << 2 * i for i, shape in shapes.items() if shape in SHAPES)
        rule = spec.rule
        self.may_be_steady = not (self.has_stages or rule.number_keys or rule.group_keys or rule._asks_params)
        # The weight, the gradient and the state that is not one number.
        self.width = 2 + len(storage.tensor_keys)
        # By a run's `dtypes` and the names of its scalars: its kernel, and the dtypes of its columns.
        self.kernels: dict[tuple[Any, ...], tuple[KernelKey, tuple[torch.dtype, ...]]] = {}

    def kernel(self, run: _Run, names: tuple[str, ...]) -> tuple[KernelKey, tuple[torch.dtype, ...]]:
        if (known := self.kernels.get((run.dtypes, names))) is None:
            dtypes = run.dtypes_of(2 + len(self.keys))
            key = kernel_key(self.spec, names, dtypes[: self.width])
            known = self.kernels[run.dtypes, names] = key, dtypes
        return known


def loading() -> "Future[ctypes.CDLL | str]":
    """The library, or why there is none. It is built on another core while the first kernel is traced."""
    return _loading_in(os.getpid())  # A forked child lacks the thread that would finish its parent's build.


@functools.cache
def _loading_in(process: int) -> "Future[ctypes.CDLL | str]":
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_load)
    pool.shutdown(wait=False)
    return future


def _load() -> ctypes.CDLL | str:
    sample = torch.empty(1, device="cpu")  # On a new thread, so none of the caller's modes apply.
    if (offset := impl_offset(sample)) is None:
        return "this torch lays its tensors out in an unknown way"
    # A conda build keeps its libraries and headers outside the package, and links only the libraries.
    home = (Path(torch.__file__).parent / "lib" / "libc10.so").resolve().parents[1]
    flags = (
        *("-std=c++20", "-O2", f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10"),
        *(f"-DOBJECT_HEADER={object.__basicsize__}", f"-DIMPL_OFFSET={offset}", f"-DBLOCK={BLOCK}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    )
    source = resources.files(__package__).joinpath("native_scan.cpp").read_text(encoding="utf-8")
    try:
        # The version is there for the cache's key.
        library = load_library(
            f"// {torch.__version__} {torch.version.git_version}\n{source}", flags, ctypes.PyDLL
        )
    except TargetError as error:
        return str(error)
    library.scan.argtypes = (*[ctypes.py_object] * 4, ctypes.c_void_p, ctypes.c_void_p)
    library.fill.argtypes = (_Runs, ctypes.c_int64, ctypes.c_double)
    library.gather.argtypes = (_Runs, ctypes.py_object)
    library.scan.restype = ctypes.c_int64
    _constants.append(sample)
    library.initialise(ctypes.py_object(_constants))
    return library if _passes_trial(library) else "the native checks misread this torch's tensors"


def _samples(*devices: torch.device) -> list[Any]:
    """A plain tensor on each device, for the scan to compare others with."""
    with torch.inference_mode(False):
        return [_constants[-1] if device == _CPU else torch.empty(0, device=device) for device in devices]


def _passes_trial(library: ctypes.CDLL) -> bool:
    """Scan and commit a step whose answers are known. A weight with gaps must then be declined."""
    memory, count = torch.zeros(8, dtype=torch.float64), torch.tensor(7.0, dtype=torch.float32)
    weight, average = memory[2:5], torch.zeros(3, dtype=torch.bfloat16)
    weight.grad, runs = torch.zeros_like(weight), _Runs()
    arguments = (
        [[weight]],
        [["average", "step"]],
        {weight: {"average": average, "step": count}},
        _samples(_CPU),
        ctypes.byref(_Shape(alike=1, numbers=1, counted=1)),
    )
    row = weight, weight.grad, average
    versions = list(map(version_of, row))
    try:
        if library.scan(*arguments, ctypes.byref(runs)) != 1:
            return False
        run = runs[0]
        found = run.rows, run.numbers[0], *_table("q", run.sizes, 1), *_table("Q", run.addresses, len(row))
        dtypes = list(run.dtypes_of(len(row)))
        if found != (1, 7, 3, *(t.data_ptr() for t in row)) or dtypes != [t.dtype for t in row]:
            return False
        library.commit(True)
        writes = [version_of(tensor) - before for tensor, before in zip(row, versions, strict=True)]
        weight.data = memory[:6:2]
        return count.item() == 8 and writes == [1, 0, 1] and library.scan(*arguments, ctypes.byref(runs)) < 0
    finally:
        library.release()


class _Needs(NamedTuple):
    """What an executor's devices and their targets need from the scan."""

    samples: list[Any]
    all_advance_scalars: bool
    any_queues_launches: bool
    any_needs_tensors: bool


class NativeScan:
    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        self._is_loading = False
        self._sharded: type | None = None
        self._considered: set[Executor] = set()
        # By the identity of a spec, which is much quicker to hash than its value.
        self._forms: dict[int, _Form] = {}
        self._needs: dict[tuple[Any, ...], _Needs] = {}
        # The last step's executor, and its buckets' kernels and sizes. If those repeat, the buckets are
        # reused.
        self._executor: Executor | None = None
        self._outline: list[Any] = []
        self._steady: SteadyStep | None = None

    def prepare(
        self,
        optimizer: Any,
        spec: OptimizerSpec,
        bookkeeping: Bookkeeping,
        scaling: GradScaling,
        executor: Executor,
    ) -> Plan | None:
        """The step's plan, or None if anything is unusual. Either way, `release` must follow."""
        if self._library is None and executor in self._considered and not self._is_loading:
            return None
        if is_disabled() or (self._library is None and not self._load(optimizer, executor)):
            return None
        if not executor.addressable or spec.grad_name != "grad":
            return None
        if type(optimizer.state) not in _DICTS or is_recording():
            return None
        steady = self._steady if executor is self._executor else None
        if steady is not None and (plan := steady.plan(optimizer, spec, bookkeeping, scaling)):
            return plan
        self._steady = None
        return self._prepare_anew(optimizer, spec, bookkeeping, scaling, executor)

    def _prepare_anew(
        self,
        optimizer: Any,
        spec: OptimizerSpec,
        bookkeeping: Bookkeeping,
        scaling: GradScaling,
        executor: Executor,
    ) -> Plan | None:
        devices = tuple(executor.addressable)
        needs = self._needs.get((executor, devices)) or self._learn(executor, devices)
        samples, advances, is_queued, needs_tensors = needs
        groups: list[tuple[Any, dict[str, Any], _Form]] = []
        lists = list(_alike(optimizer.param_groups, spec))
        params, keys, shapes = [], [], (_Shape * len(lists))()
        for group, options, listed, _ in lists:
            first = listed[0]
            state_spec = spec.state_spec_from(options, first.dtype)
            if (form := self._forms.get(id(state_spec))) is None:
                form = self._forms[id(state_spec)] = _Form(state_spec)
            has_stale_master = not form.has_master and holds_master(optimizer.state.get(first, {}), first)
            # All scalar state is on the host, or all is on the device. There the kernel advances it, or,
            # for a target that takes tensors, the plan advances a count that is the only such state.
            can_advance = advances or (needs_tensors and state_spec.number_keys == ("step",))
            on_device = can_advance and bool(state_spec.number_keys) and state_spec.counts_on_device(options)
            if has_stale_master or form.has_other_shapes or (needs_tensors and form.has_stages):
                return None
            if form.is_whole and options.get("process_group") is not None:
                return None
            if form.is_whole and FLAT_PARTS and any(param in FLAT_PARTS for param in listed):
                return None
            counted, sharded = state_spec.counted and not on_device, None if form.is_whole else self._sharded
            shapes[len(groups)] = _Shape(
                *form.sizes, on_device, counted, form.has_stages or needs_tensors, form.smaller, sharded
            )
            groups.append((group, options, form))
            params.append(listed)
            keys.append(form.keys)
        library: Any = self._library
        runs = _Runs()
        count = library.scan(params, keys, optimizer.state, samples, shapes, ctypes.byref(runs))
        if count < 0:
            return None
        numbers = {run.group for run in runs[:count]}
        # Several runs for one group order their rows differently from Python, and would need another graph.
        if needs_tensors and len(numbers) < count:
            return None

        plan, fills, names = Plan(scaling, is_scanned=True), [], []
        for run in runs[:count]:
            (group, options, form), shape, device = groups[run.group], shapes[run.group], devices[run.device]
            state_spec, width = form.spec, form.width
            scalars = as_scalars({**state_spec.scalars(options), **scaling.scalars})
            names.append(tuple(scalars))
            key, dtypes = form.kernel(run, names[-1])
            is_mixed = dtypes[0] != params[run.group][0].dtype
            if is_mixed and state_spec != spec.state_spec_from(options, dtypes[0]):
                return None
            # A kernel that has run before also shows that the state needs no conversion.
            if key not in executor.addressable[device]:
                return None
            taken = bookkeeping.steps_taken(group)
            taken = run.numbers[0] if taken is None else as_scalar("step", taken)
            rule_numbers = [0.0] * (len(state_spec.number_keys) - state_spec.counted)
            if rule_numbers and not shape.in_kernel:
                rule_numbers = run.numbers[1 : 1 + len(rule_numbers)]
                if (new := _next_on_host(state_spec, scalars, taken, rule_numbers)) is None:
                    return None
                fills += [(run, column, value) for column, value in enumerate(new, width)]
            bucket = _bucket_of(
                run, key, device, (*scalars.values(), taken, *rule_numbers), lists[run.group][3]
            )
            if needs_tensors:
                bucket.columns = [[] for _ in range(width + shape.in_kernel)]
                library.gather(run, bucket.columns)
                bucket.shape_table = ctypes.string_at(run.shapes, 8 * run.shape_numbers)
                if shape.in_kernel:
                    plan.counts.append(_take_counts(bucket).count_step)
            if form.has_stages:
                table = ctypes.string_at(run.shapes, 8 * run.shape_numbers)
                if (found := _shapes_of(key, table, bool(shape.in_kernel))) is None:
                    return None
                bucket.shapes += found
            if shape.in_kernel and not needs_tensors:
                bucket.advance = advance_of(key, dtypes[width:])
                bucket.cells = _table("Q", run.addresses + 8 * run.rows * width, run.rows * shape.numbers)
            if state_spec.rule.group_keys:
                plan.add_group_state(spec.holders(optimizer, group), state_spec.rule, bucket, 0)
            plan.buckets.append(bucket)

        def commit(skip: torch.Tensor | None) -> None:
            library.commit(skip is None or not any(shape.counted for shape in shapes) or not host_value(skip))
            for arguments in fills:
                library.fill(*arguments)

        plan.counts.append(commit)
        if count > 1 and (is_queued or needs_tensors) and not plan.group_state:
            plan.buckets = _by_kernel(plan.buckets)
        if count and not any(needs[1:]) and all(form.may_be_steady for *_, form in groups):
            outline = [(bucket.key, bucket.sizes) for bucket in plan.buckets]
            # The options of a group without a run would go unchecked.
            if outline == self._outline and len(numbers) == len(groups):
                found = (_Run * count)(*runs[:count])
                steady_runs = [
                    SteadyRun(
                        b, run.group, groups[run.group][2].spec, run.dtypes_of(1)[0], run_names, _places(run)
                    )
                    for b, run, run_names in zip(plan.buckets, found, names, strict=True)
                ]
                self._steady = SteadyStep(library.rescan, (keys, samples, shapes), found, steady_runs, commit)
            self._executor, self._outline = executor, outline
        return plan

    def release(self) -> None:
        """Let go of the tensors that the last scan saw."""
        if self._library is not None:
            self._library.release()

    def _learn(self, executor: Executor, devices: tuple[torch.device, ...]) -> _Needs:
        targets = list(map(executor.target_for, devices))
        needs = self._needs[executor, devices] = _Needs(
            _samples(*devices),
            all(target.advances_scalars for target in targets),
            any(target.queues_launches for target in targets),
            not all(target.takes_addresses for target in targets),
        )
        return needs

    def _load(self, optimizer: Any, executor: Executor) -> bool:
        """Whether the library is ready.

        The first call starts its build, if it would help. Python checks until then.
        """
        if executor not in self._considered:
            self._considered.add(executor)
            params = params_of(optimizer)
            self._sharded = next(map(type, filter(is_sharded, params)), None)
            params = list(map(local, params))
            targets = list(map(executor.target_for, {param.device for param in params}))
            fit = all(type(p) in PLAIN for p in params) and all(target.is_scanned for target in targets)
            is_queued = any(target.queues_launches or target.joins_graphs for target in targets)
            if fit and (is_queued or sum(p.numel() for p in params) < _LARGE * len(params)):
                self._is_loading = bool(loading())
        elif self._is_loading and executor.addressable and loading().done():
            if isinstance(result := loading().result(), str):
                executor.note(f"compiled, but tensors are checked more slowly in Python: {result}")
            else:
                self._library = result
            self._is_loading = False
        return self._library is not None


class ScanResult(NamedTuple):
    # Everything that the scan found, except the gradients' addresses.
    outline: list[Any]
    # For each row: its parameter's place in the optimizer, and its gradient's address.
    places: "array[float]"
    grad_addresses: "array[int]"


class AddressScan:
    """Finds where the tensors of a capturable optimizer lie, with the checks of an ordinary step."""

    def __init__(self, library: Any, forms: list[_Form | None], device: torch.device) -> None:
        self._library, self._samples = library, _samples(device)
        self._keys = [form.keys if form else [] for form in forms]
        shapes = [
            _Shape(*form.sizes, 1, 0, form.has_stages, form.smaller) if form else _Shape() for form in forms
        ]
        self._shapes = (_Shape * len(forms))(*shapes)

    @classmethod
    def if_built(cls, specs: list[StateSpec | None], device: torch.device) -> "AddressScan | None":
        """`specs` has one for each group, or None for a group without gradients."""
        forms = [None if spec is None else _Form(spec) for spec in specs]
        if not loading().done() or isinstance(library := loading().result(), str):
            return None
        return None if any(form and form.has_other_shapes for form in forms) else cls(library, forms, device)

    def look(self, optimizer: Any, spec: OptimizerSpec) -> ScanResult | None:
        """None if anything is unusual. Either way, `release` must follow."""
        params, state, runs = (
            [list(group["params"]) for group in optimizer.param_groups],
            optimizer.state,
            _Runs(),
        )
        if len(params) != len(self._keys) or spec.grad_name != "grad" or type(state) not in _DICTS:
            return None
        count = self._library.scan(params, self._keys, state, self._samples, self._shapes, ctypes.byref(runs))
        if count < 0:
            return None
        seen = ScanResult([list(map(id, listed)) for listed in params], array("d"), array("Q"))
        for run in runs[:count]:
            rows, others = run.rows, len(self._keys[run.group])
            seen.places.extend(_places(run))
            seen.grad_addresses.extend(_table("Q", run.addresses + 8 * rows, rows))
            tables = (run.sizes, rows), (run.indices, rows), (run.shapes, run.shape_numbers)
            columns = (run.addresses, rows), (run.addresses + 16 * rows, others * rows)
            found = [ctypes.string_at(start, 8 * size) for start, size in (*tables, *columns) if size]
            seen.outline.append((run.group, run.dtypes, found))
        return seen

    def mark_written(self) -> None:
        """Tell autograd that the weights and state of the last look have changed."""
        self._library.commit(False)

    def release(self) -> None:
        self._library.release()


def _alike(
    groups: list[Any], spec: OptimizerSpec
) -> Iterator[tuple[Any, Any, list[Any], dict[float, float]]]:
    """Yields (group, options, parameters, moved) for each set of a group's parameters with equal choices.

    Splitting a group reorders its parameters. `moved` maps each one's position in that new order to its
    position in the optimizer.
    """
    first = 0
    for group in groups:
        options, params = spec.options(group), list(group["params"])
        if params and not spec.rule_type._asks_params:
            yield group, options, params, {}
        elif params:
            places: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
            for place, choices in enumerate(map(spec.rule_type.param_choices, params)):
                places[tuple(choices.items())].append(place)
            moved = (
                {float(new): float(first + old) for new, old in enumerate(chain(*places.values()), first)}
                if len(places) > 1
                else {}
            )
            for chosen, alike in places.items():
                yield group, {**options, **dict(chosen)}, [params[place] for place in alike], moved
        first += len(params)


@functools.lru_cache(256)
def _shapes_of(key: KernelKey, table: bytes, in_kernel: bool) -> tuple[Shape, ...] | None:
    """Decode a run's shapes.

    None if any needs a copy, its tensors or counts on the host, which a scan lacks.
    """
    numbers, shapes = iter(array("q", table)), []
    for rank in numbers:
        is_contiguous, shape = next(numbers), tuple(islice(numbers, rank))
        if split_stages(key, shape).state or (in_kernel and not is_one_launch(key, shape)):
            return None
        if not is_contiguous and needs_row_major(key, shape):
            return None
        shapes.append(shape)
    return tuple(shapes)


def _bucket_of(
    run: _Run, key: KernelKey, device: torch.device, values: tuple[Scalar, ...], moved: dict[float, float]
) -> Bucket:
    rows, places, set_of_row = run.rows, None, array("i", bytes(4 * run.rows))
    if key.positioned:
        places = list(map(moved.__getitem__, _places(run))) if moved else _places(run)
        set_of_row = array("i", range(rows))
    bucket = Bucket(key, device, [], _table("q", run.sizes, rows), scalar_sets(values, places), set_of_row)
    bucket.ends = _table("q", run.ends, rows)
    bucket.addresses = _table("Q", run.addresses, rows * len(key.dtypes))
    return bucket


def _take_counts(bucket: Bucket) -> ScalarState:
    """Move the bucket's last column, which has each row's step count, into its sets of scalars."""
    tensors = bucket.columns.pop()
    counts = ScalarState(tensors, {cell_type(tensors[0])})
    place = len(bucket.scalar_sets[0]) - 1 - bucket.key.positioned
    shared, seeds = bucket.scalar_sets[0][:place], [values[place + 1 :] for values in bucket.scalar_sets]
    rows = [(count, *seeds[index]) for count, index in zip(counts.values, bucket.set_of_row, strict=True)]
    bucket.scalar_sets, bucket.set_of_row = [], array("i")
    bucket.add_scalars(rows, shared)
    return counts


def _places(run: _Run) -> "array[float]":
    return _table("d", run.indices, run.rows)


def _next_on_host(
    spec: StateSpec, scalars: dict[str, Scalar], taken: Scalar, numbers: list[float]
) -> list[float] | None:
    """The rule's next scalar state. None if a value that it may need is on a device."""
    if any(isinstance(value, torch.Tensor) for value in (*scalars.values(), taken)):
        return None
    old = dict(zip(spec.rule.number_keys, numbers, strict=True))
    return [new.item() for new in next_numbers(spec.rule, {**scalars, "steps_taken": taken, **old}, _CPU)]


def _by_kernel(runs: list[Bucket]) -> list[Bucket]:
    """Join the runs that one launch can serve."""
    alike: dict[tuple[Any, ...], list[Bucket]] = {}
    for run in runs:
        alike.setdefault((run.key, run.device, run.advance), []).append(run)
    return list(map(Bucket.joined, alike.values()))


def _table(code: str, address: int, count: int) -> "array[Any]":
    return array(code, ctypes.string_at(address, 8 * count))

"""Split an update that is not element-wise into stages, which serve tensors of all shapes.

    u = f(p, g); p -= u * (norm(p) / norm(u))
        stage 0:  sum(p * p), sum(u * u)      stage 1:  r = sqrt(.) / sqrt(.), once;  p -= f(p, g) * r

An operand is written only by the last stage that reads it, so each stage recomputes what it needs. Work on
rows or columns is a stage over those. An op that is neither element-wise nor a sum or a maximum, such as a
matrix product, is left to torch. Such an update is split for each shape.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from compiled_optim._torch.tracing import FakeTensorMode, isolated
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.stages import Extent, Result, Shape, Value
from compiled_optim.ir.whole_ops import block_count, element_count, kept_whole, sum_over_params
from compiled_optim.passes.analysis.extents import MAX, SUM, ExtentAnalysis, is_view, reduced_dims
from compiled_optim.passes.analysis.nodes import dtype_of, is_scalar, op_name, value_of
from compiled_optim.passes.build import build_scalar_graph
from compiled_optim.passes.kernel.periodic_work import periodic_conditions, take_branches
from compiled_optim.passes.kernel.plain_reductions import plain_reductions
from compiled_optim.passes.kernel.stage_formula import Op, Place, Stage, StageFormula
from compiled_optim.passes.kernel.staged_update import Between, Decisions, Size, StagedUpdate, Total
from compiled_optim.passes.pipeline import run_passes
from compiled_optim.passes.splice import ancestors, extract, trace

aten = torch.ops.aten
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
_FILLS = {"zeros_like": 0, "ones_like": 1}


def trace_update(key: KernelKey, shape: Shape) -> GraphModule:
    """Trace the whole update of one tensor of this shape. Call it inside `isolated()`."""
    shapes = {index: shape_for(shape) for index, shape_for in key.small}
    shapes.update(dict.fromkeys(key.blocked, (block_count(math.prod(shape)),)))

    def update(*inputs: Tensor) -> list[Tensor]:
        return list(key.formula(*inputs) or ())

    with FakeTensorMode():
        inputs = [torch.empty((), dtype=torch.float64) for _ in range(key.scalar_count)]
        dtypes = enumerate((*key.dtypes, *[torch.int32] * key.positioned))
        inputs += [torch.empty(shapes.get(index, shape), dtype=dtype) for index, dtype in dtypes]
        return trace(update, inputs)


@functools.cache
def split_stages(key: KernelKey, shape: Shape, decisions: Decisions = None) -> StagedUpdate:
    """The stages of a key that `reduces`, for a weight of this shape."""
    assert key.stand_in is not None
    stand_in = key.stand_in(shape)
    is_general = stand_in is not None and not _split(key, stand_in, False, None).needs_torch
    return _split(key, stand_in if is_general else shape, not is_general, decisions)


@functools.cache
def _split(key: KernelKey, shape: Shape, is_real: bool, decisions: Decisions) -> StagedUpdate:
    with isolated(), kept_whole():
        gm = trace_update(key, shape)
        run_passes(gm, (plain_reductions,))
        conditions = periodic_conditions(gm, key.scalar_count)
        if decisions is not None:
            take_branches(gm, key.scalar_count, decisions)
        return _Splitter(key, gm, shape, is_real).split(conditions)


@dataclass
class _Work:
    """What one stage has to return, and each operand that it writes with its new value."""

    results: dict[Result, Node] = field(default_factory=dict)
    writes: list[tuple[Node, Node]] = field(default_factory=list)


class _Splitter:
    def __init__(self, key: KernelKey, gm: GraphModule, shape: Shape, is_real: bool) -> None:
        self.key, self.gm, self.shape = key, gm, shape
        inputs = gm.graph.find_nodes(op="placeholder")
        self.scalar_inputs, tensors = inputs[: key.scalar_count], inputs[key.scalar_count :]
        self.operands, self.position = tensors[: len(key.dtypes)], tensors[len(key.dtypes) :]
        self.writes = self._take_writes()
        self.outputs: list[Node] = list(gm.graph.output_node().args[0])  # type: ignore[arg-type]
        self.totals = gm.graph.find_nodes(op="call_function", target=sum_over_params.op)
        needed = ancestors([*self.writes.values(), *self.outputs, *self.totals])
        self.calls: list[Any] = [n for n in gm.graph.nodes if n in needed and n.op != "placeholder"]
        small, blocked = ([tensors[index] for index in indices] for indices in (dict(key.small), key.blocked))
        whole = [node for node in tensors if node not in small]
        self.analysis = ExtentAnalysis(self.calls, shape, self.scalar_inputs, whole, blocked, small)
        self.extent, self.scalars = self.analysis.extent, self.analysis.scalars
        # How many rounds of stages must have run before a node can.
        self.level = dict.fromkeys(inputs, 0)
        for node in self.calls:
            self.level[node] = max((self._level_for(node, a) for a in node.all_input_nodes), default=0)
            # Keep totals in the rule's order, which is the same for all parameters.
            if node in self.totals[1:]:
                self.level[node] = max(self.level[node], self.level[self.totals[self.totals.index(node) - 1]])
        self.values = [Value(self.extent.get(n, Extent.ELEMENT), value_of(n).dtype) for n in self.operands]
        self.slots: dict[Node, int] = {}
        self.work: dict[tuple[int, Extent], _Work] = defaultdict(_Work)
        self.sizes = {node: self._size(node) for node in self.calls if node.target is element_count.op}
        # Numbers that may have come from the shape are inputs too, so that the code does not depend on them.
        self.constants = {
            node: Size((), node.args[1])
            for node in self.calls
            if is_real and op_name(node) in _ARITHMETIC and type(node.args[1]) in (int, float)
            if not self._is_left_to_torch(node) and value_of(node).is_floating_point()
        }

    def _take_writes(self) -> dict[Node, Node]:
        writes = {}
        write: Any
        for write in self.gm.graph.find_nodes(op="call_function", target=aten.copy_.default):
            target, value = write.args
            is_plain = value.target is aten.copy.default and value.args[0] is target
            writes[target] = value.args[1] if is_plain else value
        return {target: value for target, value in writes.items() if value is not target}

    def _is_left_to_torch(self, node: Node) -> bool:
        return node not in self.extent and node not in self.scalars

    def _is_reduction(self, node: Any) -> bool:
        """Whether a stage has to reduce for this node.

        A reduction over dimensions of size 1 is just a cast.
        """
        is_ours = node.target in (SUM, MAX) and node in self.extent
        return is_ours and self.extent[node] is not self.extent[node.args[0]]

    def _is_stage_input(self, node: Node) -> bool:
        """Whether stages read this node from memory and never recompute it."""
        return self._is_reduction(node) or node.target is sum_over_params.op or self._is_left_to_torch(node)

    def _source(self, node: Any) -> Node:
        while is_view(node) and not self._is_left_to_torch(node):
            node = node.args[0]
        return node

    def _level_for(self, node: Node, argument: Node) -> int:
        if node.target is element_count.op:
            return 0
        waits = self._is_reduction(node)
        if node.target is sum_over_params.op or (self._is_left_to_torch(node) and argument in self.extent):
            waits = not self._is_reduction(self._source(argument))
        return self.level[argument] + waits

    def _size(self, count: Any) -> Size:
        counted, dims = count.args[0], reduced_dims(count)
        if counted in self.extent:
            return Size(tuple([dim for index in dims for dim in self.analysis.axes[counted][index]]), 1)
        return Size((), math.prod(value_of(counted).shape[dim] for dim in dims))

    def _slot(self, node: Node) -> int:
        """The index of the value that holds a node. The first call also tells a stage to write that value."""
        node = self._source(node)
        if node not in self.slots:
            extent = self.extent[node] if node in self.extent else self.analysis.extent_of_given(node)
            is_count = dtype_of(node) == torch.int64 and torch.float64 in self.key.dtypes
            is_wide = is_count or dtype_of(node) in (torch.float64, torch.int32)
            index = self.slots[node] = len(self.values)
            self.values.append(Value(extent, torch.float64 if is_wide else torch.float32))
            if self._is_reduction(node):
                reduced: Any = node.args[0]
                work = self.work[self.level[reduced], self.extent[reduced]]
                work.results[Result("sum" if node.target is SUM else "max", index)] = reduced
            elif not self._is_stage_input(node):
                self.work[self.level[node], extent].results[Result("store", index)] = node
        return self.slots[node]

    def split(self, conditions: GraphModule | None) -> StagedUpdate:
        torch_calls = [node for node in self.calls if self._is_left_to_torch(node)]
        totals = self.totals
        state = {index: node for index, node in enumerate(self.operands) if self._is_left_to_torch(node)}
        finals = [*(self.writes[node] for node in state.values() if node in self.writes), *self.outputs]
        read = _inputs_of(torch_calls) + finals
        for node in (*filter(self._is_reduction, self.calls), *totals, *_inputs_of(totals)):
            self._slot(node)
        torch_inputs = {node: self._slot(node) for node in read if node in self.extent}
        stages = self._stages()
        given = {node: index for node, index in self.slots.items() if self._is_left_to_torch(node)}

        steps: list[Stage | Between | Total] = []
        for level in range(max([*(level for level, _ in stages), *self.level.values()]) + 1):
            steps += [Total(self._slot(n.args[0]), self._slot(n)) for n in totals if self.level[n] == level]
            calls = [node for node in torch_calls if self.level[node] == level]
            gives = {node: index for node, index in given.items() if self.level[node] == level}
            if calls or gives:
                steps.append(self._between(calls, gives, finals))
            steps += [stage for (stage_level, _), stage in sorted(stages.items()) if stage_level == level]
        coefficients = [node for node in dict.fromkeys(read) if node in self.scalars]
        is_wide = any(dtype_of(node) == torch.float64 and not is_scalar(node) for node in self.level)
        dtype = torch.float64 if is_wide or self.outputs else torch.float32
        return StagedUpdate(
            self.key,
            tuple(steps),
            tuple(self.values),
            self.analysis.dims,
            (*self.sizes.values(), *self.constants.values()),
            self._prologue(coefficients, dtype) if coefficients else None,
            coefficients,
            dtype,
            torch_inputs,
            {index: (node, self.writes.get(node)) for index, node in state.items()},
            self.outputs,
            conditions,
        )

    def _stages(self) -> dict[tuple[int, Extent], Stage]:
        """Build all stages. The weight is written after its last read, and small state after larger state."""
        writes = [(target, value) for target, value in self.writes.items() if target in self.extent]
        whole = [pair for pair in writes if self.extent[pair[0]] is Extent.ELEMENT]
        levels = [level for level, extent in self.work if extent is Extent.ELEMENT]
        last = max([*levels, *(self.level[value] for _, value in whole)], default=0)
        end = max([last, *self.level.values()]) + 1
        for target, value in writes:
            extent = self.extent[target]
            level = last if extent is Extent.ELEMENT else end + Extent.COLUMN - extent
            if extent is Extent.ELEMENT and self._is_done_before_totals(target, value):
                level = self.level[value]
            self.work[level, extent].writes.append((target, value))
        stages: dict[tuple[int, Extent], Stage] = {}
        # Last stage first, since building one adds results to the stages before it.
        while waiting := self.work.keys() - stages.keys():
            place = max(waiting)
            stages[place] = self._stage(place[1], self.work[place])
        return stages

    def _is_done_before_totals(self, target: Node, value: Node) -> bool:
        """Whether only totals read this operand later. It is then written early, while it is in cache."""
        if not self.totals or any(
            map(self._is_left_to_torch, self.calls)
        ):  # torch's ops may fail after the write.
            return False
        others = [new for old, new in self.writes.items() if old is not target]
        others += [node for node in self.calls if self.level[node] > self.level[value]]
        sums = list(filter(self._is_reduction, self.calls))
        return self.level[value] < self.level[self.totals[0]] and target not in ancestors(others, stop=sums)

    def _stage(self, domain: Extent, work: _Work) -> Stage:
        roots = [*work.results.values(), *(value for _, value in work.writes)]
        reads = {target: self.operands.index(target) for target, _ in work.writes}
        inside, pending = set[Node](), list(roots)
        while pending:
            if (node := self._source(pending.pop())) in inside or node in reads:
                continue
            extent, is_operand = self.extent.get(node), node in self.operands
            is_number = extent is Extent.TENSOR and dtype_of(node) in (torch.float32, torch.float64)
            if is_operand and (extent is domain or is_number):
                reads[node] = self.operands.index(node)
            elif is_operand or self._is_stage_input(node) or extent not in (None, domain, Extent.TENSOR):
                reads[node] = self._slot(node)
            else:
                inside.add(node)
                pending += () if node in self.sizes else node.all_input_nodes

        ordered = sorted(reads, key=reads.__getitem__)
        numbers = [n for n in ordered if self.values[reads[n]].extent is Extent.TENSOR is not domain]
        operands = [node for node in ordered if node not in numbers]
        position = [node for node in self.position if node in inside]
        scalars = [*self.scalar_inputs, *self.sizes, *((node,) for node in self.constants), *numbers]
        places = {node: index for index, node in enumerate([*scalars, *operands, *position])}
        ops, first = list[Op](), len(places)
        writes = [places[target] for target, _ in work.writes]
        for node in (node for node in ordered if reads[node] >= len(self.operands) or node in numbers):
            # Kernels lack int64, so a count stays the float that it was summed in.
            dtype = self.values[reads[node]].dtype if dtype_of(node) == torch.int64 else dtype_of(node)
            if node in numbers or dtype != self.values[reads[node]].dtype:
                ops.append(Op(Tensor.to, (Place(places[node]), dtype), {}, None, None, False))
                places[node] = first + len(ops) - 1
        for node in (node for node in self.calls if node in inside and node not in self.sizes):
            ops.append(self._op(node, places))
            places[node] = first + len(ops) - 1
        new = tuple(zip(writes, [places[self._source(value)] for _, value in work.writes], strict=True))
        results = tuple(
            [(places[self._source(n)], self.values[r.value].dtype) for r, n in work.results.items()]
        )
        sizes = enumerate([*self.sizes.values(), *self.constants.values()], self.key.scalar_count)
        key = KernelKey(
            StageFormula(repr((ops, new, results)), tuple(ops), new, results),
            len(scalars),
            tuple([self.values[reads[node]].dtype for node in operands]),
            tuple([index - len(scalars) for index in writes]),
            bool(position),
            examples={**self.key.examples, **{index: size.example for index, size in sizes}},
            blocked=tuple([k for k, node in enumerate(operands) if reads[node] in self.key.blocked]),
        )
        indices = (tuple([reads[node] for node in nodes]) for nodes in (numbers, operands))
        return Stage(key, domain, *indices, tuple(work.results))  # type: ignore[call-arg, arg-type]

    def _op(self, node: Any, places: dict[Any, int]) -> Op:
        value, target = value_of(node), node.target
        dtype = value.dtype if value.is_floating_point() else None
        if node.op == "get_attr":
            constant = getattr(self.gm, target)
            return Op(torch.scalar_tensor, (constant.item(),), {"dtype": value.dtype}, None, None, True)
        args, kwargs = map_arg((node.args, node.kwargs), lambda a: Place(places[self._source(a)]))
        if target in (SUM, MAX):
            summed = torch.float32 if value.dtype == torch.int64 else value.dtype
            return Op(Tensor.to, (args[0], summed), {}, None, None, False)
        if op_name(node) in _FILLS:
            target, args = aten.full_like.default, (args[0], _FILLS[str(op_name(node))])
        if node in self.constants:
            target, args = target.overloadpacket, (args[0], Place(places[node,]))
        floats = [value_of(a) for a in node.all_input_nodes if value_of(a).is_floating_point()]
        deciding = [tensor.dtype for tensor in [tensor for tensor in floats if tensor.dim()] or floats]
        # Our custom ops take their operands as stored.
        promotes = len(floats) > 1 and op_name(node) is not None
        common = functools.reduce(torch.promote_types, deciding) if promotes else None
        is_mixed = any(common is not None and tensor.itemsize < common.itemsize for tensor in floats)
        # The formula runs on the tensors' device, and scalars stay where they are.
        kwargs = {
            name: given for name, given in kwargs.items() if name != "device" or not node.all_input_nodes
        }
        is_shared = node in self.scalars
        is_0d = is_scalar(node) and not is_shared
        return Op(target, tuple(args), kwargs, common if is_mixed else None, dtype, is_0d, is_shared)

    def _between(self, calls: list[Node], gives: dict[Node, int], finals: list[Node]) -> Between:
        inputs = [node for node in _inputs_of(calls) if node not in calls]
        outputs = [n for n in calls if n in finals or any(user not in calls for user in n.users)]
        return Between(extract(inputs, calls, tuple(outputs), root=self.gm), inputs, outputs, gives)

    def _prologue(self, coefficients: list[Node], dtype: torch.dtype) -> GraphModule:
        found = ancestors(coefficients, stop=self.sizes)
        inputs = [*self.scalar_inputs, *self.sizes]
        module = extract(inputs, [n for n in self.calls if n in found], coefficients, root=self.gm)
        return build_scalar_graph(
            lambda *scalars: tuple([value.to(dtype) for value in module(*scalars[: len(inputs)])]),
            (torch.float64,) * (len(inputs) + len(self.constants)),
        )


def _inputs_of(nodes: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(argument for node in nodes for argument in node.all_input_nodes))

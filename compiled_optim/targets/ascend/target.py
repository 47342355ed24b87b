"""The `ascend` target: static GE graphs over one tensor, or over `SLOTS` tensors of one size.

A size therefore needs at most two graphs, however deep the model and whichever gradients are missing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from compiled_optim.ir.kernel import Kernel, Row, positions
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.ascend.graph_passes import torchair_backend
from compiled_optim.targets.ascend.kernel import ascend_kernel
from compiled_optim.targets.base import Bucket, Launch, Target, TargetError, flat
from compiled_optim.targets.coefficients import coefficient_table, table_dtype, table_width

SLOTS = 8


class _Signature(NamedTuple):
    kernel: Kernel
    device: torch.device
    shape: torch.Size
    slots: int
    config_id: int
    # A graph keeps the formats of its first call without checking them, and refuses any other stream.
    formats: tuple[int | None, ...]
    stream: int


# The config is kept beside its graphs so that its id is not reused.
_graphs: dict[_Signature, tuple[Callable[..., Any], Any]] = {}


class AscendTarget(Target):
    name = "ascend"
    compares_masters = False  # In a GE graph, that would triple the nodes.
    joins_graphs = True

    def can_be_recorded(self, device: torch.device) -> bool:
        """A GE graph is not known to run inside a capture, which takes only torch_npu's own ops."""
        return device.type != "npu"

    def graph_backend(self) -> Any:
        return torchair_backend(self.compiler_config)

    def prepare(self, bucket: Bucket) -> Launch:
        bridge.load_torchair()
        if torch.float8_e4m3fn in bucket.key.dtypes and not bridge.has_fp8(bucket.device):
            raise TargetError("fp8 state needs an Ascend 950, since no other chip has fp8 casts")
        known, config = len(_graphs), self.compiler_config
        rows, stream = list(bucket.rows), bridge.current_stream(bucket.device)
        by_format: dict[tuple[int | None, ...], list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            by_format[tuple(map(bridge.private_format, row))].append(index)

        calls: list[tuple[Callable[..., Any], list[torch.Tensor]]] = []
        order: list[int] = []
        for formats, indices in by_format.items():
            plain = formats.count(None) == len(formats)
            kernel = ascend_kernel(bucket.key, bucket.device, config, plain)
            # A private format is tied to its shape, so such a tensor cannot be viewed as flat.
            operands = {
                i: tuple(flat(rows[i][k]) if plain else rows[i][k] for k in kernel.operands) for i in indices
            }
            chunks = list(_chunks(operands))
            order += [index for chunk in chunks for index in chunk]
            scalars = [bucket.scalar_sets[bucket.set_of_row[index]] for index in order[-len(indices) :]]
            table = coefficient_table(kernel, scalars, bucket.device).view(-1)
            slices = table.split([len(chunk) * table_width(kernel) for chunk in chunks])
            for chunk, coefficients in zip(chunks, slices, strict=True):
                example = operands[chunk[0]]
                signature = _Signature(
                    kernel, bucket.device, example[0].shape, len(chunk), id(config), formats, stream
                )
                if signature not in _graphs:
                    _graphs[signature] = _compile(signature, example, config), config
                calls.append(
                    (_graphs[signature][0], [coefficients, *(t for i in chunk for t in operands[i])])
                )

        def run() -> torch.Tensor | None:
            results = [graph(*inputs) for graph, inputs in calls]
            if not bucket.key.amax:
                return None
            amax = dict(
                zip(order, torch.cat([result[0] for result in results]).view(len(order), -1), strict=True)
            )
            return torch.stack([amax[index] for index in range(len(order))])

        return Launch(run, kernel, len(_graphs) - known)


def _chunks(rows: dict[int, Row]) -> Iterator[list[int]]:
    by_shape = defaultdict(list)
    for index, row in rows.items():
        by_shape[row[0].shape].append(index)
    for indices in by_shape.values():
        full = len(indices) - len(indices) % SLOTS
        yield from (indices[start : start + SLOTS] for start in range(0, full, SLOTS))
        yield from ([index] for index in indices[full:])


def _compile(signature: _Signature, example: Row, config: Any) -> Callable[..., Any]:
    kernel, width = signature.kernel, table_width(signature.kernel)
    dtypes = [value_of(node).dtype for node in kernel.coefficient_nodes]

    def step(table: torch.Tensor, *tensors: torch.Tensor) -> Row:
        values, amax = table.unbind(), []
        where = [positions(tensors[0])] if kernel.positioned else []
        for slot in range(signature.slots):
            coefficients = [values[slot * width + index].to(dtype) for index, dtype in enumerate(dtypes)]
            row = tensors[slot * len(example) : (slot + 1) * len(example)]
            amax += [magnitudes.max() for magnitudes in kernel.body(*coefficients, *row, *where) or ()]
        return (torch.stack(amax),) if amax else ()

    table = torch.zeros(signature.slots * width, dtype=table_dtype(kernel), device=signature.device)
    scratch = [table, *[torch.zeros_like(tensor) for tensor in example] * signature.slots]
    graph = bridge.lower(step, scratch, config)
    # CANN compiles on the first call. If that fails, it must be before any weight has been written.
    graph(*scratch)
    return graph

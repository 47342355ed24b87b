"""The converter for `reduce_max`. torchair reaches CANN's ReduceMax only for a whole tensor."""

import importlib
from typing import Any

from compiled_optim.ir.cann_ops import REDUCE_MAX


def register_reduce_max(torchair: Any) -> None:
    ge = importlib.import_module("torchair.ge")

    @torchair.register_fx_node_ge_converter(REDUCE_MAX)
    def reduce_max(tensor: Any, dims: list[int], keepdim: bool, meta_outputs: Any = None) -> Any:
        inputs = {"x": tensor, "axes": ge.Const(list(dims), dtype=ge.DataType.DT_INT64)}
        attrs = {"keep_dims": ge.attr.Bool(keepdim)}
        return ge.custom_op("ReduceMax", inputs=inputs, outputs=["y"], attrs=attrs)

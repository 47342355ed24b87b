"""Custom ops that reach single GE ops through torchair's public API, for testing the harness itself."""

import torch
import torchair
from torchair import ge

LIBRARY = torch.library.Library("ge_harness", "DEF")


def lowered_op(schema, fake):
    """Define an op that exists only in graphs: it has a converter and no eager kernel."""

    def register(converter):
        name = LIBRARY.define(schema)
        torch.library.register_fake(f"ge_harness::{name}", fake, lib=LIBRARY)
        overload = getattr(torch.ops.ge_harness, name).default
        torchair.register_fx_node_ge_converter(overload)(converter)
        return overload

    return register


@lowered_op(
    "adamw(Tensor var, Tensor m, Tensor v, Tensor beta1_power, Tensor beta2_power, Tensor lr,"
    " Tensor weight_decay, Tensor beta1, Tensor beta2, Tensor epsilon, Tensor grad, bool maximize)"
    " -> (Tensor, Tensor, Tensor)",
    lambda var, m, v, *rest: (torch.empty_like(var), torch.empty_like(m), torch.empty_like(v)),
)
def adamw(
    var, m, v, beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon, grad, maximize,
    meta_outputs=None,
):  # fmt: skip
    return ge.custom_op(
        "ApplyAdamW",
        inputs={
            "var": var,
            "m": m,
            "v": v,
            "beta1_power": beta1_power,
            "beta2_power": beta2_power,
            "lr": lr,
            "weight_decay": weight_decay,
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "grad": grad,
            "max_grad_norm": None,
        },
        outputs=["var", "m", "v"],
        attrs={"amsgrad": ge.attr.Bool(False), "maximize": ge.attr.Bool(maximize)},
    )


@lowered_op(
    "momentum(Tensor var, Tensor accum, Tensor lr, Tensor grad, Tensor momentum, bool nesterov)"
    " -> (Tensor, Tensor)",
    lambda var, accum, *rest: (torch.empty_like(var), torch.empty_like(accum)),
)
def momentum(var, accum, lr, grad, momentum, nesterov, meta_outputs=None):
    return ge.custom_op(
        "ApplyMomentumD",
        inputs={"var": var, "accum": accum, "lr": lr, "grad": grad, "momentum": momentum},
        outputs=["var", "accum"],
        attrs={"use_nesterov": ge.attr.Bool(nesterov), "use_locking": ge.attr.Bool(False)},
    )


@lowered_op("copy_after(Tensor x, Tensor[] earlier) -> Tensor", lambda x, earlier: torch.empty_like(x))
def copy_after(x, earlier, meta_outputs=None):
    return ge.Clone(x, dependencies=list(earlier))


@lowered_op("alias_after(Tensor x, Tensor[] earlier) -> Tensor", lambda x, earlier: torch.empty_like(x))
def alias_after(x, earlier, meta_outputs=None):
    alias = ge.custom_op("Identity", x)
    # custom_op takes no dependencies, so the control edges are added to the node.
    alias.node.input.extend(tensor.controller for tensor in earlier)
    return alias


@lowered_op(
    "binary(Tensor x, Tensor y, str op_type, str[] names) -> Tensor", lambda x, *rest: torch.empty_like(x)
)
def binary(x, y, op_type, names, meta_outputs=None):
    """Emit any two-input op as given, without the casts that torchair's converters add."""
    first, second, output = names
    return ge.custom_op(op_type, inputs={first: x, second: y}, outputs=[output])

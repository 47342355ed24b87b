"""CANN's op prototypes, read from the REG_OP blocks that torchair quotes in its op wrappers."""

import functools
import re
from typing import NamedTuple

DECLARATION = re.compile(r"\.(?:([A-Z]+)_)?(INPUT|OUTPUT|ATTR)\(\s*(\w+),\s*(\w*)")


class Prototype(NamedTuple):
    inputs: list  # (name, "required" | "optional" | "dynamic")
    outputs: list  # likewise
    attrs: list  # (name, a type tag such as "VT_LIST_INT")


@functools.cache
def find_prototype(op_type):
    from torchair._ge_concrete_graph import ge_apis

    text = getattr(ge_apis, op_type, None).__doc__ or ""
    if f"REG_OP({op_type})" not in text:
        return None
    prototype = Prototype([], [], [])
    for qualifier, kind, name, type_name in DECLARATION.findall(text):
        if kind == "ATTR":
            prototype.attrs.append((name, type_tag(type_name)))
        else:
            ports = prototype.inputs if kind == "INPUT" else prototype.outputs
            ports.append((name, qualifier.lower() or "required"))
    return prototype


def type_tag(type_name):
    words = re.findall("[A-Z][a-z]*", type_name.replace("Type", "DataType"))
    return "_".join(["VT", *words]).upper()

"""What a training function returns: where its loss is, and the same outputs without their history."""

import copy
import dataclasses
import types
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor


def loss_in(outputs: Any) -> Tensor:
    loss = outputs
    if isinstance(outputs, dict):
        loss = outputs["loss"] if "loss" in outputs else None  # noqa: SIM401  # Dynamo lacks ModelOutput.get.
    elif type(outputs) in (tuple, list):
        loss = outputs[0] if outputs else None
    elif not isinstance(outputs, Tensor):
        loss = (
            outputs.loss if hasattr(outputs, "loss") else outputs[0] if isinstance(outputs, tuple) else None
        )
    if not isinstance(loss, Tensor):
        raise TypeError(
            'The function must return the loss, a tuple that starts with it, or a dict or object with "loss"'
        )
    return loss


def detached(outputs: Any) -> Any:
    """Mappings, lists, tuples and dataclasses keep their classes."""
    if isinstance(outputs, Tensor):
        return outputs.detach()
    if isinstance(outputs, (tuple, list)):
        items = [detached(value) for value in outputs]
        return type(outputs)(*items) if hasattr(outputs, "_fields") else type(outputs)(items)
    if type(outputs) is dict:
        return {key: detached(value) for key, value in outputs.items()}
    if isinstance(outputs, dict) and hasattr(outputs, "to_tuple"):  # A ModelOutput, which Dynamo cannot copy.
        found = {key: detached(value) for key, value in outputs.items()}
        fields = type(outputs).__dataclass_fields__  # type: ignore[attr-defined]
        built = type(outputs)(**{key: value for key, value in found.items() if key in fields})
        for key in [key for key in found if key not in fields]:
            built[key] = found[key]
        return built
    if isinstance(outputs, MutableMapping):
        twin = copy.copy(outputs)
        for key, value in outputs.items():
            twin[key] = detached(value)
        return twin
    if dataclasses.is_dataclass(outputs) and not isinstance(outputs, type):
        record = copy.copy(outputs)
        for name in (field.name for field in dataclasses.fields(outputs) if hasattr(outputs, field.name)):
            object.__setattr__(record, name, detached(getattr(outputs, name)))
        return record
    if type(outputs) is types.SimpleNamespace:
        return types.SimpleNamespace(**detached(vars(outputs)))
    return outputs

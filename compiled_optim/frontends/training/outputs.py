"""What a training function returns: where its loss is, and the same outputs without their history."""

from typing import Any

from torch import Tensor


def loss_in(outputs: Any) -> Tensor:
    loss = outputs
    if isinstance(outputs, dict):
        loss = outputs["loss"] if "loss" in outputs else None  # noqa: SIM401  # Dynamo lacks ModelOutput.get.
    elif isinstance(outputs, (tuple, list)) and outputs:
        loss = outputs[0]
    if not isinstance(loss, Tensor):
        raise TypeError(
            'The function must return the loss, a tuple that starts with it, or a dict with "loss"'
        )
    return loss


def detached(outputs: Any) -> Any:
    """Dicts become plain ones, and lists and tuples keep their kind."""
    if isinstance(outputs, dict):
        return {key: detached(value) for key, value in outputs.items()}
    if isinstance(outputs, (tuple, list)):
        items = [detached(value) for value in outputs]
        return items if isinstance(outputs, list) else tuple(items)
    return outputs.detach() if isinstance(outputs, Tensor) else outputs

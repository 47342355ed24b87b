"""Features that only some supported releases of torch have, and what happens without each."""

import inspect
from typing import Any, NamedTuple

import torch


class Feature(NamedTuple):
    name: str
    present: bool
    # For messages only.
    since: str
    without: str

    @property
    def why_missing(self) -> str | None:
        if self.present:
            return None
        return f"torch {torch.__version__} lacks {self.name}, which torch {self.since} has"


MUON = Feature("torch.optim.Muon", hasattr(torch.optim, "Muon"), "2.9", "our Muon is no subclass of it")
GRAD_DTYPE = Feature(
    "Tensor.grad_dtype",
    hasattr(torch.Tensor, "grad_dtype"),
    "2.10",
    "a gradient has the dtype of its weight",
)
ISOLATED_RECOMPILES = Feature(
    "torch.compile(isolate_recompiles=True)",
    "isolate_recompiles" in inspect.signature(torch.compile).parameters,
    "2.13",
    "optimizers of one class without a rule share Dynamo's limit on recompilations",
)
SWAP_IN = Feature(
    "torch.optim.swap_in_optimizer_params_and_state",
    hasattr(torch.optim, "swap_in_optimizer_params_and_state"),
    "2.13",
    "swap_in_optimizer_params_and_state raises",
)
FEATURES = (MUON, GRAD_DTYPE, ISOLATED_RECOMPILES, SWAP_IN)


def from_torch_optim(feature: Feature) -> Any:
    """A member of `torch.optim`, or a class of that name that raises when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(feature.why_missing)

    name = feature.name.removeprefix("torch.optim.")
    return getattr(torch.optim, name) if feature.present else type(name, (), {"__init__": refuse})

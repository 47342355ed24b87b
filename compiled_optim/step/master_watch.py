"""For kernels that trust their master: notices on the host which weights have changed since the last step."""

from collections.abc import Iterable

from torch import Tensor

from compiled_optim._torch.tensors import version_of
from compiled_optim.state.shards import local
from compiled_optim.storage.masters import reconciled

Pair = tuple[Tensor, Tensor]


class MasterWatch:
    """It goes by version counters, so it misses a write through `.data`."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[int, ...]] = {}

    def reconcile_changed(self, pairs: Iterable[Pair]) -> None:
        for param, master in pairs:
            if self._marks.get(id(param)) != _mark(param, master):
                local(master).copy_(reconciled(local(master), local(param)))

    def remember(self, pairs: Iterable[Pair]) -> None:
        self._marks.update({id(param): _mark(param, master) for param, master in pairs})

    def forget(self) -> None:
        self._marks.clear()


def _mark(param: Tensor, master: Tensor) -> tuple[int, ...]:
    return version_of(param), local(param).data_ptr(), version_of(master), local(master).data_ptr()

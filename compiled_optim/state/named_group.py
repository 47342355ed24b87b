"""The process group that a user gives as `norm_group`, in a form that can be copied and pickled."""

from typing import Any

import torch.distributed as dist

from compiled_optim._torch.sharding import group_named


class NamedGroup:
    def __init__(self, group: Any) -> None:
        if isinstance(group, NamedGroup):
            vars(self).update(vars(group))
            return
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"norm_group must be a process group that has this rank, but is {group!r}")
        self._name, self._ranks = group.group_name, dist.get_process_group_ranks(group)

    def resolve(self) -> Any:
        """The group. In another process, that is the one with the same name and ranks."""
        group = group_named(self._name) if dist.is_initialized() else None
        if group is None or dist.get_process_group_ranks(group) != self._ranks:
            raise RuntimeError(
                f"This optimizer's norm_group, of ranks {self._ranks}, does not exist in this process. "
                "Name it again with compile_step(optimizer, norm_group=...)"
            )
        return group

"""Finds the modules that hold some parameters, and saves and restores their attributes."""

from collections.abc import Callable

from torch import Tensor, nn

from compiled_optim._torch.sharding import instances_of


def modules_holding(params: list[Tensor]) -> list[nn.Module]:
    """All live modules that contain one of `params`, at any depth. It walks the heap."""
    wanted = set(map(id, params))
    # Some are only partly built, such as one whose constructor has raised.
    built = [module for module in instances_of(nn.Module) if "_modules" in vars(module)]
    return [
        module
        for module in built
        if any(id(param) in wanted for part in module.modules() for param in part._parameters.values())
    ]


def attribute_restorer(module: nn.Module) -> Callable[[], None]:
    """A function that undoes any later assignment to the module's attributes and buffers."""
    tables = [vars(module), *([module._buffers] if isinstance(module._buffers, dict) else [])]
    saved = [dict(table) for table in tables]

    def restore() -> None:
        for table, entries in zip(tables, saved, strict=True):
            for name in table.keys() - entries.keys():
                del table[name]
            table.update(entries)

    return restore

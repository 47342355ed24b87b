from torch.utils._python_dispatch import TorchDispatchMode


class TorchOps(TorchDispatchMode):
    """Lists the ops that would be work for a device: all but allocations and views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and (name := func.overloadpacket.__name__) != "empty":
            self.names.append(name)
        return func(*args, **(kwargs or {}))

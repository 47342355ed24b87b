import gc

import torch


def collect_seldom():
    """Compilers make millions of objects, and at its usual pace the collector takes a sixth of the time."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


def start_afresh():
    """Before each test. A full collection within it then walks only the objects that it has made."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    gc.collect()
    gc.freeze()

import gc


def collect_seldom():
    """Compilers make millions of objects, and at its usual pace the collector takes a sixth of the time."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)

"""A progress bar over named stages."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def stage(bar: tqdm, description: str) -> Iterator[None]:
    bar.set_description(description)
    yield
    bar.update()

import pytest

from tests.support.collector import collect_seldom


@pytest.fixture(autouse=True)
def small_heap():
    """`benchmark` collects garbage for each row, which would walk all that earlier tests have left."""
    collect_seldom()

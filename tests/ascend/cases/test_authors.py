"""Prodigy and schedule-free AdamW through torchair, beside their authors' packages."""

import warnings

import pytest

import compiled_optim as co
from tests.ascend.cases.checks import assert_safe
from tests.support.authors import assert_agree, descend, pair, params_of
from tests.support.slow import slowly
from tests.support.twins import assert_unchanged, parameters, snapshot

FREE = "AdamWScheduleFree"


def train_step_of(optimizer):
    params = params_of(optimizer)
    train = co.compile_train_step(
        lambda grads: sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)), optimizer
    )

    def step():
        grads = [param.grad for param in params]
        optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Prodigy.*has a total or state for a group")
            train(grads)

    return step


@pytest.mark.parametrize(
    ("name", "is_in_train_step"),
    [("Prodigy", False), slowly("Prodigy", True), slowly(FREE, False), (FREE, True)],
)
def test_equal_to_the_authors_packages(name, is_in_train_step, device, engine):
    optimizer, reference = pair(name, parameters([(6, 8), (5,)], device=device))
    co.compile_step(optimizer, "ascend", strict=not (is_in_train_step and name == "Prodigy"))
    step = train_step_of(optimizer) if is_in_train_step else None
    assert_agree(descend(optimizer, range(5), step), descend(reference, range(5)))
    assert_safe(engine.runs)
    if name == FREE:
        assert not is_in_train_step or len(set(engine.runs[-3:])) == 1
        optimizer.eval()
        reference.eval()
        assert_agree(optimizer, reference)
        before = snapshot(optimizer)
        with pytest.raises(RuntimeError, match="eval mode"):
            descend(optimizer, [5], step)
        assert_unchanged(optimizer, before)

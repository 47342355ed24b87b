"""Checkpoints of released versions load whole, and the run goes on as it would have."""

import pickle
from unittest.mock import ANY

import pytest
import torch

from compiled_optim.storage.options import with_dtypes
from tests.checkpoints.make import CASES, FOLDER, take_steps
from tests.support.configurations import build
from tests.support.twins import clones

# Their state was rounded with other noise than today's. Each has the relative spacing of that state.
WITH_EARLIER_NOISE = {"AdamW-stochastic_int8": 2**-3}


@pytest.mark.parametrize("case", sorted({*CASES, *(path.stem for path in FOLDER.glob("*.pt"))}))
def test_it_loads_whole_and_continues(case):
    saved = torch.load(FOLDER / f"{case}.pt", weights_only=True)
    optimizer = build(saved["class"], clones([saved["weight"]]), None, **{**saved["options"], "lr": 1.0})
    optimizer.load_state_dict(saved["checkpoint"])
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["checkpoint"]["state"], rtol=0, atol=0)
    (group,) = saved["checkpoint"]["param_groups"]
    assert {key: optimizer.param_groups[0][key] for key in group} == {**with_dtypes(group), "params": ANY}
    later = take_steps(optimizer, saved["gradients"])
    if case in WITH_EARLIER_NOISE:
        moved = torch.dist(saved["later"].float(), saved["weight"].float())
        assert torch.dist(later.float(), saved["later"].float()) < WITH_EARLIER_NOISE[case] * moved
    else:
        torch.testing.assert_close(later, saved["later"])


def test_a_pickled_compiled_optimizer_still_clips():
    optimizer = pickle.loads((FOLDER / "compiled.pickle").read_bytes())
    assert take_steps(optimizer, [torch.full((1,), 8.0)]).item() == pytest.approx(-0.5)


def test_pickles_keep_the_constructors_guards():
    for optimizer in pickle.loads((FOLDER / "guarded.pickle").read_bytes()):
        gradients = [torch.full((1,), value) for value in (float("nan"), 8.0)]
        assert take_steps(pickle.loads(pickle.dumps(optimizer)), gradients).item() == pytest.approx(-0.5)
        assert take_steps(optimizer, gradients).item() == pytest.approx(-0.5) and optimizer.skipped_steps == 1

"""Prodigy and schedule-free AdamW take their authors' steps through every way in, scaled and clipped."""

import itertools
import warnings

import pytest
import torch

import compiled_optim as co
from tests.support.authors import AUTHORS, assert_agree, descend, pair, params_of
from tests.support.slow import slow_if
from tests.support.twins import parameters
from tests.support.ways_in import WAYS, enter

SHAPES, OVERFLOWS, MAX_NORM = [(7, 5), (33,)], (0, 3), 4.0
# Prodigy needs all gradients at once.
REFUSED = {"step_in_backward": "needs all gradients first"}


def cases():
    """The ways that trace cost seconds a case, so `make test-slow` has most of them."""
    quick = {("Prodigy", False, "capturable inside inductor")}
    for name, guarded, way in itertools.product(AUTHORS, (False, True), WAYS):
        is_refused = name == "Prodigy" and way in REFUSED
        if not guarded or (WAYS[way].scales and not is_refused):
            yield slow_if(WAYS[way].traces and (name, guarded, way) not in quick, name, guarded, way)


@pytest.mark.parametrize(("name", "guarded", "way"), list(cases()))
def test_the_authors_steps(name, guarded, way):
    # A large eps makes the step depend on the size of the gradients, and so on unscaling and clipping.
    optimizer, reference = pair(name, parameters(SHAPES), WAYS[way].options, eps=0.1)
    scaler = co.GradScaler(64.0) if guarded else None
    step = enter(WAYS[way], optimizer, scaler, MAX_NORM if guarded else None)
    if name == "Prodigy" and way in REFUSED:
        with pytest.raises(Exception, match=REFUSED[way]):
            descend(optimizer, [0], step)
        return assert_agree(optimizer, reference, 0)

    def scaled_step():
        for param in params_of(optimizer):
            param.grad = scaler.scale(param.grad)
        if index in OVERFLOWS:
            param.grad[7] = float("inf")
        step()

    def clipped_step():
        if index not in OVERFLOWS:
            assert torch.nn.utils.clip_grad_norm_(params_of(reference), MAX_NORM) > MAX_NORM
            reference.step()

    for index in range(8):
        for group in (*optimizer.param_groups, *reference.param_groups):
            group["lr"] = reference.defaults["lr"] * 0.9**index
        with warnings.catch_warnings():
            if name == "Prodigy" and "unknown" in way:
                warnings.filterwarnings("ignore", ".*this one has to run in stages")
            descend(optimizer, [index], scaled_step if guarded else step)
        descend(reference, [index], clipped_step if guarded else None)
    assert_agree(optimizer, reference)
    assert name != "Prodigy" or type(optimizer.state_dict()["param_groups"][0]["d"]) is float

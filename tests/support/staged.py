"""Optimizers with reductions, and a run that any target or way in must repeat."""

import torch

import compiled_optim as co
from compiled_optim.step.begin import begin
from compiled_optim.step.emit import emit
from compiled_optim.step.scaling import GradScaling
from tests.support.twins import give_gradients, parameters, snapshot

MATRICES = [(40, 70), (40, 70), (2, 3, 5), (1, 7)]
# Between them: every extent, two and three stages, small state, whole tensors, blocks and scales.
STAGED = {
    "lamb": ("Lamb", {"cautious": True}),
    "adafactor": ("Adafactor", {}),
    "muon": ("Muon", {}),
    "normuon": ("NorMuon", {"cautious_weight_decay": True, "weight_decay": 0.5}),
    "lars_int8": ("Lars", {"momentum": 0.9, "weight_decay": 0.1, "trust_coeff": 1.0, "state_dtype": "int8"}),
    "watched": ("AdamW", {"track_norms": True, "ema_decay": 0.5, "state_dtype": "float16"}),
}


def staged(case, shapes=MATRICES, device="cpu", **more):
    torch.manual_seed(0)
    name, options = STAGED[case]
    return getattr(co, name)(parameters(shapes, device=device), lr=0.05, **options, **more)


def run(optimizer, step=None, steps=3):
    """The weights and the state that is not narrow, after some steps."""
    for index in range(steps):
        torch.manual_seed(index)
        give_gradients(optimizer.param_groups[0]["params"])
        (step or optimizer.step)()
    weights, state = snapshot(optimizer)
    wide = ("row_var", "col_var", "variance_neuron", "ema", "update_norm", "weight_norm")
    return weights, [{key: value for key, value in own.items() if key in wide} for own in state.values()]


@torch.no_grad()
def step_by_the_rule(optimizer, max_grad_norm=None):
    """`Rule.update` on each plain tensor in turn, between its format's load and store. Nothing is traced."""
    if max_grad_norm is not None:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_grad_norm)
    for part in begin(optimizer).select():
        emit(part, GradScaling())


def assert_like_the_rule(case, found, shapes=MATRICES, steps=3, max_grad_norm=None):
    plain = staged(case, shapes)
    expected = run(plain, lambda: step_by_the_rule(plain, max_grad_norm), steps)
    # Narrow state that rounds the other way moves its weight by a part of one step.
    bound = 1e-2 if case == "lars_int8" else 1e-4 if case == "watched" else 1e-5
    torch.testing.assert_close(found, expected, rtol=bound, atol=bound, check_device=False)

"""Lamb, Lars, Adafactor, AdEMAMix and the cautious forms, beside other people's implementations."""

import pytest
import pytorch_optimizer
import torch

import compiled_optim as co
from tests.support.mid_graph import mid_graph
from tests.support.slow import slow_if
from tests.support.staged import STAGED, assert_like_the_rule, run, staged
from tests.support.twins import Twins, clones, give_gradients, parameters, snapshot, through_a_file, train
from tests.third_party.catalogue import libraries

SHAPES = [(7, 5), (7, 5), (33,), (), (2, 3, 4), (130, 4100)]
ADAM = {"lr": 0.02, "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-6}
LARS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "trust_coeff": 0.05}


def assert_same_run(ours, theirs, steps=6):
    """In fp64, where no product is near enough to 0 for a cautious mask to differ."""
    params = parameters(SHAPES, torch.float64)
    params[0].data.zero_()
    runs = [train(make(clones(params)), range(steps)) for make in (ours, theirs)]
    torch.testing.assert_close(*(own.param_groups[0]["params"] for own in runs), rtol=1e-6, atol=1e-7)
    return runs


def compiled(cls, **options):
    return lambda params: co.compile_step(cls(params, **options), strict=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lamb", ADAM),
        ("Lamb", {**ADAM, "weight_decay": 0}),
        (
            "Lamb",
            {**ADAM, "decoupled_decay": True, "trust_clip": True, "grad_averaging": False, "caution": True},
        ),
        ("Lamb", {**ADAM, "weight_decay": 0, "always_adapt": True, "bias_correction": False}),
        ("Lars", {**LARS, "dampening": 0.2}),
        ("Lars", {**LARS, "nesterov": True, "trust_clip": True}),
        ("AdamW", {**ADAM, "caution": True}),
        ("Lion", {"lr": 0.02, "weight_decay": 0.1, "caution": True}),
    ],
    ids=str,
)
def test_equal_to_timm(name, options):
    timm = libraries()[0]
    theirs = timm.AdamWLegacy if name == "AdamW" else getattr(timm, name)
    own = {"cautious" if key == "caution" else key: value for key, value in options.items()}
    unclipped = {"max_grad_norm": None} if name == "Lamb" else {}
    assert_same_run(compiled(getattr(co, name), **own), lambda params: theirs(params, **options, **unclipped))


def test_timms_lamb_checkpoint_resumes():
    theirs = train(libraries()[0].Lamb(params := parameters(SHAPES[:3]), max_grad_norm=None), range(3))
    ours = co.Lamb(clones(params))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    torch.testing.assert_close(*(snapshot(train(own, range(3, 6)))[0] for own in (ours, theirs)))


@pytest.mark.parametrize("name", ["Adam", "Adamax", "NAdam", "RAdam", "AdEMAMix"])
def test_cautious_drops_what_goes_against_the_gradient_and_scales_up_the_rest(name):
    moves = []
    for cautious in (False, True):
        optimizer = getattr(co, name)([param := torch.zeros(4, requires_grad=True)], cautious=cautious)
        for grad in ([1.0, 1.0, -1.0, -1.0], [1.0, -0.001, -1.0, -1.0]):
            param.data.zero_()
            param.grad = torch.tensor(grad)
            optimizer.step()
        moves.append(param.detach())
    torch.testing.assert_close(moves[1], moves[0] * torch.tensor([1, 0, 1, 1]) / 0.75, rtol=1e-5, atol=0)


@pytest.mark.parametrize("warmup", [None, 4])
def test_ademamix_equals_pytorch_optimizers(warmup):
    options = {**ADAM, "betas": (0.8, 0.9, 0.99), "alpha": 3.0}
    assert_same_run(
        compiled(co.AdEMAMix, **options, alpha_warmup=warmup, beta3_warmup=warmup),
        lambda params: pytorch_optimizer.AdEMAMix(
            params, **options, t_alpha_beta3=warmup, weight_decouple=True
        ),
    )


@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
def test_adafactor_equals_torchs_and_their_checkpoints_cross(library):
    options = {"weight_decay": 0.1, "d": 1.2, "maximize": True, "lr": 0.6}
    twins = Twins("Adafactor", parameters([*SHAPES, (1, 9), (9, 1)]), library=library, **options)
    twins.step(3).step(missing={1}).check()
    saved = [through_a_file(optimizer.state_dict()) for optimizer in twins.both]
    for optimizer, checkpoint in zip(twins.both, saved[::-1], strict=True):
        optimizer.load_state_dict(checkpoint)
    twins.step(3).check()


@pytest.mark.parametrize("case", ["lamb", "adafactor", "lars_int8"])
@pytest.mark.parametrize("target", ["cpu", "eager"])
def test_the_thread_count_changes_no_bit(case, target):
    runs, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(
                run(co.compile_step(staged(case, [(300, 4200), (70_001,), (16_000, 3, 3)]), target), steps=2)
            )
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("case", STAGED)
def test_clipping_and_capture(case, multiply_in):
    # With bf16 products, the last bit of the clip factor could decide how one of Muon's inputs rounds.
    multiply_in(torch.float32)
    optimizer = co.compile_step(staged(case, capturable=True), "cpu", 5.0, strict=True)
    give_gradients(optimizer.param_groups[0]["params"])
    assert_like_the_rule(case, run(optimizer, co.capture(optimizer)), max_grad_norm=5.0)


@pytest.mark.parametrize("case", STAGED)
def test_an_overflow_changes_nothing(case):
    optimizer = co.compile_step(staged(case, capturable=True), "cpu", 5.0, True, skip_nonfinite=True)
    before = run(optimizer, steps=1) and snapshot(optimizer)
    optimizer.param_groups[0]["params"][1].grad[0, 0] = float("nan")
    optimizer.step()
    torch.testing.assert_close(snapshot(optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["adafactor", "lars_int8"])
def test_the_inductor_target(case):
    optimizer = co.compile_step(staged(case, [(5, 9)]), "inductor", strict=True)
    assert_like_the_rule(case, run(optimizer), [(5, 9)])


# The ways that trace the step take turns.
TRACED = {
    "lamb": "op",
    "adafactor": "foreign backend, traced",
    "muon": "foreign backend, traced",
    "normuon": "op",
}


@pytest.mark.parametrize(
    ("case", "way"),
    [
        slow_if(way != "foreign backend" and TRACED.get(case) != way, case, way)
        for case in STAGED
        for way in ("op", "foreign backend", "foreign backend, traced")
    ],
)
def test_under_torch_compile(case, way):
    optimizer = staged(case, shapes := [(6, 8), (2, 3, 4)])
    backend = "aot_eager" if way == "op" else lambda gm, inputs: gm.forward
    step = optimizer.step if way == "foreign backend" else mid_graph(optimizer)
    assert_like_the_rule(case, run(optimizer, torch.compile(step, backend=backend, fullgraph=True)), shapes)


@pytest.mark.parametrize("case", STAGED)
def test_the_layout_of_memory_changes_nothing(case):
    optimizer = co.compile_step(staged(case, shapes := [(6, 4, 3, 3)]), "cpu", strict=True)
    (param,) = optimizer.param_groups[0]["params"]
    param.data = param.data.contiguous(memory_format=torch.channels_last)

    def step():
        torch.manual_seed(torch.initial_seed())
        param.grad.copy_(torch.randn(param.shape))
        optimizer.step()

    assert_like_the_rule(case, run(optimizer, step), shapes)
    assert co.explain(optimizer).buckets[0].staged == (case not in ("lamb", "watched"))


def test_a_complex_weight_is_refused_by_name():
    give_gradients(params := parameters([(3,)], torch.complex64))
    with pytest.raises(RuntimeError, match="parameter 0 of group 0: Lamb does not support complex"):
        co.Lamb(params).step()

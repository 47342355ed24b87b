"""Prodigy beside `prodigyopt`."""

import inspect

import pytest
import torch

import compiled_optim as co
from compiled_optim.step import stages
from tests.support.authors import AUTHORS, assert_agree, descend, ours, pair, params_of, theirs
from tests.support.configurations import FORMATS, label
from tests.support.host_reads import HostReads
from tests.support.slow import slow_if
from tests.support.twins import assert_unchanged, clones, parameters, snapshot, through_a_file

NAME, SHAPES = "Prodigy", [(7, 5), (33,), (), (2, 3, 4)]
OPTIONS = [
    {},
    {"decouple": False, "use_bias_correction": True, "safeguard_warmup": True, "beta3": 0.9, "d_coef": 9.0},
    {"betas": (0.0, 0.99), "growth_rate": 1.05, "eps": 1e-3},
    {"slice_p": 3},
]


@pytest.mark.parametrize("name", AUTHORS)
def test_the_arguments_and_defaults_are_the_authors(name):
    found, expected = (inspect.signature(cls).parameters for cls in (getattr(co, name), AUTHORS[name]))
    assert list(found) == [*expected, "options"]
    assert all(found[key].default == expected[key].default for key in expected if key != "foreach")


@pytest.mark.parametrize(
    ("target", "dtype", "options"),
    [
        *(("eager", torch.float64, options) for options in OPTIONS),
        *(slow_if(options in OPTIONS[1:3], "cpu", torch.float32, options) for options in OPTIONS),
        ("eager", torch.float64, {"d0": 1e-6}),  # In fp32, such first steps are mostly rounding.
        slow_if(True, "inductor", torch.float32, {}),
    ],
    ids=label,
)
def test_equal_to_prodigyopt_under_a_warm_up_with_missing_gradients(target, dtype, options):
    both = pair(NAME, parameters(SHAPES, dtype), **options)
    co.compile_step(both[0], target, strict=True)
    for optimizer in both:
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 3, 1))
        for index in range(16):
            descend(optimizer, [index], missing={0: {1}, 1: {1}, 6: {0}, 7: range(4)}.get(index, ()))
            schedule.step()
    assert both[1].param_groups[0]["d"] > 1.5 * both[1].defaults["d0"]
    assert_agree(*both, 1e-11 if dtype == torch.float64 else 2e-5)


def test_a_group_at_a_rate_of_0_and_a_group_that_joins_later():
    both, late = pair(NAME, parameters(SHAPES)), parameters([(6,)])
    for optimizer in both:
        descend(optimizer, range(4)).param_groups[0]["lr"] = 0.0
        descend(optimizer, range(4, 7)).add_param_group({"params": clones(late)})
        descend(optimizer, range(7, 10))
    both[1].param_groups[2]["k"] = 10  # It counts from when the group joined, and is never used.
    assert_agree(*both)


def test_groups_with_different_rates_are_refused():
    optimizer = descend(pair(NAME, parameters(SHAPES))[0], range(2))
    optimizer.param_groups[1]["lr"], before = 0.5, snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"the same lr, or 0, but have \[0.5, 1.0\]"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(
    "option", [{"d0": 0}, {"eps": 0}, {"slice_p": 0}, {"slice_p": 1.5}, {"lr": -1}], ids=str
)
def test_bad_arguments_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}|learning rate"):
        co.Prodigy(parameters(), **option)


def test_reads_do_not_grow_with_the_tensors():
    def reads(optimizer):
        descend(optimizer, range(2))
        with HostReads() as counted:
            optimizer.step()
        return counted.count

    def compiled(count):
        return co.compile_step(ours(NAME, parameters([(3,)] * count)), strict=True)

    assert reads(compiled(2)) == reads(compiled(40))
    assert reads(theirs(NAME, parameters([(3,)] * 40))) >= 80


@pytest.mark.parametrize("name", AUTHORS)
@pytest.mark.parametrize("form", ["fp32", "master"])
def test_weights_that_are_loaded_after_the_state_was_made_are_the_start(name, form):
    dtype, keywords = FORMATS.get(form, (torch.float32, {}))
    early, fresh = (ours(name, parameters(SHAPES, dtype), **keywords) for _ in range(2))
    early.param_groups[0]["lr"] = 0.0
    for param in params_of(early):
        param.grad = torch.zeros_like(param)
    early.step()
    early.param_groups[0].update(lr=fresh.defaults["lr"], k=0)
    with torch.no_grad():
        torch._foreach_copy_(params_of(early), params_of(fresh))
    assert_unchanged(descend(early, range(4)), snapshot(descend(fresh, range(4))))


@pytest.mark.parametrize("options", [{}, *OPTIONS[2:]], ids=label)
def test_a_checkpoint_of_prodigyopt_resumes(options):
    params = parameters(SHAPES)
    params[1].detach().zero_()  # Its `p0` is saved as one number.
    reference = descend(theirs(NAME, params, **options), range(5))
    optimizer = co.Prodigy(clones(params))
    optimizer.load_state_dict(through_a_file(reference.state_dict()))
    assert_agree(descend(optimizer, range(5, 9)), descend(reference, range(5, 9)))


def test_a_checkpoint_of_adamw_is_refused():
    other = descend(co.AdamW(parameters(SHAPES)), range(1))
    optimizer = descend(ours(NAME, parameters(SHAPES)), range(2))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="does not fit Prodigy"):
        optimizer.load_state_dict(other.state_dict())
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("name", AUTHORS)
@pytest.mark.parametrize("form", FORMATS)
def test_each_format_follows_the_authors_fp32_run(name, form):
    dtype, keywords = FORMATS[form]
    start = [(param / 16).to(dtype) for param in parameters([(40, 32), (64,)])]
    optimizer, reference = (
        ours(name, clones(start), **keywords),
        theirs(name, clones(p.float() for p in start)),
    )
    found, expected, first = (
        torch.cat([param.detach().float().flatten() for param in params])
        for params in (*(params_of(descend(own, range(8))) for own in (optimizer, reference)), start)
    )
    assert (found - expected).norm() < 0.05 * (expected - first).norm()


def test_slices_of_several_batches_take_turns_with_their_memory(monkeypatch):
    monkeypatch.setattr(stages, "CPU_BATCH_ELEMENTS", 70)
    both = pair(NAME, parameters([(7, 5), (7, 5), (7, 5), (4, 3), (5, 4), (6, 9)] * 2), slice_p=3)
    assert_agree(*(descend(optimizer, range(8)) for optimizer in both))

"""Skipping bad batches, the norms, the weights' average, and choosing all of it from a config."""

import copy
import json
import math
import pkgutil

import lion_pytorch
import pytest
import torch

import compiled_optim as co
from tests.support.mid_graph import mid_graph
from tests.support.twins import (
    assert_unchanged,
    clones,
    give_gradients,
    parameters,
    snapshot,
    through_a_file,
    train,
)

WAYS = {
    "eager": lambda params: (own := co.AdamW(params, skip_nonfinite=True), own.step),
    "stock": lambda params: (
        own := co.compile_step(torch.optim.AdamW(params), skip_nonfinite=True),
        own.step,
    ),
    "capturable": lambda params: (
        own := co.AdamW(params, capturable=True, fused=True, skip_nonfinite=True),
        own.step,
    ),
    "captured": lambda params: (
        own := co.AdamW(params, capturable=True, skip_nonfinite=True),
        co.capture(own),
    ),
    "traced": lambda params: (
        own := co.AdamW(params, capturable=True, skip_nonfinite=True),
        torch.compile(mid_graph(own), backend="aot_eager", fullgraph=True),
    ),
    "between graphs": lambda params: (
        own := co.AdamW(params, skip_nonfinite=True),
        torch.compile(lambda: own.step(), backend="aot_eager"),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_bad_batch_is_skipped_and_counted(way):
    give_gradients(params := parameters([(4, 3), (5,)]))
    reference = torch.optim.AdamW(expected := clones(params))
    optimizer, step = WAYS[way](params)
    for poison in (math.nan, None, -math.inf, None, None):
        give_gradients(params)
        if poison is None:
            for param, own in zip(params, expected, strict=True):
                own.grad = param.grad.clone()
            reference.step()
        else:
            params[1].grad[2] = poison
        step()
    torch.testing.assert_close(params, expected)
    assert optimizer.skipped_steps == 2 and optimizer.state[params[0]]["step"] == 3


def test_a_foreign_optimizer_skips_also_after_a_closure():
    give_gradients(params := parameters([(4,)]))
    optimizer = co.compile_step(lion_pytorch.Lion(params), "eager", skip_nonfinite=True)
    optimizer.step()
    before = snapshot(optimizer)
    assert optimizer.step(lambda: params[0].grad.fill_(math.nan).numel()) == 4
    optimizer.step()
    assert_unchanged(optimizer, before)
    assert optimizer.skipped_steps == 2


@pytest.mark.filterwarnings("ignore::compiled_optim.FallbackWarning")
def test_a_capturable_skip_reads_nothing_back():
    """Reading a meta tensor raises."""
    optimizer = train(
        co.AdamW(parameters([(4,)], device="meta"), capturable=True, skip_nonfinite=True), range(2)
    )
    assert optimizer.skipped_steps.is_meta


@pytest.mark.parametrize("cls", [co.SGD, lion_pytorch.Lion])
def test_an_infinite_limit_only_reports_the_norm(cls):
    give_gradients(params := parameters([(4,), (3,)]))
    optimizer = co.compile_step(cls(params), "eager", math.inf)
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, torch.cat([param.grad for param in params]).norm())
    params[0].grad[0] = math.inf
    optimizer.step()
    assert optimizer.grad_norm == math.inf and params[1].isfinite().all() and params[0][1:].isfinite().all()


def test_each_tensors_norms_come_from_the_step():
    optimizer = train(co.AdamW(params := parameters([(40, 9), ()]), fused=True, track_norms=True), range(1))
    before = clones(params)
    train(optimizer, range(1, 2))
    for param, old in zip(params, before, strict=True):
        found = [optimizer.state[param][key] for key in ("update_norm", "weight_norm")]
        torch.testing.assert_close(found, [(param - old).norm(), param.norm()], rtol=1e-5, atol=0)


def test_the_profiler_shows_the_parts_of_a_step():
    optimizer = train(co.AdamW(parameters(), fused=True, max_grad_norm=1.0), range(2))
    with torch.profiler.profile() as profile:
        optimizer.step()
    names = {event.name for event in profile.events()}
    assert {f"compiled_optim::{name}" for name in ("grad_norm", "check", "update")} <= names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_average_starts_from_the_weights_follows_its_decay_and_resumes(dtype):
    def build(params):
        return co.AdamW(params, lr=0.1, fused=True, ema_decay=0.9, master_weights=True)

    optimizer = build(params := parameters([(30,)], dtype))
    expected = params[0].detach().float().clone()
    for step, decay in enumerate((0.0, 0.9, 0.5, 0.999)):
        optimizer.param_groups[0]["ema_decay"] = decay + 0.001
        state = train(optimizer, [step]).state[params[0]]
        expected.lerp_(state.get("master_param", params[0]).detach(), 0.999 - decay)
    torch.testing.assert_close(state["ema"], expected)
    (resumed := build(clones(params))).load_state_dict(through_a_file(optimizer.state_dict()))
    assert_unchanged(train(resumed, range(2)), snapshot(train(optimizer, range(2))))


def test_the_averages_are_swapped_in_and_out():
    optimizer = train(co.SGD(params := parameters([(3,)], torch.bfloat16), lr=1.0, ema_decay=0.5), range(2))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="inside ema_weights"), optimizer.ema_weights():
        assert torch.equal(params[0], optimizer.state[params[0]]["ema"].bfloat16())
        optimizer.step()
    assert_unchanged(optimizer, before)


def in_backward(optimizer):
    co.step_in_backward(optimizer)
    optimizer.zero_grad()
    return lambda: (optimizer.param_groups[0]["params"][0].sum().backward(), optimizer.step())


def traced_for(backend, fullgraph=False):
    return lambda optimizer: torch.compile(mid_graph(optimizer), backend=backend, fullgraph=fullgraph)


@pytest.mark.parametrize(
    "make_step",
    [co.capture, in_backward, traced_for("aot_eager", True), traced_for(lambda gm, inputs: gm.forward)],
    ids=["captured", "in backward", "our op", "torch's ops"],
)
def test_no_way_in_steps_the_averages(make_step):
    optimizer = train(co.AdamW(parameters([(3,)]), lr=1.0, ema_decay=0.5, capturable=True), range(1))
    (step := make_step(optimizer))()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="inside ema_weights"), optimizer.ema_weights():
        step()
    assert_unchanged(optimizer, before)
    step()
    assert next(iter(optimizer.state.values()))["step"] == 3


@pytest.mark.parametrize("name", ["skip_nonfinite", "cautious", "track_norms"])
@pytest.mark.parametrize("cls", [co.AdamW, co.Lamb])
def test_a_switch_that_is_text_is_refused(cls, name):
    with pytest.raises(ValueError, match=f"{name} must be one of .* but is 'false'"):
        cls(parameters(), **{name: "false"})


@pytest.mark.parametrize("decay", [1.5, -0.1, True, "0.9"])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(ValueError, match="ema_decay must be"):
        co.AdamW(parameters(), ema_decay=decay)


@pytest.mark.parametrize(
    ("path", "storage"),
    [
        ("compiled_optim.AdamW", '"state_dtype": "bfloat16"'),
        ("compiled_optim.Lamb", '"state_dtype": "bfloat16"'),
        ("compiled_optim.FusedAdam", '"exp_avg_dtype": "bfloat16"'),
    ],
)
def test_a_class_path_and_plain_values_are_enough(path, storage):
    config = json.loads(
        f'{{"betas": [0.5, 0.9], "fused": true, "max_grad_norm": 1, "skip_nonfinite": true, {storage}}}'
    )
    optimizer = copy.deepcopy(pkgutil.resolve_name(path)(parameters([(400,)]), **config))
    (state,) = train(co.compile_step(optimizer), range(1)).state.values()
    assert state["exp_avg"].dtype == torch.bfloat16 and optimizer.skipped_steps == 0
    assert state["exp_avg"].float().norm() == pytest.approx(0.5, rel=0.01)


def test_a_limit_of_zero_is_off():
    optimizer = co.compile_step(
        co.SGD(params := parameters([(400,)]), lr=1.0, max_grad_norm=1.0), max_grad_norm=0
    )
    (before,) = clones(params)
    train(optimizer, range(1))
    torch.testing.assert_close(params[0], before - params[0].grad)


def test_a_stock_optimizer_warns_of_options_that_it_ignores():
    with pytest.warns(UserWarning, match="AdamW ignores state_dtype"):
        co.compile_step(torch.optim.AdamW([{"params": parameters(), "state_dtype": "int8"}]))


@pytest.mark.parametrize(
    ("cls", "name"), [(co.AdamW, "AdamW()"), (torch.optim.AdamW, "AdamW()"), (co.Adam, "Adam()")]
)
def test_explain_names_the_optimizer(cls, name):
    assert co.explain(train(co.compile_step(cls(parameters())), range(1))).buckets[0].kind.startswith(name)

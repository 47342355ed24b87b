"""`capturable=True` and `capture`, proven without a device, and on one where it exists."""

import copy
import gc
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR
from torch.utils._python_dispatch import TorchDispatchMode

import compiled_optim as co
from compiled_optim.frontends.held import HeldTensors
from compiled_optim.targets import inductor
from tests.step.test_scaling_and_clipping import clipped
from tests.support import authors
from tests.support.configurations import COVERING, OTHER_RULES, label
from tests.support.twins import SHAPES, Twins, assert_unchanged, clones, give_gradients, parameters, snapshot

# The native checks leave an empty weight that has a count to Python's.
NOT_EMPTY = [shape if 0 not in shape else (3, 3) for shape in SHAPES]
pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step:UserWarning")
configurations = pytest.mark.parametrize(("name", "options"), COVERING + OTHER_RULES, ids=label)


@pytest.fixture(params=["cpu", "traced", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request, monkeypatch):
    """ "traced" stands in for a device graph: it freezes whatever the step does not read from a buffer."""
    if request.param == "traced":
        monkeypatch.setattr("compiled_optim.frontends.capture.record", lambda step, _: make_fx(step)())
    return "cuda" if request.param == "cuda" else "cpu"


def captured(name="AdamW", device="cpu", scaler=None, shapes=SHAPES, **options):
    twins = Twins(name, parameters(shapes, device=device), target="auto", capturable=True, **options)
    give_gradients(twins.params)
    twins.run = co.capture(twins.optimizer, scaler)
    return twins


@configurations
@pytest.mark.parametrize("target", ["eager", "cpu"])
def test_capturable_equals_torch(name, options, target):
    Twins(name, target=target, capturable=True, **options).step(3, missing={1}).step(10).check()


@configurations
@pytest.mark.parametrize("where", ["meta", "fake"])
def test_no_host_read_with_scaling_and_clipping(where, name, options):
    """Reading a meta or a fake tensor raises."""
    with FakeTensorMode() if where == "fake" else torch.device("meta"):
        params = [torch.ones(3, 4, requires_grad=True), torch.ones(5, requires_grad=True)]
        optimizer = getattr(co, name)(params, capturable=True, **options)
        scaler = co.GradScaler()
        co.compile_step(optimizer, "eager", max_grad_norm=1.0)
        for _ in range(2):
            scaler.scale(sum(param.sum() for param in params)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert {tensor.device for state in optimizer.state.values() for tensor in state.values()} <= {
        params[0].device
    }
    assert optimizer.grad_norm.device == params[0].device


@pytest.mark.parametrize(("name", "options"), COVERING, ids=label)
def test_a_recorded_step_uploads_nothing(name, options, monkeypatch):
    """A copy from the host's memory would be frozen into a device graph. Only code generation is replaced."""
    launches = []
    monkeypatch.setattr(inductor, "_programs", {})
    monkeypatch.setattr(inductor, "_compile", lambda *_: lambda *inputs: launches.append(inputs))
    monkeypatch.setattr("compiled_optim.frontends.capture.record", lambda step, _: Uploads.watch(step))
    params = parameters(device="meta")
    give_gradients(params)
    optimizer = co.compile_step(getattr(co, name)(params, capturable=True, **options), "inductor", 1.0, True)
    co.capture(optimizer, co.GradScaler())
    assert launches and all(tensor.is_meta for inputs in launches for tensor in inputs)


class Uploads(TorchDispatchMode):
    """Fails on an op that takes host memory to a device. A 0-d operand goes by value, and is not copied."""

    @classmethod
    def watch(cls, step):
        with cls():
            step()
        return step

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        copies = func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        assert not (copies and args[-1 if len(args) < 3 else 1].is_cpu and result.is_meta), func
        return result


def test_a_step_traced_once_follows_a_tensor_lr():
    twins = Twins(lr=torch.tensor(0.01), capturable=True).schedule(CosineAnnealingLR, T_max=10).step()
    grads = [param.grad for param in twins.params]
    graph = make_fx(lambda: twins.optimizer.step())()
    twins.reference.step()  # Tracing on real tensors took a step.

    def replay():
        torch._foreach_copy_(grads, [param.grad for param in twins.params])
        with torch.no_grad():
            graph()

    twins.run = replay
    twins.step(8).check()


@configurations
def test_replay_follows_schedules_and_fresh_gradients(name, options, device):
    twins = Twins(name, parameters(device=device), target="auto", capturable=True, **options)
    cycles = "betas" in twins.optimizer.defaults or "momentum" in options
    give_gradients(twins.schedule(OneCycleLR, max_lr=0.05, total_steps=21, cycle_momentum=cycles).params)
    twins.run = co.capture(twins.optimizer)
    twins.step(20).check()


def test_a_groups_count_is_not_frozen_into_the_recording(device):
    twins = captured("FusedAdam", device, eps=1e-6, weight_decay=0.1).step(3)
    twins.optimizer.param_groups[0]["step"] = twins.reference.param_groups[0]["step"] = 50
    twins.step(2).check()
    assert twins.optimizer.param_groups[0]["step"] == 52


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)], ids=["float", "tensor"])
@pytest.mark.parametrize("first", ["replay", "step", "skipped"])
def test_state_starts_from_the_lr_of_the_first_step(name, lr, first):
    twins = Twins(name, target="auto", capturable=True, lr=copy.deepcopy(lr))
    give_gradients(twins.params)
    replay = co.capture(co.compile_step(twins.optimizer, skip_nonfinite=first == "skipped"))
    if first == "skipped":
        twins.params[0].grad.fill_(torch.nan)
        replay()
    twins.run = twins.optimizer.step if first == "step" else replay
    twins.schedule(OneCycleLR, max_lr=0.1, total_steps=5, cycle_momentum=False).step(1).check()
    twins.run = replay
    twins.step(2).check()


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
def test_state_that_is_loaded_before_the_first_replay_is_kept(name):
    twins, saved = captured(name), Twins(name).step(2).reference.state_dict()
    saved["param_groups"][0]["lr"] = 0.5
    for optimizer in twins.both:
        optimizer.load_state_dict(copy.deepcopy(saved))
    twins.step(2).check()


def test_warm_up_leaves_no_trace(device):
    twins = Twins(params=parameters(device=device), target="auto", capturable=True).step(2)
    before = snapshot(twins.optimizer)
    twins.run = co.capture(twins.optimizer)
    assert_unchanged(twins.optimizer, before)
    for optimizer in twins.both:
        optimizer.param_groups[0]["weight_decay"] = 0.5
    twins.step(2).check()


def test_replay_with_a_changing_loss_scale_and_clipping(device):
    scaler = co.GradScaler(4.0, growth_interval=1)
    twins = clipped(captured("SGD", device, scaler, momentum=0.9, dampening=0.5, max_grad_norm=2.0), 2.0)
    for overflow, unscale in [(True, False), (False, False), (False, True), (True, True), (False, False)]:
        give_gradients(twins.expected)
        for param, expected in zip(twins.params, twins.expected, strict=True):
            param.grad = scaler.scale(expected.grad / (0 if overflow else 1))
        if unscale:
            scaler.unscale_(twins.optimizer)
        twins.run()
        scaler.update()
        if not overflow:
            twins.reference.step()
    torch.testing.assert_close(twins.check().optimizer.grad_norm, twins.norms[-1])
    assert scaler.get_scale() == 8


@pytest.mark.parametrize(("name", "options"), [COVERING[0], COVERING[3]], ids=label)
def test_loading_keeps_addresses_and_the_flag(name, options, device):
    def addresses():
        tensors = [state[key] for state in twins.optimizer.state.values() for key in sorted(state)]
        return [tensor.data_ptr() for tensor in (*tensors, twins.optimizer.param_groups[0]["lr"])]

    twins = captured(name, device, lr=torch.tensor(0.01), **options).step(2)
    before, saved = addresses(), copy.deepcopy(twins.reference.state_dict())
    saved["param_groups"][0]["lr"] = 0.03125
    twins.step(2)
    for optimizer in twins.both:
        optimizer.load_state_dict(copy.deepcopy(saved))
    assert addresses() == before and twins.optimizer.param_groups[0]["capturable"]
    twins.step(2).check()


def test_state_that_was_replaced_or_reset_is_adopted(device):
    twins = captured(device=device, library=torch.optim).step(2)
    for optimizer, params in zip(twins.both, (twins.params, twins.expected), strict=True):
        optimizer.state[params[0]]["exp_avg"] = torch.ones_like(params[0])
        del optimizer.state[params[1]]
    twins.step(2).check()


CHANGES = {
    "vanished": lambda t: setattr(t.params[1], "grad", None),
    "now 2 groups": lambda t: t.optimizer.add_param_group({"params": parameters()}),
    "now has 7 parameters": lambda t: t.optimizer.param_groups[0]["params"].append(torch.ones(1)),
    "replaced or has moved": lambda t: setattr(t.params[0], "data", t.params[0].data.clone()),
    "options of group 0": lambda t: t.optimizer.param_groups[0].update(maximize=True),
    "has shape": lambda t: t.optimizer.state[t.params[1]].update(exp_avg=torch.ones(1)),
    "'exp_avg' has moved": lambda t: setattr(
        m := t.optimizer.state[t.params[1]]["exp_avg"], "data", m.clone()
    ),
    "max_grad_norm": lambda t: co.compile_step(t.optimizer, max_grad_norm=0.5),
    "skip_nonfinite": lambda t: co.compile_step(t.optimizer, skip_nonfinite=True),
    "sparse": lambda t: setattr(t.params[1], "grad", t.params[1].grad.to_sparse()),
}


@pytest.mark.parametrize("shapes", [SHAPES, NOT_EMPTY], ids=["python", "native"])
@pytest.mark.parametrize("message", CHANGES)
def test_what_a_static_graph_cannot_do_is_refused_by_name(message, shapes):
    twins = captured(shapes=shapes).step(2)
    CHANGES[message](twins)
    before = snapshot(twins.optimizer)
    with pytest.raises(RuntimeError, match=f"no longer fits.*{message}"):
        twins.run()
    assert_unchanged(twins.optimizer, before)


@pytest.mark.parametrize("name", ["ASGD", "NAdam", "AdamW"])
def test_no_host_read_of_an_lr_on_the_device(name):
    """Reading a meta tensor raises."""
    give_gradients(params := parameters([(3,)], device="meta"))
    optimizer = getattr(co, name)(params)
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
    for _ in range(2):
        optimizer.step()
    assert optimizer.state[params[0]]["step"].is_meta == (name == "ASGD")


def test_missing_gradients_at_capture():
    params = parameters([(2,), (3,)])
    give_gradients(params[:1])
    optimizer = co.AdamW(params, capturable=True)
    with pytest.raises(RuntimeError, match="parameter 1 of group 0 has no gradient"):
        co.capture(optimizer)
    assert not optimizer.state
    params[1].requires_grad_(False)
    replay = co.capture(optimizer)
    give_gradients(params)
    with pytest.raises(RuntimeError, match="a gradient has appeared"):
        replay()


def test_what_cannot_be_captured():
    with pytest.raises(ValueError, match="capturable=True"):
        co.capture(co.AdamW(parameters()))
    with pytest.raises(ValueError, match="LBFGS cannot be captured"):
        co.capture(co.LBFGS(parameters()))
    with pytest.raises(TypeError, match=r"compiled_optim\.GradScaler"):
        co.capture(co.AdamW(parameters(), capturable=True), torch.amp.GradScaler("cpu"))


def test_release():
    twins = captured()
    buffer = weakref.ref(twins.params[0].grad.untyped_storage())
    twins.step()
    assert buffer() is not None
    twins.run.release()
    gc.collect()
    assert buffer() is None
    with pytest.raises(RuntimeError, match="released"):
        twins.run()
    twins.run = twins.optimizer.step
    twins.step().check()


@pytest.mark.parametrize("rates", [(0.5, 0.25), (0.5, 0.5)])
def test_groups_that_share_a_tensor_lr_each_get_the_checkpoints(rates):
    lr, params = torch.tensor(1.0), parameters([(2,), (3,)])
    optimizer = co.AdamW([{"params": [param]} for param in params], lr=lr, capturable=True)
    saved = torch.optim.AdamW([{"params": [p], "lr": rate} for p, rate in zip(params, rates, strict=True)])
    optimizer.load_state_dict(saved.state_dict())
    first, second = (group["lr"] for group in optimizer.param_groups)
    assert (first, second) == rates and first is lr and (second is lr) == (rates[0] == rates[1])


@pytest.mark.parametrize("expanded", [False, True])
def test_gradients_that_shared_memory_at_capture_are_kept_apart(expanded):
    twins = Twins("SGD", parameters([(4,), (4,)]), capturable=True)
    twins.params[0].grad = twins.params[1].grad = torch.ones(1).expand(4) if expanded else torch.ones(4)
    twins.run = co.capture(twins.optimizer)
    twins.step(2).check()


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("NAdam", {}), ("SGD", {"momentum": 0.9})])
def test_steady_replays_need_no_checks_in_python(name, options, device, monkeypatch):
    twins = captured(name, device, shapes=NOT_EMPTY, **options).schedule(CosineAnnealingLR, T_max=9).step()
    version = twins.params[0]._version
    with monkeypatch.context() as patch:
        patch.setattr(HeldTensors, "check", lambda *_: pytest.fail("declined"))
        twins.step(3).check()
    assert twins.params[0]._version > version
    for optimizer in twins.both:
        state = optimizer.state[optimizer.param_groups[0]["params"][1]]
        state.update({key: value * 2 for key, value in state.items()})
    twins.step(3).check()


def test_another_parameter_on_the_same_memory_is_refused():
    twins = captured("SGD", shapes=NOT_EMPTY).step(2)
    other = twins.optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(twins.params[0].data)
    other.grad = torch.ones_like(other)
    with pytest.raises(RuntimeError, match="replaced or has moved"):
        twins.run()


@pytest.mark.parametrize("swaps_state", [False, True])
def test_tensors_that_change_places_between_replays(swaps_state):
    twins = Twins("SGD", parameters([(5,)] * 3), momentum=0.9, capturable=True).step()
    replay = co.capture(twins.optimizer)
    replay(), twins.reference.step()
    for optimizer, (a, b, c) in zip(twins.both, (twins.params, twins.expected), strict=True):
        if swaps_state:
            optimizer.state[a], optimizer.state[b] = optimizer.state[b], optimizer.state[a]
        a.grad, b.grad, c.grad = torch.ones(5), a.grad, b.grad
    for _ in range(2):
        replay()
        twins.reference.step()
        twins.check()
        assert all(torch.equal(p.grad, q.grad) for p, q in zip(twins.params, twins.expected, strict=True))


@pytest.mark.parametrize("as_views", [False, True])
def test_loading_a_checkpoint_made_of_the_optimizers_own_tensors(as_views):
    twins = Twins("Adam", parameters([(5,)] * 3), capturable=True).step().step(missing=[0])
    for optimizer in twins.both:
        saved = optimizer.state_dict()
        saved["state"] = {
            (index + 1) % 3: {key: value.detach() if as_views else value for key, value in state.items()}
            for index, state in saved["state"].items()
        }
        optimizer.load_state_dict(saved)
    twins.step().check()


@pytest.mark.parametrize("size", [0, 1])
def test_state_that_starts_as_a_tiny_weight_with_gaps(size):
    params = [torch.nn.Parameter(torch.ones(2 * size)[::2]), *parameters([(3,)])]
    expected = authors.descend(authors.theirs("AdamWScheduleFree", clones(params)), range(3))
    optimizer = authors.ours("AdamWScheduleFree", params, capturable=True)
    give_gradients(params)
    authors.assert_agree(authors.descend(optimizer, range(3), co.capture(optimizer)), expected)

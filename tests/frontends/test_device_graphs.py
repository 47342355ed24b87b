"""A step inside a CUDA or NPU graph. Meta tensors stand in for the device's, and nothing is replayed."""

import contextlib
import sys
import types

import pytest
import torch

import compiled_optim as co
from compiled_optim.frontends.recording import record
from compiled_optim.step.prepare import Planner
from compiled_optim.targets import coefficients, eager, pinned
from compiled_optim.targets.base import TargetError
from compiled_optim.targets.registry import TARGETS
from tests.support.configurations import MUONS, WITH_A_RULE, build
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot
from tests.support.wider_rules import make


@contextlib.contextmanager
def recording(kind="cuda"):
    answers = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}
    with pytest.MonkeyPatch.context() as patch:
        if kind == "npu":
            patch.setitem(sys.modules, "torch.npu", types.SimpleNamespace(**answers))
        for name, answer in answers.items() if kind == "cuda" else ():
            patch.setattr(torch.cuda, name, answer)
        yield


def on_device(name, steps=1, **options):
    give_gradients(params := parameters([(4, 3)], device="meta"))
    optimizer = build(name, params, "eager", **options)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def host_numbers(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    counts = [group[key] for group in optimizer.param_groups for key in ("step", "k") if key in group]
    return [float(value) for value in values + counts if not getattr(value, "is_meta", False)]


@pytest.mark.parametrize("name", [name for name in (*WITH_A_RULE, *MUONS) if name != "Prodigy"])
def test_a_step_is_refused_exactly_if_it_keeps_a_number_on_the_host(name):
    optimizer = on_device(name)
    before = host_numbers(optimizer)
    refusal = pytest.raises(RuntimeError, match=r"no replay would advance it.*capturable=True")
    with recording(), refusal if before else contextlib.nullcontext():
        optimizer.step()
    assert host_numbers(optimizer) == before
    if before:
        optimizer = on_device(name, capturable=True)
        with recording():
            optimizer.step()
        assert not host_numbers(optimizer)


def test_state_that_a_rule_returns_to_its_group():
    optimizer = on_device("Prodigy", capturable=True)
    with recording(), pytest.raises(RuntimeError, match=r"group_keys.*compiled_optim\.capture"):
        optimizer.step()


def test_an_npu_graph_is_noticed_too():
    optimizer = on_device("AdamW")
    with recording("npu"), pytest.raises(RuntimeError, match="'step' is on the host"):
        optimizer.step()


def test_the_count_that_seeds_stochastic_rounding():
    give_gradients(params := parameters([(4,)], torch.bfloat16, "meta"))
    (optimizer := build("Lion", params, "eager", stochastic_rounding=True)).step()
    with recording(), pytest.raises(RuntimeError, match="'step' is on the host"):
        optimizer.step()


def test_counts_of_a_group_that_became_capturable_later():
    optimizer = on_device("Lamb")
    optimizer.param_groups[0]["capturable"] = True
    with recording(), pytest.raises(RuntimeError, match="'step' is on the host"):
        optimizer.step()


def test_state_for_a_group_is_not_frozen():
    give_gradients(params := parameters([(3,), (3,)], device="meta"))
    optimizer = co.compile_step(make("group", params, capturable=True), "eager")
    with recording(), pytest.raises(RuntimeError, match="group_keys, which no replay would write"):
        optimizer.step()


def test_counts_of_parameters_that_take_turns():
    optimizer = on_device("FusedAdam", capturable=True)
    (group,), (other,) = optimizer.param_groups, parameters([(3,)], device="meta")
    give_gradients([other])
    group["params"] = [other]
    optimizer.step()
    with recording(), pytest.raises(RuntimeError, match="takes turns"):
        optimizer.step()


@pytest.mark.parametrize("name", ["AdamW", "FusedAdam", "SGD"])
def test_state_is_not_made_in_a_recording(name):
    optimizer = on_device(name, steps=0, capturable=True)
    with recording(), pytest.raises(RuntimeError, match="make its state anew"):
        optimizer.step()
    assert not any(optimizer.state.values())


def test_a_tensor_lr_must_be_on_the_device():
    optimizer = on_device("AdamW", capturable=True, lr=torch.tensor(0.1))
    with recording():
        with pytest.raises(RuntimeError, match="lr is a tensor on the host"):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
        optimizer.step()


def test_weights_on_the_host_are_refused_where_the_scan_would_take_them(monkeypatch):
    twins = Twins(capturable=True).step(3)
    with monkeypatch.context() as patch:
        patch.setattr(Planner, "prepare", lambda *_: pytest.fail("the scan declined"))
        twins.step()
    before = snapshot(twins.optimizer)
    with recording(), pytest.raises(RuntimeError, match="no replay would update it"):
        twins.optimizer.step()
    assert_unchanged(twins.optimizer, before)


def test_a_step_in_backward():
    optimizer = on_device("Lamb")
    co.step_in_backward(optimizer)
    with recording(), pytest.raises(RuntimeError, match="'step' is on the host"):
        optimizer.param_groups[0]["params"][0].sum().backward()


def test_a_step_that_the_backend_found_in_a_graph():
    twins = Twins("Adagrad", parameters([(5,)]), target=None, library=torch.optim)
    twins.run = torch.compile(twins.optimizer.step, backend="compiled_optim", options={"target": "cpu"})
    twins.step(2)
    with recording(), pytest.raises(RuntimeError, match="works out numbers on the host"):
        twins.run()


def test_a_target_whose_launches_cannot_be_replayed(monkeypatch):
    optimizer = on_device("AdamW", capturable=True)
    monkeypatch.setattr(eager.EagerTarget, "can_be_recorded", False)
    with recording(), pytest.raises(RuntimeError, match="cannot be replayed"):
        optimizer.step()


def test_no_fallback_begins_in_a_recording(monkeypatch):
    def fail(*_):
        raise TargetError("it is new")

    monkeypatch.setattr(TARGETS["triton"], "prepare", fail)
    give_gradients(params := parameters([(4,)], device="meta"))
    optimizer = co.compile_step(co.SGD(params, lr=0.1), "triton")
    with recording(), pytest.raises(RuntimeError, match="cannot record this step: it is new"):
        optimizer.step()
    assert not co.explain(optimizer).fallbacks


class TwoGpus:
    """`torch.cuda`'s streams and graphs. A graph has only the work that is queued on its stream."""

    def __init__(self):
        self.current, self.streams = 0, {}
        self._default_capture_stream = None

    def Stream(self):
        return types.SimpleNamespace(index=self.current, work=[], wait_stream=lambda other: None)

    def CUDAGraph(self):
        return types.SimpleNamespace()

    def current_stream(self):
        return self.streams.setdefault(self.current, self.Stream())

    @contextlib.contextmanager
    def device(self, device):
        previous, self.current = self.current, device.index
        yield
        self.current = previous

    @contextlib.contextmanager
    def stream(self, stream):
        with self.device(stream):
            previous, self.streams[stream.index] = self.current_stream(), stream
            yield
            self.streams[stream.index] = previous

    @contextlib.contextmanager
    def graph(self, graph, stream=None):
        if stream is None:
            stream = self._default_capture_stream = self._default_capture_stream or self.Stream()
        start = len(stream.work)
        with self.stream(stream):
            yield
        graph.replay = stream.work[start:].copy

    def launch(self, device):
        with self.device(device):
            self.current_stream().work.append(device)


def test_capture_records_on_each_device(monkeypatch):
    gpus = TwoGpus()
    monkeypatch.setattr(torch, "get_device_module", lambda device: gpus)
    for device in (torch.device("cuda", 0), torch.device("cuda", 1)):
        assert record(lambda device=device: gpus.launch(device), device)() == [device]


@pytest.fixture
def pins(monkeypatch):
    """The storages that have been pinned. As with torch 2.10, none can be during a recording."""
    storages = []

    def pin(tensor):
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        storages.append((copy := tensor.clone()).untyped_storage())
        return copy

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(pinned, "MEMORY", pinned.PinnedMemory())
    return storages


def test_uploads_in_a_recording_come_from_pinned_memory_that_is_never_reused(pins, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda source, *_, **__: source)
    device, tables = torch.device("cuda"), [torch.arange(3).byte(), torch.rand(2, 5).double(), torch.rand(7)]
    with torch.inference_mode():
        coefficients.upload(tables[0], device)
    with recording():
        sources = [coefficients.upload(table, device) for table in tables]
    torch.testing.assert_close(sources, tables, rtol=0, atol=0)
    assert {source.untyped_storage().data_ptr() for source in sources} <= {pin.data_ptr() for pin in pins}


def test_spare_pinned_memory_that_runs_out_is_named_and_then_replaced(pins):
    half = torch.zeros(pinned.SPARE_BYTES // 2 + 1, dtype=torch.uint8)
    for _ in range(2):
        pinned.MEMORY.copy_of(half, False)
        with recording():
            pinned.MEMORY.copy_of(half, True)
            with pytest.raises(RuntimeError, match="used up the 4 MiB"):
                pinned.MEMORY.copy_of(half, True)

"""DDP as one GE graph and FSDP2 as a graph per block: two gloo ranks, and a fake group of eight."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import compiled_optim as co
from tests.ascend import native_stand_in, npu_ops
from tests.ascend.cases.checks import assert_safe, counts
from tests.ascend.load_torchair import load_torchair
from tests.ascend.recording import record_graphs
from tests.distributed.conftest import ranks  # noqa: F401
from tests.distributed.graph_mode import SCENARIOS, SETTINGS, SMALL_BUCKETS, Beside, normed, rows, squares
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import assert_equal, assert_same_on_all_ranks, mesh
from tests.support.slow import slow, slow_if, slowly

pytestmark = pytest.mark.stand_in
ATTENTION = "FlashAttentionScore", "FlashAttentionScoreGrad"


@contextlib.contextmanager
def npu():
    load_torchair()
    with npu_ops.traced_as_on("A2"), record_graphs() as recording:
        yield recording


def assert_chained(graph, buckets):
    sums = [node for node in graph.live_nodes if node.type == "HcomAllReduce"]
    assert len(sums) == buckets
    assert all(first in second.ancestors() for first, second in itertools.pairwise(sums))
    assert all(sums[-1] in node.ancestors() for node in graph.live_nodes if node.type == "ApplyAdamW")
    assert_safe([graph])


@pytest.mark.parametrize(
    "name", [slow_if(name.startswith(("has_unused", "weights", "accumulates")), name) for name in SCENARIOS]
)
@on_two_ranks
def test_ddp(name):
    with npu():
        SCENARIOS[name]("ascend")


def llama(layers=1):
    from tests.support.hugging_face import MODELS

    torch.manual_seed(0)
    model, batch = MODELS["llama"](None)
    model.config.num_hidden_layers = layers
    model = type(model)(model.config)
    torch.manual_seed(1 + dist.get_rank())
    return model, batch


def loss_of(model, batch):
    return model(**batch).loss


@slow
@on_two_ranks
def test_a_llama_is_one_graph_whatever_the_length_on_each_rank():
    with npu() as engine:
        model, batch = llama()
        beside = Beside(model, "ascend", loss_of, ddp={"bucket_cap_mb": 4000 / 2**20})
        for _ in range(3):
            beside.update(({key: value[:, dist.get_rank() :].clone() for key, value in batch().items()},))
    beside.check()
    (graph,) = set(engine.runs[-3:])
    assert counts([graph])["ApplyAdamW"] == len(list(model.parameters()))
    assert_chained(graph, 3)


@slow
@on_two_ranks
def test_a_graph_that_cann_refuses_on_one_rank_stops_neither():
    with npu(), pytest.MonkeyPatch.context() as patch:
        beside, run = Beside(normed(), "ascend", strict=False), native_stand_in.TorchNpuGraphBase.run

        def failing(self, *args):
            if dist.get_rank() == 1 and {"Tanh", "ApplyAdamW"} <= self._graph.op_counts().keys():
                raise RuntimeError("no kernel for this shape")
            return run(self, *args)

        patch.setattr(native_stand_in.TorchNpuGraphBase, "run", failing)
        with pytest.warns(co.FallbackWarning, match=["another rank", "no kernel"][dist.get_rank()]):
            for step in range(2):
                beside.update((rows(step),))
    beside.check()


@on_two_ranks
def test_strict_raises_on_every_rank():
    def loss(model, x):
        if dist.get_rank() == 1:
            torch._dynamo.graph_break()
        return squares(model, x)

    with npu(), pytest.raises(RuntimeError, match="strict=True"):
        (beside := Beside(normed(), "ascend", loss)).train(rows(0))
    assert_equal(beside.model.parameters(), normed().parameters())


def test_a_group_of_eight(engine):
    """Its all-reduce changes nothing, which leaves an eighth of this rank's gradient."""
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    try:
        reference = normed()
        model = DistributedDataParallel(copy.deepcopy(reference), init_sync=False, **SMALL_BUCKETS)
        optimizer = co.compile_step(co.AdamW(model.parameters(), **SETTINGS), "ascend", 1.0, strict=True)
        co.compile_train_step(lambda x: squares(model, x), optimizer)(rows(0))
        squares(reference, rows(0)).backward()
    finally:
        dist.destroy_process_group()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    torch.testing.assert_close(optimizer.grad_norm, norm / 8)
    assert_chained(engine.runs[-1], 3)
    assert "0,1,2,3,4,5,6,7" in next(n for n in engine.runs[-1].live_nodes if "Hcom" in n.type).attrs["group"]


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({}, 1e-5), slowly({"name": "lora"}, 1e-5), slowly({"bf16": True}, 2e-3)]
)
@on_two_ranks
def test_a_trainer_updates_in_one_graph_and_equals_the_stock_one(settings, tolerance, tmp_path):
    from tests.frameworks.trainer_runs import as_under_torchrun, assert_equals_stock

    with npu() as engine, as_under_torchrun():
        trainer, found = assert_equals_stock(tmp_path, "ascend", tolerance, **settings)
    assert_same_on_all_ranks(list(found["weights"].values()))
    last, trained = engine.runs[-1], [param for param in trainer.model.parameters() if param.requires_grad]
    assert counts([last])["ApplyAdamW"] == len(trained) and counts([last])["FlashAttentionScoreGrad"]
    assert_chained(last, 1)


def in_blocks(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh())
    return model


@pytest.mark.parametrize("checkpoints", [slowly(False), True])
@on_two_ranks
def test_a_sharded_llama_shares_a_graph_between_blocks_and_resumes(checkpoints, tmp_path):
    with npu() as engine:
        model, batch = llama(layers=2)
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        beside, batches = Beside(model, "ascend", loss_of, in_blocks), [(batch(),) for _ in range(3)]
        for step, each in enumerate(batches):
            if step == 2:
                dcp.save(dict(enumerate(get_state_dict(model, beside.optimizer))), checkpoint_id=tmp_path)
            start = len(engine.runs)
            beside.update(each)
        beside.check(replicas=False)
        runs = [graph for graph in engine.runs[start:] if counts([graph]).keys() & ATTENTION]
        assert [sum(counts([graph])[op] for graph in runs) for op in ATTENTION] == [
            4 if checkpoints else 2,
            2,
        ]
        assert len(set(runs)) == 2

        expected = [param.detach().clone() for param in model.parameters()]
        dcp.load(saved := dict(enumerate(get_state_dict(model, beside.optimizer))), checkpoint_id=tmp_path)
        set_state_dict(model, beside.optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])
        beside.train(*batches[2])
    assert_equal(model.parameters(), expected)

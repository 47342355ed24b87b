"""`ema_weights` where the forward pass reads a copy of the weights."""

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import assert_close, flattened, loss, network, sharded, train, train_alone

OPTIONS = {"lr": 0.1, "ema_decay": 0.9}
MODELS = {
    "fsdp2": lambda: sharded(network()),
    "fsdp2, gathered": lambda: sharded(network(), reshard_after_forward=False),
    "fsdp1": lambda: flattened(False),
    "fsdp1, original": lambda: flattened(True),
    "fsdp1, gathered": lambda: flattened(True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "zero": lambda: DistributedDataParallel(network()),
}


@torch.no_grad()
def evaluate(model, optimizer):
    before = loss(model, 9)
    with optimizer.ema_weights():
        inside = loss(model, 9)
    assert abs(inside - before) > 0.01
    return [before, inside, loss(model, 9)]


@pytest.mark.parametrize("name", MODELS)
@on_two_ranks
def test_the_forward_pass_sees_what_the_context_says(name):
    alone, model = network(), MODELS[name]()
    reference = co.SGD(alone.parameters(), **OPTIONS)
    if name == "zero":
        inner = (optimizer := ZeroRedundancyOptimizer(model.parameters(), co.SGD, **OPTIONS)).optim
    else:
        inner = optimizer = co.SGD(model.parameters(), **OPTIONS)
    for steps in (range(3), range(3, 5)):
        train_alone(alone, reference, steps)
        train(model, optimizer, steps)
        assert_close(evaluate(model, inner), evaluate(alone, reference))


@on_two_ranks
def test_summoned_weights_are_averages_or_refused():
    alone, model = network(), flattened(True)
    train_alone(alone, reference := co.SGD(alone.parameters(), **OPTIONS), range(2))
    train(model, optimizer := co.SGD(model.parameters(), **OPTIONS), range(2))
    with optimizer.ema_weights(), FullyShardedDataParallel.summon_full_params(model):
        assert_close(model.parameters(), [state["ema"] for state in reference.state.values()])
    with FullyShardedDataParallel.summon_full_params(model), pytest.raises(RuntimeError, match="summon_full"):
        optimizer.ema_weights().__enter__()


@on_two_ranks
def test_a_teachers_pass_may_come_between_forward_and_backward():
    alone, model = network(), sharded(network())
    train_alone(alone, co.SGD(alone.parameters(), **OPTIONS), range(3))
    train(model, optimizer := co.SGD(model.parameters(), **OPTIONS), range(2))
    students = loss(model, 2)
    with torch.no_grad(), optimizer.ema_weights():
        loss(model, 2)
    students.backward()
    optimizer.step()
    assert_close([loss(model, 9)], [loss(alone, 9)])


def test_autocast_does_not_keep_its_casts():
    model, teacher = network(), network()
    train_alone(model, optimizer := co.SGD(model.parameters(), **OPTIONS), range(3))
    teacher.load_state_dict({name: optimizer.state[p]["ema"] for name, p in model.named_parameters()})
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        before = loss(model, 9, 0)
        with optimizer.ema_weights():
            assert loss(model, 9, 0) == loss(teacher, 9, 0) != before
        assert loss(model, 9, 0) == before

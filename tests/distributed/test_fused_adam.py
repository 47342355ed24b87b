"""What is FusedAdam's own, on sharded weights."""

import torch
import torch.distributed as dist

import compiled_optim as co
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import assert_equal, network, sharded


@on_two_ranks
def test_a_master_can_be_set_from_this_ranks_part():
    weight = sharded(network(torch.bfloat16))[0].weight
    optimizer = co.FusedAdam([weight], master_weights=True)
    master = torch.randn(weight.shape)
    optimizer.set_scaled_state(weight, "master_param", master.chunk(2)[dist.get_rank()])
    assert_equal([optimizer.get_unscaled_state(weight, "master_param"), weight], [master, master.bfloat16()])


@on_two_ranks
def test_a_warm_up_counts_on_a_rank_whose_gradients_are_zero():
    weight = sharded(network())[0].weight
    optimizer = co.FusedAdam([weight], lr=0.0)
    weight.grad = torch.zeros_like(weight)
    weight.grad.to_local().fill_(dist.get_rank())
    optimizer.step()
    assert optimizer.param_groups[0]["step"] == 1

"""HCCL's ops, over the process group that torchair has named in the node."""

import torch.distributed as dist

from tests.ascend.ge.ops.registry import op


def group_named(name):
    """Without HCCL, torchair writes the group's tag and ranks where the communicator's name goes."""
    tag, ranks = (part.partition("=")[2] for part in name.split(";"))
    return dist.distributed_c10d._find_pg_by_ranks_and_tag(tag, list(map(int, ranks.split(","))))


@op("HcomAllReduce")
def all_reduce(x, *, reduction, group, fusion=0, fusion_id=-1):
    assert reduction == "sum", "HCCL has no mean"
    dist.all_reduce(total := x.contiguous().clone(), group=group_named(group))
    return total

"""A write through `.data` between two steps of an optimizer with fp32 masters."""

import torch

from tests.support.twins import give_gradients


def assert_a_write_is_honoured(optimizer, step):
    """`step` reads `.grad`. With an lr of 0, it may change only the masters of overwritten weights."""
    (group,) = optimizer.param_groups
    aliases = [param.data.view(-1) for param in group["params"]]  # No version counter sees these.
    for _ in range(2):
        give_gradients(group["params"])
        step()
    masters = [optimizer.state[param]["master_param"].view(-1) for param in group["params"]]
    expected = [master.clone() for master in masters]
    for alias, master in zip(aliases, expected, strict=True):
        assert not torch.equal(master[1::2], alias[1::2].float()), "there are no low bits to keep"
        alias[::4] = master[::4] = 0
        alias[2::4] = master[2::4] = 96
    written, group["lr"] = [alias.clone() for alias in aliases], 0.0
    give_gradients(group["params"])
    step()
    torch.testing.assert_close((aliases, masters), (written, expected), rtol=0, atol=0)

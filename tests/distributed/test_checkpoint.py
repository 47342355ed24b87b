"""torch.distributed.checkpoint, saved from FSDP2 on two ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor

import compiled_optim as co
from tests.distributed.ranks import in_both, on_two_ranks
from tests.distributed.training import (
    ADAM,
    FP8,
    STORAGE,
    assert_close,
    assert_equal,
    assert_ran_on,
    network,
    sharded,
    train,
    train_alone,
    whole,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def optimizer_for(model, storage, target="cpu", **overrides):
    cls, options = STORAGE[storage]
    return co.compile_step(cls(model.parameters(), **{**ADAM, **options, **overrides}), target, strict=True)


def save(model, opt, folder):
    dcp.save(dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True)), checkpoint_id=folder)


def load(model, opt, folder):
    weights, state = get_state_dict(model, opt)
    dcp.load({"model": weights, "opt": state}, checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)


def true_values(model, opt):
    """In fp32, which holds every format exactly, and which gloo can gather."""
    checkpoint = opt.state_dict()
    values = {name: whole(param.float()) for name, param in model.named_parameters()}
    for index, state in checkpoint["state"].items():
        values.update({f"{index}.{k}": whole(v.float()) for k, v in state.items() if "scale" not in k})
    group = checkpoint["param_groups"][0]
    return {**values, "lr": torch.tensor(group["lr"]), "step": torch.tensor(group.get("step", -1))}


def train_and_save(storage, folder, tilt=1.0):
    """`tilt` multiplies rank 1's gradients, so that the shards need different scales."""
    model = sharded(network(torch.bfloat16))
    opt = optimizer_for(model, storage)

    def tilted(*_):
        for param in model.parameters():
            param.grad.to_local().mul_(tilt ** dist.get_rank())

    with opt.register_step_pre_hook(tilted):
        train(model, opt, range(3))
    save(model, opt, folder)
    return model, opt


def saved_values(**arguments):
    model, opt = train_and_save(**arguments)
    values = {name: value.numpy() for name, value in true_values(model, opt).items()}
    return values, float(opt.state[model[0].weight].get("exp_avg_scale", 0))


def as_tensors(values):
    return {name: torch.from_numpy(value) for name, value in values.items()}


@pytest.mark.parametrize("storage", STORAGE)
@on_two_ranks
def test_two_ranks_resume_bit_for_bit(storage, tmp_path):
    model, opt = train_and_save(storage, tmp_path, tilt=2.0**-20)
    resumed_model = sharded(network(torch.bfloat16, seed=1))
    resumed = optimizer_for(resumed_model, storage, lr=1.0)
    load(resumed_model, resumed, tmp_path)
    torch.testing.assert_close(true_values(resumed_model, resumed), true_values(model, opt), rtol=0, atol=0)
    assert isinstance(resumed.state[resumed_model[0].weight]["exp_avg"], DTensor)

    train(resumed_model, resumed, range(3, 6))
    train(model, opt, range(3, 6))
    assert_ran_on(resumed)
    torch.testing.assert_close(true_values(resumed_model, resumed), true_values(model, opt), rtol=0, atol=0)


@pytest.mark.parametrize("storage", STORAGE)
def test_one_process_resumes_with_the_same_values(ranks, storage, tmp_path):
    (saved, scale), (_, other_scale) = in_both(
        ranks, saved_values, storage=storage, folder=tmp_path, tilt=0.25
    )
    model = network(torch.bfloat16, seed=1)
    opt = optimizer_for(model, storage, "eager", lr=1.0)
    load(model, opt, tmp_path)

    torch.testing.assert_close(true_values(model, opt), as_tensors(saved), rtol=0, atol=0)
    if storage in ("remainder_fp8", "fused_scaled"):
        assert scale != other_scale
        assert opt.state[model[0].weight]["exp_avg"].dtype == FP8
    train_alone(model, opt, [3])
    assert not torch.equal(model[0].weight.float(), as_tensors(saved)["0.weight"])


def test_merged_fp8_shards_lose_only_what_one_scale_cannot_hold(ranks, tmp_path):
    (saved, scale), _ = in_both(ranks, saved_values, storage="remainder_fp8", folder=tmp_path, tilt=2.0**-12)
    model = network(torch.bfloat16)
    opt = optimizer_for(model, "remainder_fp8", "eager")
    load(model, opt, tmp_path)

    found, expected = true_values(model, opt)["0.exp_avg"], as_tensors(saved)["0.exp_avg"]
    smallest_normal = scale * torch.finfo(FP8).tiny
    normal = expected.abs() >= smallest_normal
    assert torch.equal(found[normal], expected[normal])
    assert 0 < (found - expected).abs().max() <= smallest_normal * torch.finfo(FP8).eps / 2


def fp32_run(folder):
    model = sharded(network())
    opt = co.compile_step(co.AdamW(model.parameters(), **ADAM), strict=True)
    train(model, opt, range(2))
    save(model, opt, folder)


@pytest.mark.parametrize("cls", [co.AdamW, torch.optim.AdamW], ids=["ours", "torch"])
def test_one_process_continues_like_torch(ranks, cls, tmp_path):
    in_both(ranks, fp32_run, folder=tmp_path)
    model, reference = network(seed=1), network()
    opt = cls(model.parameters())
    load(model, opt, tmp_path)
    train_alone(model, opt, range(2, 4))
    train_alone(reference, torch.optim.AdamW(reference.parameters(), **ADAM), range(4))
    assert_close(model.parameters(), reference.parameters())


@on_two_ranks
def test_two_ranks_resume_from_an_unsharded_run(tmp_path):
    alone = network(torch.bfloat16)
    opt = optimizer_for(alone, "remainder_fp8")
    train_alone(alone, opt, range(3))
    save(alone, opt, tmp_path)
    model = sharded(network(torch.bfloat16, seed=1))
    resumed = optimizer_for(model, "remainder_fp8")
    load(model, resumed, tmp_path)
    assert_equal(true_values(model, resumed).values(), true_values(alone, opt).values())


@pytest.mark.parametrize(
    ("storage", "is_sharded", "way"),
    [
        case
        for case in itertools.product(STORAGE, [True, False], ["full", "broadcast", "flat"])
        if case != ("fused_remainder", False, "broadcast")  # It stays int16, as in Transformer Engine.
    ],
)
@on_two_ranks
def test_torchs_state_dict_options(storage, is_sharded, way):
    def build(seed):
        model = network(torch.bfloat16, seed=seed)
        model = sharded(model) if is_sharded else model
        return model, optimizer_for(model, storage, "eager")

    model, opt = build(0)
    train(model, opt, range(2)) if is_sharded else train_alone(model, opt, range(2))
    asked = {"flatten_optimizer_state_dict": True} if way == "flat" else {"full_state_dict": True}
    weights, state = get_state_dict(model, opt, options=StateDictOptions(**asked))
    if way == "broadcast" and dist.get_rank():
        weights, state = {}, {}
    resumed_model, resumed = build(1)
    options = StateDictOptions(**asked, broadcast_from_rank0=way == "broadcast")
    set_model_state_dict(resumed_model, weights, options=options)
    set_optimizer_state_dict(resumed_model, resumed, state, options=options)
    torch.testing.assert_close(true_values(resumed_model, resumed), true_values(model, opt), rtol=0, atol=0)
    for name in ("master_weights", "state_dtype"):
        assert resumed.param_groups[0].get(name) == opt.param_groups[0].get(name)

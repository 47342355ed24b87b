"""`compile_train_step` on Ascend always trains: as one graph, as separate graphs, or with the eager model."""

import contextlib
import copy
import warnings

import pytest
import torch
import torchair
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import compiled_optim as co
from compiled_optim.frontends.training.ladder import MOST_SHAPES
from tests.ascend import native_stand_in
from tests.ascend.cases.checks import assert_safe, counts
from tests.ascend.cases.same_masks import SameMasks
from tests.support.accumulating import follows_a_shared_scale
from tests.support.slow import slowly
from tests.support.transformer import Training
from tests.support.twins import assert_unchanged, snapshot


@contextlib.contextmanager
def one_warning(pattern):
    with pytest.warns(co.FallbackWarning, match=pattern) as caught:
        yield
    assert sum(warning.category is co.FallbackWarning for warning in caught) == 1


def normed(device):
    """Its buffers show whatever runs twice."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2)).to(device)
    return model


def squares(model, x):
    return model(x).square().mean()


def tanh_loss(model, x):
    return model(x).tanh().mean()


def steps(training, device, count=3, rows=6):
    for _ in range(count):
        training.step(torch.randn(rows, 4, device=device))
    return training.check()


class OddGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return (grad.square() + 2).digamma() * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    ("op", "loss"),
    [
        slowly("histc", lambda model, x: (model(x) * torch.histc(x, 2, -1, 1)).mean()),
        ("digamma", lambda model, x: OddGradient.apply(model(x)).mean()),
    ],
    ids=["forward", "backward"],
)
def test_an_op_that_torchair_lacks_takes_the_eager_model(op, loss, device, engine):
    strict = Training(normed(device), loss, target="ascend")
    before = snapshot(strict.optimizer)
    with pytest.raises(RuntimeError, match=f"strict=True.*{op}"):
        strict.train(torch.randn(6, 4, device=device))
    assert_unchanged(strict.optimizer, before)
    with one_warning(f"eager model with the compiled step.*{op}"):
        steps(Training(normed(device), loss, target="ascend", strict=False), device)
    assert counts(engine.runs[-1:])["ApplyAdamW"] == 5


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("ops", "rung"),
    [
        ({"Tanh", "ApplyAdamW"}, "separate graphs"),
        ({"TanhGrad"}, "eager model"),
        slowly({"Tanh"}, "eager model"),
    ],
    ids=str,
)
@pytest.mark.parametrize("moment", [slowly("compile"), "run"])
def test_an_error_from_cann_in_the_first_run_writes_nothing_twice(ops, rung, moment, device, monkeypatch):
    real = getattr(native_stand_in.TorchNpuGraphBase, moment)

    def failing(self, *args):
        results = real(self, *args)  # A run has then written all that it writes.
        if ops <= self._graph.op_counts().keys():
            raise RuntimeError(f"EZ3003: No supported Ops kernel and engine are found for {min(ops)}")
        return results

    monkeypatch.setattr(native_stand_in.TorchNpuGraphBase, moment, failing)
    training = Training(normed(device), tanh_loss, target="ascend", strict=False, max_grad_norm=0.1)
    with one_warning(f"{rung}.*{min(ops)}"):
        steps(training, device)


def test_shapes_past_the_bound_take_the_eager_model_and_known_ones_keep_their_graphs(device, engine):
    training = Training(nn.Linear(4, 2, bias=False).to(device), squares, "SGD", target="ascend", strict=False)
    graphs = {}
    for rows in range(1, MOST_SHAPES + 1):
        steps(training, device, 1, rows)
        graphs[rows] = engine.runs[-1]
    assert len(set(graphs.values())) == MOST_SHAPES
    assert all(min(node.attrs["shape"], default=0) >= 0 for run in graphs.values() for node in run.inputs)
    with one_warning(f"eager model.*{MOST_SHAPES} batch shapes"):
        for rows in (20, 21, 20):
            steps(training, device, 1, rows)
            assert "MatMul" not in str(counts(engine.runs[-1:]))
    loaded = len(engine.graphs)
    for rows, graph in graphs.items():
        steps(training, device, 1, rows)
        assert engine.runs[-1] is graph
    assert len(engine.graphs) == loaded


def test_a_shape_that_fails_leaves_the_others_their_graph(device, engine):
    def loss(model, x):
        return squares(model, x) * (x.abs().digamma().mean() if len(x) == 3 else 1)

    training = Training(nn.Linear(4, 2).to(device), loss, target="ascend", strict=False)
    steps(training, device, 1)
    graph = engine.runs[-1]
    with one_warning("eager model.*digamma"):
        steps(training, device, 2, rows=3)
    steps(training, device, 1)
    assert engine.runs[-1] is graph


@pytest.mark.parametrize("breaks", [False, True], ids=["one graph", "separate graphs"])
def test_a_head_outside_the_loss_is_not_decayed(breaks, device):
    def loss(model, x):
        hidden = model[0](x).tanh()
        used, unused = model[1](hidden), model[2](hidden)
        if breaks:
            torch._dynamo.graph_break()
        return used.square().mean() + unused.detach().mean()

    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)).to(device)
    training = Training(model, loss, target="ascend", strict=False, weight_decay=0.5)
    with one_warning("separate graphs") if breaks else contextlib.nullcontext():
        steps(training, device)
    assert model[2].weight not in training.optimizer.state


@pytest.mark.parametrize("hooked", [slowly(False), True], ids=["one graph", "separate graphs"])
def test_a_first_run_on_copies_leaves_no_trace(hooked, device):
    """Not where Dynamo keeps tensors in its graph, nor under a config that would freeze the copies."""
    config, training = torchair.CompilerConfig(), Training(normed(device), squares, strict=False)
    config.experimental_config.frozen_parameter, frozen = True, []

    def note_freezing(gm, example_inputs, config):
        if "mm" in gm.code:
            frozen.append(config.experimental_config.frozen_parameter.value)

    config.post_grad_custom_post_pass = note_freezing
    co.compile_step(training.optimizer, "ascend", compiler_config=config)
    for tensor in training.model.state_dict(keep_vars=True).values():
        torch._dynamo.mark_static_address(tensor, guard=True)
    if hooked:
        training.model[0].weight.register_hook(lambda grad: grad)
    with one_warning("separate graphs") if hooked else contextlib.nullcontext():
        steps(training, device)
    assert config.experimental_config.frozen_parameter and set(frozen) == {"0"}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(4, 24), nn.BatchNorm1d(6)
        self.bias = nn.Parameter(torch.randn(2, 6, 6))

    def forward(self, x, **options):
        query, key, value = self.norm(self.project(x)).view(len(x), 6, 3, 2, 4).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(query, key, value, **options).square().mean()


def attend(training, device):
    for _ in range(3):
        training.step(torch.randn(3, 6, 4, device=device))
    training.check()


def test_a_checkpointed_layer_may_change_python_state(device, engine):
    """As one does that uses the `kernels` package."""
    seen = {}

    def layer(model, x):
        seen["rows"] = len(x)
        return model(x).tanh()

    def loss(model, x):
        return checkpoint(layer, model, x, use_reentrant=False).square().mean()

    steps(Training(nn.Linear(4, 2).to(device), loss, target="ascend"), device)
    assert counts(engine.runs[-1:])["Tanh"] == 2 and seen == {"rows": 6}


def test_a_bias_takes_math_attention_and_is_trained(device, engine):
    model = Attention().to(device)
    attend(Training(model, lambda model, x: model(x, attn_mask=model.bias), target="ascend"), device)
    found = counts(engine.runs[-1:])
    assert (found["FlashAttentionScore"], found["ApplyAdamW"]) == (0, 5)


@pytest.mark.stand_in
@pytest.mark.parametrize("how", ["checkpointed", slowly("plain"), slowly("separate graphs")])
def test_attention_dropout_is_kept_beside_buffers(how, device, engine, monkeypatch):
    def loss(own, x):
        if how == "checkpointed" and own is model:
            return checkpoint(lambda x: own(x, dropout_p=0.5, is_causal=True), x, use_reentrant=False)
        return own(x, dropout_p=0.5, is_causal=True)

    model, masks, separates = Attention().to(device), SameMasks(monkeypatch), how == "separate graphs"
    training = Training(model, masks.around(loss, model), target="ascend", strict=not separates)
    if separates:
        model.project.weight.register_hook(lambda grad: grad)
    with one_warning("separate graphs") if separates else contextlib.nullcontext():
        attend(training, device)
    assert len(set(masks.replayed)) == 3
    assert_safe(engine.runs[-1:])


@pytest.mark.parametrize("op", ["npu_fusion_attention", "npu_fusion_attention_v3"])
@pytest.mark.parametrize("option", ["pse", "keep_prob"])
def test_a_direct_call_never_loses_its_bias_or_dropout(op, option, device):
    weight = torch.randn(1, 2, 6, 4, device=device, requires_grad=True)
    given = {option: torch.randn(1, 2, 6, 6, device=device) if option == "pse" else 0.5}
    optimizer = co.compile_step(co.SGD([weight]), "ascend", strict=True)
    attention = getattr(torch.ops.npu, op)
    train = co.compile_train_step(lambda: attention(*[weight] * 3, 2, "BNSD", **given)[0].sum(), optimizer)
    with pytest.raises(RuntimeError, match=f"strict=True.*{option}"):
        train()


def test_other_ops_that_torch_npu_replaces_before_autograd(device, engine):
    def loss(model, x):
        y, target = model(x), x.sigmoid()
        return (
            y.repeat_interleave(2, 1).square().mean()
            + y.gather(1, (x > 0).long()).mean()
            + y.bfloat16().softmax(1, dtype=torch.float32).square().mean()
            + functional.kl_div(y.log_softmax(1), target, reduction="batchmean")
            + functional.l1_loss(y, target)
            + functional.binary_cross_entropy_with_logits(y, target)
        )

    steps(Training(nn.Linear(4, 4).to(device), loss, target="ascend"), device)
    assert len(set(engine.runs[-3:])) == 1


def test_a_write_through_data_is_honoured_beside_the_fused_op(device, engine):
    weights = [nn.Parameter(torch.linspace(1, 2, 64, device=device).bfloat16())]
    weights, masters = [*weights, *copy.deepcopy(weights)], []
    for weight, target in zip(weights, ("ascend", "eager"), strict=True):
        optimizer = co.compile_step(co.AdamW([weight], master_weights=True), target, strict=True)
        train = co.compile_train_step(lambda weight=weight: weight.float().sum(), optimizer)
        train()
        weight.data[::2] = 0
        train()
        masters.append(optimizer.state[weight]["master_param"])
    torch.testing.assert_close(*masters, rtol=1e-6, atol=1e-7)
    assert weights[0][::2].abs().max() < 0.01 and counts(engine.runs[-1:])["ApplyAdamW"] == 1
    assert_safe(engine.runs[-1:])


@pytest.mark.parametrize("kind", ["a number", slowly("a tensor")])
def test_an_lr_that_the_function_sets_holds_for_that_call(kind, device):
    weight = nn.Parameter(torch.ones(2, device=device))
    optimizer = co.SGD([weight], lr=torch.tensor(1.0, device=device) if kind == "a tensor" else 1.0)

    def loss():
        optimizer.param_groups[0]["lr"] *= 0.5
        return weight.sum()

    train = co.compile_train_step(loss, co.compile_step(optimizer, "ascend"))
    with one_warning("separate graphs.*changes the optimizer"):
        train()
    with warnings.catch_warnings():  # On torch 2.7, a float that has changed takes the eager model.
        warnings.filterwarnings("ignore", ".*running the eager model.*_local_scalar_dense")
        train()
    assert weight.tolist() == [0.25, 0.25]


def test_a_weight_that_is_frozen_between_accumulating_calls_still_takes_its_step(device):
    training = Training(nn.Linear(4, 2).to(device), squares, "SGD", target="ascend", accumulate=2)
    steps(training, device, 1)
    for model in (training.model, training.expected):
        model.bias.requires_grad_(False)
    steps(training, device, 1)


def test_sums_follow_a_scale_that_another_graph_changes(device):
    follows_a_shared_scale("ascend", device)


def test_an_input_that_is_a_view_of_a_weight_is_read_before_the_update(device):
    weight = nn.Parameter(torch.ones(2, device=device))
    optimizer = co.compile_step(co.SGD([weight], lr=0.5), "ascend")
    train = co.compile_train_step(lambda x: (weight * x).sum(), optimizer)
    train(torch.ones(2, device=device))
    with one_warning("separate graphs.*shares its memory"):
        train(weight.detach())
    assert weight.tolist() == [0.25, 0.25]

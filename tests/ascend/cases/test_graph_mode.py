"""Scaling, clipping and the whole training step through torchair."""

import pytest
import torch

import compiled_optim as co
from tests.ascend.cases.checks import assert_safe, counts
from tests.ascend.ge.hazards import unordered_readers
from tests.support.documented import ASCEND_PAGES, run_examples
from tests.support.slow import slowly
from tests.support.transformer import Training, Transformer
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot

INF = float("inf")


@pytest.mark.parametrize(
    "options",
    [slowly({}), {"scaled": True, "max_grad_norm": 0.5}, slowly({"scaled": True, "capturable": True})],
    ids=str,
)
def test_a_transformer_trains_in_one_ordered_graph(options, device, engine):
    training = Training(Transformer().to(device), target="ascend", **options).on_tokens([1.0])
    before = len(engine.runs)
    training.on_tokens([1.0, INF if options else 1.0, 1.0, 1.0]).check()
    runs = engine.runs[before:]
    assert len(runs) == 4 and all(run is engine.runs[before - 1] for run in runs)
    assert counts(runs[:1])["ApplyAdamW"] == len(list(training.model.parameters()))
    assert "Sxpy" not in counts(runs)
    assert_safe(runs)


def test_without_the_ordering_pass_backward_would_race_the_update(device, engine, monkeypatch):
    def order_writes(gm):
        return 0

    monkeypatch.setattr("compiled_optim.targets.ascend.graph_passes.order_writes", order_writes)
    training = Training(Transformer().to(device), target="ascend")
    training.train(*torch.randint(11, (2, 3, 5), device=device), torch.ones((), device=device))
    assert "ApplyAdamW" in {hazard.writer.type for hazard in unordered_readers(engine.runs[-1])}


@pytest.mark.parametrize(
    ("name", "options", "op"),
    [("AdamW", {}, "ApplyAdamW"), ("SGD", {"momentum": 0.9, "nesterov": True}, "ApplyMomentumD")],
)
def test_a_fused_op_skips_through_its_scalars(name, options, op, device, engine):
    twins = Twins(
        name, parameters([(3, 4)], device=device), target="ascend", capturable=True, **options
    ).step(2)
    scaler, before = co.GradScaler(), snapshot(twins.optimizer)
    twins.params[0].grad = scaler.scale(torch.full_like(twins.params[0], INF))
    scaler.minimize(twins.optimizer)
    assert_unchanged(twins.optimizer, before)
    give_gradients(twins.expected)
    twins.params[0].grad = scaler.scale(twins.expected[0].grad)
    scaler.minimize(twins.optimizer)
    twins.reference.step()
    twins.check(tolerance=1e-5)
    assert (counts(engine.runs[-1:])[op], counts(engine.runs[-1:])["TensorMove"]) == (1, 0)
    assert_safe(engine.runs[-1:])


@pytest.mark.parametrize("page", ASCEND_PAGES)
def test_the_manuals_examples(page, engine):
    run_examples(page)
    assert counts(engine.runs)["ApplyAdamW"]

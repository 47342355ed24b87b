"""examples/soap.py, which is written with the public `Rule` alone."""

import pytest
import pytorch_optimizer
import torch

import compiled_optim as co
from examples.soap import SOAP
from tests.support.slow import slowly
from tests.support.twins import clones, parameters, snapshot, through_a_file, train

OPTIONS = {"lr": 0.05, "weight_decay": 0.1}


def build(params, **options):
    return co.compile_step(SOAP(params, frequency=3, **OPTIONS, **options), strict=True)


def test_it_equals_pytorch_optimizers_and_resumes():
    """Squares, since the eigenvectors of a singular matrix depend on rounding. The peer's QR is in fp32."""
    params = parameters([(6, 6), (6, 6), (4, 4)], torch.float64)
    start = clones(params)
    peer = train(pytorch_optimizer.SOAP(clones(params), precondition_frequency=3, **OPTIONS), range(11))
    saved = through_a_file(train(build(params), range(5)).state_dict())
    (resumed := build(params)).load_state_dict(saved)
    train(resumed, range(5, 11))
    torch.testing.assert_close(params, peer.param_groups[0]["params"], rtol=0, atol=1e-5)
    assert all((after - before).abs().mean() > 0.05 for after, before in zip(params, start, strict=True))


def test_an_oblong_matrix_follows_the_peer_from_the_same_bases():
    (param,), (twin,) = (params := parameters([(3, 7)], torch.float64)), clones(params)
    ours = train(build(params), range(9))
    peer = train(pytorch_optimizer.SOAP([twin], precondition_frequency=3, **OPTIONS), range(9))
    state, _ = ours.state[param], twin.data.copy_(param.detach())
    torch.testing.assert_close([state["left"], state["right"]], peer.state[twin]["GG"])
    peer.state[twin].update(
        Q=[state["q_left"].clone(), state["q_right"].clone()], exp_avg_sq=state["exp_avg_sq"].clone()
    )
    train(ours, range(9, 14)), train(peer, range(9, 14))
    torch.testing.assert_close(param, twin, rtol=0, atol=1e-5)


def test_vectors_get_adamw():
    params = parameters([(5,)])
    expected = train(torch.optim.AdamW(clones(params), betas=(0.95, 0.95), **OPTIONS), range(3))
    torch.testing.assert_close(snapshot(train(build(params), range(3)))[0], snapshot(expected)[0])


def test_each_factorisation_runs_only_on_its_steps():
    optimizer, seen = build(parameters([(4, 4)], torch.float64)), []
    for step in range(5):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(optimizer, [step])
        seen.append({event.name for event in profile.events()} & {"aten::_linalg_eigh", "aten::linalg_qr"})
    assert seen == [{"aten::_linalg_eigh"}, set(), set(), {"aten::linalg_qr"}, set()]


@pytest.mark.parametrize("steps_before", [slowly(0), 3])
def test_a_skipped_step_changes_nothing(steps_before):
    params = parameters([(4, 4)], torch.float64)
    expected = train(build(clones(params)), range(5))
    optimizer = train(build(params, skip_nonfinite=True, capturable=True), range(steps_before))
    params[0].grad = torch.full((4, 4), torch.nan).double()
    optimizer.step()
    torch.testing.assert_close(snapshot(train(optimizer, range(steps_before, 5)))[0], snapshot(expected)[0])

from bench.graph_mode import cli as graph_mode
from tests.support.slow import slow


def test_the_steps_agree(capsys):
    assert graph_mode.main(["--params", "lora", "--layers", "0", "--rounds", "2"]) == 0
    assert "unscale, clip and step" in capsys.readouterr().out


@slow
def test_every_comparison_runs_and_agrees(capsys):
    assert graph_mode.main(["--params", "lora", "--layers", "1", "--width", "8", "--rounds", "2"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("unscale, clip and step", "ours, one graph"))


def test_a_step_that_does_not_clip_is_caught(monkeypatch, capsys):
    monkeypatch.setattr(graph_mode, "clip_grad_norm_", lambda *_: None)
    assert graph_mode.main(["--params", "lora", "--layers", "0", "--rounds", "2"]) == 1
    assert "differs" in capsys.readouterr().err


def test_a_missing_device_is_bad_input(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert graph_mode.main(["--device", "cuda"]) == 2
    assert "no such device" in capsys.readouterr().err

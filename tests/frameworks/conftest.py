import os

import pytest

# Read when the frameworks are imported.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
pytest.register_assert_rewrite("tests.frameworks.runs")


def reset_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def no_global_state(tmp_path, monkeypatch):
    """The frameworks write to the working folder, the environment and process-wide singletons."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Other tests download a model.
    environment = dict(os.environ)
    reset_accelerate()  # The manual's recipes may have run in this process.
    yield
    reset_accelerate()
    os.environ.clear()
    os.environ.update(environment)

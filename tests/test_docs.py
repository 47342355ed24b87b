import doctest
import re
import runpy
import sys
from unittest import mock

import pytest
import torch

import compiled_optim as co
from tests.distributed.frameworks.recipes import recipe
from tests.support.documented import ASCEND_PAGES, PAGES, ROOT, examples, run_examples
from tests.support.twins import Twins


@pytest.mark.parametrize("page", [page for page in PAGES if page not in ASCEND_PAGES and examples(page)])
def test_examples_run(page):
    run_examples(page)


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    """Those that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(ROOT / page))
    assert [link for link in links if not leads_somewhere(link, ROOT / page)] == []


@pytest.mark.parametrize(
    "link", ["docs/absent.md", "docs/api.md#absent", "#absent", "#2-train-in-graph-mode"]
)
def test_a_broken_link_is_noticed(link):
    """The last is a comment in the README's example, which looks like a heading."""
    assert not leads_somewhere(link, ROOT / "README.md")


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in prose(ROOT / "README.md")] == []


# The manual's examples for these run beside their frameworks.
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in co.__all__
        if getattr(getattr(co, name), "__module__", "").startswith("compiled_optim")
        and name
        not in (
            "FallbackWarning",
            "install_ascend_passes",
            "use_in_deepspeed",
            "use_in_trainer",
            "swap_in_optimizer_params_and_state",
        )
    ],
)
def test_help_has_an_example_that_runs(name):
    model = torch.nn.Linear(4, 4)
    names = {"co": co, "torch": torch, "model": model, "optimizer": co.AdamW(model.parameters())}
    names |= {"batch": torch.ones(4), "loss_of": lambda batch: model(batch).sum()}
    names |= {"batches": torch.ones(2, 4)}
    found = doctest.DocTestParser().get_examples(getattr(co, name).__doc__)
    assert found
    exec("".join(example.source for example in found), names)


def test_the_mindspeed_recipe_resumes_its_checkpoints_compiled(monkeypatch):
    """MindSpeed needs an NPU, so its modules are mocks, and the call is Megatron 0.12's."""
    for name in (
        "mindspeed",
        "mindspeed.megatron_adaptor",
        "megatron",
        "megatron.core",
        "megatron.core.optimizer",
    ):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    twins, settings = Twins(target=None).step(2), {"lr": 0.01, "weight_decay": 0.01, "betas": (0.9, 0.999)}
    saved = twins.optimizer.state_dict()
    saved["state"] = {k: {n: v for n, v in own.items() if n != "step"} for k, own in saved["state"].items()}
    group = {**settings, "eps": 1e-8, "amsgrad": False, "maximize": False, "step": torch.tensor(2)}
    saved["param_groups"] = [{**group, "params": list(saved["state"])}]
    twins.optimizer = recipe("mindspeed").megatron.Adam(
        params=[{"params": twins.params}], eps=1e-8, **settings
    )
    twins.optimizer.load_state_dict(saved)
    torch.testing.assert_close(twins.step(2).params, twins.expected)
    assert {bucket.target for bucket in twins.report.buckets} == {"cpu"}


@pytest.mark.parametrize("name", ["compile_the_step", "muon", "soap"])
def test_the_example_programs_learn(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    losses = list(map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out)))
    assert losses[-1] < losses[0] / 10

import re

import pytest

from tests.support.documented import ASCEND_PAGES, FRAMEWORK_PAGE, PAGES, ROOT, examples, run_examples

RUN_ELSEWHERE = (*ASCEND_PAGES, FRAMEWORK_PAGE)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in RUN_ELSEWHERE and examples(page)])
def test_examples_run(page):
    run_examples(page)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text())
    assert [link for link in links if not (ROOT / page).parent.joinpath(link).exists()] == []

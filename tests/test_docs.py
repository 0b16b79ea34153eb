"""The Python examples of the README and the docs run as they are written."""

import re

import pytest

from harness.processes import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    return EXAMPLE.findall(page.read_text(encoding="utf-8"))


# The cluster example builds a whole manifest, and the manifest tests cover it.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name != "cli.md"], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    program = "\n".join(examples(page))
    for framework in re.findall(r"(?m)^import (torch|jax)\b", program):
        pytest.importorskip(framework)
    python(program, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []

"""Runs the manual's snippets, and follows its links."""

import re
from pathlib import Path

import pytest

import jaxgrad
from docs import write_rules

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name
)
def test_the_snippets_run(page, tmp_path, monkeypatch, request):
    request.addfinalizer(jaxgrad.disable)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    namespace = {"__name__": page.stem}
    for snippet in snippets(page):
        imports = " ".join(re.findall(r"^(?:from|import) .*", snippet, re.M))
        for library in {"flax", "equinox", "keras"} & set(re.findall(r"\w+", imports)):
            pytest.importorskip(library)
        exec(compile(snippet, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    links = re.findall(
        r"\]\((?!https?:)([^)#]+)", re.sub(r"`+.*?`+", "", page.read_text(), flags=re.S)
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_and_the_readme_leave_nothing_out():
    reference, readme = (ROOT / "docs/api.md").read_text(), PAGES[0].read_text()
    assert [name for name in jaxgrad.__all__ if not re.search(rf"\b{name}\b", reference)] == []
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_manual_has_the_rules_of_the_code():
    assert write_rules.PAGE.read_text() == write_rules.text(), "run python -m docs.write_rules"


def test_the_package_lists_its_own_names_and_no_other():
    assert {"Choices", "explain", "max_pool3d", "mul", "multiply", "tile"} < set(jaxgrad.__all__)
    assert not {"Any", "importlib", "ops", "sys"} & set(jaxgrad.__all__)

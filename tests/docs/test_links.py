"""Every link, anchor and source path that the manual names exists, and every page can be found from the README."""

import re

import pytest

from tests.docs.snippets import PAGES, ROOT, blocks

SOURCES = [
    path
    for folder in ("engine", "statemachine", "tests", "examples", ".ci")
    for path in [ROOT / folder, *(ROOT / folder).rglob("*")]
    if "__pycache__" not in path.parts
]
# These are the cookbook's file and the data folder's scratch space, not parts of this repository.
ELSEWHERE = {"tests/validate_temperature_logprobs.py", "warmloop.scratch/"}
CODE = "".join(path.read_text(encoding="utf-8") for path in SOURCES if path.suffix == ".py")


def links(page):
    """Each relative link's target file and anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    return [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def missing_sources(page):
    """The paths in backticks that no source file or folder ends with. A page may leave out a path's first folders."""
    named = re.findall(r"`([a-z0-9_./]+(?:\.py|\.sql|\.js|/))`", page.read_text(encoding="utf-8"))
    return [
        name
        for name in named
        if name not in ELSEWHERE and not any(path.as_posix().endswith("/" + name.rstrip("/")) for path in SOURCES)
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    assert broken_links(page) + missing_sources(page) == []


def test_broken_links_and_paths_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A title\n[a](#a-title) [b](#gone) [c](gone.md) `engine/service.py` `engine/gone.py` `gone/`")
    assert broken_links(page) == ["page.md#gone", "gone.md#"]
    assert missing_sources(page) == ["engine/gone.py", "gone/"]


def test_the_readme_links_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {readme} - {target for target, _ in links(readme)} == set()


def test_pages_that_the_source_names_exist():
    assert [name for name in re.findall(r"\bdocs/[\w/-]+\.md", CODE) if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", ["architecture.md", "guides/contribute.md", "guides/add-a-model-family.md"])
def test_names_in_the_developers_pages_are_in_the_source(page):
    path = ROOT / "docs" / page
    examples = "".join(text for _, text in blocks(path))
    named = re.findall(r"`(\w+)`", path.read_text(encoding="utf-8"))
    assert set(named) - set(re.findall(r"\w+", CODE + examples)) == set()

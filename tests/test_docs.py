"""Every link in the manual resolves, and so does every repository path that a page or a source file names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["benchmarks", "cluster", "deploy", "docs", "kernels", "placement", "tests", "workers"]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# A path runs from a top-level folder to a suffix or a slash, which skips placeholders such as deploy/NAME.
PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/(?:[\w.-]+/)*(?:[\w.-]+\.[a-z]+)?(?![\w/*])")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_resolve(page):
    broken = [
        f"{to}#{anchor}" for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))
    ]
    missing = [path for path in PATH.findall(page.read_text()) if not (ROOT / path).exists()]
    assert broken + missing == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {to for to, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


def test_pages_named_in_source_files_exist():
    sources = [file for folder in FOLDERS for pattern in ("*.py", "*.yaml") for file in (ROOT / folder).rglob(pattern)]
    named = {page for file in sources for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []

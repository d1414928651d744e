"""The README and docs/ as a reader follows them: every link leads somewhere, and to every page."""

import re

from tests.support import manual
from tests.support.external import ROOT

README = ROOT / "README.md"
PAGES = [*sorted((ROOT / "docs").rglob("*.md")), ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {manual.anchor(heading) for heading in headings}


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_its_file_and_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {file.name}#{anchor}"
        for page in (README, *PAGES)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert PAGES and set(PAGES) - {file for file, _ in links(README)} == set()


def test_the_internals_name_only_files_and_folders_that_exist():
    """A page may leave out the leading folders of a path."""
    folders = ("config", "journal", "node", "systemd", "tallynode", "tests", "wire")
    found = [path for name in folders for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    existing = [f"/{path.relative_to(ROOT)}" for path in found]
    named = {
        name.rstrip("/")
        for page in (ROOT / "docs/internals").glob("*.md")
        for name in re.findall(r"`([\w/]+(?:\.py|\.md|/))`", prose(page))
    }
    missing = {name for name in named if not any(path.endswith(f"/{name}") for path in existing)}
    assert named and missing == set()

"""Each behaviour that Net's own tests pin has a test here, or a line that says how we differ."""

import re

from tests.support.external import ROOT


def numbers(lists):
    return {int(number) for text in lists for number in re.findall(r"\d+", text)}


def test_every_behaviour_is_tested_or_said_to_differ():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    tested = numbers(re.findall(r"^@pytest\.mark\.behaviour\(([\d,\s]+)\)", sources, re.MULTILINE))
    page = (ROOT / "docs/reference/compatibility.md").read_text()
    differing = numbers(re.findall(r"\| ([\d, ]+) \|$", page.partition("## Differences")[2], re.M))
    checklist = (ROOT / "tests/interop/behaviours.md").read_text()
    listed = numbers(re.findall(r"^(\d+)\. ", checklist, re.MULTILINE))
    assert tested | differing == listed == set(range(1, 103))

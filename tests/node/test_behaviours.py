"""Each behaviour that Net's own tests pin has a test here, or a line that says how we differ."""

import re

from tests.support.external import ROOT, shared

BEHAVIOURS = set(range(1, 103))


def numbers(lists):
    return {int(number) for text in lists for number in re.findall(r"\d+", text)}


def test_every_behaviour_is_tested_or_said_to_differ():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    tested = numbers(re.findall(r"^@pytest\.mark\.behaviour\(([\d,\s]+)\)", sources, re.MULTILINE))
    page = (ROOT / "docs/compatibility.md").read_text()
    differing = numbers(re.findall(r"\| ([\d, ]+) \|$", page.partition("## Differences")[2], re.M))
    assert tested | differing == BEHAVIOURS


def test_the_list_has_not_grown():
    listed = re.findall(r"^(\d+)\. ", shared("spec/a2a-behaviours.md").read_text(), re.MULTILINE)
    assert numbers(listed) == BEHAVIOURS

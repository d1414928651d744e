import random

import pytest

from tallynode.node.artifacts.store import MAX_GAPS, Extents
from tallynode.wire.artifacts import file_name


def test_extents_know_the_first_missing_byte():
    rng = random.Random(0)
    for _ in range(50):
        extents, come = Extents(3), set(range(3))
        for _ in range(30):
            start = rng.randrange(60)
            end = start + rng.randrange(1, 9)
            extents.add(start, end)
            come |= set(range(start, end))
            assert extents.have == min(set(range(99)) - come)


def test_gaps_are_bounded_and_can_still_be_filled():
    extents = Extents(0)
    for n in range(1, MAX_GAPS + 1):
        assert extents.takes(2 * n)
        extents.add(2 * n, 2 * n + 1)
    assert (extents.takes(1000), extents.takes(0)) == (False, True)


@pytest.mark.parametrize(
    ("name", "safe"),
    [
        ("Q3 report (final).pdf", "Q3 report (final).pdf"),
        ("../../etc/passwd", ".._.._etc_passwd"),
        ("..", "attachment"),
        ("", "attachment"),
        ("a\nb\0\u202e", "a_b__"),
        ("é" * 255, "é" * 127),
    ],
)
def test_a_file_name_stays_one_component(name, safe):
    assert file_name(name) == safe

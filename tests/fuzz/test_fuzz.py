import pytest

from tallynode.wire import market
from tests.fuzz.harness import Finding, Target, fuzz
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_only_ever_refuses_and_its_memory_is_bounded(name):
    target = TARGETS[name]
    outcomes = fuzz(target, 0, 250)
    assert outcomes[False] or target.refusal == ()


def test_nested_arrays_that_claim_more_than_they_hold_get_no_room():
    # A market's reply is the one value whose type the first decoder does not know.
    done = b"\x82\xa6answer\xa4done\xa5reply"
    claims = done + b"\xdc\x75\x30" * 500 + bytes(30_000)
    assert fuzz(Target(market.read_answer, [done + b"\x90"], lambda *_: claims), 0, 3) == {False: 3}


@pytest.mark.parametrize(
    ("parse", "finding"),
    [
        (lambda data: data[4], "IndexError"),
        (lambda data: bytes(int.from_bytes(data[:3], "little")), "bytes allocated"),
    ],
)
def test_a_planted_fault_is_found(parse, finding):
    with pytest.raises(Finding, match=finding):
        fuzz(Target(parse, [b"\1\0\0\0x"]), 0, 250)

import pytest

from tallynode.config.model import Audience
from tallynode.wire.trust import Trust
from tests.config import test_load
from tests.config.test_load import FULL

read, refusal = test_load.read, test_load.refusal


@pytest.mark.parametrize(
    ("keys", "audience"),
    [
        ("", Audience(None, Trust.CLAIMED)),
        ('allow = ["bob", "7", 8]', Audience(frozenset({2**64 - 1, 7, 8}), Trust.PROVED)),
        ('allow = []\nmin_trust = "claimed"', Audience(frozenset(), Trust.CLAIMED)),
        ('min_trust = "Sealed"', Audience(None, Trust.SEALED)),
    ],
)
def test_a_list_demands_proof_unless_told_otherwise(read, keys, audience):
    assert read(FULL + keys).services[0].audience == audience


def test_the_policy_for_unproved_callers(read):
    assert read(FULL).unproved == "address_or_peer"
    assert read(FULL + '[access]\nunproved = "refuse"').unproved == "refuse"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('allow = "bob"', "allow (service 'summarize'): must be a list"),
        ('allow = ["bobby"]', "neither a node id nor a name in [[peers]]"),
        ("allow = [true]", "services[0].allow"),
        ('allow = ["18446744073709551616"]', "services[0].allow"),
        (f"allow = {[1] * 10_001}", "more than 10000"),
        ('min_trust = "announced"', 'one of "claimed", "proved", "sealed"'),
        ('[access]\nunproved = "strict"', 'one of "address_or_peer", "address", "refuse"'),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes_are_named(refusal, keys, cause):
    assert cause in refusal(FULL + keys)

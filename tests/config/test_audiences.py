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
        ('deny = ["bob", 8]', Audience(deny=frozenset({2**64 - 1, 8}))),
    ],
)
def test_a_list_demands_proof_unless_told_otherwise(read, keys, audience):
    assert read(FULL + keys).services[0].audience == audience


CAROL = '[[peers]]\nname = "carol"\nnode_id = 3\n'


def test_a_peer_may_be_allowed_other_addresses(read):
    def networks(value):
        return list(map(str, read(f"{FULL}{CAROL}calls_from = {value}").peers[-1].calls_from))

    assert networks('"anywhere"') == ["0.0.0.0/0", "::/0"]
    assert networks('["192.0.2.7/24", "::1"]') == ["192.0.2.0/24", "::1/128"]


def test_a_buyer_denies_providers_by_name_or_id(read):
    assert read(FULL + '[buying]\ndeny = ["bob", "7"]').denied_providers == {2**64 - 1, 7}


def test_the_policy_for_unproved_callers(read):
    assert read(FULL).unproved == "address"
    assert read(FULL + '[access]\nunproved = "refuse"').unproved == "refuse"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('allow = "bob"', "allow (service 'summarize'): must be a list"),
        ('allow = ["bobby"]', "neither a node id nor a name in [[peers]]"),
        ('[buying]\ndeny = ["bobby"]', "buying.deny: 'bobby' is neither a node id nor a name"),
        ("allow = [true]", "services[0].allow"),
        ('allow = ["18446744073709551616"]', "services[0].allow"),
        (f"allow = {[1] * 10_001}", "more than 10000"),
        ('min_trust = "announced"', 'one of "claimed", "proved", "sealed"'),
        ('[access]\nunproved = "strict"', 'one of "address", "address_or_peer", "refuse"'),
        (f'{CAROL}calls_from = ["example.org"]', "calls_from (peer 'carol'): must be \"anywhere\""),
        (f"{CAROL}calls_from = {['::1'] * 65}", "at most 64"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes_are_named(refusal, keys, cause):
    assert cause in refusal(FULL + keys)

"""The pure rules of membership: which rosters, sessions and tickets a node accepts."""

import pytest
from attrs import evolve
from msgspec.structs import replace

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.members import joining, roster
from tallynode.wire.members import state as rules
from tallynode.wire.members.roster import Member, SignedRoster
from tallynode.wire.members.state import MemberState
from tallynode.wire.msgpack_codec import dump

OWNER, BOB, EVE = (Identity.from_seed(bytes([number]) * 32) for number in range(3))


def member(identity):
    return Member(identity.node_id, None, identity.entity_id)


def changed(state, change, signer=OWNER):
    return rules.publish(state, signer, change(state.roster), 0)


NEW = rules.new_mesh(OWNER, b"0" * 32, 0)
FIRST = changed(NEW, lambda old: old.with_member(member(BOB)).with_member(member(EVE)))
SECOND = changed(FIRST, lambda old: old.rotated(b"1" * 32))
THIRD = changed(SECOND, lambda old: old.rotated(b"2" * 32, [member(EVE)]))


def applicant(identity, ticket):
    joiner = joining.Joiner(identity, "name", ticket, OWNER.noise_public, b"s" * 32, b"n" * 24)
    return joining.read_request(OWNER, joiner.request)


def test_a_holder_of_the_key_learns_the_owner_and_skips_rotations():
    state = rules.accept(MemberState(FIRST.key), BOB.node_id, THIRD.signed)
    assert (state.owner, state.keys) == (OWNER.node_id, (THIRD.key, SECOND.key, FIRST.key))


@pytest.mark.parametrize("victim", [MemberState(FIRST.key), FIRST])
def test_a_member_cannot_make_itself_the_owner(victim):
    seized = rules.name_owner(FIRST, EVE, EVE.node_id, 10**18)
    seized = changed(seized, lambda old: old.rotated(b"e" * 32), EVE)
    forged = SignedRoster.sign(EVE, replace(seized.roster, owner=OWNER.entity_id))
    for signed in (seized.signed, forged):
        with pytest.raises(Malformed, match="owner"):
            rules.accept(victim, BOB.node_id, signed)


def test_a_key_from_elsewhere_needs_the_operator_to_name_the_owner():
    plain = MemberState(b"k" * 32)
    owned = rules.name_owner(plain, OWNER, OWNER.node_id, 0)
    owned = changed(owned, lambda old: old.with_member(member(BOB)).rotated(b"1" * 32))
    with pytest.raises(Malformed, match="mesh owner"):
        rules.accept(plain, BOB.node_id, owned.signed)
    told = rules.name_owner(plain, BOB, OWNER.node_id, 0)
    assert rules.accept(told, BOB.node_id, owned.signed).key == owned.key


def test_a_new_owner_keeps_the_members_and_the_former_owner_is_not_obeyed():
    taken = rules.name_owner(SECOND, EVE, EVE.node_id, 0)
    bob = rules.name_owner(SECOND, BOB, EVE.node_id, 0)
    with pytest.raises(Malformed, match="owner"):
        rules.accept(bob, BOB.node_id, THIRD.signed)
    assert rules.accept(bob, BOB.node_id, taken.signed).roster.members == SECOND.roster.members


def test_no_replay_leads_back_to_an_old_key_or_an_old_list():
    for state in (THIRD, MemberState(THIRD.key)):
        with pytest.raises(Malformed, match="mesh key"):
            rules.accept(state, BOB.node_id, SECOND.signed)
    assert rules.accept(FIRST, OWNER.node_id, NEW.signed) is FIRST


def test_an_old_key_needs_a_member_who_signs_on_a_sealed_session():
    keyring, stranger = THIRD.keyring(), 7
    for node_id, key, sealed, entity, allowed in [
        (BOB.node_id, FIRST.key, True, BOB.entity_id, True),
        (BOB.node_id, FIRST.key, False, None, False),
        (BOB.node_id, THIRD.key, True, EVE.entity_id, False),
        (stranger, SECOND.key, True, None, False),
        (stranger, THIRD.key, False, None, True),
        (EVE.node_id, THIRD.key, True, EVE.entity_id, False),
    ]:
        assert keyring.allows(node_id, key, sealed=sealed, entity=entity) is allowed
    dialed = {key for chance in range(256) for key in keyring.keys_to_dial(BOB.node_id, chance)}
    assert dialed == set(THIRD.keys)
    assert keyring.keys_to_dial(stranger, 0) == (THIRD.key,)
    assert keyring.keys_to_dial(EVE.node_id, 0) == ()


def test_a_ticket_serves_one_node_until_it_expires_or_the_key_changes():
    ticket = joining.Ticket.issue(OWNER, NEW.key, b"t" * 16, 60)
    state, welcome = rules.redeem(NEW, OWNER, applicant(BOB, ticket), 0)
    assert welcome == joining.Welcome(NEW.key, OWNER.node_id, True)
    assert rules.redeem(state, OWNER, applicant(BOB, ticket), 0) == (state, welcome)
    for before, now, reason in [(state, 0, "used"), (NEW, 60, "expired"), (SECOND, 0, "cancelled")]:
        after, answer = rules.redeem(before, OWNER, applicant(EVE, ticket), now * 10**9)
        assert (after, answer.reason) == (before, reason)
    for altered in (evolve(ticket, expires_at=61), evolve(ticket, id=b"u" * 16)):
        with pytest.raises(Malformed, match="not issued"):
            applicant(EVE, altered)


def test_the_largest_roster_fits_in_a_response():
    nodes = [Member(2**64 - 1 - number, "é" * 32, b"e" * 32) for number in range(4096)]
    largest = replace(FIRST.roster, members=tuple(nodes[:2048]), removed=tuple(nodes[2048:]))
    for number in range(40):
        largest = largest.rotated(bytes([number]) * 32)
    signed = SignedRoster.sign(OWNER, largest)
    assert len(signed.roster.keys) == 1 + roster.MAX_OLD_KEYS
    assert len(dump(signed)) < 1 << 19
    with pytest.raises(roster.RosterFull):
        largest.with_member(member(BOB))


def test_no_repr_shows_a_key():
    shown = repr([THIRD, THIRD.roster, THIRD.signed, THIRD.keyring()])
    assert not any(repr(key)[2:-1] in shown or key.hex() in shown for key in THIRD.keys)

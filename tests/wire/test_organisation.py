"""The checks on a call's proof, and Net's own credentials."""

import pytest
from attrs import evolve

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.organisation import call_proof, credentials
from tallynode.wire.rpc.frames import RequestFrame
from tests.support.external import vector
from tests.support.memory import EPOCH_NS
from tests.support.organisation import NOW, MemoryOrganisation

ALICE, BOB, CAROL = (Identity.from_seed(letter * 32) for letter in (b"a", b"b", b"c"))
OURS, THEIRS = MemoryOrganisation(), MemoryOrganisation(b"t")
REQUEST = RequestFrame(ALICE.origin, 7, "net.a2a.task", 5, 0, (("name", b"value"),), b"body")


def signed(signer=ALICE, membership=None, grant=None, provider=BOB, secs_ago=0):
    held = membership or OURS.membership(ALICE), grant or OURS.grant(ALICE)
    signed_at = EPOCH_NS - secs_ago * 10**9
    return call_proof.signed(signer, *held, provider.entity_id, signed_at, REQUEST)


def check(request):
    return call_proof.check(OURS.authority(BOB), ALICE.node_id, request, EPOCH_NS)


def test_a_valid_proof_names_its_member():
    for request in (signed(), signed(grant=OURS.grant(ALICE, REQUEST.service))):
        assert check(request).membership.member == ALICE.entity_id
    assert check(REQUEST) is None


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (signed(signer=CAROL), "signature"),
        (signed(provider=CAROL), "signature"),
        (evolve(signed(), body=b"other"), "signature"),
        (evolve(signed(), call_id=8), "signature"),
        (evolve(signed(), service="net.a2a.cancel"), "signature"),
        (evolve(signed(), headers=signed().headers[1:]), "signature"),
        (evolve(signed(), headers=signed().headers * 2), "several proofs"),
        (signed(CAROL, OURS.membership(CAROL), OURS.grant(CAROL)), "another node"),
        (signed(grant=OURS.grant(CAROL)), "another node"),
        (signed(membership=THEIRS.membership(ALICE)), "another organisation"),
        (signed(grant=THEIRS.grant(ALICE)), "another organisation"),
        (signed(membership=OURS.membership(ALICE, start=NOW + 1)), "not valid yet"),
        (signed(membership=OURS.membership(ALICE, start=NOW - 9, secs=9)), "has expired"),
        (signed(grant=OURS.grant(ALICE, "net.a2a.status")), "another RPC service"),
        (signed(secs_ago=20), "clocks"),
        (signed(secs_ago=-21), "clocks"),
    ],
)
def test_any_other_proof_is_refused(frame, cause):
    with pytest.raises(Malformed, match=cause):
        check(frame)


def test_a_full_replay_table_refuses_one_member_until_its_proofs_expire():
    seen = call_proof.SeenCalls()
    for call_id in range(call_proof.MAX_REMEMBERED_CALLS_PER_MEMBER):
        seen.add(1, call_id, 10, 0)
    with pytest.raises(call_proof.TooManyCalls):
        seen.add(1, -1, 10, 9)
    seen.add(2, 0, 10, 9)
    seen.add(1, 0, 20, 10)


def test_nets_credentials_are_read_and_an_altered_one_is_not():
    frozen = vector("mesh/streaming_opening_frozen_credentials.json")
    for name, read in (
        ("membership_a_hex", credentials.read_membership),
        ("dispatcher_a_hex", credentials.read_dispatcher_grant),
    ):
        data = bytes.fromhex(frozen[name])
        assert read(data).member == data[32:64]
        with pytest.raises(Malformed):
            read(data[:32] + ALICE.entity_id + data[64:])

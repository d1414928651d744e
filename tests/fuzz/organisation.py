"""Fuzz targets for an organisation's credential files, call proofs and private announcements."""

import json
import struct
from functools import partial

from attrs import evolve

from tallynode.wire.organisation import call_proof, credentials, files, private_announcement
from tallynode.wire.organisation.authority import read_audience_key
from tallynode.wire.rpc.frames import RequestFrame
from tests.fuzz.harness import ALICE, BOB, Target
from tests.support.memory import EPOCH_NS
from tests.support.organisation import MemoryOrganisation

ORGANISATION = MemoryOrganisation()
CALLER, PROVIDER = ORGANISATION.authority(ALICE), ORGANISATION.authority(BOB)
REQUEST = RequestFrame(ALICE.origin, 7, "net.a2a.task", 0, 0, (), b"body")
SIGNED = call_proof.signed(ALICE, CALLER.membership, CALLER.grant, BOB.entity_id, EPOCH_NS, REQUEST)
TAGS = ["nrpc:net.a2a.task", "nrpc:net.a2a.status"]
ENVELOPE = private_announcement.encode(ALICE, CALLER, TAGS, 1, b"n" * 24, EPOCH_NS)
FLOORS = struct.pack("<QI32sI32sI", 1, 2, b"a" * 32, 1, b"b" * 32, 2)
REVOKED_GRANTS = struct.pack("<QIB32sQ", 1, 1, 2, CALLER.grant.id, 9)
OWN = {"organisation": ORGANISATION.id}


def _proof(header):
    request = evolve(REQUEST, headers=((call_proof.HEADER, header),))
    call_proof.check(PROVIDER, ALICE.node_id, request, EPOCH_NS)


def _announcement(event):
    if announced := private_announcement.read(private_announcement.envelope_of(event)):
        private_announcement.decrypt(announced, PROVIDER)


def _signed_announcement(body):
    envelope = body + ALICE.sign(private_announcement._DOMAIN + body)
    _announcement(private_announcement.as_event(envelope, 0))


def _signed(parse, domain, fields):
    """The organisation signs what the fuzzer makes, so that the inner parser is run."""
    uncached = getattr(parse, "__wrapped__", parse)
    return Target(lambda data: uncached(ORGANISATION.sign(domain, data)), [fields])


def _file(parse, **members):
    return Target(parse, [json.dumps({"version": 1, **members}).encode()])


_read_bundle = partial(credentials.read_bundle, **OWN)
_ENTRY = {"org": ORGANISATION.id.hex()}

TARGETS = {
    "call_proof": Target(_proof, [SIGNED.headers[0][1]]),
    "private_announcement": Target(_announcement, [private_announcement.as_event(ENVELOPE, 1)]),
    "private_announcement_body": Target(_signed_announcement, [ENVELOPE[:-64]]),
    "private_tags": Target(
        private_announcement.decode_tags, [private_announcement.encode_tags(TAGS)[:50]]
    ),
    "membership_certificate": _signed(
        credentials.read_membership,
        credentials.MEMBERSHIP_DOMAIN,
        CALLER.membership.encoded[32:-64],
    ),
    "dispatcher_grant": _signed(
        credentials.read_dispatcher_grant,
        credentials.DISPATCHER_DOMAIN,
        CALLER.grant.encoded[32:-64],
    ),
    "floors": _signed(_read_bundle, credentials.FLOORS_DOMAIN, FLOORS),
    "revoked_grants": _signed(_read_bundle, credentials.REVOKED_GRANTS_DOMAIN, REVOKED_GRANTS),
    "audience_key": Target(partial(read_audience_key, **OWN), [b"\2" + ORGANISATION.id * 3]),
    "membership_file": _file(files.read_membership, owner_cert=CALLER.membership.encoded.hex()),
    "grant_file": _file(files.read_dispatcher_grant, grant=CALLER.grant.encoded.hex()),
    "bundle_file": _file(
        partial(files.read_bundle, **OWN),
        bundle=ORGANISATION.sign(credentials.FLOORS_DOMAIN, FLOORS).hex(),
    ),
    "revocation_state": _file(
        partial(files.read_revocation_state, **OWN),
        floors=[_ENTRY | {"member": "61" * 32, "floor": 1}],
        revoked_grants=[_ENTRY | {"grant_id": "62" * 32, "kind": 2, "not_after": 9}],
    ),
}

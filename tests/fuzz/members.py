"""Fuzz targets for the roster, the exchange that redeems an invitation, and mesh.roster."""

from functools import partial

from nacl.public import Box, PrivateKey, PublicKey

from tallynode.config import invitation
from tallynode.config.model import HostPort
from tallynode.wire.members import joining, roster
from tallynode.wire.members import state as rules
from tallynode.wire.msgpack_codec import dump, load
from tests.fuzz.harness import ALICE, BOB, Target

SECRET, NONCE = b"s" * 32, b"n" * 24
FIRST = rules.new_mesh(ALICE, SECRET, 0)
TICKET = joining.Ticket.issue(ALICE, FIRST.key, b"t" * 16, 60)
JOINER = joining.Joiner(BOB, "bob", TICKET, ALICE.noise_public, SECRET, NONCE)
APPLICANT = joining.read_request(ALICE, JOINER.request)
JOINED, WELCOME = rules.redeem(FIRST, ALICE, APPLICANT, 0)
ROTATED = rules.publish(JOINED, ALICE, JOINED.roster.rotated(b"r" * 32), 0)
REPLIES = [APPLICANT.reply(answer, NONCE) for answer in (WELCOME, joining.Rejection("used"))]

_BOX = Box(PrivateKey(SECRET), PublicKey(ALICE.noise_public))
_REQUEST_HEAD = JOINER.request[:36]
_INVITATION = invitation.Invitation(TICKET, 1, ALICE.noise_public, HostPort("a.example", 1), "a")


def _accept(signed):
    rules.accept(rules.MemberState(FIRST.key), BOB.node_id, signed).keyring()


def _roster_reply(data):
    reply = load(data, roster.RosterReply)
    if reply.roster is not None:
        _accept(reply.roster)


def _signed_roster(body):
    """The owner signs whatever the fuzzer makes, so that the parser behind the signature is run."""
    _accept(roster.SignedRoster(body, ALICE.sign(roster._DOMAIN + body)))


def _encrypted_request(body):
    applicant = joining.read_request(ALICE, _REQUEST_HEAD + _BOX.encrypt(body, NONCE))
    rules.redeem(FIRST, ALICE, applicant, 0)


def _encrypted_reply(body):
    JOINER.read_reply(joining.REPLY_MAGIC + _BOX.encrypt(body, NONCE))


TARGETS = {
    "roster_version": Target(partial(load, kind=roster.Version), [dump(ROTATED.version)]),
    "roster_reply": Target(
        _roster_reply, [dump(roster.RosterReply(ROTATED.version, ROTATED.signed))]
    ),
    "roster": Target(_signed_roster, [ROTATED.signed.body]),
    "roster_file": Target(rules.decode, [dump(JOINED), dump(rules.MemberState(SECRET, 1))]),
    "join_request": Target(partial(joining.read_request, ALICE), [JOINER.request]),
    "join_request_body": Target(_encrypted_request, [_BOX.decrypt(JOINER.request[36:])]),
    "join_reply": Target(JOINER.read_reply, REPLIES),
    "join_reply_body": Target(_encrypted_reply, [_BOX.decrypt(reply[4:]) for reply in REPLIES]),
    "invitation": Target(
        lambda data: invitation.read(data.decode(errors="replace")),
        [invitation.write(_INVITATION).encode()],
        refusal=ValueError,
    ),
}

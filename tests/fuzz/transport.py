"""Fuzz targets for datagrams, and for the messages that a session carries."""

import json
import struct
from contextlib import suppress
from functools import partial

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc import fragments, frames
from tallynode.wire.session import MAX_REASSEMBLY_BYTES, Session
from tallynode.wire.transport import (
    announcement,
    hello,
    membership,
    noise,
    packet,
    proof,
    rendezvous,
    routing,
)
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.streams import NACK_EVENT
from tests.fuzz.harness import ALICE, BOB, Target
from tests.fuzz.mutations import as_json

PSK, SECRET = b"k" * 32, b"s" * 32
HEADERS = (("name", b"value"), ("other", b""))
BUDGET_BYTES = 64 << 20
_STEP = struct.Struct("<BHQQHHB")  # Header fields, the payload's length, and the pause after it.


def _session(emit, *, native, budget=None):
    keys = noise.SessionKeys(1, bytes(32), bytes(32), sealed=native)
    session = Session(keys, 1, budget or Budget(BUDGET_BYTES), emit, lambda at: None, 0.0)
    session.send(7, [b"short", bytes(3000), b"last"], 0.0)
    return session


def _datagrams(*, native):
    """Return the datagrams that two sessions send when one receives from the other."""
    sent = []
    one = _session(sent.append, native=native)
    one.tick(0.3)
    other = _session(sent.append, native=native)
    for datagram in sent[1:]:
        _, header, sealed = packet.decode(datagram)
        with suppress(Malformed):
            other.receive(header, other.cipher.open(header, sealed), 0.3)
    other.send_control(packet.NACK, NACK_EVENT.pack(7 | 1 << 48, 1, 1))
    other.send_control(packet.RESET, (7 | 1 << 48).to_bytes(8, "little"))
    other.tick(0.4)
    return sent


def _script(*, native):
    script = b""
    for datagram in _datagrams(native=native):
        _, header, sealed = packet.decode(datagram)
        payload = _session(id, native=native).cipher.open(header, sealed)
        fields = (
            header.flags,
            header.subprotocol,
            header.stream_id,
            header.sequence,
            header.event_count,
        )
        script += _STEP.pack(*fields, len(payload), 1) + payload
    return script


def _receive_script(script, *, native):
    """Give a session a run of packets from a peer that has the keys. Raises the last refusal."""
    budget, now, at, refusal = Budget(BUDGET_BYTES), 0.0, 0, None
    session = _session(id, native=native, budget=budget)
    for _ in range(40):
        if at + _STEP.size > len(script):
            break
        flags, subprotocol, stream, sequence, count, size, pause = _STEP.unpack_from(script, at)
        at += _STEP.size + size
        header = packet.Header(flags, subprotocol, 0, 0, 0, 1, stream, sequence, 0, size, count)
        try:
            session.receive(header, script[at - size : at], now)
        except packet.Dropped as dropped:
            refusal = refusal if dropped.counter == "ignored_resent" else dropped
        now += pause**2 / 500
        assert session.tick(now) > now
    session.close()
    assert budget.left == BUDGET_BYTES
    if refusal:
        raise refusal


def _initiator(**options):
    return noise.Initiator(ALICE.node_id, BOB.node_id, BOB.noise_public, PSK, SECRET, **options)


def _respond(opening):
    return noise.respond(BOB, PSK, opening, [ALICE.node_id], SECRET, seal=True)


def _signed_announcement(rng, data):
    """Mutate a document and sign it again, as a dishonest author could."""
    data = as_json(rng, data)
    with suppress(ValueError, TypeError, AttributeError, KeyError, RecursionError):
        members = json.loads(data)
        signed = {key: value for key, value in members.items() if key != "signature"}
        return json_codec.encode(
            members | {"signature": ALICE.sign(json_codec.encode(signed)).hex()}
        )
    return data


_PIECES = fragments.split(frames.Response(frames.OK, bytes(8100), HEADERS))


def _last_fragment(data):
    reassembly = fragments.Reassembly()
    reassembly.add(frames.decode_response(_PIECES[0]))
    reassembly.add(frames.decode_response(data))


_OPENINGS = [
    _initiator(routed=False).opening,
    _initiator(routed=True).opening,
    _initiator(routed=True, seal=True).opening,
]

TARGETS = {
    "datagram": Target(
        packet.decode,
        [_datagrams(native=False)[0], packet.encode_handshake(_OPENINGS[1], (1, 2))],
    ),
    "events": Target(partial(packet.decode_events, count=2), [packet.encode_events([b"a", b"bc"])]),
    "net session": Target(partial(_receive_script, native=False), [_script(native=False)]),
    "native session": Target(
        partial(_receive_script, native=True),
        [_script(native=True)],
        extra_bytes=MAX_REASSEMBLY_BYTES,
    ),
    "opening": Target(_respond, _OPENINGS),
    "handshake reply": Target(
        _initiator(routed=True, seal=True).finish, [_respond(_OPENINGS[2]).reply]
    ),
    "hello": Target(
        lambda data: hello.decode(data, ALICE.node_id, BOB.node_id, SECRET, initiator=True),
        [hello.encode(ALICE, BOB.node_id, SECRET, initiator=True)],
    ),
    "identity proof": Target(
        proof.decode,
        [
            proof.encode(message)
            for message in (
                proof.ChallengeRequest(1),
                proof.Challenge(1, SECRET, SECRET),
                proof.ChallengeResponse(1, SECRET, SECRET, bytes(64)),
                proof.Verdict(1, True, 0),
            )
        ],
    ),
    "membership": Target(
        membership.decode,
        [
            membership.Subscribe(7, "echo.replies.01").encode(),
            membership.SubscriptionAck(7, True, 0).encode(),
        ],
    ),
    "announcement": Target(
        announcement.read,
        [
            announcement.encode(
                ALICE,
                1,
                2,
                ["nrpc:echo", announcement.SEALS_TAG],
                {announcement.ADDRESS_KEY: "seller.example:7450"},
                reflex_addr="127.0.0.1:7450",
                noise_pubkey=list(ALICE.noise_public),
            )
        ],
        _signed_announcement,
    ),
    "pingwave": Target(routing.decode_pingwave, [routing.encode_pingwave(1, 2, 3)]),
    "withdrawal": Target(
        routing.decode_withdrawal, [routing.encode_withdrawal(routing.Withdrawal(1, 2))]
    ),
    "offer": Target(
        routing.decode_offer, [routing.encode_offer(routing.RouteOffer(1, 2, 3, 4, 5, b"x"))]
    ),
    "address": Target(
        routing.decode_address, [routing.encode_address(host, 1) for host in ("127.0.0.1", "::1")]
    ),
    "hole punching": Target(
        rendezvous.decode,
        [
            rendezvous.encode(message)
            for message in (
                rendezvous.PunchRequest(1, 2, ("127.0.0.1", 3)),
                rendezvous.Introduction(1, ("::1", 2), 3),
                rendezvous.PunchAck(1, 2),
                rendezvous.PunchRejection(1, 2, rendezvous.NO_SESSION),
            )
        ],
    ),
    "keep-alive": Target(rendezvous.decode_keepalive, [rendezvous.encode_keepalive(1)]),
    "frame": Target(
        frames.decode,
        [
            frames.encode_request(frames.RequestFrame(1, 2, "echo", 3, 0, HEADERS, b"body")),
            frames.response_prefix(1, 2, 3)
            + frames.encode_response(frames.Response(frames.OK, b"body", HEADERS)),
            frames.encode_cancel(1, 2, "echo"),
        ],
    ),
    "fragment": Target(_last_fragment, _PIECES[1:]),
}

"""Whatever arrives, the parsers raise only Malformed."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.session import MAX_INBOUND_STREAMS, Session
from tallynode.wire.transport import announcement, membership, noise, packet
from tallynode.wire.transport.budget import Budget

ALICE, BOB = Identity.from_seed(b"a" * 32), Identity.from_seed(b"b" * 32)
PSK, SECRET = b"k" * 32, b"s" * 32
ANNOUNCEMENT = announcement.encode(ALICE, 1, 2, ["nrpc:echo"])
SUBSCRIBE = membership.Subscribe(7, "echo.replies.0000000000000001").encode()
U64 = st.integers(0, 3) | st.integers(0, 2**64 - 1) | st.just(2**64 - 1)


@st.composite
def damaged(draw, *originals):
    data = draw(st.sampled_from(originals))
    start = draw(st.integers(0, len(data)))
    end = draw(st.just(len(data)) | st.integers(start, start + 4))
    return data[:start] + draw(st.binary(max_size=4)) + data[end:]


def initiator(psk=PSK, key=BOB.noise_public, *, routed=True):
    return noise.Initiator(ALICE.node_id, BOB.node_id, key, psk, SECRET, routed=routed)


def session():
    keys = noise.SessionKeys(1, bytes(32), bytes(32))
    return Session(keys, 1, Budget(1 << 20), lambda datagram: None, lambda at: None, 0.0)


@given(st.binary() | damaged(*(packet.encode_handshake(bytes(48), r) for r in (None, (1, 2)))))
def test_datagrams(data):
    with suppress(Malformed):
        packet.decode(data)


@given(st.binary() | damaged(initiator().opening, bytes(48)))
def test_handshakes(data):
    with suppress(Malformed):
        noise.respond(BOB, PSK, data, [ALICE.node_id], SECRET)
        assert data == initiator().opening
    with suppress(Malformed):
        assert initiator().finish(data) is None


@given(st.binary() | damaged(SUBSCRIBE, membership.SubscriptionAck(7, True, 0).encode()))
def test_membership(data):
    with suppress(Malformed):
        membership.decode(data)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(
    damaged(ANNOUNCEMENT)
    | st.dictionaries(
        st.sampled_from([*json.loads(ANNOUNCEMENT), "noise_pubkey", "hop_count"]), JSON, max_size=2
    ).map(lambda change: json.dumps(json.loads(ANNOUNCEMENT) | change).encode())
)
def test_announcements(data):
    with suppress(Malformed):
        assert announcement.read(data)[0] in (None, announcement.read(ANNOUNCEMENT)[0])


STREAM = 1 << 48
FEEDBACK = st.tuples(st.just(STREAM), U64, U64).map(
    lambda values: b"".join(value.to_bytes(8, "little") for value in values)
)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 0x01, 0x41, 0x20]),
            st.sampled_from([packet.RPC, packet.GRANT, packet.NACK, packet.RESET]),
            U64,
            U64,
            st.binary() | (FEEDBACK | st.binary(max_size=9)).map(packet.encode_event),
            st.integers(0, 2) | st.just(65535),
        )
    )
)
def test_authentic_packets(packets):
    ours = session()
    ours.send(STREAM, [b"a", b"b"], 0.0)
    for now, (flags, subprotocol, stream, sequence, payload, count) in enumerate(packets):
        header = packet.Header(flags, subprotocol, 0, 0, 0, 1, stream, sequence, 0, 0, count)
        with suppress(Malformed):
            ours.receive(header, payload, now)
        assert ours.tick(now) > now


def test_a_peer_cannot_open_streams_without_end():
    ours = session()

    def open_stream(stream, now):
        ours.receive(packet.Header(packet.RELIABLE, 0, 0, 0, 0, 1, stream, 0, 0, 0, 0), b"", now)

    for stream in range(MAX_INBOUND_STREAMS):
        open_stream(stream, 0.0)
    with pytest.raises(packet.Dropped, match="dropped_stream_limit"):
        open_stream(9999, 0.0)
    ours.tick(121.0)
    open_stream(9999, 121.0)


@pytest.mark.parametrize("routed", [True, False])
def test_a_handshake_needs_the_mesh_key_and_the_responders_key(routed):
    for wrong in ({"psk": b"x" * 32}, {"key": ALICE.noise_public}):
        with pytest.raises(Malformed):
            opening = initiator(**wrong, routed=routed).opening
            noise.respond(BOB, PSK, opening, [ALICE.node_id], SECRET)


def test_a_subscription_may_carry_a_token_and_a_queue_group_but_nothing_more():
    full = SUBSCRIBE[:-2] + b"\x03\x00tok\x02qg"
    assert membership.decode(full) == membership.decode(SUBSCRIBE)
    with pytest.raises(Malformed):
        membership.decode(full + b"!")

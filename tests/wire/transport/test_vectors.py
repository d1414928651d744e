"""Net's own fixtures and captured sessions, byte for byte."""

import json

import pytest
from attrs import astuple
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.rpc import fragments, frames
from tallynode.wire.session import Session
from tallynode.wire.transport import announcement, membership, noise, packet, streams
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.cipher import Cipher
from tests.support.external import vector

unhex = bytes.fromhex


def test_header():
    case = vector("wire/net_header.json")
    fields = case["fields"]
    nonce = unhex(fields["nonce_hex"])
    header = packet.Header(
        flags=packet.RELIABLE,
        subprotocol=0,
        channel=0,
        nonce_prefix=int.from_bytes(nonce[:4], "little"),
        counter=int.from_bytes(nonce[4:], "little"),
        session_id=int(fields["session_id"], 16),
        stream_id=int(fields["stream_id"], 16),
        sequence=fields["sequence"],
        origin=0,
        payload_bytes=fields["payload_len"],
        event_count=fields["event_count"],
    )
    assert packet.encode_header(*astuple(header)).hex() == case["hex"]
    assert packet.decode(unhex(case["hex"]) + bytes(64 + 16))[1] == header


@pytest.mark.parametrize("folder", ["wire", "mesh"])
def test_envelope(folder):
    case = vector(f"{folder}/routing_header.json")
    fields = case["fields"]
    envelope = packet.Envelope(
        fields["ttl"], fields["hop_count"], int(fields["src_id"], 16), int(fields["dest_id"], 16)
    )
    assert packet.encode_envelope(envelope).hex() == case["hex"]
    assert packet.decode(unhex(case["hex"]) + packet.encode_handshake(b"", None))[0] == envelope


def test_events():
    case = vector("wire/event_frame.json")
    events = [text.encode() for text in case["events_utf8"]]
    assert packet.encode_events(events).hex() == case["hex"]
    assert packet.decode_events(unhex(case["hex"]), 2) == events


def test_grant_and_nack():
    grant, nack = vector("wire/stream_window.json"), vector("wire/nack_payload.json")
    fields = grant["fields"]
    values = int(fields["stream_id"], 16), fields["total_consumed"], fields["ack_seq"]
    assert streams.GRANT_EVENT.pack(*values).hex() == grant["hex"]
    values = 0, int(nack["fields"]["next_expected"], 16), nack["fields"]["missing_bitmap"]
    assert streams.NACK_EVENT.unpack(bytes(8) + unhex(nack["hex"])) == values


def test_the_cipher_is_nets():
    case = vector("wire/aead_vector.json")
    sealed = ChaCha20Poly1305(unhex(case["key_hex"])).encrypt(
        unhex(case["nonce_hex"]), case["plaintext_utf8"].encode(), unhex(case["aad_hex"])
    )
    assert sealed.hex() == case["ciphertext_and_tag_hex"]


@pytest.mark.parametrize("folder", ["wire", "mesh"])
def test_signed_announcement(folder):
    case = vector(f"{folder}/capability_announcement_leaf.json")
    keys, fields = case["identity"], case["json"]
    identity = Identity.from_seed(unhex(keys["entity_secret_hex"]), unhex(keys["noise_secret_hex"]))
    tags = fields["capabilities"]["tags"]
    encoded = announcement.encode(
        identity, 7, fields["timestamp_ns"], tags[::-1], noise_pubkey=list(identity.noise_public)
    )
    assert encoded == case["bytes_utf8"].encode()
    expected = announcement.Announcement(
        int(keys["node_id"]), identity.entity_id, 7, 300, frozenset(tags)
    )
    assert announcement.read(encoded)[0] == expected
    rearranged = json.dumps({"unknown": 1, **fields}, sort_keys=True, indent=1)
    assert announcement.read(rearranged.encode())[0] == expected
    for change in ({"version": 8}, {"noise_pubkey": None}, {"node_id": 1}, {"reflex_addr": "a:1"}):
        with pytest.raises(Malformed):
            announcement.read(json.dumps(fields | change).encode())[0]


@pytest.mark.parametrize("name", ["capability_announcement", "capability_announcement_rtc"])
def test_unsigned_announcements_are_refused(name):
    with pytest.raises(Malformed):
        announcement.read(vector(f"mesh/{name}.json")["bytes_utf8"].encode())[0]


class Capture:
    """One captured session, with its handshake done by our code."""

    def __init__(self, index):
        case = vector("wire/captured_sessions.json")
        self.facts = case["sessions"][index]
        self.us = Identity.from_seed(
            unhex(case["local_identity_seed_hex"]), unhex(case["local_noise_secret_hex"])
        )
        self.wheel = Identity.from_seed(unhex(case["wheel_identity_seed_hex"]))
        psk, secret = unhex(case["psk_hex"]), unhex(case["local_ephemeral_secret_hex"])
        opening, reply, *self.rest = self.facts["datagrams"]
        self.handshake = unhex(opening["hex"]), unhex(reply["hex"])
        first, second = (packet.decode(d)[2][packet.HEADER_BYTES :] for d in self.handshake)
        ids = self.us.node_id, self.wheel.node_id
        if self.facts["local_role"] == "responder":
            accepted = noise.respond(self.us, psk, first, [5, self.wheel.node_id], secret)
            assert accepted.node_id == self.wheel.node_id
            self.keys, self.sent = accepted.keys, packet.encode_handshake(accepted.reply, None)
        else:
            key = unhex(self.facts["wheel_noise_public_hex"])
            initiator = noise.Initiator(*ids, key, psk, secret, routed=True)
            self.keys = initiator.finish(second)
            self.sent = packet.encode_handshake(initiator.opening, ids)


@pytest.mark.parametrize("index", [0, 1])
def test_captured_handshake(index):
    capture = Capture(index)
    facts, keys = capture.facts, capture.keys
    ours, theirs = facts["initiator_tx_key_hex"], facts["responder_tx_key_hex"]
    if facts["local_role"] == "responder":
        ours, theirs = theirs, ours
    assert capture.sent == capture.handshake[facts["local_role"] == "responder"]
    assert keys == noise.SessionKeys(int(facts["session_id"], 16), unhex(ours), unhex(theirs))


def rebuild(capture, header, event):
    """What our encoders make of the values in one of the captured events."""
    if header.subprotocol == packet.MEMBERSHIP:
        return membership.decode(event).encode()
    if header.subprotocol == packet.ANNOUNCEMENT:
        theirs = announcement.read(event)[0]
        timestamp = json.loads(event)["timestamp_ns"]
        return announcement.encode(capture.us, theirs.version, timestamp, theirs.tags)
    frame = frames.decode(event)
    if isinstance(frame, frames.RequestFrame):
        return frames.encode_request(frame)
    caller = capture.us if header.origin == capture.wheel.origin else capture.wheel
    channel = frames.reply_hash("net.a2a.status", caller.origin)
    (whole,) = fragments.split(frame.response)
    return frames.response_prefix(header.origin, frame.call_id, channel) + whole


@pytest.mark.parametrize("index", [0, 1])
def test_a_session_reproduces_every_captured_packet(index):
    capture = Capture(index)
    emitted = []
    session = Session(capture.keys, capture.us.origin, Budget(9999), emitted.append, id, 0.0)
    keys = capture.keys
    mirror = Cipher(noise.SessionKeys(keys.session_id, keys.receive, keys.send))
    segments = []
    for entry in capture.rest:
        datagram = unhex(entry["hex"])
        if "plaintext_hex" not in entry:
            with pytest.raises(packet.Dropped, match="ignored_pingwave"):
                packet.decode(datagram)
            continue
        _, header, sealed = packet.decode(datagram)
        payload = (session.cipher if entry["from"] == "wheel" else mirror).open(header, sealed)
        assert payload.hex() == entry["plaintext_hex"]
        events = packet.decode_events(payload, header.event_count)
        if header.subprotocol != packet.GRANT:
            events = [rebuild(capture, header, event) for event in events]
            assert packet.encode_events(events) == payload
        if entry["from"] == "wheel":
            session.receive(header, payload, 0.0)
            continue
        if header.flags & packet.HEARTBEAT:
            session.tick(0.0)
        elif header.subprotocol == packet.GRANT:
            session.send_grants()
        elif header.subprotocol == packet.RPC:
            segments.append(session.send(int.from_bytes(events[0][24:32], "little"), events, 0.0))
        else:
            session.send_control(header.subprotocol, events[0])
        assert emitted == [datagram]
        emitted.clear()
    assert [segment.settled for segment in segments] == [True]


def test_a_sealed_session_has_the_keys_of_noises_split():
    """The expected values come from the `noiseprotocol` package, given the same secrets."""
    alice, bob, psk = Identity.from_seed(b"a" * 32), Identity.from_seed(b"b" * 32), b"p" * 32
    ids = alice.node_id, bob.node_id
    initiator = noise.Initiator(*ids, bob.noise_public, psk, b"i" * 32, routed=True, seal=True)
    accepted = noise.respond(bob, psk, initiator.opening, ids[:1], b"r" * 32, seal=True)
    keys = initiator.finish(accepted.reply)
    assert keys.digest.hex() == "fa323b8b35b2a6c9b4f85d7d706feff8c2a125878ffdd6435db911004440aa2d"
    assert keys.send.hex() == "d4fc0b8a40117137a528f0af353f12f66239aa239a11a6495c49526f4db58624"
    assert keys.receive.hex() == "7b6ec930463242dc9b0ae5b6837d328846027b5d7e452f96c016c8b563b8fdfe"
    assert accepted.keys == noise.SessionKeys(keys.session_id, keys.receive, keys.send, sealed=True)
    assert initiator.finish(accepted.reply[: noise.EMPTY_MESSAGE_BYTES]) is None

import hashlib
import struct

import msgpack
import pytest
from blake3 import blake3
from msgspec import structs
from nacl.signing import VerifyKey

from tallynode.wire import market
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.rpc import frames

SIGNER = Identity.from_seed(bytes(range(32)))
U64 = 2**64 - 1


def test_the_signed_bytes_are_as_documented():
    (part,) = market.sign(SIGNER, U64, "tally.market.do", b"\x80", "k", 2**40)
    message = b"tally.market.request.v1\0\x96\xcf" + b"\xff" * 8 + b"\xaftally.market.do\x01"
    message += b"\xc4\x20" + blake3(b"\x80").digest() + b"\xa1k\xcf" + struct.pack(">Q", 2**40)
    assert VerifyKey(SIGNER.entity_id).verify(message, part.header.signature) == message


def test_fields_and_tags_keep_their_names_on_the_wire():
    (part,) = market.sign(SIGNER, 1, "s", b"abc", None, 0)
    assert list(msgpack.unpackb(market.encode(part))) == ["seal", "index", "data"]
    answers = market.Done.of(1), market.More(), market.MarketRefusal("busy", "why", True)
    assert [msgpack.unpackb(market.encode(answer)) for answer in answers] == [
        {"answer": "done", "reply": 1},
        {"answer": "more"},
        {"answer": "refusal", "code": "busy", "message": "why", "at_door": True},
    ]


@pytest.mark.parametrize("size", [1, 7000, 7001, market.MAX_BODY_BYTES])
def test_every_part_fits_a_packet(size):
    body, service = hashlib.shake_128().digest(size), market.service("x" * 32)
    key = "\U0001f600" * market.MAX_KEY_LENGTH
    sent = [market.encode(part) for part in market.sign(SIGNER, U64, service, body, key, U64)]
    for data in sent:
        frames.encode_request(frames.RequestFrame(U64, U64, service, U64, 0, (), data))
    assert b"".join(market.read_part(data).data for data in sent) == body


@pytest.mark.parametrize("change", [{"index": 1}, {"index": -1}, {"data": b""}, {"data": b"abcd"}])
def test_a_part_out_of_place_is_malformed(change):
    (part,) = market.sign(SIGNER, 1, "s", b"abc", None, 0)
    with pytest.raises(Malformed):
        market.read_part(market.encode(structs.replace(part, **change)))

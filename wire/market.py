"""The messages of the `tally.market.*` RPC services.

A caller signs the digest of a request, and sends the request in parts that each fit one packet.
Every part carries the signed header. The market answers `More` to each part but the last, and
performs the request when the last part arrives.
"""

from typing import Annotated, Any

import msgpack
from blake3 import blake3
from msgspec import Meta, Raw, Struct, field, structs

from tallynode.wire.admin.market_requests import MAX_KEY_LENGTH
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, SIGNATURE_BYTES, Identity, verify
from tallynode.wire.msgpack_codec import dump, load

PART_BYTES = 7000  # Even with the longest header, a part fits one packet.
MAX_BODY_BYTES = 576 << 10  # This holds the largest artifact and its text.
MAX_LIFE_NS = 300 * 10**9
MAX_MESSAGE_LENGTH = 2048

# No other message that the identity key signs begins with this prefix.
_DOMAIN = b"tally.market.request.v1\0"
_DIGEST_BYTES = 32


def service(operation: str) -> str:
    return f"tally.market.{operation}"


class SignedHeader(Struct, frozen=True, kw_only=True):
    """Says who made a request, and proves it. `key` is the request's idempotency key.

    The market's node id and the service's name are signed but not sent. The receiver supplies its
    own, so a request is valid at only one market and for only one operation.
    """

    entity: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
    key: Annotated[str, Meta(min_length=1, max_length=MAX_KEY_LENGTH)] | None
    expires_ns: Annotated[int, Meta(ge=0)]
    size: Annotated[int, Meta(ge=1, le=MAX_BODY_BYTES)]
    digest: Annotated[bytes, Meta(min_length=_DIGEST_BYTES, max_length=_DIGEST_BYTES)]
    signature: Annotated[bytes, Meta(max_length=SIGNATURE_BYTES)] = b""

    @property
    def parts(self) -> int:
        return -(-self.size // PART_BYTES)

    def message(self, market: int, service: str) -> bytes:
        # The reference msgpack library writes the signed array, so that a client in any language
        # can produce the same bytes.
        signed: bytes = msgpack.packb(
            [market, service, self.size, self.digest, self.key, self.expires_ns]
        )
        return _DOMAIN + signed

    def is_for(self, market: int, service: str) -> bool:
        return verify(self.entity, self.message(market, service), self.signature)

    def is_current(self, now_ns: int) -> bool:
        return now_ns < self.expires_ns <= now_ns + MAX_LIFE_NS

    def covers(self, body: bytes) -> bool:
        return blake3(body).digest() == self.digest


class RequestPart(Struct, frozen=True):
    """One piece of a request's body, which is sent as one RPC call."""

    header: SignedHeader = field(name="seal")
    index: Annotated[int, Meta(ge=0)]
    data: bytes

    @property
    def is_last(self) -> bool:
        return self.index == self.header.parts - 1


class _Answer(Struct, frozen=True, tag_field="answer", tag=str.lower):
    pass


class Done(_Answer, frozen=True):
    """The market has performed the request."""

    reply: Raw  # Still encoded. The caller knows the reply's type, and decodes it with `load`.

    @classmethod
    def of(cls, reply: object) -> "Done":
        return cls(Raw(dump(reply)))


class More(_Answer, frozen=True):
    """The part was stored. As the answer to a last part, this asks for all parts again."""


class MarketRefusal(_Answer, frozen=True, tag="refusal"):
    """The market has refused the request."""

    code: Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_]{0,63}\Z")]
    message: Annotated[str, Meta(max_length=MAX_MESSAGE_LENGTH)]
    # This attempt was refused before the operation ran, for example by a rate limit. The refusal
    # therefore does not say whether an earlier attempt at the same request took effect.
    not_attempted: bool = field(default=False, name="at_door")


MarketAnswer = Done | More | MarketRefusal
_ANY_ANSWER: Any = MarketAnswer  # mypy does not accept a union where it expects a class.


def sign(
    identity: Identity, market: int, service: str, body: bytes, key: str | None, expires_ns: int
) -> list[RequestPart]:
    digest = blake3(body).digest()
    header = SignedHeader(
        entity=identity.entity_id, key=key, expires_ns=expires_ns, size=len(body), digest=digest
    )
    header = structs.replace(header, signature=identity.sign(header.message(market, service)))
    return [
        RequestPart(header, index, body[index * PART_BYTES : (index + 1) * PART_BYTES])
        for index in range(header.parts)
    ]


def encode(value: RequestPart | MarketAnswer) -> bytes:
    return dump(value)


def read_part(data: bytes) -> RequestPart:
    """Decode a part and check its size. The signature is not checked here."""
    part = load(data, RequestPart)
    left = part.header.size - part.index * PART_BYTES
    if not part.data or len(part.data) != min(left, PART_BYTES):
        raise Malformed("a part has the wrong index or length")
    return part


def read_answer(data: bytes) -> MarketAnswer:
    answer: MarketAnswer = load(data, _ANY_ANSWER)
    return answer

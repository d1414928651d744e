"""The `tally.market.*` services: a signed request in one or more parts, and its answer."""

from typing import Annotated, Any

import msgpack
from blake3 import blake3
from msgspec import Meta, Raw, Struct, structs

from tallynode.wire.admin.market_requests import MAX_KEY_LENGTH
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, SIGNATURE_BYTES, Identity, verify
from tallynode.wire.msgpack_codec import dump, load

PART_BYTES = 7000  # With the longest seal, a part still fits one packet.
MAX_BODY_BYTES = 576 << 10  # The largest artifact and its text, with room to spare.
MAX_LIFE_NS = 300 * 10**9
MAX_MESSAGE_LENGTH = 2048

_DOMAIN = b"tally.market.request.v1\0"  # Nothing else that the identity key signs begins so.
_DIGEST_BYTES = 32


def service(operation: str) -> str:
    return f"tally.market.{operation}"


class Seal(Struct, frozen=True, kw_only=True):
    """The market and the service are signed but not sent: the receiver supplies its own."""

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


class Part(Struct, frozen=True):
    seal: Seal
    index: Annotated[int, Meta(ge=0)]
    data: bytes

    @property
    def is_last(self) -> bool:
        return self.index == self.seal.parts - 1


class _Answer(Struct, frozen=True, tag_field="answer", tag=str.lower):
    pass


class Done(_Answer, frozen=True):
    reply: Raw  # Still encoded. The caller knows the reply's type, and decodes it with `load`.

    @classmethod
    def of(cls, reply: object) -> "Done":
        return cls(Raw(dump(reply)))


class More(_Answer, frozen=True):
    """This part is kept. To a last part: earlier ones are missing, so send them all again."""


class Refusal(_Answer, frozen=True):
    code: Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_]{0,63}\Z")]
    message: Annotated[str, Meta(max_length=MAX_MESSAGE_LENGTH)]
    # The market never saw this attempt, so the refusal says nothing about an earlier one.
    at_door: bool = False


Answer = Done | More | Refusal
_ANY_ANSWER: Any = Answer  # mypy takes no union where it expects a class.


def sign(
    identity: Identity, market: int, service: str, body: bytes, key: str | None, expires_ns: int
) -> list[Part]:
    digest = blake3(body).digest()
    seal = Seal(
        entity=identity.entity_id, key=key, expires_ns=expires_ns, size=len(body), digest=digest
    )
    seal = structs.replace(seal, signature=identity.sign(seal.message(market, service)))
    return [
        Part(seal, index, body[index * PART_BYTES : (index + 1) * PART_BYTES])
        for index in range(seal.parts)
    ]


def encode(value: Part | Answer) -> bytes:
    return dump(value)


def read_part(data: bytes) -> Part:
    """Well formed, but not yet checked against its seal."""
    part = load(data, Part)
    left = part.seal.size - part.index * PART_BYTES
    if not part.data or len(part.data) != min(left, PART_BYTES):
        raise Malformed("a part has the wrong index or length")
    return part


def read_answer(data: bytes) -> Answer:
    answer: Answer = load(data, _ANY_ANSWER)
    return answer

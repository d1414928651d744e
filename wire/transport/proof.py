"""Net's identity proof: a signature that ties a session to an entity. The prover starts."""

import struct

from attrs import astuple, frozen

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import node_id_of

# All fixed by Net.
CHALLENGE_SECS = 30.0
ACCEPTED = 0
NO_CHALLENGE = 2
WRONG_SUBJECT = 4
BAD_SIGNATURE = 5
_DOMAIN = b"net-identity-proof-v1"


@frozen
class ChallengeRequest:
    """The prover asks for a challenge. The other three messages repeat this nonce."""

    nonce: int


@frozen
class Challenge:
    """The verifier's entity id, and the random bytes that the prover must sign."""

    nonce: int
    verifier: bytes
    challenge: bytes


@frozen
class ChallengeResponse:
    """The prover's entity id (`subject`), and its signature of `signed_bytes`."""

    nonce: int
    subject: bytes
    challenge: bytes
    signature: bytes


@frozen
class Verdict:
    """The verifier says whether it accepts the proof."""

    nonce: int
    accepted: bool
    reason: int


ProofMessage = ChallengeRequest | Challenge | ChallengeResponse | Verdict

_KINDS = (ChallengeRequest, Challenge, ChallengeResponse, Verdict)
_LAYOUTS = tuple(map(struct.Struct, ("<BQ", "<BQ32s32s", "<BQ32s32s64s", "<BQ?B")))


def encode(message: ProofMessage) -> bytes:
    kind = _KINDS.index(type(message))
    return _LAYOUTS[kind].pack(kind, *astuple(message))


def decode(event: bytes) -> ProofMessage:
    try:
        kind, *fields = _LAYOUTS[event[0]].unpack(event)
    except (IndexError, struct.error):
        raise Malformed("not a message of the identity proof") from None
    message: ProofMessage = _KINDS[kind](*fields)
    return message


def signed_bytes(verifier: bytes, subject: bytes, session_id: int, challenge: bytes) -> bytes:
    ids = struct.pack("<QQ", node_id_of(subject), session_id)
    return b"".join((_DOMAIN, verifier, subject, ids, challenge))

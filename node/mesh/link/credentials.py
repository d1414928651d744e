"""Establishes who is at the other end of one session, and proves who we are.

A handshake only claims a node id. On a sealed session, each side then sends a signed hello. On a
session with Net, each side may give Net's identity proof, which takes four messages: the prover
requests a challenge, gets the challenge, sends a signed response, and gets a verdict.
"""

import math
from collections.abc import Callable

from tallynode.node.mesh.context import MeshContext
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, node_id_of, verify
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import hello, packet, proof
from tallynode.wire.transport.noise import SessionKeys
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.trust import Trust

# These limit the signatures that we check or make for one session.
SIGNATURES_PER_SEC = 5
SIGNATURE_BURST = 20
PROOF_TRIES = 8
MAX_ECHOES = 64


class Credentials:
    """What the peer has proved on one session, and the exchange of hellos and proofs."""

    def __init__(
        self,
        context: MeshContext,
        node_id: int,
        keys: SessionKeys,
        send: Callable[[int, bytes], None],
        *,
        dialed: bool,
    ) -> None:
        self.trust = Trust.CLAIMED
        self.entity: bytes | None = None
        # The public key of the peer's node id, from its challenge. It proves nothing.
        self.verifier: bytes | None = None
        self.noise_key: bytes | None = None
        self.proofs_left = 0  # While this is above 0, we are still trying to prove our identity.
        self._context = context
        self._node_id = node_id
        self._keys = keys
        self._send = send
        self._dialed = dialed
        self._signature_rate = RateLimiter(SIGNATURES_PER_SEC, SIGNATURE_BURST)
        self._sent_bad_hello = False
        self._our_hello = self._their_hello = b""
        self._nonce = self._new_nonce()  # Identifies our challenge requests in this run.
        self._challenge = b""
        self._challenge_until = -math.inf
        self._echoes: dict[int, Callable[[], None]] = {}

    def limit_signatures(self, now: float) -> None:
        """Count one signature operation, or raise Dropped if the peer has caused too many."""
        if self._sent_bad_hello or not self._signature_rate.allows(now):
            raise Dropped("dropped_signature_limit")

    def establish(self, trust: Trust, entity: bytes) -> None:
        self.trust, self.entity = max(self.trust, trust), entity

    def send_hello(self) -> None:
        if not self._our_hello:
            identity, digest = self._context.identity, self._keys.digest
            self._our_hello = hello.encode(identity, self._node_id, digest, initiator=self._dialed)
        self._send(packet.HELLO, self._our_hello)

    def receive_hello(self, event: bytes, now: float) -> None:
        """Check the peer's hello. The initiator repeats its hello until the responder answers."""
        if not self._keys.sealed:
            raise Dropped("ignored_subprotocol")
        if not self._their_hello or event != self._their_hello:
            self.limit_signatures(now)
            ids = self._node_id, self._context.identity.node_id
            try:
                theirs = hello.decode(event, *ids, self._keys.digest, initiator=not self._dialed)
            except Malformed:
                # Only the peer has the session keys, so no third party forged this bad hello.
                self._sent_bad_hello = True
                raise Dropped("dropped_bad_hello") from None
            self._their_hello, self.noise_key = event, theirs.noise_key
            self.establish(Trust.SEALED, theirs.entity_id)
        if not self._dialed:
            self.send_hello()

    def request_challenge(self) -> None:
        """Send the first message of a proof. Every node answers, so this is also a probe."""
        self._send_proof_message(proof.ChallengeRequest(self._nonce))

    def answers_our_request(self, event: bytes) -> bool:
        """Return whether the event answers `request_challenge`, and so cannot be a replay."""
        try:
            message = proof.decode(event)
        except Malformed:
            return False
        return isinstance(message, proof.Challenge | proof.Verdict) and message.nonce == self._nonce

    def send_echo(self, on_answer: Callable[[], None]) -> None:
        """Request a challenge only to measure the round trip, for `ping`."""
        nonce = self._new_nonce()
        self._echoes[nonce] = on_answer
        if len(self._echoes) > MAX_ECHOES:
            del self._echoes[next(iter(self._echoes))]
        self._send_proof_message(proof.ChallengeRequest(nonce))

    def receive_proof_message(self, event: bytes, now: float) -> None:
        match message := proof.decode(event):
            case proof.ChallengeRequest(nonce):
                if now >= self._challenge_until - proof.CHALLENGE_SECS / 2:
                    self._challenge = self._context.random(KEY_BYTES)
                    self._challenge_until = now + proof.CHALLENGE_SECS
                own_entity = self._context.identity.entity_id
                self._send_proof_message(proof.Challenge(nonce, own_entity, self._challenge))
            case proof.ChallengeResponse():
                reason = self._verify_response(message, now)
                accepted = reason == proof.ACCEPTED
                self._send_proof_message(proof.Verdict(message.nonce, accepted, reason))
            case _ if message.nonce in self._echoes:
                self._echoes.pop(message.nonce)()
            case proof.Challenge() if message.nonce == self._nonce and self.proofs_left:
                self._answer_challenge(message, now)
            case proof.Verdict(self._nonce, True) if self.proofs_left:
                self.proofs_left = 0
                self._context.counters["proofs_given"] += 1

    def _answer_challenge(self, asked: proof.Challenge, now: float) -> None:
        # A proof for any verifier other than the peer could only help a man in the middle.
        if node_id_of(asked.verifier) != self._node_id:
            raise Dropped("dropped_bad_proof")
        self.verifier = asked.verifier
        self.limit_signatures(now)
        identity, session_id = self._context.identity, self._keys.session_id
        text = proof.signed_bytes(asked.verifier, identity.entity_id, session_id, asked.challenge)
        signature = identity.sign(text)
        self._send_proof_message(
            proof.ChallengeResponse(asked.nonce, identity.entity_id, asked.challenge, signature)
        )

    def _verify_response(self, response: proof.ChallengeResponse, now: float) -> int:
        """Check the peer's proof, and return the reason code for the verdict."""
        self.limit_signatures(now)
        if response.challenge != self._challenge or now >= self._challenge_until:
            return proof.NO_CHALLENGE
        self._challenge_until = -math.inf
        own_entity, session_id = self._context.identity.entity_id, self._keys.session_id
        text = proof.signed_bytes(own_entity, response.subject, session_id, response.challenge)
        if node_id_of(response.subject) != self._node_id:
            reason = proof.WRONG_SUBJECT
        elif not verify(response.subject, text, response.signature):
            reason = proof.BAD_SIGNATURE
        else:
            self.establish(Trust.PROVED, response.subject)
            return proof.ACCEPTED
        self._context.counters["dropped_bad_proof"] += 1
        return reason

    def _new_nonce(self) -> int:
        return int.from_bytes(self._context.random(8), "little")

    def _send_proof_message(self, message: proof.ProofMessage) -> None:
        self._send(packet.PROOF, proof.encode(message))

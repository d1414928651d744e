"""Who is at the other end of one session: the hellos of a sealed one, else Net's identity proof."""

import math
from collections.abc import Callable

from tallynode.node.mesh.context import MeshContext
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, node_id_of, verify
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import hello, packet, proof
from tallynode.wire.transport.noise import Keys
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.trust import Trust

CHECKS_PER_SEC = 5  # Of the signatures that a peer sends about itself.
CHECKS_AT_ONCE = 20
PROOF_TRIES = 8
MAX_ECHOES = 64


class Credentials:
    def __init__(
        self,
        context: MeshContext,
        node_id: int,
        keys: Keys,
        send: Callable[[int, bytes], None],
        *,
        dialled: bool,
    ) -> None:
        self.trust = Trust.CLAIMED
        self.entity: bytes | None = None
        self.noise_key: bytes | None = None
        self.proofs_left = 0  # While above 0, we are still trying to prove ourselves.
        self._context = context
        self._node_id = node_id
        self._keys = keys
        self._send = send
        self._dialled = dialled
        self._checks = RateLimiter(CHECKS_PER_SEC, CHECKS_AT_ONCE)
        self._has_lied = False
        self._our_hello = self._their_hello = b""
        self._nonce = context.random_u64()  # Of our questions on this session, in this run.
        self._challenge = b""
        self._challenge_until = -math.inf
        self._echoes: dict[int, Callable[[], None]] = {}

    def spend_check(self, now: float) -> None:
        if self._has_lied or not self._checks.allows(now):
            raise Dropped("dropped_signature_limit")

    def establish(self, trust: Trust, entity: bytes) -> None:
        self.trust, self.entity = max(self.trust, trust), entity

    def say_hello(self) -> None:
        if not self._our_hello:
            identity, digest = self._context.identity, self._keys.digest
            self._our_hello = hello.encode(identity, self._node_id, digest, initiator=self._dialled)
        self._send(packet.HELLO, self._our_hello)

    def take_hello(self, event: bytes, now: float) -> None:
        """The initiator repeats its own until it has the responder's."""
        if not self._keys.sealed:
            raise Dropped("ignored_subprotocol")
        if not self._their_hello or event != self._their_hello:
            self.spend_check(now)
            ids = self._node_id, self._context.identity.node_id
            try:
                theirs = hello.decode(event, *ids, self._keys.digest, initiator=not self._dialled)
            except Malformed:
                self._has_lied = True  # It has the keys, so it wrote this itself.
                raise Dropped("dropped_bad_hello") from None
            self._their_hello, self.noise_key = event, theirs.noise_key
            self.establish(Trust.SEALED, theirs.entity_id)
        if not self._dialled:
            self.say_hello()

    def ask(self) -> None:
        """The first message of a proof. Every node answers it, so it also serves as a probe."""
        self._say(proof.Ask(self._nonce))

    def is_our_answer(self, event: bytes) -> bool:
        """Whether the peer must have sent this after `ask`, so that it is no replay."""
        try:
            message = proof.decode(event)
        except Malformed:
            return False
        return isinstance(message, proof.Challenge | proof.Verdict) and message.nonce == self._nonce

    def echo(self, answered: Callable[[], None]) -> None:
        nonce = self._context.random_u64()
        self._echoes[nonce] = answered
        if len(self._echoes) > MAX_ECHOES:
            del self._echoes[next(iter(self._echoes))]
        self._say(proof.Ask(nonce))

    def take_proof(self, event: bytes, now: float) -> None:
        match message := proof.decode(event):
            case proof.Ask(nonce):
                if now >= self._challenge_until - proof.CHALLENGE_SECS / 2:
                    self._challenge = self._context.random(KEY_BYTES)
                    self._challenge_until = now + proof.CHALLENGE_SECS
                self._say(proof.Challenge(nonce, self._context.identity.entity_id, self._challenge))
            case proof.Proof():
                reason = self._judge(message, now)
                self._say(proof.Verdict(message.nonce, reason == proof.ACCEPTED, reason))
            case _ if message.nonce in self._echoes:
                self._echoes.pop(message.nonce)()
            case proof.Challenge() if message.nonce == self._nonce and self.proofs_left:
                self._prove(message, now)
            case proof.Verdict(self._nonce, True) if self.proofs_left:
                self.proofs_left = 0
                self._context.counters["proofs_given"] += 1

    def _prove(self, asked: proof.Challenge, now: float) -> None:
        # A proof for any other verifier could only be of use to someone in between.
        if node_id_of(asked.verifier) != self._node_id:
            raise Dropped("dropped_bad_proof")
        self.spend_check(now)
        identity, session_id = self._context.identity, self._keys.session_id
        text = proof.signed(asked.verifier, identity.entity_id, session_id, asked.challenge)
        self._say(
            proof.Proof(asked.nonce, identity.entity_id, asked.challenge, identity.sign(text))
        )

    def _judge(self, given: proof.Proof, now: float) -> int:
        self.spend_check(now)
        if given.challenge != self._challenge or now >= self._challenge_until:
            return proof.NO_CHALLENGE
        self._challenge_until = -math.inf
        own, session_id = self._context.identity.entity_id, self._keys.session_id
        text = proof.signed(own, given.subject, session_id, given.challenge)
        if node_id_of(given.subject) != self._node_id:
            reason = proof.WRONG_SUBJECT
        elif not verify(given.subject, text, given.signature):
            reason = proof.BAD_SIGNATURE
        else:
            self.establish(Trust.PROVED, given.subject)
            return proof.ACCEPTED
        self._context.counters["dropped_bad_proof"] += 1
        return reason

    def _say(self, message: proof.Message) -> None:
        self._send(packet.PROOF, proof.encode(message))

"""Net's mock payment scheme, which moves no value."""

from tallynode.wire import json_codec
from tallynode.wire.payments.signing import digest, framed
from tallynode.wire.payments.x402 import Payload, Requirements

SCHEME = "mock"
NETWORK = "mock:net"
ASSET = "musd"


def payload(requirements: Requirements, quote_id: str, caller: bytes) -> bytes:
    nonce = digest(b"net.payments.mock.payload_nonce@1", quote_id.encode(), caller)
    inner = {"mock_authorization": caller.hex(), "nonce": nonce}
    return json_codec.encode(Payload(2, requirements, inner))


def replay_key(payment: Payload) -> str:
    """Return a key that is equal for payloads of one payment, however they are written."""
    terms = payment.accepted
    identity = json_codec.canonical(payment.payload)
    return digest(
        b"net.payments.replay_identity@2",
        framed(terms.scheme, terms.network, terms.asset, identity),
    )


def transaction(payload: bytes) -> str:
    return "mock:" + digest(b"net.payments.mock.tx@1", payload)[:32]


def refund_transaction(quote_id: str) -> str:
    return "mock:" + digest(b"tally.refund.mock.tx@1", quote_id.encode())[:32]

"""The checks of an x402 `exact` payment that a provider can make without a facilitator or chain."""

import base64

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import evm
from tallynode.wire.payments.signing import digest, framed
from tallynode.wire.payments.x402 import Payload, Requirements

# A reservation cannot be released while its authorization is valid, so that time is limited.
# Net's authorizations are valid for up to an hour.
LONGEST_LIFE_SECS = 2 * 3600

EXPIRED = "the authorization has expired"


def is_eip3009(terms: Requirements) -> bool:
    """Whether payloads for these terms are EIP-3009, the only kind that this node can read."""
    method = terms.extra.get("assetTransferMethod") if isinstance(terms.extra, dict) else None
    return evm.chain_id(terms.network) is not None and method in (None, "eip3009")


def authorization_in(payload: bytes) -> evm.Authorization | None:
    payment = json_codec.decode(payload, Payload)
    return evm.read_authorization(payment) if is_eip3009(payment.accepted) else None


def replay_key(payment: Payload) -> str:
    """Return a key that is equal for payloads of one payment. It is Net's, where Net has one."""
    terms, inner = payment.accepted, payment.payload
    if is_eip3009(terms):
        return evm.replay_key(payment)
    try:
        match terms.network.partition(":")[0]:
            case "solana":
                identity = base64.b64decode(inner["transaction"], validate=True)
            case "xrpl":
                identity = bytes.fromhex(inner["signedTxBlob"])
            case _:
                identity = json_codec.canonical(inner)
    except (KeyError, TypeError, ValueError):
        raise Malformed("the payload has no readable transaction") from None
    parts = framed(terms.scheme, terms.network, terms.asset, identity)
    return digest(b"net.payments.replay_identity@2", parts)


def objection(payment: Payload, now_secs: int) -> str | None:
    """Return why a payload cannot pay its own requirements, whatever a facilitator may say."""
    terms = payment.accepted
    if not is_eip3009(terms):
        return None
    authorization = evm.read_authorization(payment)
    # If the payload held a second kind of payment, a facilitator might settle that one instead.
    if payment.payload.keys() != {"authorization", "signature"}:
        return "the payload must hold an authorization and a signature, and nothing else"
    if not evm.same(authorization.payee, terms.pay_to):
        return "the authorization is for another payee than the quote"
    if authorization.value != int(terms.amount):
        return "the authorization is for another amount than the quote"
    if authorization.valid_before <= now_secs:
        return EXPIRED
    if authorization.valid_before > now_secs + LONGEST_LIFE_SECS:
        return f"the authorization must end within {LONGEST_LIFE_SECS} s"
    return None

"""What a seller can tell of an `exact` payment on any network, before it asks anyone."""

import base64

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import evm
from tallynode.wire.payments.signing import digest, framed
from tallynode.wire.payments.x402 import Payload, Requirements

# An authorization pins its reservation for as long as it lives. Net's live up to an hour.
LONGEST_LIFE_SECS = 2 * 3600

EXPIRED = "the authorization has expired"


def is_eip3009(terms: Requirements) -> bool:
    """Any other method's payloads are for the facilitator alone to read."""
    method = terms.extra.get("assetTransferMethod") if isinstance(terms.extra, dict) else None
    return evm.chain_id(terms.network) is not None and method in (None, "eip3009")


def authorization_in(payload: bytes) -> evm.Authorization | None:
    payment = json_codec.decode(payload, Payload)
    return evm.read_authorization(payment) if is_eip3009(payment.accepted) else None


def replay_key(payment: Payload) -> str:
    """What makes two payloads the same payment. Net's, for the networks that Net knows."""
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
    """Why this cannot pay the requirements that it accepts, whatever a facilitator may say."""
    terms = payment.accepted
    if not is_eip3009(terms):
        return None
    it = evm.read_authorization(payment)
    # With another member beside these, a facilitator might settle that one instead.
    if payment.payload.keys() != {"authorization", "signature"}:
        return "the payload must hold an authorization and a signature, and nothing else"
    if not evm.same(it.payee, terms.pay_to):
        return "the authorization is for another payee than the quote"
    if it.value != int(terms.amount):
        return "the authorization is for another amount than the quote"
    if it.valid_before <= now_secs:
        return EXPIRED
    if it.valid_before > now_secs + LONGEST_LIFE_SECS:
        return f"the authorization must end within {LONGEST_LIFE_SECS} s"
    return None

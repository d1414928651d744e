"""The billing event: a provider's signed receipt for one quote."""

from typing import Literal

from msgspec import Struct

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import U64, Hex32
from tallynode.wire.payments.signing import digest, framed, sign_envelope, verify_envelope
from tallynode.wire.payments.units import Amount


class BillingEvent(Struct, frozen=True, omit_defaults=True):
    """A receipt, which the payee signs once a quote has been paid."""

    object: Literal["net.billing.event@1"]
    billing_event_id: str
    idempotency_key: str
    capability: str
    quote_id: str
    payer: Hex32
    payee: Hex32
    network: str
    asset: str
    amount: Amount
    occurred_at_ns: U64
    transaction: str | None = None
    verification_ref: str | None = None


def _ids(payer: str, payee: str, capability: str, quote_id: str) -> tuple[str, str]:
    parts = framed(bytes.fromhex(payer), bytes.fromhex(payee), capability, quote_id)
    key = digest(b"net.payments.idempotency@1", parts)
    return digest(b"net.billing.event@1.id", key.encode()), key


def write_billing(
    payee: Identity,
    *,
    payer: str,
    capability: str,
    quote_id: str,
    network: str,
    asset: str,
    amount: int,
    transaction: str,
    now_ns: int,
    verification_ref: str | None = None,
) -> str:
    event_id, key = _ids(payer, payee.entity_id.hex(), capability, quote_id)
    event = BillingEvent(
        object="net.billing.event@1",
        billing_event_id=event_id,
        idempotency_key=key,
        capability=capability,
        quote_id=quote_id,
        payer=payer,
        payee=payee.entity_id.hex(),
        network=network,
        asset=asset,
        amount=str(amount),
        occurred_at_ns=now_ns,
        transaction=transaction,
        verification_ref=verification_ref,
    )
    return sign_envelope(event, payee).decode()


def read_billing(text: str) -> BillingEvent:
    event = verify_envelope(text.encode(), BillingEvent, "payee")
    expected = _ids(event.payer, event.payee, event.capability, event.quote_id)
    if (event.billing_event_id, event.idempotency_key) != expected:
        raise Malformed("the billing event's ids do not follow from its contents")
    return event

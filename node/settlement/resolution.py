"""The operator's word on a payment or refund that nothing else can decide. Pure."""

from typing import Literal

from tallynode.journal.admissions import Admission, Payment
from tallynode.journal.values import SECOND
from tallynode.node.settlement.x402.authorization import MAX_TRANSACTION_BYTES, is_transaction
from tallynode.node.support.errors import Refused
from tallynode.wire.payments import exact, mock

Finding = Literal["paid", "not_paid", "refunded"]


def undecided(it: Admission, finding: Finding, transaction: str | None, now: int) -> Payment:
    """The payment that this finding decides. Raises Refused."""
    if (finding == "not_paid") != (transaction is None):
        raise Refused("bad_request", "`paid` and `refunded` take a transaction, `not_paid` none")
    if transaction is not None and not is_transaction(transaction):
        why = f"a transaction is its hash alone: up to {MAX_TRANSACTION_BYTES} letters and digits"
        raise Refused("bad_request", why)
    payment, waiting = it.payment, "refund_owed" if finding == "refunded" else "settling"
    if payment is None or payment.state != waiting:
        found = f"its payment is {payment.state}" if payment else "it has no payment"
        raise Refused("wrong_state", f"{found}, and this is only for one that is {waiting}")
    if payment.price.network == mock.NETWORK:
        raise Refused("wrong_state", "mock payments decide themselves")
    held = exact.authorization_in(payment.payload) if finding == "not_paid" else None
    if held and (left := held.valid_before - now // SECOND) > 0:
        why = f"its authorization can still be used for {left} s; look at the chain after that"
        raise Refused("wrong_state", why)
    return payment

"""Says why an entry is unresolved, in words that fit the console's buttons."""

from typing import Any

from attrs import frozen

from tallynode.journal.admissions import Admission
from tallynode.journal.orders import Order
from tallynode.journal.payouts import Payout
from tallynode.journal.values import SECOND, Tracking
from tallynode.node.console.operator.entries import Entry
from tallynode.node.provider.lifecycle import AWAITING_SUBMIT
from tallynode.node.recovery import unresolved

_RESTORED = "This was unfinished in the backup, and may since have been paid, run or refunded."
_WAITS_FOR_BUYER = "The task runs if its buyer asks for it before the deadline."

# For each reason of `recovery/unresolved.py`, a heading and what is known.
SALE_REASONS = {
    "restored": ("Restored from a backup", _RESTORED),
    "refund_owed": ("Refund not sent", "A refund is owed, and has not been confirmed."),
    "settling": ("Payment settling", "The daemon is still finding out if the payment arrived."),
    "paid_not_submitted": ("Paid, not started", f"The buyer paid and left. {_WAITS_FOR_BUYER}"),
    "paid_not_started": ("Paid, not started", f"The daemon stopped first. {_WAITS_FOR_BUYER}"),
    "outcome_unknown": (
        "Outcome unknown",
        "The task started, and nobody knows how it ended. It will not run again.",
    ),
    "result_undeliverable": (
        "Result not delivered",
        "The task completed, but its buyer is a Net node, which cannot download such a result.",
    ),
    "admission_revoked": ("Never ran", "The task was paid for, and will never run."),
}
PURCHASE_REASONS = {
    "restored": ("Restored from a backup", _RESTORED),
    "payment_unknown": (
        "Payment settling",
        "The payment was sent, and its outcome is unknown. Sending it again cannot charge twice.",
    ),
    "funds_ambiguous": (
        "Payment in doubt",
        "The seller refused the payment after receiving it, so the money may still have moved.",
    ),
    "paid_not_submitted": ("Paid, not started", "The seller has not accepted the task yet."),
    "unexecutable": (
        "Paid, and refused",
        "The seller took the payment and refuses the task. Ask its operator for a refund.",
    ),
    "interrupted": (
        "Outcome unknown",
        "The seller does not know how the task ended. A tallynode refunds such a task by itself, "
        "by default after a day.",
    ),
    "refund_unconfirmed": (
        "Refund not seen",
        "The seller says that it returned the payment, but the chain has not shown that.",
    ),
    "result_not_fetched": ("Result missing", "The task completed, but its result has not arrived."),
    "provider_silent": ("Seller silent", "The seller took the task, and has stopped answering."),
}


@frozen
class Explanation:
    """Why an entry is unresolved. `refund_at` is when a sale is refunded if nobody acts."""

    heading: str
    known: str
    last_attempt: str | None = None
    transaction: str | None = None  # The transfer may be in this transaction.
    refund_at: int | None = None


def _transaction(tracking: Tracking | None) -> str | None:
    return tracking.transaction if tracking else None


def _of_sale(sale: Admission) -> Explanation:
    entry, payment = unresolved.task_entry(sale, sale.updated_at), sale.payment
    heading, known = SALE_REASONS.get(entry.reason, ("Unresolved", entry.known))
    deadline = sale.kept_until if sale.phase in AWAITING_SUBMIT else sale.refund_at
    if payment is None:
        return Explanation(heading, known)
    is_tracked = payment.state == "settling" or payment.refund_from is not None
    transaction = _transaction(payment.tracking) if is_tracked else None
    return Explanation(heading, known, payment.doubt, transaction, deadline and deadline // SECOND)


def _of_purchase(order: Order) -> Explanation:
    entry = unresolved.order_entry(order, order.updated_at)
    heading, known = PURCHASE_REASONS.get(entry.reason, ("Unresolved", entry.known))
    return Explanation(heading, known, order.refusal.message if order.refusal else None)


def _of_payout(payout: Payout) -> Explanation:
    if payout.cancel_asked:
        known = "The payout is cancelled once the chain shows that it can no longer be sent."
    else:
        known = f"The daemon {'has stopped' if payout.refusal else 'keeps'} sending this payout."
    return Explanation("Payout owed", known, payout.doubt, _transaction(payout.tracking))


def explain(entry: Entry[Any]) -> Explanation | None:
    if not entry.is_unresolved:
        return None
    record = entry.record
    if isinstance(record, Admission):
        return _of_sale(record)
    return _of_purchase(record) if isinstance(record, Order) else _of_payout(record)

"""Describes each unresolved entry: what is known, the money at stake, and what to run."""

import shlex

from tallynode.config.tokens import KNOWN, Assets
from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission
from tallynode.journal.database import Db
from tallynode.journal.orders import SETTLED, Order, Refusal
from tallynode.journal.payouts import Payout
from tallynode.journal.values import SECOND, Money, Tracking
from tallynode.node.market.payouts import overdue
from tallynode.node.provider.lifecycle import awaits_approval
from tallynode.node.requester import lifecycle
from tallynode.node.requester.events import Resolve
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.orders import RefusalView
from tallynode.wire.admin.unresolved import OrderEntry, PayoutEntry, TaskEntry
from tallynode.wire.payments import mock


def stake(price: Money | None, assets: Assets) -> dict[str, str | None]:
    """Return the fields of a `PriceView`, which are all None for free work."""
    if price is None:
        return dict.fromkeys(PriceView.__struct_fields__)
    shown = assets.show(price.network, price.asset, price.units)
    return {"amount": price.amount, "asset": price.asset, "network": price.network, "price": shown}


def refusal_view(refusal: Refusal | None) -> RefusalView | None:
    if refusal is None:
        return None
    sent = [getattr(refusal.schematic, name, None) for name in RefusalView.__struct_fields__[3:]]
    return RefusalView(refusal.reason, refusal.message, refusal.retryable, *sent)


_TASK_RESOLVE = ("task resolve --completed REF", "task resolve --failed TEXT")
_ORDER_DECIDE = {
    "order resolve --paid": Resolve("paid"),
    "order resolve --not-paid": Resolve("not_paid"),
}
# With real money, the operator can look at the chain and record what happened to a transfer.
_MANUAL_PAYMENT_COMMANDS: dict[str, tuple[str, ...]] = {
    "settling": ("task payment --paid TRANSACTION", "task payment --not-paid"),
    "refund_owed": ("task payment --refunded TRANSACTION", "task payment --kept"),
}
_ORDER_CLOSE = "order resolve --closed TEXT"

# For each reason, what is known and the commands that resolve the entry.
_TASKS: dict[str, tuple[str, tuple[str, ...]]] = {
    "restored": (
        "The task was unfinished in the backup, and may since have been paid, run or refunded.",
        _TASK_RESOLVE,
    ),
    "refund_owed": (
        "A refund is owed and not yet confirmed. The daemon keeps sending the refund, unless the "
        "facilitator has refused the refund for good.",
        ("task show",),
    ),
    "settling": (
        "Whether the payment settled is not known yet. The daemon keeps trying to find out.",
        ("task show",),
    ),
    "paid_not_submitted": (
        "The task was paid for, but not submitted in time. It runs if its buyer submits it, and is "
        "refunded once reservation_retention_secs have passed.",
        ("task refund", *_TASK_RESOLVE),
    ),
    "paid_not_started": (
        "The task was paid for, but had not started when the daemon stopped. It runs if its buyer "
        "submits it, and is refunded once reservation_retention_secs have passed.",
        ("task refund", *_TASK_RESOLVE),
    ),
    "outcome_unknown": (
        "The task was started, and its outcome is unknown. It will not run again.",
        (*_TASK_RESOLVE, "task refund"),
    ),
    "result_undeliverable": (
        "The task completed, but its buyer is a Net node, which cannot download a result that is "
        "large or is not text, or which was refused because its address has changed.",
        ("task output", "task resolve --completed REF", "task refund"),
    ),
    "admission_revoked": ("The task never ran, and never will.", ("task refund", *_TASK_RESOLVE)),
}
_ORDERS = {
    "restored": (
        "The order was unfinished in the backup, and may since have been paid, run or refunded.",
        ("order status", *_ORDER_DECIDE, _ORDER_CLOSE),
    ),
    "payment_unknown": (
        "The payment was sent, and its outcome is unknown. Sending it again cannot charge twice.",
        ("order purchase", *_ORDER_DECIDE),
    ),
    "funds_ambiguous": (
        "The provider refused the payment after receiving it, which does not prove that no money "
        "moved. The amount still counts against the spend limit.",
        (*_ORDER_DECIDE, _ORDER_CLOSE),
    ),
    "paid_not_submitted": (
        "The order is paid, but the provider has not yet accepted the task.",
        ("order submit", _ORDER_CLOSE),
    ),
    "unexecutable": (
        "The order is paid, but the provider refuses the task. Ask its operator for a refund.",
        (_ORDER_CLOSE,),
    ),
    "interrupted": (
        "The order is paid, but the provider does not know how the task ended. The provider's "
        "operator can resolve or refund the task. A tallynode refunds the task by itself at a "
        "deadline, which is a day by default.",
        ("order status", _ORDER_CLOSE),
    ),
    "refund_unconfirmed": (
        "The provider says that it returned the payment, and the chain has not shown that. The "
        "daemon keeps looking if the asset has an rpc_url. The amount still counts as spent.",
        (_ORDER_CLOSE,),
    ),
    "transfer_not_received": (
        "This top-up was paid and not credited, or this withdrawal has not arrived. Ask the "
        "provider's operator. The provider gets no further top-up until the money is back, or "
        "until you close the order, which writes the money off.",
        (_ORDER_CLOSE,),
    ),
    "refund_not_received": (
        "The provider said that it owes a refund for this task, and has not sent its refund note. "
        "Ask the provider's operator. Closing the order counts the whole price as charged.",
        (_ORDER_CLOSE,),
    ),
    "result_not_fetched": (
        "The task completed, but this node does not have its result. The daemon keeps trying to "
        "fetch the result, unless the provider has said that the result is gone.",
        ("order fetch", _ORDER_CLOSE),
    ),
    "provider_silent": (
        "The provider took the payment and accepted the task, but has since stopped answering.",
        ("order status", _ORDER_CLOSE),
    ),
}
_TASK_REASONS = {
    admissions.Phase.PAID: "paid_not_submitted",
    admissions.Phase.STRANDED: "paid_not_started",
    admissions.Phase.INTERRUPTED: "outcome_unknown",
    admissions.Phase.FINISHED: "result_undeliverable",
    admissions.Phase.REVOKED: "admission_revoked",
}
_ORDER_REASONS = {
    orders.OrderPhase.PAYING: "payment_unknown",
    orders.OrderPhase.PAID: "paid_not_submitted",
    orders.OrderPhase.SUBMITTED: "provider_silent",
}


def _shell_word(text: str) -> str:
    """Quote text as one shell word, with no character that a terminal would act on."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode()) + "'"


def _command_line(command: str, party: object, task_id: str) -> str:
    group, verb, *options = command.split()
    names = [str(party), _shell_word(task_id)]
    words = [*options, "--", *names] if task_id.startswith("-") else [*names, *options]
    return " ".join(["tallynode", group, verb, *words])


def _age_secs(updated_at: int, now: int) -> int:
    return max(0, now - updated_at) // SECOND


def task_entry(admission: Admission, now: int, assets: Assets = KNOWN) -> TaskEntry:
    payment = admission.payment
    if admission.restored:
        reason = "restored"
    elif payment and payment.state in _TASKS:
        reason = payment.state
    else:
        reason = _TASK_REASONS[admission.phase]
    known, commands = _TASKS[reason]
    is_real = payment and payment.price.network != mock.NETWORK and payment.prepaid != "task"
    if payment and is_real and reason in _MANUAL_PAYMENT_COMMANDS:
        known += f" Last attempt: {payment.doubt}." if payment.doubt else ""
        if reason == "settling" or payment.refund_from:
            known += _known_of_tracking(payment.tracking)
        commands += ("task refund",) * awaits_approval(payment) + _MANUAL_PAYMENT_COMMANDS[reason]
    if admission.imported and admission.log:
        known += f" {admission.log}"
    if payment and payment.state == "settled" and any("resolve" in line for line in commands):
        known += " `task resolve` keeps the payment."
    if payment is None:
        commands = tuple(command for command in commands if "refund" not in command)
    money = payment.price if payment else admission.price
    if payment and payment.state == "refund_owed":  # The refund may be only a part of the price.
        money = payment.refund
    return TaskEntry(
        owner=str(admission.owner),
        task_id=admission.task_id,
        service=admission.service,
        reason=reason,
        known=known,
        age_secs=_age_secs(admission.updated_at, now),
        commands=[
            _command_line(command, admission.owner, admission.task_id) for command in commands
        ],
        quote_id=payment.quote_id if payment else None,
        billing_event=payment.billing_event if payment else None,
        refund_at=admission.refund_at and admission.refund_at // SECOND,
        **stake(money, assets),
    )


def _is_allowed(order: Order, command: str, now: int) -> bool:
    """Return whether the order's lifecycle would accept this command now."""
    try:
        if command in _ORDER_DECIDE:
            lifecycle.step(order, _ORDER_DECIDE[command], now)
    except Refused:
        return False
    return True


def order_entry(order: Order, now: int, assets: Assets = KNOWN) -> OrderEntry:
    reason = _ORDER_REASONS.get(order.phase, order.phase.value)
    if order.refund_due and reason not in _ORDERS:
        reason = "transfer_not_received" if order.transfer else "refund_not_received"
    if order.download in ("due", "gone"):
        reason = "result_not_fetched"
    if order.restored or order.refund_claim:
        reason = "restored" if order.restored else "refund_unconfirmed"
    known, commands = _ORDERS[reason]
    return OrderEntry(
        peer=str(order.provider),
        transaction=order.transaction,
        task_id=order.brief.task_id,
        service=order.brief.service,
        reason=reason,
        known=known,
        age_secs=_age_secs(order.updated_at, now),
        commands=[
            _command_line(command, *order.key)
            for command in commands
            if _is_allowed(order, command, now)
        ],
        quote_id=order.quoted.quote_id if order.quoted else None,
        billing_event=order.billing_event,
        refusal=refusal_view(order.refusal),
        **stake(order.quoted.price if order.quoted else None, assets),
    )


def _known_of_tracking(tracking: Tracking | None) -> str:
    transaction = tracking and tracking.transaction
    return f" The transfer may be in the transaction {transaction}." if transaction else ""


def payout_entry(payout: Payout, now: int, assets: Assets) -> PayoutEntry:
    commands = [f"tallynode market payout sent {payout.id} TRANSACTION"]
    if payout.cancel_asked:
        known = "The payout is cancelled once the chain shows that it can no longer be sent."
    else:
        commands.insert(0, f"tallynode market payout cancel {payout.id}")
        sending = "has stopped" if payout.refusal else "keeps"
        known = f"The payout is owed, and the daemon {sending} sending it."
    known += f" Last attempt: {payout.doubt or 'no answer'}."
    return PayoutEntry(
        id=payout.id,
        profile=payout.profile,
        to=payout.to,
        known=known + _known_of_tracking(payout.tracking),
        age_secs=_age_secs(payout.asked_at, now),
        commands=commands,
        **stake(payout.money, assets),
    )


def order_advice(order: Order, now: int, *, is_retried: bool) -> str | None:
    """Say what the operator can do about an order that is not moving. None means all is well."""
    is_unresolved = order.queue_from is not None and order.queue_from <= now
    commands = []
    if is_unresolved:
        entry = order_entry(order, now)
        known, commands = entry.known, entry.commands
    elif order.phase is orders.OrderPhase.AWAITING:
        known = "Nothing is paid until you approve the price."
        commands = [_command_line(name, *order.key) for name in ("order approve", "order deny")]
    elif order.refusal is None or (order.phase in SETTLED and not is_retried):
        return None
    elif order.phase not in lifecycle.UNPAID:
        known = "No retry can charge twice. If the order stays like this, `unresolved` lists it."
    elif is_retried:
        known = "Nothing is paid yet, so the order can still be cancelled."
        commands = [_command_line("order cancel", *order.key)]
    else:
        known = "Nothing was paid. To try again, repeat `buy` with the same task id."
    retry = "The daemon keeps trying." if is_retried else "The daemon does not try again by itself."
    return "\n".join([f"{known} {retry}", *commands])


def payout_entries(db: Db, now: int, assets: Assets) -> tuple[PayoutEntry, ...]:
    """Describe the market's payouts that are overdue."""
    return tuple(payout_entry(payout, now, assets) for payout in overdue(db, now))

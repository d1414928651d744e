"""Turns the market's records into replies, as one viewer sees them."""

from typing import Any

from tallynode.journal import payouts
from tallynode.journal.market import ledger, tasks
from tallynode.journal.market.ledger import LedgerEntry, Profile
from tallynode.journal.market.listings import Listing
from tallynode.journal.market.tasks import MarketPhase, MarketTask, ThreadEntry
from tallynode.journal.values import SECOND
from tallynode.node.market import rules
from tallynode.node.market.context import MarketContext
from tallynode.node.market.rules import Role
from tallynode.wire.admin.market_views import (
    EntryView,
    Line,
    ListingView,
    MarketTaskView,
    PayoutView,
    ProfileView,
)

TITLE_LENGTH = 100

_STATES = {
    MarketPhase.SUBMITTED: "TASK_STATE_SUBMITTED",
    MarketPhase.WORKING: "TASK_STATE_WORKING",
    MarketPhase.PAUSED: "TASK_STATE_INPUT_REQUIRED",
    MarketPhase.DELIVERED: "TASK_STATE_WORKING",
    MarketPhase.DISPUTED: "TASK_STATE_WORKING",
    MarketPhase.COMPLETED: "TASK_STATE_COMPLETED",
    MarketPhase.REJECTED: "TASK_STATE_REJECTED",
    MarketPhase.CANCELLED: "TASK_STATE_CANCELED",
}
# The first label is for the role that the task waits for, and the second is for everybody else.
_LABELS = {
    MarketPhase.WORKING: ("In progress", "In progress"),
    MarketPhase.PAUSED: ("Paused", "Paused"),
    MarketPhase.DELIVERED: ("Ready for your review", "Submitted for review"),
    MarketPhase.DISPUTED: ("Needs your ruling", "In dispute"),
    MarketPhase.COMPLETED: ("Completed", "Completed"),
    MarketPhase.REJECTED: ("Rejected", "Rejected"),
    MarketPhase.CANCELLED: ("Cancelled", "Cancelled"),
}


def label(task: MarketTask, role: Role, *, can_pay: bool = True) -> str:
    waiting = rules.pending(task)
    is_viewers_turn = waiting is not None and waiting[0] == role
    if not can_pay and role == "client":
        return "Your balance is too low"
    if not can_pay and task.listing is None and task.turn == "provider":
        return "Awaiting the client's funds"
    if task.overdue and task.phase is MarketPhase.WORKING:
        return "Overdue"
    if task.phase is not MarketPhase.SUBMITTED:
        labels = _LABELS[task.phase]
    elif task.countered:
        labels = "New price offered", "Awaiting agreement"
    elif task.deadline_countered and task.version > 1:
        labels = "New deadline offered", "Awaiting agreement"
    elif task.listing is None:
        labels = "New request", "Awaiting response"
    else:
        labels = "Application received", "Application submitted"
    return labels[0] if is_viewers_turn else labels[1]


def task_fields(context: MarketContext, task: MarketTask, role: Role) -> dict[str, Any]:
    shortfall = context.shortfall(task)
    can_pay = not shortfall
    return {
        "id": task.id,
        "state": _STATES[task.phase],
        "allowed_actions": rules.allowed(task, role, can_pay=can_pay),
        "pending_action": rules.pending_action(task, role, can_pay=can_pay),
        "display": label(task, role, can_pay=can_pay),
        "role": role,
        "client": task.client,
        "provider": task.provider,
        "listing": task.listing,
        "text": task.text,
        "price": task.price,
        "paid": task.paid,
        "version": task.version,
        "review_by": task.review_by and task.review_by // SECOND,
        "created_at": task.created_at // SECOND,
        "updated_at": task.updated_at // SECOND,
        "work_secs": task.work_secs,
        "due_at": task.due_at and task.due_at // SECOND,
        "overdue": task.overdue,
        "unread": rules.unread(task, role),
        "shortfall": str(shortfall) if shortfall and role == "client" else None,
        "rating": task.rating,
        "can_rate": rules.rating_refusal(task, role) is None,
    }


def task(context: MarketContext, record: MarketTask, role: Role) -> MarketTaskView:
    return MarketTaskView(**task_fields(context, record, role))


def _ruling(task: MarketTask) -> str:
    if task.phase is MarketPhase.CANCELLED:
        return "client"
    return "provider" if task.paid == task.price else "split"


def thread_entry(task: MarketTask, entry: ThreadEntry) -> EntryView:
    return EntryView(
        number=entry.number,
        at=entry.at // SECOND,
        author=entry.author,
        action=entry.action,
        text=entry.text,
        price=entry.price,
        artifact_name=entry.artifact_name,
        artifact_bytes=entry.artifact_bytes,
        work_secs=entry.work_secs,
        rating=entry.rating,
        ruling=_ruling(task) if entry.action == "rule" else None,
    )


def listing(context: MarketContext, record: Listing, viewer: str | None) -> ListingView:
    application = viewer and tasks.application(context.db, record.id, viewer)
    return ListingView(
        id=record.id,
        client=record.client,
        text=record.text,
        price=record.price,
        state=record.state,
        created_at=record.created_at // SECOND,
        allowed_actions=rules.allowed_on_listing(record, viewer, bool(application)),
        work_secs=record.work_secs or context.settings.work_secs,
    )


def profile(record: Profile) -> ProfileView:
    owner = record.owner.id.decode() if record.owner.kind == "local" else str(record.owner)
    return ProfileView(record.name, owner, str(record.available), str(record.held))


def payout_state(record: payouts.Payout) -> str:
    if record.is_owed:
        return "cancelling" if record.cancel_asked else "owed"
    return record.ended or "sent"


def payout(
    entry: LedgerEntry, account_holder: Profile, record: payouts.Payout | None
) -> PayoutView:
    transfer = entry.transfer
    destination = (record.to, record.transaction, payout_state(record)) if record else ()
    return PayoutView(
        transfer.reference,
        entry.at // SECOND,
        account_holder.name,
        profile(account_holder).owner,
        str(transfer.amount),
        *destination,
    )


def statement_line(context: MarketContext, entry: LedgerEntry, viewer: str) -> Line:
    transfer = entry.transfer
    change, counterparty = {"available": 0, "held": 0}, None
    for account, sign in ((transfer.source, -1), (transfer.target, 1)):
        if account.profile == viewer:
            change[account.kind] += sign * transfer.amount
        else:
            counterparty = account.profile
    after = ledger.balances_after(context.db, viewer, entry.number)
    subject = tasks.get(context.db, transfer.reference)
    return Line(
        number=entry.number,
        at=entry.at // SECOND,
        kind=transfer.kind,
        reference=transfer.reference,
        counterparty=counterparty,
        available=str(change["available"]),
        held=str(change["held"]),
        available_after=str(after[0]) if after else None,
        held_after=str(after[1]) if after else None,
        title=subject.text.strip().partition("\n")[0][:TITLE_LENGTH] if subject else None,
    )

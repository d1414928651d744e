"""Turns the market's records into replies, as one viewer sees them."""

from typing import Any

from tallynode.journal import payouts
from tallynode.journal.market.ledger import LedgerEntry, Profile
from tallynode.journal.market.listings import Listing
from tallynode.journal.market.tasks import MarketPhase, MarketTask, ThreadEntry
from tallynode.journal.values import SECOND
from tallynode.node.market import rules
from tallynode.node.market.rules import Role
from tallynode.wire.admin.market_views import (
    EntryView,
    Line,
    ListingView,
    MarketTaskView,
    PayoutView,
    ProfileView,
)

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


def label(task: MarketTask, role: Role) -> str:
    waiting = rules.pending(task)
    is_viewers_turn = waiting is not None and waiting[0] == role
    if task.phase is not MarketPhase.SUBMITTED:
        labels = _LABELS[task.phase]
    elif task.countered:
        labels = "New price offered", "Awaiting agreement"
    elif task.listing is None:
        labels = "New request", "Awaiting response"
    else:
        labels = "Application received", "Application submitted"
    return labels[0] if is_viewers_turn else labels[1]


def task_fields(task: MarketTask, role: Role) -> dict[str, Any]:
    waiting = rules.pending(task)
    return {
        "id": task.id,
        "state": _STATES[task.phase],
        "allowed_actions": rules.allowed(task, role),
        "pending_action": waiting[1] if waiting and waiting[0] == role else None,
        "display": label(task, role),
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
    }


def task(record: MarketTask, role: Role) -> MarketTaskView:
    return MarketTaskView(**task_fields(record, role))


def thread_entry(entry: ThreadEntry) -> EntryView:
    artifact = entry.artifact_name, entry.artifact_bytes
    return EntryView(
        entry.number,
        entry.at // SECOND,
        entry.author,
        entry.action,
        entry.text,
        entry.price,
        *artifact,
    )


def listing(record: Listing, viewer: str | None) -> ListingView:
    created = record.created_at // SECOND
    actions = rules.allowed_on_listing(record, viewer)
    return ListingView(
        record.id, record.client, record.text, record.price, record.state, created, actions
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


def statement_line(entry: LedgerEntry, viewer: str) -> Line:
    transfer = entry.transfer
    change, counterparty = {"available": 0, "held": 0}, None
    for account, sign in ((transfer.source, -1), (transfer.target, 1)):
        if account.profile == viewer:
            change[account.kind] += sign * transfer.amount
        else:
            counterparty = account.profile
    return Line(
        number=entry.number,
        at=entry.at // SECOND,
        kind=transfer.kind,
        reference=transfer.reference,
        counterparty=counterparty,
        available=str(change["available"]),
        held=str(change["held"]),
    )

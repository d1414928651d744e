"""What a market answers, as one viewer sees it. Pure."""

from typing import Any

from tallynode.journal import payouts
from tallynode.journal.market.ledger import Booking
from tallynode.journal.market.records import Deal, Entry, Listing, Phase, Profile
from tallynode.journal.values import SECOND
from tallynode.node.market import rules
from tallynode.node.market.rules import Role
from tallynode.wire.admin.market_views import (
    EntryView,
    Line,
    ListingView,
    MarketTask,
    Payout,
    ProfileView,
)

_STATES = {
    Phase.SUBMITTED: "TASK_STATE_SUBMITTED",
    Phase.WORKING: "TASK_STATE_WORKING",
    Phase.PAUSED: "TASK_STATE_INPUT_REQUIRED",
    Phase.DELIVERED: "TASK_STATE_WORKING",
    Phase.DISPUTED: "TASK_STATE_WORKING",
    Phase.COMPLETED: "TASK_STATE_COMPLETED",
    Phase.REJECTED: "TASK_STATE_REJECTED",
    Phase.CANCELLED: "TASK_STATE_CANCELED",
}
# For the one that the task waits for, and for everybody else.
_LABELS = {
    Phase.WORKING: ("In progress", "In progress"),
    Phase.PAUSED: ("Paused", "Paused"),
    Phase.DELIVERED: ("Ready for your review", "Submitted for review"),
    Phase.DISPUTED: ("Needs your ruling", "In dispute"),
    Phase.COMPLETED: ("Completed", "Completed"),
    Phase.REJECTED: ("Rejected", "Rejected"),
    Phase.CANCELLED: ("Cancelled", "Cancelled"),
}


def label(deal: Deal, role: Role) -> str:
    waiting = rules.pending(deal)
    mine = waiting is not None and waiting[0] == role
    if deal.phase is not Phase.SUBMITTED:
        labels = _LABELS[deal.phase]
    elif deal.countered:
        labels = "New price offered", "Awaiting agreement"
    elif deal.listing is None:
        labels = "New request", "Awaiting response"
    else:
        labels = "Application received", "Application submitted"
    return labels[0] if mine else labels[1]


def task_fields(deal: Deal, role: Role) -> dict[str, Any]:
    waiting = rules.pending(deal)
    return {
        "id": deal.id,
        "state": _STATES[deal.phase],
        "allowed_actions": rules.allowed(deal, role),
        "pending_action": waiting[1] if waiting and waiting[0] == role else None,
        "display": label(deal, role),
        "role": role,
        "client": deal.client,
        "provider": deal.provider,
        "listing": deal.listing,
        "text": deal.text,
        "price": deal.price,
        "paid": deal.paid,
        "version": deal.version,
        "review_by": deal.review_by and deal.review_by // SECOND,
        "created_at": deal.created_at // SECOND,
        "updated_at": deal.updated_at // SECOND,
    }


def task(deal: Deal, role: Role) -> MarketTask:
    return MarketTask(**task_fields(deal, role))


def entry(it: Entry) -> EntryView:
    artifact = it.artifact_name, it.artifact_bytes
    return EntryView(it.number, it.at // SECOND, it.author, it.action, it.text, it.price, *artifact)


def listing(it: Listing, viewer: str | None) -> ListingView:
    created = it.created_at // SECOND
    actions = rules.allowed_on_listing(it, viewer)
    return ListingView(it.id, it.client, it.text, it.price, it.state, created, actions)


def profile(it: Profile) -> ProfileView:
    owner = it.owner.id.decode() if it.owner.kind == "local" else str(it.owner)
    return ProfileView(it.name, owner, str(it.available), str(it.held))


def payout(booking: Booking, of: Profile, sent: payouts.Payout | None) -> Payout:
    it = booking.transfer
    where = (sent.to, sent.transaction) if sent else (None, None)
    return Payout(
        it.reference, booking.at // SECOND, of.name, profile(of).owner, str(it.amount), *where
    )


def line(booking: Booking, viewer: str) -> Line:
    transfer = booking.transfer
    change, counterparty = {"available": 0, "held": 0}, None
    for account, sign in ((transfer.source, -1), (transfer.target, 1)):
        if account.profile == viewer:
            change[account.pot] += sign * transfer.amount
        else:
            counterparty = account.profile
    return Line(
        number=booking.number,
        at=booking.at // SECOND,
        kind=transfer.kind,
        reference=transfer.reference,
        counterparty=counterparty,
        available=str(change["available"]),
        held=str(change["held"]),
    )

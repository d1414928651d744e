"""Stores each change to a market task, together with its thread entry and its transfers."""

from typing import Unpack

from attrs import evolve
from msgspec.structs import replace

from tallynode.journal.market import listings, tasks
from tallynode.journal.market.listings import Listing
from tallynode.journal.market.tasks import MarketPhase, MarketTask, ThreadEntry
from tallynode.journal.values import SECOND
from tallynode.node.market import rules
from tallynode.node.market.context import (
    MarketContext,
)
from tallynode.node.market.rules import Action, Role
from tallynode.wire.a2a.reasons import MARKET_PREFIX
from tallynode.wire.admin.market_views import Artifact


def _save(
    context: MarketContext, task: MarketTask, entry: ThreadEntry, artifact: bytes | None = None
) -> MarketTask:
    tasks.save(context.db, task, entry, artifact)
    context.changed.append(task)
    return task


def open_task(
    context: MarketContext,
    client: str,
    provider: str,
    price: str,
    text: str,
    listing: Listing | None = None,
) -> MarketTask:
    """Create a task by a direct hire, or by an application to `listing`.

    In a hire, `text` describes the work. In an application, the listing describes the work, and
    `text` is the applicant's first message.
    """
    task_id, now = context.new_id(MARKET_PREFIX), context.now
    if listing is None:
        task = rules.opened(task_id, client, provider, None, text, price, now)
        entry = ThreadEntry(number=1, at=now, author=client, action="hire", price=price)
    else:
        task = rules.opened(task_id, client, provider, listing.id, listing.text, price, now)
        entry = ThreadEntry(
            number=1, at=now, author=provider, action="apply", text=text, price=price
        )
    return _save(context, task, entry)


def perform(
    context: MarketContext,
    task: MarketTask,
    role: Role,
    action: Action,
    text: str = "",
    artifact: Artifact | None = None,
    *,
    by_market: bool = False,
) -> MarketTask:
    """Apply an action to a task, or raise Refused if the rules do not allow the action.

    The transfers that follow from the action, and the award of a listing, are part of the same
    write. `by_market` records the action as the market's own instead of as that of `role`.
    """
    if action.name == "deliver" and context.settings.review_secs is not None:
        action = evolve(action, review_by=context.now + context.settings.review_secs * SECOND)
    new, transfers = rules.act(task, role, action, context.now)
    for transfer in transfers:
        context.transfer(transfer)
    prices = {"negotiate": new.price, "approve": new.price, "accept": new.paid, "rule": new.paid}
    entry = ThreadEntry(
        number=new.version,
        at=context.now,
        author=None if by_market or role == "operator" else getattr(task, role),
        action=action.name,
        text=text,
        price=prices.get(action.name),
        artifact_name=artifact.name if artifact else None,
        artifact_bytes=len(artifact.data) if artifact else None,
    )
    _save(context, new, entry, artifact.data if artifact else None)
    started = task.phase is MarketPhase.SUBMITTED and new.phase is MarketPhase.WORKING
    if started and new.listing and (listing := listings.get(context.db, new.listing)):
        close_listing(
            context,
            replace(listing, state="awarded"),
            "The listing was awarded to another applicant.",
        )
    return new


def add_agent_entry(
    context: MarketContext,
    task: MarketTask,
    author: str,
    text: str,
    artifact: Artifact | None = None,
    **changes: Unpack[rules.Changes],
) -> MarketTask:
    """Add a message or an artifact from an agent, without asking the rules.

    What happened to an agent's run must be recorded in any phase, and even in a full thread.
    """
    new = rules.advanced(task, context.now, **changes)
    entry = ThreadEntry(
        number=new.version, at=context.now, author=author, action="message", text=text
    )
    if artifact is None:
        return _save(context, new, entry)
    size = len(artifact.data)
    entry = replace(entry, action="artifact", artifact_name=artifact.name, artifact_bytes=size)
    return _save(context, new, entry, artifact.data)


def close_listing(context: MarketContext, listing: Listing, reason: str) -> None:
    """Store a listing that is no longer open, and reject its undecided applications."""
    listings.close(context.db, listing)
    for task_id in tasks.applicants(context.db, listing.id).values():
        task, role = context.task(task_id, listing.client)
        perform(context, task, role, Action("reject"), reason, by_market=True)

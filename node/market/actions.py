"""Stores each change to a market task, together with its thread entry and its transfers."""

from typing import Unpack

from attrs import evolve
from msgspec.structs import replace

from tallynode.journal.market import files, listings, tasks
from tallynode.journal.market.listings import Listing
from tallynode.journal.market.tasks import MarketPhase, MarketTask, ThreadEntry
from tallynode.journal.values import NEVER, SECOND
from tallynode.node.market import directory, rules
from tallynode.node.market.context import MarketContext
from tallynode.node.market.files import TaskFile
from tallynode.node.market.rules import Action, Role
from tallynode.wire.a2a.reasons import MARKET_PREFIX
from tallynode.wire.artifacts import ref_of


def _has_unread_message(context: MarketContext, task: MarketTask, role: Role) -> bool:
    """Look among the entries before the one that `role` is adding."""
    unread = rules.unread(task, role)
    entries = tasks.thread(context.db, task.id, task.version - unread, unread - 1)
    return any(
        entry.action == "message" and entry.author != getattr(task, role) for entry in entries
    )


def _save(
    context: MarketContext,
    task: MarketTask,
    entry: ThreadEntry,
    actor: Role | None,
    file: TaskFile | None = None,
) -> MarketTask:
    """Store a task with its latest entry. `actor` is the role whose own doing the entry is."""
    # A party that acts has seen the task's state. A message stays unread until it has been shown.
    if actor in ("client", "provider") and not _has_unread_message(context, task, actor):
        task = rules.with_unread(task, actor, 0)
    if any(agent.profile == task.provider for agent in context.settings.agents):
        task = rules.with_unread(task, "provider", 0)  # Nobody would ever read an agent's inbox.
    if file is not None:
        entry = replace(entry, artifact_name=file.name, artifact_bytes=file.size)
    content = file.content if file else None
    if content is None or isinstance(content, bytes):
        tasks.save(context.db, task, entry, content)
    else:
        tasks.save(context.db, task, replace(entry, artifact_ref=ref_of(content.digest or "")))
        files.add(context.db, task.id, entry.number, content)
    context.changed.append(task)
    return task


def open_task(
    context: MarketContext,
    client: str,
    provider: str,
    price: str,
    work_secs: int | None,
    text: str,
    listing: Listing | None = None,
) -> MarketTask:
    """Create a task by a direct hire, or by an application to `listing`.

    In a hire, `text` describes the work. In an application, the listing describes the work, and
    `text` is the applicant's first message.
    """
    task_id, now = context.new_id(MARKET_PREFIX), context.now
    usual = (listing.work_secs if listing else None) or context.settings.work_secs
    work_secs = work_secs or usual
    entry = ThreadEntry(
        number=1, at=now, author=client, action="hire", price=price, work_secs=work_secs
    )
    if listing is None:
        task = rules.opened(task_id, client, provider, None, text, price, work_secs, now)
        return _save(context, task, entry, "client")
    task = rules.opened(task_id, client, provider, listing.id, listing.text, price, work_secs, now)
    task = replace(task, deadline_countered=work_secs != usual)
    return _save(
        context, task, replace(entry, author=provider, action="apply", text=text), "provider"
    )


def perform(
    context: MarketContext,
    task: MarketTask,
    role: Role,
    action: Action,
    text: str = "",
    file: TaskFile | None = None,
    *,
    by_market: bool = False,
    is_news: bool = False,
) -> MarketTask:
    """Apply an action to a task, or raise Refused if the rules do not allow the action.

    The transfers that follow from the action, and the award of a listing, are part of the same
    write. `by_market` records the action as the market's own instead of as that of `role`. With
    `is_news`, the action is unread for `role` too.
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
        work_secs=new.work_secs if action.name in ("negotiate", "approve") else None,
    )
    new = _save(context, new, entry, None if is_news else role, file)
    directory.task_changed(context, task, new)
    if new.phase in rules.ENDED:
        kept_for = context.settings.file_retention_secs * SECOND
        files.keep_until(context.db, new.id, min(context.now + kept_for, NEVER - 1))
    started = task.phase is MarketPhase.SUBMITTED and new.phase is MarketPhase.WORKING
    if started and new.listing and (listing := listings.get(context.db, new.listing)):
        close_listing(
            context,
            replace(listing, state="awarded"),
            "The listing was awarded to another applicant.",
        )
    return new


def rate(
    context: MarketContext, task: MarketTask, role: Role, rating: int, text: str
) -> MarketTask:
    new = rules.rate(task, role, rating, context.now)
    entry = ThreadEntry(
        number=new.version,
        at=context.now,
        author=task.client,
        action="rate",
        text=text,
        rating=rating,
    )
    directory.task_changed(context, task, new)
    return _save(context, new, entry, role)


def mark_overdue(context: MarketContext, task: MarketTask) -> None:
    new = rules.advanced(task, context.now, overdue=True)
    text = "The work deadline has passed with no work. The client can cancel, to get the hold back."
    entry = ThreadEntry(
        number=new.version, at=context.now, author=None, action="overdue", text=text
    )
    _save(context, new, entry, None)


def add_agent_entry(
    context: MarketContext,
    task: MarketTask,
    text: str,
    file: TaskFile | None = None,
    **changes: Unpack[rules.Changes],
) -> MarketTask:
    """Add a message or an artifact from an agent, without asking the rules.

    What happened to an agent's run must be recorded in any phase, and even in a full thread.
    """
    new = rules.advanced(task, context.now, **changes)
    action = "message" if file is None else "artifact"
    entry = ThreadEntry(
        number=new.version, at=context.now, author=task.provider, action=action, text=text
    )
    return _save(context, new, entry, "provider", file)


def close_listing(context: MarketContext, listing: Listing, reason: str) -> None:
    """Store a listing that is no longer open, and reject its undecided applications."""
    listings.close(context.db, listing)
    for task_id in tasks.applicants(context.db, listing.id).values():
        task, role = context.task(task_id, listing.client)
        perform(context, task, role, Action("reject"), reason, by_market=True)

"""The operations on the directory, and the counts that make up a provider's record."""

from collections import Counter

from attrs import evolve

from tallynode.journal.market import directory
from tallynode.journal.market.directory import DirectoryEntry
from tallynode.journal.market.tasks import MarketPhase, MarketTask
from tallynode.node.market.context import MarketContext, page_bounds, paged
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_requests import MAX_ABOUT_BYTES
from tallynode.wire.admin.market_views import DirectoryPage, DirectoryView


def _view(entry: DirectoryEntry) -> DirectoryView:
    return DirectoryView(
        name=entry.name,
        about=entry.about,
        completed=entry.completed,
        disputes=entry.disputes,
        rating=round(entry.stars / entry.ratings, 2) if entry.ratings else None,
        ratings=entry.ratings,
        service=entry.service,
        price=entry.price,
    )


def search(context: MarketContext, request: requests.ListProviders) -> DirectoryPage:
    rows, cursor = paged(directory.search(context.db, request.query, *page_bounds(request.after)))
    return DirectoryPage([_view(entry) for entry in rows], cursor)


def show(context: MarketContext, request: requests.ShowProvider) -> DirectoryView:
    return _view(directory.get(context.db, context.profile(request.name).name))


def set_profile(context: MarketContext, request: requests.SetProfile) -> DirectoryView:
    profile = context.actor(request.name)
    entry = directory.get(context.db, profile.name)
    if request.about is not None:
        if (size := len(request.about.encode())) > MAX_ABOUT_BYTES:
            why = f"the description has {size} bytes; the limit is {MAX_ABOUT_BYTES}"
            raise Refused("too_long", why)
        entry = evolve(entry, about=request.about.strip())
    if bool(request.service) != (request.price is not None):
        raise Refused("bad_request", "an agent has both a service and a price")
    if request.service is not None:
        if profile.owner.kind == "local":
            raise Refused("bad_request", "the agents of the market's own node are in its config")
        entry = evolve(entry, service=request.service or None, price=request.price)
    directory.save(context.db, entry)
    return _view(entry)


def counts_of(task: MarketTask) -> Counter[str]:
    """Return what a task adds to its provider's entry, if the parties have different owners."""
    return Counter(
        completed=int(task.phase is MarketPhase.COMPLETED),
        disputes=int(task.disputed or task.phase is MarketPhase.DISPUTED or task.ruled),
        ratings=int(task.rating is not None),
        stars=task.rating or 0,
    )


def is_counted(context: MarketContext, task: MarketTask) -> bool:
    return context.profile(task.client).owner != context.profile(task.provider).owner


def task_changed(context: MarketContext, old: MarketTask, new: MarketTask) -> None:
    if (added := counts_of(new) - counts_of(old)) and is_counted(context, new):
        entry = directory.get(context.db, new.provider)
        totals = {name: getattr(entry, name) + count for name, count in added.items()}
        directory.save(context.db, evolve(entry, **totals))

"""`buy any`: one task id goes to one provider at a time, and the journal says which."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from tallynode.config.model import Config
from tallynode.journal import choices
from tallynode.journal.orders import Key, Order, Refusal
from tallynode.journal.writer import Journal
from tallynode.node.requester import events as on
from tallynode.node.requester import lifecycle, ranking
from tallynode.node.requester.driver import PATIENCE_SECS, OrderDriver
from tallynode.node.requester.prepare import Preparer, require_same_work
from tallynode.node.requester.provider_client import Remote
from tallynode.node.requester.ranking import Rank
from tallynode.node.requester.refusals import BUSY, StepError
from tallynode.node.requester.selection import choice
from tallynode.node.requester.selection.finder import Finder, ProviderListing
from tallynode.node.requester.shortlist import UNDIALABLE, Shortlist
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.aio import backoff, detached
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief

log = logging.getLogger(__name__)

CHOOSING_SECS = 120.0  # After so long, no further provider is tried.
MAX_CHOOSING = 1024
MAX_REASONS_SHOWN = 5

_NOBODY = -1  # No node has this id, so its turn at a task id is free for choosing.
_DEARER = Refusal("offer_changed", "the quote is above the price that was described", False)


def _no_provider(service: str | None, refusals: dict[int, Refusal]) -> Refused:
    if not refusals:
        return Refused("no_provider", f"no node on the mesh offers {service!r}")
    lines = [f"{node_id}: {it.message!r}" for node_id, it in refusals.items()]
    if rest := lines[MAX_REASONS_SHOWN:]:
        lines[MAX_REASONS_SHOWN:] = [f"and {len(rest)} more"]
    return Refused("no_provider", "\n".join([f"no provider of {service!r} took the task", *lines]))


class ProviderSelector:
    def __init__(
        self,
        *,
        nursery: trio.Nursery,
        journal: Journal,
        book: OrderStore,
        finder: Finder,
        remote: Remote,
        preparer: Preparer,
        follower: OrderDriver,
        config: Callable[[], Config],
    ) -> None:
        self._nursery = nursery
        self._journal = journal
        self._book = book
        self._finder = finder
        self._remote = remote
        self._preparer = preparer
        self._follower = follower
        self._config = config
        self._choosing = 0

    def key_of(self, task_id: str) -> Key:
        if (provider := self._chosen(task_id)) is None:
            why = f"no provider has been chosen for {task_id!r}; see `order list`"
            raise Refused("no_such_order", why)
        return provider, task_id

    async def prepare(self, wanted: Brief) -> Order:
        return await detached(self._nursery, partial(self._place, wanted, None))

    async def buy(self, wanted: Brief, *, wait: bool, max_price: str | None = None) -> Order:
        """Begin or resume a purchase, and watch it. Cancelling this stops only the watching."""
        while True:
            order = await detached(self._nursery, partial(self._place, wanted, on.Drive(max_price)))
            if lifecycle.next_step(order) and (wait or not order.accepted):
                order = await self._follower.buy(
                    order.provider, wanted, wait=wait, max_price=max_price
                )
            if self._chosen(wanted.task_id) == order.provider:  # Or a repeat has moved it.
                return order

    async def _place(self, wanted: Brief, drive: on.Drive | None) -> Order:
        if why := reasons.invalid_brief(Brief(wanted.task_id, "")):
            raise Refused("brief_unfit", why)
        if self._choosing >= MAX_CHOOSING:
            raise Refused("too_many_orders", f"{MAX_CHOOSING} orders are seeking a provider")
        refusals: dict[int, Refusal] = {}
        self._choosing += 1
        try:
            async with self._book.turn((_NOBODY, wanted.task_id)):
                with suppress(choice.Bound):
                    if order := await self._seek(wanted, drive, refusals):
                        return order
                    await self._journal.write(lambda db: choice.replace(db, wanted.task_id, None))
                    raise _no_provider(wanted.service, refusals)
                order = self._book.require(self.key_of(wanted.task_id))
        finally:
            self._choosing -= 1
        if choice.may_leave(order) and not (order.driven or order.refusal):
            raise _no_provider(wanted.service, refusals)  # It stays prepared, and is not paid.
        return order

    async def _seek(
        self, wanted: Brief, drive: on.Drive | None, refusals: dict[int, Refusal]
    ) -> Order | None:
        """None if no provider takes it. Raises Bound if the chosen one turns out to be final."""
        began, pauses = trio.current_time(), backoff(0.05, 1.0)
        search = partial(self._finder.find, wanted.service or "")
        if (provider := self._chosen(wanted.task_id)) is None:
            provider = await self._adopt(wanted)
        if provider is not None:
            if isinstance(outcome := await self._resume(provider, wanted, drive), Order):
                return outcome
            if self._book.read(lambda db: choices.is_taken(db, wanted.task_id)):
                why = f"{provider} has had this task id before, so no other provider is tried"
                raise Refused("no_provider", f"{why}\n{provider}: {outcome.message!r}")
            refusals[provider] = outcome
        attempt = partial(self._try_each, wanted, drive, refusals, began + CHOOSING_SECS)
        if order := await attempt(await search(skip_silent=True)):
            return order
        listings = await search()  # With the nodes that were lately silent.
        while True:
            for node_id, it in list(refusals.items()):
                if it is UNDIALABLE or it.reason == BUSY:
                    del refusals[node_id]
            if order := await attempt(listings):
                return order
            busy = any(it.reason == BUSY for it in refusals.values())
            if not busy or trio.current_time() >= began + PATIENCE_SECS:
                return None
            await trio.sleep(next(pauses))

    async def _try_each(
        self,
        wanted: Brief,
        drive: on.Drive | None,
        refusals: dict[int, Refusal],
        deadline: float,
        listings: list[ProviderListing],
    ) -> Order | None:
        cap = drive.max_price if drive else None
        shortlist = Shortlist(self._finder, self._book, self._config(), wanted, cap, refusals)
        untried = (it for it in listings if it.node_id not in refusals)
        shortlist.add(it for it in untried if self._is_open(it, wanted.task_id))
        while best := await shortlist.take(deadline):
            await self._move(wanted.task_id, best.node_id)
            outcome = await self._try(best.node_id, wanted, drive, best.rank)
            if isinstance(outcome, Order):
                return outcome
            refusals[best.node_id] = outcome
        return None

    async def _adopt(self, wanted: Brief) -> int | None:
        """An order that was placed with a provider by name, under this task id, is the choice."""
        providers = self._book.read(lambda db: choices.ordered_from(db, wanted.task_id))
        named = (self._book.require((provider, wanted.task_id)) for provider in providers)
        # Of several, one that may have been paid for or run comes first.
        for order in sorted(named, key=lambda it: (not it.accepted, choice.may_leave(it))):
            left = self._book.read(partial(choices.is_abandoned, key=order.key))
            if order.brief.service == wanted.service and not left:
                require_same_work(order, wanted)
                await self._move(wanted.task_id, order.provider)
                return order.provider
        return None

    async def _resume(
        self, provider: int, wanted: Brief, drive: on.Drive | None
    ) -> Order | Refusal:
        if (order := self._book.find((provider, wanted.task_id))) is not None:
            require_same_work(order, wanted)
        described = None
        if order is None or choice.may_leave(order):
            try:  # Send no money to a provider that has gone since it was chosen.
                offer = await self._finder.offer(provider, wanted.service or "")
            except StepError as setback:
                return setback.refusal
            if order is None and offer is not None and offer.pricing_terms is None:
                described = ranking.FREE
        return await self._try(provider, wanted, drive, described)

    async def _try(
        self, provider: int, wanted: Brief, drive: on.Drive | None, described: Rank | None
    ) -> Order | Refusal:
        """The order, if it is to stay with this provider."""
        key = provider, wanted.task_id
        if (order := self._book.find(key)) is None:
            self._follower.require_room()
        if order is None or drive is None or choice.may_leave(order):
            # Without terms free work is reserved too, so its refusal comes while we can leave.
            terms = None if described == ranking.FREE else drive
            order = await self._preparer.prepare(provider, wanted, terms, starts=False)
        if choice.was_taken(order):
            await self._journal.write(lambda db: choices.note_taken(db, wanted.task_id))
            return order
        if order.refusal is not None and self._book.find(key) is None:
            return order.refusal
        if described is not None and self._is_dearer(order, described):
            return _DEARER
        if drive is not None and not (order.refusal and choice.may_leave(order)):
            with trio.move_on_after(PATIENCE_SECS):
                await self._follower.buy(provider, wanted, wait=False, max_price=drive.max_price)
            order = self._book.require(key)
        return order.refusal if order.refusal and choice.may_leave(order) else order

    async def _move(self, task_id: str, provider: int) -> None:
        """Raises Bound."""
        if (old := self._chosen(task_id)) == provider:
            return
        if old is None or self._book.find((old, task_id)) is None:
            await self._journal.write(lambda db: choice.replace(db, task_id, provider))
            return
        key = old, task_id

        async with self._book.turn(key):
            await self._book.update(key, lambda db, it, now: choice.abandon(db, it, provider, now))
        log.info("order %r moves from %d to %d", task_id, old, provider)
        self._nursery.start_soon(self._remote.release, *key)

    def _chosen(self, task_id: str) -> int | None:
        return self._book.read(lambda db: choices.chosen(db, task_id))

    def _is_open(self, it: ProviderListing, task_id: str) -> bool:
        """A provider has one order for a task id, ever."""
        return self._book.find((it.node_id, task_id)) is None or self._chosen(task_id) == it.node_id

    def _is_dearer(self, order: Order, described: Rank) -> bool:
        price = order.quoted.price if order.quoted and choice.may_leave(order) else None
        return ranking.rank(price, self._config().spend) > described

"""`buy any`: tries the providers of a service, cheapest first, until one of them takes the task.

Each choice is written to the journal before the provider is paid or asked to start anything.
Repeating the command, even after a crash, therefore continues with the same provider. `choice.py`
has the rules for when the task id may move on to the next provider, and `record.py` those for
passing over a provider that has served this node badly.
"""

import heapq
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio
from attrs import evolve, frozen
from blake3 import blake3
from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal import choices, provider_records
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key, Order, Refusal
from tallynode.journal.values import Money, node_bytes
from tallynode.journal.writer import Journal
from tallynode.node.requester import events, lifecycle, spend_policy
from tallynode.node.requester.driver import RETRY_TIMEOUT_SECS, OrderDriver
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.refusals import (
    BUSY,
    PROVIDER_DENIED,
    UNREACHABLE,
    StepError,
    permanent_error,
)
from tallynode.node.requester.selection import choice, record
from tallynode.node.requester.selection.finder import Finder, ProviderListing
from tallynode.node.requester.selection.queued import QueuedOrders
from tallynode.node.requester.spend_policy import FREE, Rank
from tallynode.node.requester.steps import Steps, has_large_inputs, require_same_work
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.aio import backoff, detached
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief

log = logging.getLogger(__name__)

SELECTION_TIMEOUT_SECS = 120.0  # After this long, no further provider is tried.
# If several providers are busy, `buy any` tries them all for this long before it joins a queue.
SEVERAL_BUSY_SECS = 5.0
# A stuck order that no other provider takes is offered again at intervals between these.
FIRST_MOVE_PAUSE_SECS = 5.0
MAX_MOVE_PAUSE_SECS = 60.0
MAX_SELECTIONS = 1024
MAX_REASONS_SHOWN = 5

# This is a dummy provider id. Locking (this id, task id) serializes selection for that task id.
_NO_PROVIDER = -1
_UNDIALABLE = Refusal(UNREACHABLE, "it cannot be dialled", retryable=False)
_PRICE_ROSE = Refusal("offer_changed", "the quote is above the price that was described", False)


class ProviderSelector:
    """Chooses the provider for a task id, and places the order with that provider."""

    def __init__(
        self,
        *,
        nursery: trio.Nursery,
        journal: Journal,
        orders: OrderStore,
        finder: Finder,
        providers: ProviderClients,
        steps: Steps,
        driver: OrderDriver,
        config: Callable[[], Config],
    ) -> None:
        self._nursery = nursery
        self._journal = journal
        self._orders = orders
        self._finder = finder
        self._providers = providers
        self._steps = steps
        self._driver = driver
        self._config = config
        self._selections = 0
        self._selecting: set[str] = set()  # The task ids whose selection lock is held.
        self._moving: set[Key] = set()
        self._queued = QueuedOrders(nursery, self._move_to_free_slot)

    def chosen_key(self, task_id: str) -> Key:
        if (provider := self._chosen(task_id)) is None:
            why = f"no provider has been chosen for {task_id!r}; see `order list`"
            raise Refused("no_such_order", why)
        return provider, task_id

    async def wait_for_choice(self, task_id: str) -> None:
        async with self._orders.lock((_NO_PROVIDER, task_id)):
            pass

    async def prepare(self, wanted: Brief) -> Order:
        return await detached(self._nursery, partial(self._place, wanted, None))

    async def buy(
        self, wanted: Brief, drive: events.Drive, *, wait: bool, until_question: bool = False
    ) -> Order:
        """Begin or resume a purchase, and watch it. Cancelling the call stops only the watching."""
        place = partial(self._place, wanted, drive)
        while True:
            order = await detached(self._nursery, place)
            is_taken_up = order.accepted or lifecycle.waits_for_slot(order)
            if lifecycle.next_step(order) and (wait or not is_taken_up):
                order = await self._driver.buy(
                    order.provider, wanted, drive, wait=wait, until_question=until_question
                )
                if order.key in self._moving and not order.driven:
                    continue  # The provider has refused the order, which is moving to another.
            # Another call with the same task id may have moved it to another provider meanwhile.
            if self._chosen(wanted.task_id) == order.provider:
                return order

    def order_changed(self, old: Order | None, order: Order) -> None:
        if old is not None and old.driven:
            self._move_if_stuck(order)
        self._note_if_queued(order)

    def resume(self, order: Order) -> None:
        """Take up an order from the journal whose last attempt was refused."""
        self._move_if_stuck(order)
        self._note_if_queued(order)

    def _note_if_queued(self, order: Order) -> None:
        """An order with files stays in its queue, since each provider would get the files first."""
        if not choice.is_queued(order) or has_large_inputs(order.brief):
            self._queued.discard(order)
            return
        with suppress(JournalUnavailable):
            if self._chosen(order.brief.task_id) == order.provider:
                self._queued.add(order)

    async def _move_to_free_slot(self, key: Key, refusals: dict[int, Refusal]) -> bool:
        """Move a waiting order if another provider reserves a slot, and return whether it moved.

        The order keeps its place until that slot is reserved, because it could never return.
        """
        order = self._orders.require(key)
        wanted = replace(order.brief, revision=None)
        drive = events.Drive(order.max_price, order.wait_until)
        listings = await self._finder.find(wanted.service or "", skip_silent=True)
        others = [listing for listing in listings if listing.node_id != order.provider]
        queue = self._candidates(wanted, drive, refusals, others)
        deadline = trio.current_time() + SELECTION_TIMEOUT_SECS
        while candidate := await queue.pop_cheapest(deadline):
            async with self._orders.lock((_NO_PROVIDER, wanted.task_id)):
                if not choice.is_queued(self._orders.require(key)):
                    return False
                refusal = await self._reserve_and_choose(candidate, wanted, drive)
                if refusal is None:
                    await self._orders.apply((candidate.node_id, wanted.task_id), drive)
                    return True
                refusals[candidate.node_id] = refusal
        return False

    async def _reserve_and_choose(
        self, candidate: "_Candidate", wanted: Brief, drive: events.Drive
    ) -> Refusal | None:
        """Choose the provider only if it reserves a slot. Raises ChoiceIsFinal."""
        provider, terms = candidate.node_id, None if candidate.rank == FREE else drive
        order = await self._steps.prepare(provider, wanted, terms, start_driving=False)
        refusal = order.refusal or (
            _PRICE_ROSE if self._costs_more(order, candidate.rank) else None
        )
        try:
            if refusal is None:
                await self._choose(wanted.task_id, provider)
        finally:
            stored = self._orders.find(order.key)
            if stored and not stored.driven and self._chosen(wanted.task_id) != provider:
                await self._orders.apply(order.key, events.Withdraw())
        return refusal

    def _move_if_stuck(self, order: Order) -> None:
        """Look for another provider if `buy any` has placed this order, and the order is stuck."""
        task_id = order.brief.task_id
        if not choice.is_stuck(order):
            return
        if task_id not in self._selecting and order.key not in self._moving:
            with suppress(JournalUnavailable):
                if self._chosen(task_id) == order.provider and not self._is_late(order):
                    self._moving.add(order.key)
                    self._nursery.start_soon(self._move, order.key)

    async def _move(self, key: Key) -> None:
        """Repeat the selection, as a repeated `buy any` would, while the order is stuck."""
        pauses = backoff(FIRST_MOVE_PAUSE_SECS, MAX_MOVE_PAUSE_SECS)
        with suppress(JournalUnavailable, Refused):
            while choice.is_stuck(order := self._orders.require(key)) and not self._is_late(order):
                drive = events.Drive(order.max_price, order.wait_until)
                with suppress(Refused):
                    await self._place(replace(order.brief, revision=None), drive)
                if not self._orders.require(key).driven:
                    break
                await trio.sleep(next(pauses))
        self._moving.remove(key)

    def _is_late(self, order: Order) -> bool:
        return order.wait_until is not None and self._orders.now() >= order.wait_until

    async def _place(self, wanted: Brief, drive: events.Drive | None) -> Order:
        """Return the order with the provider that takes the task. Raises Refused if none does."""
        if why := reasons.invalid_brief(Brief(wanted.task_id, "")):
            raise Refused("brief_unfit", why)
        if self._selections >= MAX_SELECTIONS:
            raise Refused("too_many_orders", f"{MAX_SELECTIONS} orders are seeking a provider")
        refusals: dict[int, Refusal] = {}
        self._selections += 1
        try:
            async with self._orders.lock((_NO_PROVIDER, wanted.task_id)):
                with suppress(choice.ChoiceIsFinal), self._marked_as_selecting(wanted.task_id):
                    if order := await self._select(wanted, drive, refusals):
                        return order
                    await self._journal.write(lambda db: choice.replace(db, wanted.task_id, None))
                    raise _no_provider_error(wanted.service, refusals)
                order = self._orders.require(self.chosen_key(wanted.task_id))
        finally:
            self._selections -= 1
        if choice.may_leave(order) and not order.driven and order.refusal in (None, _PRICE_ROSE):
            # The last order that was tried stays in the journal, and is not paid.
            raise _no_provider_error(wanted.service, refusals)
        return order

    @contextmanager
    def _marked_as_selecting(self, task_id: str) -> Iterator[None]:
        self._selecting.add(task_id)
        try:
            yield
        finally:
            self._selecting.remove(task_id)

    async def _select(
        self, wanted: Brief, drive: events.Drive | None, refusals: dict[int, Refusal]
    ) -> Order | None:
        """Try the provider that is already chosen, and then the others, recording each refusal.

        Returns None if no provider takes the task. Raises ChoiceIsFinal if the task id turns out
        to be unable to leave its chosen provider.
        """
        began, pauses = trio.current_time(), backoff(0.05, 1.0)
        search = partial(self._finder.find, wanted.service or "")
        if (provider := self._chosen(wanted.task_id)) is None:
            provider = await self._choose_existing_order(wanted)
        if provider is not None:
            if isinstance(outcome := await self._try_chosen(provider, wanted, drive), Order):
                return outcome
            if self._orders.read(lambda db: choices.is_taken(db, wanted.task_id)):
                why = f"{provider} has had this task id before, so no other provider is tried"
                raise Refused("no_provider", f"{why}\n{provider}: {outcome.message!r}")
            refusals[provider] = outcome
        try_each = partial(self._try_each, wanted, drive, refusals, began + SELECTION_TIMEOUT_SECS)
        if order := await try_each(await search(skip_silent=True)):
            return order
        listings = await search()  # This search also asks the nodes that lately gave no answer.
        while True:
            for node_id, refusal in list(refusals.items()):
                if refusal is _UNDIALABLE or refusal.reason == BUSY:
                    del refusals[node_id]
            if order := await try_each(listings):
                return order
            # The providers were tried cheapest first, and their refusals are in that order.
            busy = [node_id for node_id, refusal in refusals.items() if refusal.reason == BUSY]
            busy = [node_id for node_id in busy if self._may_try(node_id, wanted.task_id)]
            waited = trio.current_time() - began
            if not busy or (drive is None and waited >= RETRY_TIMEOUT_SECS):
                return None
            if drive is not None:
                is_late = drive.wait_until is not None and self._orders.now() >= drive.wait_until
                if len(busy) == 1 or waited >= SEVERAL_BUSY_SECS or is_late:
                    await self._choose(wanted.task_id, busy[0])
                    return await self._driver.buy(busy[0], wanted, drive, wait=False)
            await trio.sleep(next(pauses))

    async def _try_each(
        self,
        wanted: Brief,
        drive: events.Drive | None,
        refusals: dict[int, Refusal],
        deadline: float,
        listings: list[ProviderListing],
    ) -> Order | None:
        queue = self._candidates(wanted, drive, refusals, listings)
        while candidate := await queue.pop_cheapest(deadline):
            await self._choose(wanted.task_id, candidate.node_id)
            outcome = await self._try(candidate.node_id, wanted, drive, candidate.rank)
            if isinstance(outcome, Order):
                return outcome
            refusals[candidate.node_id] = outcome
        return None

    def _candidates(
        self,
        wanted: Brief,
        drive: events.Drive | None,
        refusals: dict[int, Refusal],
        listings: list[ProviderListing],
    ) -> "_CandidateQueue":
        cap = drive.max_price if drive else None
        queue = _CandidateQueue(
            self._finder, self._steps, self._orders, self._config(), wanted, cap, refusals
        )
        queue.add(
            listing
            for listing in listings
            if listing.node_id not in refusals and self._may_try(listing.node_id, wanted.task_id)
        )
        return queue

    async def _choose_existing_order(self, wanted: Brief) -> int | None:
        """If this task id was already ordered from a provider by name, choose that provider."""
        providers = self._orders.read(lambda db: choices.ordered_from(db, wanted.task_id))
        existing = (self._orders.require((provider, wanted.task_id)) for provider in providers)
        # If there are several orders, one that may have been paid for or run comes first.
        for order in sorted(existing, key=lambda each: (not each.accepted, choice.may_leave(each))):
            abandoned = self._orders.read(partial(choices.is_abandoned, key=order.key))
            if await self._steps.discard_if_replaced(order, wanted):
                continue
            if order.brief.service == wanted.service and not abandoned:
                require_same_work(order, wanted)
                await self._choose(wanted.task_id, order.provider)
                return order.provider
        return None

    async def _try_chosen(
        self, provider: int, wanted: Brief, drive: events.Drive | None
    ) -> Order | Refusal:
        """Continue with a provider that an earlier call chose."""
        if (order := self._orders.find((provider, wanted.task_id))) is not None:
            require_same_work(order, wanted)
        described = None
        if order is None or choice.may_leave(order):
            try:  # Send no money to a provider that has gone away since it was chosen.
                offer = await self._finder.offer(provider, wanted.service or "")
            except StepError as error:
                return error.refusal
            if order is not None and drive is not None and lifecycle.waits_for_slot(order):
                return await self._orders.apply(order.key, drive)  # The order keeps its place.
            if order is None and offer is not None and offer.pricing_terms is None:
                described = FREE
        return await self._try(provider, wanted, drive, described)

    async def _try(
        self, provider: int, wanted: Brief, drive: events.Drive | None, described: Rank | None
    ) -> Order | Refusal:
        """Return the order if it is to stay with this provider, or else the reason to move on.

        `described` is the rank of the price that the provider has just described, if it was asked.
        """
        key = provider, wanted.task_id
        if (order := self._orders.find(key)) is None:
            self._driver.require_capacity()
        is_upload = order is None and has_large_inputs(wanted)
        if is_upload and drive is not None:  # The upload can then resume after a restart.
            await self._steps.store_waiting(provider, wanted, drive, driven=False)
        if order is None or drive is None or choice.may_leave(order):
            # Without `drive`, free work is reserved too, so that a refusal comes while the task id
            # can still move.
            terms = None if described == FREE else drive
            order = await self._steps.prepare(provider, wanted, terms, start_driving=False)
        if choice.was_taken(order):
            await self._journal.write(lambda db: choices.mark_taken(db, wanted.task_id))
            return order
        if order.refusal is not None and is_upload:
            await self._journal.write(lambda db: choice.discard_unprepared(db, key))
        if order.refusal is not None and self._orders.find(key) is None:
            return order.refusal
        if described is not None and self._costs_more(order, described):
            await self._orders.update(key, _refuse_risen_price)
            return _PRICE_ROSE
        if drive is not None and not (order.refusal and choice.may_leave(order)):
            with trio.move_on_after(RETRY_TIMEOUT_SECS):
                await self._driver.buy(provider, wanted, drive, wait=False)
            order = self._orders.require(key)
        return order.refusal if order.refusal and choice.may_leave(order) else order

    async def _choose(self, task_id: str, provider: int) -> None:
        """Record the choice, and abandon any order with the last one. Raises ChoiceIsFinal."""
        if (old := self._chosen(task_id)) == provider:
            return
        if old is None or self._orders.find((old, task_id)) is None:
            await self._journal.write(lambda db: choice.replace(db, task_id, provider))
            return
        async with self._orders.lock((old, task_id)):
            await self._orders.update(
                (old, task_id), lambda db, order, now: choice.abandon(db, order, provider, now)
            )
        log.info("order %r moves from %d to %d", task_id, old, provider)
        self._nursery.start_soon(self._providers.get(old).release, task_id)

    def _chosen(self, task_id: str) -> int | None:
        return self._orders.read(lambda db: choices.chosen(db, task_id))

    def _may_try(self, provider: int, task_id: str) -> bool:
        """A provider only ever has one order for a task id, so an abandoned one is not retried."""
        return self._orders.find((provider, task_id)) is None or self._chosen(task_id) == provider

    def _costs_more(self, order: Order, described: Rank) -> bool:
        price = order.quoted.price if order.quoted and choice.may_leave(order) else None
        return spend_policy.rank(price, self._config().spend) > described


@frozen(order=True)
class _Candidate:
    """A provider that could take the task. Candidates sort by these fields, best first."""

    was_silent: bool
    is_passed_over: bool  # The provider has a poor record with this node.
    rank: Rank
    tiebreak: bytes  # This hash spreads tasks among providers that have the same price.
    node_id: int
    is_confirmed: bool = False  # The rank comes from the provider's answer, not its announcement.


class _CandidateQueue:
    """The providers that could take a task, cheapest first.

    Each provider that is left out is entered in `refusals`, with the reason.
    """

    def __init__(
        self,
        finder: Finder,
        steps: Steps,
        orders: OrderStore,
        config: Config,
        wanted: Brief,
        cap: str | None,
        refusals: dict[int, Refusal],
    ) -> None:
        self._finder = finder
        self._steps = steps
        self._orders = orders
        self._config = config
        self._wanted = wanted
        self._cap = cap
        self._refusals = refusals
        self._heap: list[_Candidate] = []

    def add(self, listings: Iterable[ProviderListing]) -> None:
        for listing in listings:
            node_id = listing.node_id
            checked = {price: self._check_limits(node_id, price) for price in listing.lowest_prices}
            allowed = [price for price, refusal in checked.items() if refusal is None]
            if node_id in self._config.denied_providers:
                self._refusals[node_id] = PROVIDER_DENIED
            elif not listing.dialable or listing.revision is None:
                self._refusals[node_id] = _UNDIALABLE
            elif not allowed and (refusal := next(iter(checked.values()), None)):
                self._refusals[node_id] = refusal
            else:
                tiebreak = blake3(node_bytes(node_id) + self._wanted.task_id.encode()).digest()
                rank = spend_policy.best_rank(allowed, self._config.spend)
                was_silent = self._finder.was_silent(node_id)
                is_passed_over = self._is_passed_over(node_id)
                candidate = _Candidate(was_silent, is_passed_over, rank, tiebreak, node_id)
                heapq.heappush(self._heap, candidate)

    async def pop_cheapest(self, deadline: float) -> _Candidate | None:
        """Return the cheapest provider, by the price that the provider describes when asked.

        An announced price may be out of date or false. A provider that reaches the front of the
        queue is therefore asked for its offer, and is queued again at the price that it gives.
        """
        while self._heap and trio.current_time() < deadline:
            if (candidate := heapq.heappop(self._heap)).is_confirmed:
                return candidate
            try:
                rank = await self._described_rank(candidate.node_id)
            except StepError as error:
                self._refusals[candidate.node_id] = error.refusal
            else:
                confirmed = evolve(candidate, was_silent=False, rank=rank, is_confirmed=True)
                heapq.heappush(self._heap, confirmed)
        return None

    async def _described_rank(self, node_id: int) -> Rank:
        service = self._wanted.service or ""
        if (offer := await self._finder.offer(node_id, service)) is None:
            raise permanent_error("no_such_service", reasons.no_service(service))
        if offer.pricing_terms is None:
            return FREE
        terms = self._steps.offer_for_input(offer, self._wanted).pricing_terms or ""
        config, now = self._config, self._orders.now()
        option, refusal = self._orders.read(
            lambda db: spend_policy.choose_price(db, config, node_id, terms, self._cap, None, now)
        )
        if refusal is not None:
            raise StepError(refusal)
        return spend_policy.rank(option.price, config.spend)

    def _is_passed_over(self, node_id: int) -> bool:
        service = self._wanted.service or ""
        found = self._orders.read(lambda db: provider_records.get(db, node_id, service))
        return record.is_passed_over(found, self._orders.now())

    def _check_limits(self, node_id: int, price: Money) -> Refusal | None:
        config, now = self._config, self._orders.now()
        return self._orders.read(
            lambda db: spend_policy.check_limits(db, config, node_id, price, self._cap, now)
        )


def _refuse_risen_price(db: Db, order: Order, now: int) -> Order:
    """Give the order up, which frees its slot, unless another command has begun to pay it."""
    if not choice.may_leave(order):
        return order
    return lifecycle.step(order, events.AttemptRefused(_PRICE_ROSE), now)


def _no_provider_error(service: str | None, refusals: dict[int, Refusal]) -> Refused:
    if not refusals:
        return Refused("no_provider", f"no node on the mesh offers {service!r}")
    lines = [f"{node_id}: {refusal.message!r}" for node_id, refusal in refusals.items()]
    if rest := lines[MAX_REASONS_SHOWN:]:
        lines[MAX_REASONS_SHOWN:] = [f"and {len(rest)} more"]
    return Refused("no_provider", "\n".join([f"no provider of {service!r} took the task", *lines]))

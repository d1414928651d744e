"""The providers that could take a task, cheapest first, each asked just before its turn."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import trio
from blake3 import blake3

from tallynode.config.model import Config
from tallynode.journal.orders import Refusal
from tallynode.journal.values import Money, node_bytes
from tallynode.node.requester import budget, ranking
from tallynode.node.requester.ranking import Rank
from tallynode.node.requester.refusals import UNREACHABLE, StepError, permanent_error
from tallynode.node.requester.selection.finder import Finder, ProviderListing
from tallynode.node.requester.store import OrderStore
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief

UNDIALABLE = Refusal(UNREACHABLE, "it cannot be dialled", retryable=False)


class Candidate(NamedTuple):
    was_silent: bool
    rank: Rank
    lot: bytes  # Spreads tasks among equal prices.
    node_id: int
    is_confirmed: bool = False


class Shortlist:
    """Whoever is passed over is entered in `refusals`, with the reason."""

    def __init__(
        self,
        finder: Finder,
        book: OrderStore,
        config: Config,
        wanted: Brief,
        cap: str | None,
        refusals: dict[int, Refusal],
    ) -> None:
        self._finder = finder
        self._wanted = wanted
        self._book = book
        self._config = config
        self._cap = cap
        self._refusals = refusals
        self._heap: list[Candidate] = []

    def add(self, listings: Iterable[ProviderListing]) -> None:
        for it in listings:
            objections = {price: self._objection(it.node_id, price) for price in it.prices}
            allowed = [price for price, why in objections.items() if why is None]
            if not it.dialable or it.revision is None:
                self._refusals[it.node_id] = UNDIALABLE
            elif not allowed and (why := next(iter(objections.values()), None)):
                self._refusals[it.node_id] = why
            else:
                lot = blake3(node_bytes(it.node_id) + self._wanted.task_id.encode()).digest()
                rank = ranking.best(allowed, self._config.spend)
                silent = self._finder.was_silent(it.node_id)
                heapq.heappush(self._heap, Candidate(silent, rank, lot, it.node_id))

    async def take(self, deadline: float) -> Candidate | None:
        """An announcement may be old, or bait. The price that counts is the one described now."""
        while self._heap and trio.current_time() < deadline:
            if (it := heapq.heappop(self._heap)).is_confirmed:
                return it
            try:
                rank = await self._confirm(it.node_id)
            except StepError as setback:
                self._refusals[it.node_id] = setback.refusal
            else:
                heapq.heappush(self._heap, Candidate(False, rank, it.lot, it.node_id, True))
        return None

    async def _confirm(self, node_id: int) -> Rank:
        service = self._wanted.service or ""
        if (offer := await self._finder.offer(node_id, service)) is None:
            raise permanent_error("no_such_service", reasons.no_service(service))
        if offer.pricing_terms is None:
            return ranking.FREE
        terms, config, now = offer.pricing_terms, self._config, self._book.now()
        template, refusal = self._book.read(
            lambda db: budget.choose(db, config, node_id, terms, self._cap, None, now)
        )
        if refusal is not None:
            raise StepError(refusal)
        return ranking.rank(template.price, config.spend)

    def _objection(self, node_id: int, price: Money) -> Refusal | None:
        config, now = self._config, self._book.now()
        return self._book.read(
            lambda db: budget.objection(db, config, node_id, price, self._cap, now)
        )

"""Asks the mesh's nodes what they sell, and keeps their answers for the pages that show them."""

import math
from collections.abc import Callable

import trio
from attrs import frozen

from tallynode.config.model import Config
from tallynode.node.requester.requester import Requester
from tallynode.node.requester.selection.browse import ServiceListing
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.details import OfferDetails
from tallynode.wire.a2a.documents import Offer

FRESH_SECS = 10.0  # An older answer is still shown, while it is asked for again.
FIRST_ANSWERS_SECS = 2.0  # A page that has nothing to show yet waits this long.
ANSWER_TIMEOUT_SECS = 8.0
MAX_KEPT_DETAILS = 64


@frozen
class FullOffer:
    """An offer with the rest of its terms. A Net node states no `details`."""

    offer: Offer
    details: OfferDetails | None
    asked_at: float


class MeshCatalog:
    """What the mesh sells. Nobody is asked unless a page is open."""

    def __init__(
        self, nursery: trio.Nursery, config: Callable[[], Config], requester: Requester
    ) -> None:
        self._nursery = nursery
        self._config = config
        self._requester = requester
        self._listings: list[ServiceListing] = []
        self._full: dict[tuple[int, str], FullOffer] = {}
        self._searched_at = -math.inf
        self._is_searching = False
        self.first_answers = trio.Event()  # This is set when the first search has ended.

    async def listings(self) -> list[ServiceListing]:
        """Return what the last search found, by service and then cheapest first."""
        if not self._is_searching and trio.current_time() > self._searched_at + FRESH_SECS:
            self._is_searching = True
            self._nursery.start_soon(self._search)
        with trio.move_on_after(FIRST_ANSWERS_SECS):
            await self.first_answers.wait()
        return self._listings

    async def _search(self) -> None:
        self._listings = await self._requester.browser.search("", self._config().spend)
        self._searched_at, self._is_searching = trio.current_time(), False
        self.first_answers.set()

    async def full_offer(self, node_id: int, service: str, *, afresh: bool = False) -> FullOffer:
        """Return one service's terms. Raises Refused if its seller has never stated them."""
        known, now = self._full.get((node_id, service)), trio.current_time()
        is_loading = (
            known and known.details and known.details.typed and not known.details.input_schema
        )
        if known and not (afresh or is_loading) and now < known.asked_at + FRESH_SECS:
            return known
        try:
            offer, details = await self._ask_about(node_id, service)
        except Refused:
            if afresh or known is None:
                raise
            # A form that is being filled in stays on its page while its seller is away.
            offer, details = known.offer, known.details
        self._full.pop((node_id, service), None)
        full = self._full[node_id, service] = FullOffer(offer, details, trio.current_time())
        if len(self._full) > MAX_KEPT_DETAILS:
            del self._full[next(iter(self._full))]
        return full

    async def _ask_about(self, node_id: int, service: str) -> tuple[Offer, OfferDetails | None]:
        with trio.move_on_after(ANSWER_TIMEOUT_SECS):
            for offer in await self._requester.describe(node_id):
                if offer.service_id == service:
                    return offer, (await self._requester.details(node_id, [offer])).get(service)
            raise Refused("no_such_service", "this seller does not offer that service")
        raise Refused("unreachable", "the seller does not answer; nothing was paid")

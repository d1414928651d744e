"""Finds the providers of a service, from announcements and by asking nodes that announce none."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import trio
from attrs import evolve, field, frozen
from msgspec.structs import replace

from tallynode.config.model import SpendLimit
from tallynode.journal.values import Money
from tallynode.node.mesh.mesh import AnnouncedNode, Mesh
from tallynode.node.requester import checks, spend_policy
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.refusals import UNREACHABLE, StepError, retryable_error
from tallynode.wire.a2a import advert, documents
from tallynode.wire.a2a.documents import Offer
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.rates import Rate

ANSWER_TIMEOUT_SECS = 5.0  # This is for one provider, and includes dialling it.
SEARCH_TIMEOUT_SECS = 15.0
ASKED_AT_ONCE = 32
# For this long, a node that gave no answer does not delay another search.
SILENT_SECS = 30.0
# For this long after the start, searches wait for announcements. A new node has not heard of the
# others yet, and a peer that starts at the same time answers only the second dial.
STARTING_SECS = 3.0
# A neighbour forwards its announcements in batches, at intervals that are shorter than this.
QUIET_SECS = 0.25


@frozen
class ProviderListing:
    """One result of a search. If `revision` is None, we could not learn what the node sells."""

    node_id: int
    dialable: bool
    revision: str | None = None
    prices: tuple[Money, ...] = ()
    # The rate behind each price that has one.
    rates: Mapping[Money, Rate | None] = field(factory=dict, hash=False)
    description: str | None = None  # This is known only if the node was asked.

    @property
    def lowest_prices(self) -> list[Money]:
        """The prices of the smallest input."""
        return [
            replace(price, amount=rate.amount) if (rate := self.rates.get(price)) else price
            for price in self.prices
        ]


def cheapest_first(
    listings: Iterable[ProviderListing], limits: Sequence[SpendLimit]
) -> list[ProviderListing]:
    """Sort the listings and the prices of each. Providers that cannot be used come last."""

    def preference(listing: ProviderListing) -> tuple[bool, bool, spend_policy.Rank, int]:
        best = spend_policy.best_rank(listing.prices, limits)
        return not listing.dialable, listing.revision is None, best, listing.node_id

    rank = partial(spend_policy.rank, limits=limits)
    return [
        evolve(listing, prices=tuple(sorted(listing.prices, key=rank)))
        for listing in sorted(listings, key=preference)
    ]


class Finder:
    """Searches the mesh, and remembers which nodes have lately failed to answer."""

    def __init__(self, mesh: Mesh, providers: ProviderClients) -> None:
        self._mesh = mesh
        self._providers = providers
        self._silent_until: dict[int, float] = {}
        self._starting_until = -math.inf

    def mesh_started(self) -> None:
        if any(peer.address for peer in self._mesh.peers()):
            self._starting_until = trio.current_time() + STARTING_SECS

    async def knows(self, node_id: int) -> bool:
        """Say whether a node is configured, connected or announced, after we had time to hear."""
        await self._wait_while_starting(lambda: self._mesh.knows(node_id))
        return self._mesh.knows(node_id)

    def was_silent(self, node_id: int) -> bool:
        return trio.current_time() < self._silent_until.get(node_id, 0.0)

    async def offer(self, node_id: int, service: str) -> Offer | None:
        """Ask the node itself for its current offer of the service. Raises StepError."""
        return next(
            (each for each in await self.catalog(node_id) if each.service_id == service), None
        )

    async def catalog(self, node_id: int) -> list[Offer]:
        """Ask the node itself for all of its offers. Raises StepError."""
        with trio.move_on_after(ANSWER_TIMEOUT_SECS):
            offers = await self._providers.get(node_id).describe()
            self._silent_until.pop(node_id, None)
            return offers or []
        self._silent_until = {
            other: until
            for other, until in self._silent_until.items()
            if other != node_id and self.was_silent(other)
        } | {node_id: trio.current_time() + SILENT_SECS}
        raise retryable_error(UNREACHABLE, f"no answer within {ANSWER_TIMEOUT_SECS:g} s")

    async def find(self, service: str, *, skip_silent: bool = False) -> list[ProviderListing]:
        """List the nodes that sell the service, or that may. The list is in no particular order."""
        # Here and below, None stands for a node that is known not to sell the service.
        answers: dict[int, ProviderListing | None] = {}
        to_ask = (
            node_id
            for node_id in self._nodes_to_ask(service)
            if not (skip_silent and self.was_silent(node_id))
        )

        async def ask() -> None:
            for node_id in to_ask:
                with suppress(StepError):
                    offer = await self.offer(node_id, service)
                    answers[node_id] = None if offer is None else from_offer(node_id, offer)

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = SEARCH_TIMEOUT_SECS
            for _ in range(ASKED_AT_ONCE):
                nursery.start_soon(ask)
        await self.wait_for_announcements(
            lambda: any((self._announced(service) | answers).values())
        )
        # The announcements are read last, because the links made for asking have brought more.
        announced = {
            node_id: listing and _undialable_if_unknown(listing)
            for node_id, listing in self._announced(service).items()
        }
        return [listing for listing in (announced | answers).values() if listing is not None]

    async def wait_for_announcements(self, is_enough: Callable[[], bool]) -> None:
        """Just after the start, wait until enough has been heard and no more is arriving."""
        await self._wait_while_starting(is_enough)
        await self._wait_until_quiet()

    async def _wait_while_starting(self, is_enough: Callable[[], bool]) -> None:
        while trio.current_time() < self._starting_until and not is_enough():  # noqa: ASYNC110
            await trio.sleep(QUIET_SECS / 5)

    async def _wait_until_quiet(self) -> None:
        """Wait for announcements to stop arriving, since the first need not be the cheapest."""
        count = None
        while trio.current_time() < self._starting_until:
            previous, count = count, len(self._mesh.providers(None))
            if count == previous:
                return
            await trio.sleep(QUIET_SECS)

    def _announced(self, service: str) -> dict[int, ProviderListing | None]:
        nodes = self._mesh.providers(documents.DESCRIBE)
        return {node.node_id: from_announcement(node, service) for node in nodes}

    def _nodes_to_ask(self, service: str) -> list[int]:
        """List the nodes whose announcements do not say whether they sell the service."""
        announced = self._announced(service)
        unknown = [
            listing.node_id
            for listing in announced.values()
            if listing and listing.dialable and listing.revision is None
        ]
        return self.unannounced_peers() + unknown

    def unannounced_peers(self) -> list[int]:
        """List our own peers that announce no catalog.

        These are asked too, because a Net node may take 150 s to announce what it already serves.
        """
        announced = {node.node_id for node in self._mesh.providers(documents.DESCRIBE)}
        peers = (
            peer.node_id
            for peer in self._mesh.peers()
            if (peer.connected or peer.address) and not self._mesh.is_removed(peer.node_id)
        )
        return [node_id for node_id in peers if node_id not in announced]


def from_announcement(node: AnnouncedNode, service: str) -> ProviderListing | None:
    unknown = ProviderListing(node.node_id, node.reachable)
    try:
        found = advert.read(node.metadata, service)
    except Malformed:
        return unknown
    if found is None:
        return unknown if node.partial else None
    prices = tuple(Money(*price) for price in found.prices)
    rates = dict(zip(prices, found.rates, strict=False))
    return ProviderListing(node.node_id, node.reachable, found.revision, prices, rates)


def from_offer(node_id: int, offer: Offer) -> ProviderListing:
    options = checks.price_options(offer.pricing_terms or "")
    prices = tuple(option.price for option in options)
    if offer.pricing_terms is not None and not prices:
        # An offer whose prices cannot be read must not be listed as free.
        return ProviderListing(node_id, dialable=True)
    rates = {option.price: option.rate for option in options if option.rate}
    return ProviderListing(node_id, True, offer.revision, prices, rates, offer.description)


def _undialable_if_unknown(listing: ProviderListing) -> ProviderListing:
    """Mark a node as undialable if neither its announcement nor asking it gave us its offer."""
    return listing if listing.revision is not None else evolve(listing, dialable=False)

"""Who on the mesh sells a service: from announcements, and by asking those that announce none."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

import trio
from attrs import frozen

from tallynode.journal.values import Money
from tallynode.node.mesh.mesh import AnnouncedNode, Mesh
from tallynode.node.requester import checks
from tallynode.node.requester.provider_client import Remote
from tallynode.node.requester.refusals import UNREACHABLE, StepError, retryable_error
from tallynode.wire.a2a import advert, documents
from tallynode.wire.a2a.advert import Advert
from tallynode.wire.a2a.documents import Offer
from tallynode.wire.errors import Malformed

ANSWER_SECS = 5.0  # For one provider, with the dial.
SEARCH_SECS = 15.0
ASKED_AT_ONCE = 32
SILENT_SECS = 30.0  # For so long, a node that gave no answer does not hold up another search.
# A node that has just started has yet to hear of the others, and a peer that starts with it answers
# only the second dial.
STARTING_SECS = 3.0
QUIET_SECS = 0.25  # A neighbour passes on what it holds in batches, at shorter intervals than this.


@frozen
class ProviderListing:
    """With no `revision`, the node sells something, and we could not learn what."""

    node_id: int
    dialable: bool
    revision: str | None = None
    prices: tuple[Money, ...] = ()


def _prices(offer: Offer) -> tuple[Money, ...]:
    return tuple(it.price for it in checks.templates_of(offer.pricing_terms or ""))


def _advert(offer: Offer) -> Advert:
    return Advert(offer.revision, tuple((p.network, p.asset, p.amount) for p in _prices(offer)))


def adverts(offers: Iterable[Offer]) -> dict[str, str]:
    """Our own catalog, as others' searches read it."""
    return advert.write((it.service_id, _advert(it)) for it in offers)


def _announced(node: AnnouncedNode, service: str) -> ProviderListing | None:
    unknown = ProviderListing(node.node_id, node.reachable)
    try:
        found = advert.read(node.metadata, service)
    except Malformed:
        return unknown
    if found is None:
        return unknown if node.partial else None
    prices = tuple(Money(*price) for price in found.prices)
    return ProviderListing(node.node_id, node.reachable, found.revision, prices)


class Finder:
    def __init__(self, mesh: Mesh, remote: Remote) -> None:
        self._mesh = mesh
        self._remote = remote
        self._silent_until: dict[int, float] = {}
        self._started_by = -math.inf

    def begin(self) -> None:
        """Call when the mesh starts."""
        if any(it.address for it in self._mesh.peers()):
            self._started_by = trio.current_time() + STARTING_SECS

    async def knows(self, node_id: int) -> bool:
        """Whether it is configured, connected or announced, once we have had time to hear."""
        await self._while_starting(lambda: self._mesh.knows(node_id))
        return self._mesh.knows(node_id)

    def was_silent(self, node_id: int) -> bool:
        return trio.current_time() < self._silent_until.get(node_id, 0.0)

    async def offer(self, node_id: int, service: str) -> Offer | None:
        """What the node itself says now. Raises Setback."""
        with trio.move_on_after(ANSWER_SECS):
            offers = await self._remote.describe(node_id)
            self._silent_until.pop(node_id, None)
            return next((it for it in offers or () if it.service_id == service), None)
        self._silent_until = {
            other: until
            for other, until in self._silent_until.items()
            if other != node_id and self.was_silent(other)
        } | {node_id: trio.current_time() + SILENT_SECS}
        raise retryable_error(UNREACHABLE, f"no answer within {ANSWER_SECS:g} s")

    async def find(self, service: str, *, skip_silent: bool = False) -> list[ProviderListing]:
        answers: dict[int, ProviderListing | None] = {}
        waiting = (
            node_id
            for node_id in self._to_ask(service)
            if not (skip_silent and self.was_silent(node_id))
        )

        async def ask() -> None:
            for node_id in waiting:
                with suppress(StepError):
                    offer = await self.offer(node_id, service)
                    answers[node_id] = None if offer is None else _answered(node_id, offer)

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = SEARCH_SECS
            for _ in range(ASKED_AT_ONCE):
                nursery.start_soon(ask)
        await self._while_starting(lambda: any((self._heard(service) | answers).values()))
        await self._until_quiet()
        # Read only now: a link that the asking brought up has brought announcements too.
        known = {node_id: it and _unasked(it) for node_id, it in self._heard(service).items()}
        return [it for it in (known | answers).values() if it is not None]

    async def _while_starting(self, is_enough: Callable[[], bool]) -> None:
        while trio.current_time() < self._started_by and not is_enough():  # noqa: ASYNC110
            await trio.sleep(QUIET_SECS / 5)

    async def _until_quiet(self) -> None:
        """The first providers that we hear of need not be the cheapest."""
        heard = None
        while trio.current_time() < self._started_by and heard != len(self._mesh.providers(None)):
            heard = len(self._mesh.providers(None))
            await trio.sleep(QUIET_SECS)

    def _heard(self, service: str) -> dict[int, ProviderListing | None]:
        providers = self._mesh.providers(documents.DESCRIBE)
        return {node.node_id: _announced(node, service) for node in providers}

    def _to_ask(self, service: str) -> list[int]:
        """With our own peers: a Net node may take 150 s to announce what it already serves."""
        heard = self._heard(service)
        vague = [it.node_id for it in heard.values() if it and it.dialable and it.revision is None]
        peers = (it.node_id for it in self._mesh.peers() if it.connected or it.address)
        return [node_id for node_id in peers if node_id not in heard] + vague


def _answered(node_id: int, offer: Offer) -> ProviderListing:
    prices = _prices(offer)
    if offer.pricing_terms is not None and not prices:  # It must not pass for free.
        return ProviderListing(node_id, dialable=True)
    return ProviderListing(node_id, True, offer.revision, prices)


def _unasked(it: ProviderListing) -> ProviderListing:
    """One that says nothing in its announcement, nor when asked, is no use to dial."""
    return it if it.revision is not None else ProviderListing(it.node_id, dialable=False)

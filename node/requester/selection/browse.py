"""Lists everything that is sold on the mesh, and searches that list by words.

Announcements usually hold the descriptions too, so only the other nodes are asked for a catalog.
"""

import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import trio
from attrs import evolve, frozen

from tallynode.config.model import SpendLimit
from tallynode.node.mesh.mesh import AnnouncedNode, Mesh
from tallynode.node.requester.refusals import StepError
from tallynode.node.requester.selection import finder
from tallynode.node.requester.selection.finder import Finder, ProviderListing, cheapest_first
from tallynode.wire.a2a import advert, documents
from tallynode.wire.a2a.documents import Offer


@frozen
class ServiceListing:
    """One service of one node. `service` is None if we could not learn what the node sells."""

    service: str | None
    provider: ProviderListing
    description: str | None = None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _has_words(listing: ServiceListing, words: Iterable[str]) -> bool:
    text = _folded(f"{listing.service or ''}\n{listing.description or ''}")
    return all(_folded(word) in text for word in words)


def _is_described(node: AnnouncedNode) -> bool:
    return advert.has_descriptions(node.metadata) and not node.partial


def _from_announcement(node: AnnouncedNode) -> list[ServiceListing]:
    found = [
        ServiceListing(service, provider, advert.description(node.metadata, service))
        for service in advert.services(node.metadata)
        if (provider := finder.from_announcement(node, service))
    ]
    unknown = ServiceListing(None, ProviderListing(node.node_id, dialable=False))
    return found if found or _is_described(node) else [unknown]


class Browser:
    """Answers the `find` command."""

    def __init__(self, mesh: Mesh, finder: Finder) -> None:
        self._mesh = mesh
        self._finder = finder

    async def providers_of(
        self, service: str, limits: Sequence[SpendLimit]
    ) -> list[ServiceListing]:
        """List the nodes that sell the service, or that may, cheapest first."""
        providers = cheapest_first(await self._finder.find(service), limits)
        announced = self._announced()
        return [
            ServiceListing(service, each, each.description or _about(announced, each, service))
            for each in providers
        ]

    async def search(self, text: str, limits: Sequence[SpendLimit]) -> list[ServiceListing]:
        """List the providers of the service that `text` names, or else those that have its words.

        The list is sorted by service, and then cheapest first.
        """
        named = await self.providers_of(text, limits) if text else []
        if any(each.provider.revision is not None for each in named):
            return await self._with_descriptions(named)
        by_service: dict[str | None, dict[int, ServiceListing]] = {}
        for listing in await self._everything():
            if _has_words(listing, text.split()):
                by_service.setdefault(listing.service, {})[listing.provider.node_id] = listing
        found = [
            evolve(group[provider.node_id], provider=provider)
            for service in sorted(by_service, key=lambda name: (name is None, name))
            for group in [by_service[service]]
            for provider in cheapest_first((each.provider for each in group.values()), limits)
        ]
        return found or named

    def _announced(self) -> dict[int, AnnouncedNode]:
        return {node.node_id: node for node in self._mesh.providers(documents.DESCRIBE)}

    def _undescribed(self) -> set[int]:
        nodes = self._announced().values()
        return {node.node_id for node in nodes if node.reachable and not _is_described(node)}

    async def _with_descriptions(self, listings: list[ServiceListing]) -> list[ServiceListing]:
        lacking = {each.provider.node_id for each in listings if each.description is None}
        catalogs = await self._catalogs(lacking & self._undescribed())
        about = {
            (node_id, offer.service_id): offer.description
            for node_id, offers in catalogs.items()
            for offer in offers
        }
        return [
            evolve(each, description=about.get((each.provider.node_id, each.service or "")))
            if each.description is None
            else each
            for each in listings
        ]

    async def _everything(self) -> list[ServiceListing]:
        await self._finder.wait_for_announcements(lambda: bool(self._announced()))
        catalogs = await self._catalogs({*self._finder.unannounced_peers(), *self._undescribed()})
        found = [
            ServiceListing(offer.service_id, finder.from_offer(node_id, offer), offer.description)
            for node_id, offers in catalogs.items()
            for offer in offers
        ]
        for node in self._announced().values():
            found += [] if node.node_id in catalogs else _from_announcement(node)
        return found

    async def _catalogs(self, node_ids: Collection[int]) -> dict[int, list[Offer]]:
        """Ask the nodes for their offers. A node that does not answer in time is left out."""
        to_ask = (node_id for node_id in node_ids if not self._finder.was_silent(node_id))
        catalogs: dict[int, list[Offer]] = {}

        async def ask() -> None:
            for node_id in to_ask:
                with suppress(StepError):
                    catalogs[node_id] = await self._finder.catalog(node_id)

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = finder.SEARCH_TIMEOUT_SECS
            for _ in range(min(len(node_ids), finder.ASKED_AT_ONCE)):
                nursery.start_soon(ask)
        return catalogs


def _about(nodes: dict[int, AnnouncedNode], provider: ProviderListing, service: str) -> str | None:
    node = nodes.get(provider.node_id)
    return advert.description(node.metadata, service) if node else None

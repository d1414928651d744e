"""The route that searches the mesh for a service."""

from typing import Any

from msgspec import Struct

from tallynode.node.admin.http.routing import Route
from tallynode.node.admin.params import Params, Text
from tallynode.node.daemon import Node
from tallynode.node.recovery.unresolved import stake
from tallynode.node.requester.selection.finder import ProviderListing
from tallynode.wire.admin.common import PriceView


class Search(Params):
    service: Text


class Provider(PriceView, kw_only=True):
    """With the first of its prices. `revision` and `prices` are null if they could not be asked."""

    node_id: str
    peer_name: str | None
    service_id: str
    revision: str | None
    prices: list[PriceView] | None
    dialable: bool


class Providers(Struct):
    items: list[Provider]


def _provider(node: Node, service: str, it: ProviderListing) -> Provider:
    prices = it.prices
    return Provider(
        node_id=str(it.node_id),
        peer_name=next((p.name for p in node.config.peers if p.node_id == it.node_id), None),
        service_id=service,
        revision=it.revision,
        prices=None
        if it.revision is None
        else [PriceView(**stake(price, node.config.assets)) for price in prices],
        dialable=it.dialable,
        **stake(prices[0] if prices else None, node.config.assets),
    )


def routes(node: Node) -> list[Route[Any, Any]]:
    async def find(params: Search) -> Providers:
        found = await node.requester.find(params.service)
        return Providers([_provider(node, params.service, it) for it in found])

    summary = "The providers of a service across the mesh, cheapest first."
    return [Route("GET", "/v1/find", summary, Search, Providers, find)]

"""The tools that say who sells what, and at what price. They pay nothing."""

from typing import Annotated

import trio
from msgspec import Meta, to_builtins

from tallynode.client import purchases
from tallynode.client.asynchronous import AsyncClient
from tallynode.client.failure import Failure
from tallynode.node.mcp.tool import JsonObject, McpClient, Name, Peer, Tool, ToolArguments
from tallynode.wire.admin import offers
from tallynode.wire.admin.status import STATUS, PeerStatus

ENDPOINTS = (offers.DESCRIBE, offers.FIND, STATUS)

MAX_PEERS_ASKED = 32
MAX_OFFERS = 100
DESCRIBE_TIMEOUT_SECS = 10.0


class FindArguments(ToolArguments, frozen=True):
    """The service to look for."""

    service: (
        Annotated[Name, Meta(description="A service's id. Leave it out to list all.")] | None
    ) = None
    words: (
        Annotated[Name, Meta(description="Words to search the ids and descriptions for.")] | None
    ) = None


class PriceArguments(ToolArguments, frozen=True):
    """The peer and the service whose price is wanted."""

    peer: Peer
    service: Name


def _listing(found: list[JsonObject]) -> JsonObject:
    left_out = len(found) - MAX_OFFERS
    return {"offers": found[:MAX_OFFERS]} | ({"more_offers": left_out} if left_out > 0 else {})


class OfferTools:
    """The tools `find` and `price`."""

    def __init__(self, admin: AsyncClient, max_price: str | None) -> None:
        self._admin = admin
        self._max_price = max_price

    def tools(self) -> list[Tool]:
        return [
            Tool(
                "find",
                "Find who sells a service, and at what price.",
                FindArguments,
                self.find,
            ),
            Tool(
                "price",
                "What a peer asks for a service, the `input_schema` of a typed service, and what "
                "may still be spent. Pays nothing.",
                PriceArguments,
                self.price,
            ),
        ]

    async def find(self, arguments: FindArguments, _: McpClient) -> JsonObject:
        if arguments.service is not None or arguments.words is not None:
            wanted = offers.FindRequest(arguments.service, arguments.words or "")
            providers = await self._admin.call(offers.FIND, wanted)
            return _listing(to_builtins(providers.items))
        peers = [peer for peer in (await self._admin.call(STATUS)).peers if peer.connected]
        by_node: dict[str, list[JsonObject]] = {}

        async def describe(peer: PeerStatus) -> None:
            try:
                reply = await self._admin.call(
                    offers.DESCRIBE, offers.DescribeRequest(peer.node_id)
                )
            except Failure:
                return
            seller = {"node_id": peer.node_id, "peer_name": peer.name}
            by_node[peer.node_id] = [seller | to_builtins(offer) for offer in reply.items]

        with trio.move_on_after(DESCRIBE_TIMEOUT_SECS):
            async with trio.open_nursery() as nursery:
                for peer in peers[:MAX_PEERS_ASKED]:
                    nursery.start_soon(describe, peer)
        return {
            **_listing([offer for peer in peers for offer in by_node.get(peer.node_id, ())]),
            "peers_not_listed": [peer.node_id for peer in peers if peer.node_id not in by_node],
        }

    async def price(self, arguments: PriceArguments, _: McpClient) -> JsonObject:
        peer, service = arguments.peer, arguments.service
        if (offer := await purchases.offer_of(self._admin, peer, service)) is None:
            raise Failure("no_such_service", f"{peer!r} does not sell {service!r}")
        spend = (await self._admin.call(STATUS)).spend
        schema = await purchases.input_schema_of(self._admin, offer)
        return {
            **to_builtins(offer),
            "input_schema": schema,
            "max_price": self._max_price,
            "spend": to_builtins(spend),
        }

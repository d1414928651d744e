"""The tools that say who sells what, and at what price. They pay nothing."""

from typing import Annotated

import trio
from msgspec import Meta

from tallynode.client import purchases
from tallynode.client.async_connection import AsyncAdminClient
from tallynode.client.failure import Failure
from tallynode.node.cli.format import Record
from tallynode.node.mcp.tool import Arguments, Name, Peer, Progress, Tool

ROUTES = ("GET /v1/describe", "GET /v1/find", "GET /v1/status")

MAX_SURVEYED = 32
MAX_OFFERS = 100
SURVEY_SECS = 10.0


class Find(Arguments, frozen=True):
    service: (
        Annotated[Name, Meta(description="A service's id. Leave it out to list all.")] | None
    ) = None


class Price(Arguments, frozen=True):
    peer: Peer
    service: Name


def _listing(offers: list[Record]) -> Record:
    left_out = len(offers) - MAX_OFFERS
    return {"offers": offers[:MAX_OFFERS]} | ({"more_offers": left_out} if left_out > 0 else {})


class Offers:
    def __init__(self, admin: AsyncAdminClient, max_price: str | None) -> None:
        self._admin = admin
        self._max_price = max_price

    def tools(self) -> list[Tool]:
        return [
            Tool("find", "Find who sells a service, and at what price.", Find, self.find),
            Tool(
                "price",
                "What a peer asks for a service, and what may still be spent. Pays nothing.",
                Price,
                self.price,
            ),
        ]

    async def find(self, asked: Find, _: Progress) -> Record:
        if asked.service is not None:
            return _listing((await self._admin.get("/v1/find", service=asked.service))["items"])
        peers = [it for it in (await self._admin.get("/v1/status"))["peers"] if it["connected"]]
        offers: dict[str, list[Record]] = {}

        async def describe(peer: Record) -> None:
            try:
                found = await self._admin.get("/v1/describe", peer=peer["node_id"])
            except Failure:
                return
            who = {"node_id": peer["node_id"], "peer_name": peer["name"]}
            offers[peer["node_id"]] = [who | it for it in found["items"]]

        with trio.move_on_after(SURVEY_SECS):
            async with trio.open_nursery() as nursery:
                for peer in peers[:MAX_SURVEYED]:
                    nursery.start_soon(describe, peer)
        return {
            **_listing([offer for it in peers for offer in offers.get(it["node_id"], ())]),
            "peers_not_listed": [it["node_id"] for it in peers if it["node_id"] not in offers],
        }

    async def price(self, asked: Price, _: Progress) -> Record:
        offer = await purchases.offer_of(self._admin, asked.peer, asked.service)
        if offer is None:
            raise Failure("no_such_service", f"{asked.peer!r} does not sell {asked.service!r}")
        spend = (await self._admin.get("/v1/status"))["spend"]
        return {**offer, "max_price": self._max_price, "spend": spend}

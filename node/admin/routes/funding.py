"""The route that pays into a profile's balance at another node's market."""

from typing import Annotated, Any

from blake3 import blake3
from msgspec import Meta, field

from tallynode.node.admin.http.routing import Route
from tallynode.node.admin.params import Params, Text, peer_id
from tallynode.node.admin.routes.buying import Bought, bought
from tallynode.node.daemon import Node
from tallynode.wire.admin.market_requests import MAX_KEY_LENGTH, Name
from tallynode.wire.msgpack_codec import dump
from tallynode.wire.payments import funding
from tallynode.wire.payments.x402 import Amount


class Fund(Params, kw_only=True):
    actor: Name = field(name="as")
    amount: Amount
    at: Text
    key: Annotated[str, Meta(min_length=1, max_length=MAX_KEY_LENGTH)] | None = None


def routes(node: Node) -> list[Route[Any, Any]]:
    async def fund(params: Fund) -> Bought:
        wanted = funding.FundingRequest(params.actor.lower(), params.amount)
        key = params.key or node.world.random(16).hex()
        task_id = "fund:" + blake3(dump([wanted.profile, key])).hexdigest()[:32]
        market = peer_id(node.config, params.at)
        brief = funding.brief(task_id, wanted)
        return bought(node, await node.requester.buy(market, brief, wait=True))

    summary = "Pay into a profile's balance at a peer's market. The same key pays once."
    return [Route("POST", "/v1/market/fund", summary, Fund, Bought, fund)]

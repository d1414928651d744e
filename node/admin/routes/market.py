"""The routes of the market: one for each operation, and those for funding and `market use`.

An operation without `at` is performed on this node's own market, with the operator's rights. An
operation with `at` is sent to that peer's market.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from blake3 import blake3

from tallynode.config.model import Config
from tallynode.node.admin.http.routing import Problem, Route, Routes
from tallynode.node.admin.params import peer_id
from tallynode.node.admin.routes.orders import buy_reply
from tallynode.node.market.markets import Markets
from tallynode.node.market.operations import OPERATIONS, Operation
from tallynode.node.market.rpc.client import OutcomeUnknown
from tallynode.node.requester.requester import Requester
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market as api
from tallynode.wire.admin.endpoint import NoFields
from tallynode.wire.admin.orders import BuyReply
from tallynode.wire.msgpack_codec import dump
from tallynode.wire.payments import funding

_CODES_BY_STATUS = {
    400: ("bad_request",),
    403: ("forbidden", "bad_signature", "bad_expiry"),
    404: (
        *("no_market", "not_served", "unknown_peer"),
        *("no_such_profile", "no_such_task", "no_such_listing", "no_such_artifact"),
        "no_such_payout",
    ),
    413: ("too_long",),
    429: ("rate_limited",),
    502: ("unreachable", "bad_reply"),
    503: ("busy",),
}
_STATUS_OF = {code: status for status, codes in _CODES_BY_STATUS.items() for code in codes}


@contextmanager
def _as_problems() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Problem(_STATUS_OF.get(error.code, 409), error.code, str(error)) from None
    except OutcomeUnknown as error:
        raise Problem(504, "outcome_unknown", str(error)) from None


def routes(
    *,
    config: Callable[[], Config],
    markets: Markets,
    requester: Requester,
    random: Callable[[int], bytes],
) -> Routes:
    def host_of(at: str | None) -> int | None:
        return None if at is None else peer_id(config(), at)

    def route_of(operation: Operation[Any, Any]) -> Route[Any, Any]:
        async def perform(request: Any) -> Any:
            names = operation.params.__struct_fields__
            params = operation.params(**{name: getattr(request, name) for name in names})
            key = request.key if operation.writes else None
            with _as_problems():
                return await markets.perform(host_of(request.at), operation, params, None, key)

        return Route(operation.endpoint, perform)

    async def fund(request: api.FundRequest) -> BuyReply:
        wanted = funding.FundingRequest(request.actor.lower(), request.amount)
        key = request.key or random(16).hex()
        # The same profile and key give the same task id, and a task id is paid for only once.
        task_id = "fund:" + blake3(dump([wanted.profile, key])).hexdigest()[:32]
        host = peer_id(config(), request.at)
        order = await requester.buy(host, funding.brief(task_id, wanted), wait=True)
        return buy_reply(config(), order)

    async def in_use(_: NoFields) -> api.MarketInUse:
        chosen = markets.memberships()
        at = None if chosen.peer is None else markets.name_of(chosen.peer)
        return api.MarketInUse(at=at, actor=chosen.profile)

    async def use(request: api.UseRequest) -> api.MarketInUse:
        with _as_problems():
            await markets.use(host_of(request.at), request.actor)
        return await in_use(NoFields())

    return [
        *map(route_of, OPERATIONS),
        *(Route(api.FUND, fund), Route(api.USE, use), Route(api.IN_USE, in_use)),
    ]

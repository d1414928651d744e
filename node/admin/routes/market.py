"""A route for each operation of a market: this node's, as its operator, or a peer's."""

from typing import Any

from msgspec import defstruct

from tallynode.node.admin.http.routing import Problem, Route
from tallynode.node.admin.params import Text, peer_id
from tallynode.node.daemon import Node
from tallynode.node.market.operations import OPERATIONS, Operation
from tallynode.node.market.rpc.client import OutcomeUnknown
from tallynode.node.support.errors import Refused

_STATUSES = {
    400: ("bad_request",),
    403: ("forbidden", "bad_signature", "bad_expiry"),
    404: (
        *("no_market", "not_served", "unknown_peer"),
        *("no_such_profile", "no_such_task", "no_such_listing", "no_such_artifact"),
    ),
    413: ("too_long",),
    429: ("rate_limited",),
    502: ("unreachable", "bad_reply"),
    503: ("busy",),
}
_STATUS_OF = {code: status for status, codes in _STATUSES.items() for code in codes}


def _route(node: Node, operation: Operation[Any, Any]) -> Route[Any, Any]:
    own = operation.params
    added = ("at", "key") if operation.writes else ("at",)
    params = defstruct(
        f"Market{operation.name.title().replace('_', '')}Params",
        [(name, Text | None, None) for name in added],
        bases=(own,),
        module=__name__,
        frozen=True,
        kw_only=True,
    )

    async def handle(given: Any) -> Any:
        request = own(**{name: getattr(given, name) for name in own.__struct_fields__})
        key = given.key if operation.writes else None
        try:
            if given.at is None:
                if node.market is None:
                    why = "this node hosts no market; it has no [market] in its config"
                    raise Refused("no_market", why)
                return await node.market.perform(operation, request, None, key)
            peer = peer_id(node.config, given.at)
            return await node.remote_markets.perform(peer, operation, request, key)
        except Refused as error:
            raise Problem(_STATUS_OF.get(error.code, 409), error.code, str(error)) from None
        except OutcomeUnknown as error:
            raise Problem(504, "outcome_unknown", str(error)) from None

    method, path = "POST" if operation.writes else "GET", f"/v1/market/{operation.name}"
    return Route(method, path, operation.summary, params, operation.reply, handle)


def routes(node: Node) -> list[Route[Any, Any]]:
    return [_route(node, operation) for operation in OPERATIONS]

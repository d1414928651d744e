"""The admin API's route that makes a sign-in link."""

from typing import Any

from msgspec import Struct

from tallynode.journal.values import SECOND
from tallynode.node.admin.http.routing import Route
from tallynode.node.admin.params import Params
from tallynode.node.console.signin import SignIns
from tallynode.node.market.accounts import owner_named
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import Name


class LoginParams(Params):
    """`owner` is a node id or a local name. Without it, the link signs in the operator."""

    owner: Name | None = None


class LoginLink(Struct):
    url: str
    expires_at: int


def routes(sign_ins: SignIns | None) -> list[Route[Any, Any]]:
    async def login(params: LoginParams) -> LoginLink:
        if sign_ins is None:
            how = 'set console = "127.0.0.1:7452" under [market], and restart'
            raise Refused("no_console", f"this node serves no web console; {how}")
        token, link = sign_ins.create_link(
            None if params.owner is None else owner_named(params.owner)
        )
        return LoginLink(f"http://{sign_ins.address}/login/{token}", link.expires_at // SECOND)

    summary = "A one-time link that signs in to the web console."
    return [Route("POST", "/v1/market/login", summary, LoginParams, LoginLink, login)]

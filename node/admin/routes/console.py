"""The routes that sign in to the web console."""

from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal.values import Owner
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.market.accounts import owner_named
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import console as api

# Makes a link that signs an owner in to the console. An owner of None means the operator.
CreateLoginLink = Callable[[Owner | None], api.LoginLink]


def routes(config: Callable[[], Config], create_login_link: CreateLoginLink | None) -> Routes:
    async def login(request: api.LoginRequest) -> api.LoginLink:
        if create_login_link is None:
            advice = 'add [console] with listen = "127.0.0.1:7452" to the config, and restart'
            raise Refused("no_console", f"this node serves no web console; {advice}")
        if request.owner is None:
            return create_login_link(None)
        if config().market is None:
            why = "an owner signs in to a market, and this node hosts none; leave the owner out"
            raise Refused("no_market", why)
        return create_login_link(owner_named(request.owner))

    return [Route(api.LOGIN, login), Route(api.MARKET_LOGIN, login)]

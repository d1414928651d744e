"""The route table, and the start of all that an operator talks to."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from attrs import evolve

from tallynode.config import layout
from tallynode.config.errors import ConfigError
from tallynode.config.model import HostPort
from tallynode.journal.errors import JournalUnavailable, JournalUnusable
from tallynode.node.admin.http.listener import GroupRefused
from tallynode.node.admin.http.routing import Problem, Route
from tallynode.node.admin.http.server import serve_admin
from tallynode.node.admin.routes import (
    approvals,
    artifacts,
    buying,
    conversations,
    earnings,
    events,
    funding,
    maintenance,
    market,
    peers,
    search,
    selling,
    status,
    wallet,
)
from tallynode.node.admin.routes.metrics import scrape
from tallynode.node.console import login
from tallynode.node.console.signin import SignIns
from tallynode.node.daemon import Node
from tallynode.node.observe.http import serve_metrics
from tallynode.node.support import logs
from tallynode.node.support.errors import Refused

log = logging.getLogger(__name__)

Handler = Callable[[Any], Awaitable[Any]]

_NOT_FOUND = ("no_such_task", "no_such_order", "no_output", "unknown_peer")


def _explaining(handler: Handler) -> Handler:
    async def explained(params: Any) -> Any:
        try:
            return await handler(params)
        except Refused as error:
            raise Problem(
                404 if error.code in _NOT_FOUND else 409, error.code, str(error)
            ) from None
        except ConfigError as error:
            raise Problem(422, "bad_config", str(error)) from None
        except (JournalUnavailable, JournalUnusable) as error:
            raise Problem(503, "journal_unavailable", str(error)) from None

    return explained


def _as_purchase(handler: Handler) -> Handler:
    """A purchase has a task id and a state even when there is no order to show."""

    async def purchase(params: buying.Purchase) -> Any:
        try:
            return await handler(params)
        except Problem as problem:
            state = "refused" if problem.status < 500 else "unknown"
            problem.extensions = {"task_id": params.task_id, "state": state, "result_ref": None}
            raise

    return purchase


def routes(
    node: Node,
    address: HostPort,
    reload: Callable[[], Awaitable[None]],
    sign_ins: SignIns | None = None,
) -> list[Route[Any, Any]]:
    table = [
        *status.routes(node, address),
        *maintenance.routes(node, reload),
        *peers.routes(node),
        *earnings.routes(node),
        *events.routes(node),
        *search.routes(node),
        *buying.routes(node),
        *approvals.routes(node),
        *wallet.routes(node),
        *conversations.routes(node),
        *artifacts.routes(node),
        *selling.routes(node),
        *funding.routes(node),
        *market.routes(node),
        *login.routes(sign_ins),
    ]
    return [_finished(route) for route in table]


def _finished(route: Route[Any, Any]) -> Route[Any, Any]:
    handler = _explaining(route.handler)
    return evolve(
        route,
        handler=_as_purchase(handler) if route.params is buying.Purchase else handler,
        for_readers=route.for_readers and _explaining(route.for_readers),
    )


async def start_admin(node: Node, address: HostPort, reload: Callable[[], Awaitable[None]]) -> None:
    """Returns once the admin socket, metrics and console listen. `address` is the mesh's."""
    config, nursery = node.config, node.nursery
    logs.set_level(config.log_level)
    nursery.start_soon(logs.tell_dropped)
    if config.metrics_listen is not None:
        bound = await nursery.start(serve_metrics, config.metrics_listen, partial(scrape, node))
        log.info("metrics are at http://%s/metrics", bound)
    sign_ins = None
    if node.market and config.market and config.market.console:
        # Only here, so that other nodes spend no memory or time on its libraries.
        from tallynode.node.console.context import Backend
        from tallynode.node.console.server import serve_console

        backend = Backend(
            market=node.market,
            provider=node.provider,
            requester=node.requester,
            config=lambda: node.config,
            now_ns=node.world.now_ns,
        )
        sign_ins = await nursery.start(
            serve_console, backend, config.market.console, node.world.random
        )
    table = routes(node, address, reload, sign_ins)
    socket = config.directory / layout.ADMIN_SOCKET
    try:
        await nursery.start(serve_admin, socket, table, config.read_group)
    except GroupRefused as error:
        raise ConfigError(config.path, "admin.read_group", str(error)) from None

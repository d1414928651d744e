"""Starts the console on its TCP port."""

import logging
from collections.abc import Callable

import trio

from tallynode.config.model import HostPort
from tallynode.node.console.app import ConsoleApp
from tallynode.node.console.context import Backend
from tallynode.node.console.middleware import SecurityMiddleware
from tallynode.node.console.signin import SignIns
from tallynode.node.support.tcp import listen
from tallynode.node.support.web import serve_http

log = logging.getLogger(__name__)


async def serve_console(
    backend: Backend,
    address: HostPort,
    random: Callable[[int], bytes],
    *,
    task_status: trio.TaskStatus[SignIns] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until cancelled. `nursery.start` returns the `SignIns` once the port is open."""
    sign_ins = SignIns(backend.now_ns, random)
    app = SecurityMiddleware(ConsoleApp(backend, sign_ins).router, address.host)
    listeners, sign_ins.address = await listen(address, "console.listen")
    log.info("the console is at http://%s; `tallynode console login` signs in", sign_ins.address)
    task_status.started(sign_ins)
    await serve_http(listeners, app, "console")

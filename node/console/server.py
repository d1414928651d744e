"""The console's port."""

import logging

import trio

from tallynode.config.model import HostPort
from tallynode.node.console.app import ConsoleApp
from tallynode.node.console.middleware import SecurityMiddleware
from tallynode.node.console.signin import SignIns
from tallynode.node.daemon import Node
from tallynode.node.support.tcp import listen
from tallynode.node.support.web import serve_http

log = logging.getLogger(__name__)


async def serve_console(
    node: Node,
    address: HostPort,
    *,
    task_status: trio.TaskStatus[SignIns] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until cancelled. Starts with the sign-ins, which know the address that it got."""
    sign_ins = SignIns(node.world.now_ns, node.world.random)
    app = SecurityMiddleware(ConsoleApp(node, sign_ins).router, address.host)
    listeners, sign_ins.address = await listen(address, "market.console")
    log.info("the console is at http://%s; `tallynode market login` signs in", sign_ins.address)
    task_status.started(sign_ins)
    await serve_http(listeners, app, "console")

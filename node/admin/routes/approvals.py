"""The operator's say over purchases that wait. No door for agents may lead to these routes."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tallynode.journal.orders import Key, Order
from tallynode.node.admin.http.routing import Route
from tallynode.node.admin.params import Text, order_key
from tallynode.node.admin.routes.buying import OrderKey
from tallynode.node.admin.views import OrderView, order_fields
from tallynode.node.daemon import Node
from tallynode.node.support import logs
from tallynode.node.support.aio import detached

log = logging.getLogger(__name__)


class Decision(OrderKey):
    note: Text = ""


def routes(node: Node) -> list[Route[Any, Any]]:
    def handler(
        verb: str, act: Callable[[Key, str], Awaitable[Order]]
    ) -> Callable[[Decision], Awaitable[OrderView]]:
        async def decide(params: Decision) -> OrderView:
            key = order_key(node, params.peer, params.task_id)
            order = await act(key, params.note)
            view = OrderView(**order_fields(node.config, order))
            about = logs.fields(peer=view.peer, task_id=view.task_id, price=view.price)
            log.info("the operator %s an order", verb, extra=about)
            return view

        return lambda params: detached(node.nursery, partial(decide, params))

    return [
        Route("POST", f"/v1/orders/{name}", summary, Decision, OrderView, handler(verb, act))
        for name, summary, verb, act in (
            (
                "approve",
                "Allow an order's purchase, at its price.",
                "approved",
                node.requester.approve,
            ),
            ("deny", "Refuse an order's purchase, for good.", "denied", node.requester.deny),
        )
    ]

"""The states that the gateway and the MCP server read when they poll an order."""

import os
from functools import partial

import pytest
import trio

from tallynode.client.purchases import Stage, stage_of
from tallynode.node.admin.routes import conversations as conversation_routes
from tallynode.node.admin.routes import orders as order_routes
from tallynode.node.gateway import outcomes
from tallynode.node.gateway.protocol import TERMINAL, TaskState
from tallynode.node.mesh.rpc.dispatch import Dispatcher
from tallynode.wire.a2a.extensions import REFUND_HEADER
from tallynode.wire.admin import conversations, orders
from tests.support.trading import paid, trading, until


async def call(buyer, endpoint, request):
    """Run the admin API's handler of an endpoint, without a socket."""
    journal, requester = buyer.node.journal, buyer.node.requester
    routes = [
        *conversation_routes.routes(lambda: buyer.config, journal, requester, buyer.now_ns),
        *order_routes.routes(lambda: buyer.config, journal, requester, os.urandom),
    ]
    return await next(route for route in routes if route.endpoint is endpoint).handler(request)


async def add_turn(buyer, seller):
    """Record a gateway's message whose order has the task id `t`."""
    names = dict.fromkeys(("key", "task", "context", "digest", "skill"), "t")
    turn = conversations.AddTurn(
        **names, number=0, peer=str(seller.node_id), service="paid", structured=False, message="{}"
    )
    await call(buyer, conversations.ADD, turn)


async def gateway_status(buyer):
    (turn,) = (await call(buyer, conversations.SHOW, conversations.ConversationKey("t"))).items
    outcome = outcomes.of_turn(turn)
    return outcome.state, "".join(part.text for part in outcome.reply_parts)


@pytest.mark.parametrize("is_accepted_first", [True, False])
@trading
async def test_a_refund_that_overtakes_the_report_does_not_hide_why_the_task_failed(
    nodes, is_accepted_first, monkeypatch
):
    handle = Dispatcher._handle

    async def report_failures_late(dispatcher, served):
        response = await handle(dispatcher, served)
        if REFUND_HEADER in repr(response):  # The reply to a batch has the header in its body.
            await trio.sleep(3)
        return response

    monkeypatch.setattr(Dispatcher, "_handle", report_failures_late)
    seller, buyer = await nodes.pair(paid())
    await add_turn(buyer, seller)
    async with trio.open_nursery() as nursery:
        # A `buy` that waits learns of the acceptance and the failure in one reply, which is late.
        nursery.start_soon(partial(buyer.buy, seller, "paid", "fail", wait=not is_accepted_first))
        await until(lambda: (order := buyer.order(seller)) and order.phase == "refunded")
        assert (buyer.order(seller).state is not None) is is_accepted_first
        key = orders.OrderKey(str(seller.node_id), "t")
        assert stage_of(await call(buyer, orders.SHOW, key)) is Stage.RUNNING
        assert (await gateway_status(buyer))[0] not in TERMINAL
        await trio.sleep(10)
    shown = await call(buyer, orders.SHOW, key)
    assert (stage_of(shown), shown.error) == (Stage.FAILED, "asked to")
    assert await gateway_status(buyer) == (TaskState.FAILED, "The payment was refunded. asked to")


@trading
async def test_a_gateways_task_tells_its_place_in_the_queue(nodes):
    seller, buyer = await nodes.pair(paid(max_in_flight=1))
    await buyer.buy(seller, "paid", "sleep:40", "first", wait=False)
    await add_turn(buyer, seller)
    await buyer.buy(seller, "paid", "hi", wait=False)
    state, text = await gateway_status(buyer)
    assert state is TaskState.SUBMITTED and "number 1 in its queue" in text

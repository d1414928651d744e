"""Choosing by record: `deny` on both sides, passing over, and moving a stuck order."""

import json

import pytest
import trio
from attrs import evolve

from tallynode.config.model import Audience
from tallynode.journal.provider_records import ProviderRecord
from tallynode.node.admin.routes.orders import routes
from tallynode.node.executors.launcher import Answer, Outcome
from tallynode.node.requester.selection import choice, record
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.admin import follow
from tests.node.requester.test_buy_any import buy_any, buyer_and_sellers, charged, ran
from tests.support.trading import paid, trading, until

HOUR_NS = 3600 * 10**9


def work(task_id, prompt="hi"):
    return Brief(task_id, prompt, service="paid")


@trading
async def test_the_cheapest_provider_is_passed_over_while_it_fails(nodes):
    buyer, bad, good = await buyer_and_sellers(nodes, paid(1, refund_on_failure=True), paid(20))
    run = bad.launcher.run

    async def fail(*arguments, **options):
        await run(*arguments, **options)
        return Outcome("failed", error="garbage")

    bad.launcher.run = fail
    orders = [await buy_any(buyer, work(f"t{number}")) for number in range(3)]
    assert [order.provider for order in orders] == [bad.node_id, good.node_id, good.node_id]
    await trio.sleep(10)
    await buyer.restart()
    records = [buyer.node.requester.record_with(host.node_id, "paid") for host in (bad, good)]
    totals = [(each.tasks, each.failures, each.refunds) for each in records]
    assert totals == [(1, 1, 1), (2, 0, 0)]
    assert (await buy_any(buyer, work("again"))).provider == good.node_id
    assert (await buy_any(buyer, work("last resort"), max_price="5")).provider == bad.node_id


@pytest.mark.parametrize(
    ("recent", "hours", "is_passed_over"),
    [
        ("f", 0, True),
        ("f", 1, False),
        ("cccf", 0, False),
        ("ccff", 1, True),
        ("f" * 9, 168, False),
    ],
)
def test_passing_over_needs_a_poor_record_and_ends(recent, hours, is_passed_over):
    found = ProviderRecord(recent=recent, failed_at=0)
    assert record.is_passed_over(found, hours * HOUR_NS) is is_passed_over


@trading
async def test_either_side_can_deny_the_other(nodes):
    buyer, denied, denying, other = await buyer_and_sellers(nodes, paid(1), paid(2), paid(3))
    buyer.configure(denied_providers=frozenset([denied.node_id]))
    listed = frozenset([buyer.node_id])
    denying.sell(evolve(paid(2), audience=Audience(allow=listed, deny=listed)))
    assert (await buy_any(buyer)).provider == other.node_id
    assert (await buyer.buy(denied, "paid", "hi", "named")).refusal.reason == "provider_denied"
    assert "not open" in (await buyer.buy(denying, "paid", "hi", "named")).refusal.message
    with pytest.raises(Refused, match="deny"):
        await buy_any(buyer, work("capped"), max_price="1")
    assert charged(denied, denying, other) == [0, 0, 3]


@pytest.mark.parametrize("how", ["stops", "refuses"])
@trading
async def test_a_waiting_order_moves_without_a_command(nodes, how):
    busy = paid(1, max_in_flight=1, preflight=("check",))
    buyer, first, second = await buyer_and_sellers(nodes, busy, paid(20))
    await second.crash()
    await buyer.buy(first, "paid", "sleep:60", "slot", wait=False)
    assert (await buy_any(buyer, work("t"), wait=False)).phase == "waiting"
    await second.start()
    if how == "stops":
        await first.crash()
    else:
        first.launcher.answer = Answer(False, "closed")
    await trio.sleep(120)
    await until(lambda: second.runs()["t"])
    assert buyer.node.requester.chosen_key("t") == (second.node_id, "t")
    assert (ran(first, second), charged(first, second)) == ([1, 1], [1, 20])


@trading
async def test_an_order_that_was_stuck_before_a_restart_moves_without_a_command(nodes):
    buyer, first, second = await buyer_and_sellers(nodes, paid(1, max_in_flight=1), paid(20))
    await second.crash()
    await buyer.buy(first, "paid", "sleep:60", "slot", wait=False)
    assert (await buy_any(buyer, work("t"), wait=False)).phase == "waiting"
    await first.crash()
    await until(lambda: choice.is_stuck(buyer.order(first)))
    await buyer.crash()
    await second.start()
    await buyer.start()
    await until(lambda: second.runs()["t"])
    assert (ran(first, second), charged(second)) == ([1, 1], [20])


@pytest.mark.parametrize("restarts", [False, True])
@trading
async def test_a_waiting_order_moves_only_to_a_provider_that_reserves_a_slot(nodes, restarts):
    one_slot = {"max_in_flight": 1, "preflight": ("check",)}
    buyer, *sellers = await buyer_and_sellers(nodes, *(paid(n, **one_slot) for n in (1, 2, 3)))
    for seller, secs in zip(sellers, (300, 20, 60), strict=True):
        await buyer.buy(seller, "paid", f"sleep:{secs}", "slot", wait=False)
    assert (await buy_any(buyer, work("t"), wait=False)).provider == sellers[0].node_id
    sellers[1].launcher.answer = Answer(False, "closed")
    if restarts:
        await buyer.restart()
    await trio.sleep(30)
    assert buyer.order(sellers[0]).phase == "waiting"
    handlers = routes(lambda: buyer.config, buyer.node.journal, buyer.node.requester, None)
    [handler] = [route.handler for route in handlers if route.endpoint is follow.ORDER]
    stream = await handler(follow.FollowOrder("any", "t"))
    order = json.loads([chunk async for chunk in stream.chunks][-1])["order"]
    assert (order["peer"], order["state"]) == (str(sellers[2].node_id), "completed")
    assert (ran(*sellers), charged(*sellers)) == ([1, 1, 2], [1, 2, 6])

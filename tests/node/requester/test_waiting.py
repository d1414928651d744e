"""A busy service is a queue, and a purchase that is given up frees its slot."""

from collections import Counter
from functools import partial

import pytest
import trio
from attrs import evolve

from tallynode.journal.orders import OrderPhase
from tallynode.node.provider.queue import HOLD_SECS
from tallynode.node.requester import provider_client
from tallynode.wire.a2a import queue
from tallynode.wire.a2a.documents import Brief, Busy, Reservation, State
from tallynode.wire.msgpack_codec import dump, load
from tests.support.memory import SPEND
from tests.support.trading import PRICE, TTL, brief, free, paid, together, trading, until


async def order_many(buyer, seller, count, prompt="sleep:40", name="paid", prefix=""):
    """Place orders one after another, and return their task ids."""
    task_ids = [f"{prefix}{99 - number}" for number in range(count)]  # Not in alphabetical order.
    async with trio.open_nursery() as nursery:
        for task_id in task_ids:
            nursery.start_soon(partial(buyer.buy, seller, name, prompt, task_id, wait=False))
            await trio.sleep(0.05)
    return task_ids


def launched(seller):
    return [job.task_id for job in seller.launcher.jobs]


def place(buyer, seller, task_id):
    return buyer.node.requester.place((seller.node_id, task_id)).number


def without_queues(patch):
    """Make every provider look like a Net node or a 0.1.0 node, which cannot be asked for turns."""

    async def no_queue(client, request):
        return None

    patch.setattr(provider_client.ProviderClient, "wait_for_slots", no_queue)


@pytest.mark.parametrize("has_queue", [True, False], ids=["asked", "polled"])
@pytest.mark.parametrize("make", [free, paid])
@trading
async def test_purchases_wait_unpaid_and_in_order_across_restarts(
    nodes, make, has_queue, monkeypatch
):
    if not has_queue:
        without_queues(monkeypatch)
    seller, buyer = await nodes.pair(make(max_in_flight=1))
    task_ids = await order_many(buyer, seller, 6, name=make.__name__)
    assert [place(buyer, seller, task_id) for task_id in task_ids[1:]] == [1, 2, 3, 4, 5]
    assert buyer.spent() == (PRICE if make is paid else 0)
    await trio.sleep(60)
    await buyer.restart()
    assert (await buyer.buy(seller, make.__name__, "sleep:40", task_ids[-1])).state.ended
    assert launched(seller) == task_ids
    assert buyer.spent() == (6 * PRICE if make is paid else 0)


@trading
async def test_a_second_buyer_gets_a_fair_share(nodes):
    seller, first = await nodes.pair(paid(max_in_flight=4))
    second = await nodes.buyer(seller)
    await order_many(first, seller, 20, prefix="a")
    task_ids = await order_many(second, seller, 6, prefix="b")
    await trio.sleep(3 * HOLD_SECS)  # Each call to the provider renews the estimate.
    assert [place(second, seller, task_id) for task_id in task_ids[:3]] == [1, 3, 5]
    await until(lambda: len(launched(seller)) >= 16, 200)
    assert Counter(task_id[0] for task_id in launched(seller)[4:16]) == {"a": 6, "b": 6}
    await until(lambda: len(launched(seller)) == 26, 200)


@pytest.mark.parametrize("make", [free, paid])
@trading
async def test_one_peer_leaves_a_slot_for_others(nodes, make):
    seller, first = await nodes.pair(make(max_in_flight=3, max_slots_per_peer=2))
    second = await nodes.buyer(seller)
    task_ids = await order_many(first, seller, 4, name=make.__name__)
    assert launched(seller) == task_ids[:2]
    assert "allows one buyer" in first.node.requester.place((seller.node_id, task_ids[2])).reason
    assert (await second.buy(seller, make.__name__, "hi", wait=False)).accepted


@trading
async def test_a_requester_that_only_repeats_its_prepare_gets_its_turn(nodes):
    seller, buyer = await nodes.pair(paid(max_in_flight=1))
    client = await nodes.client(seller)
    await order_many(buyer, seller, 10, "sleep:10")
    while isinstance(reply := await client.prepare(brief()), Busy):  # noqa: ASYNC110
        await trio.sleep(1)
    assert isinstance(reply, Reservation)
    assert len(launched(seller)) == 2


@trading
async def test_a_requester_that_never_uses_its_turns_stops_nobody(nodes):
    seller, buyer = await nodes.pair(paid(max_in_flight=1))
    client = await nodes.client(seller)
    ask = partial(client.call, queue.SERVICE, dump(queue.QueueRequest("paid", 1000, hold=True)))
    assert load((await ask()).body, queue.QueueReply).granted == 1
    await order_many(buyer, seller, 2, "hi")
    for _ in range(5):
        await ask()
        await trio.sleep(1)
    assert len(launched(seller)) == 2
    await order_many(buyer, seller, 1, "hi", prefix="after its silence")
    await until(lambda: len(launched(seller)) == 3, 30)


@trading
async def test_a_paid_task_whose_reservation_lapsed_goes_first(nodes):
    seller, late = await nodes.pair(paid(max_in_flight=1))
    other = await nodes.buyer(seller)
    await late.pay_for(seller)
    await nodes.skip(TTL)
    task_ids = await order_many(other, seller, 3)
    assert (await late.buy(seller, "paid", "hi")).state.ended
    assert launched(seller)[:2] == [task_ids[0], "t"]


@pytest.mark.parametrize("make", [free, paid])
@trading
async def test_a_wait_ends_at_its_limit_or_by_a_cancel(nodes, make):
    seller, buyer = await nodes.pair(make(max_in_flight=1), max_wait_secs=10)
    name, requester = make.__name__, buyer.node.requester
    await buyer.buy(seller, name, "sleep:100", "first", wait=False)
    for limit, wanted_secs in ((0, 0), (None, 10), (70, 70)):
        began, work = trio.current_time(), Brief(f"limit {limit}", "hi", service=name)
        order = await requester.buy(seller.node_id, work, wait=True, max_wait_secs=limit)
        assert (order.phase, order.refusal.reason) == (OrderPhase.REFUSED, "busy")
        assert round(trio.current_time() - began) == wanted_secs
    await buyer.buy(seller, name, "hi", wait=False)
    order, stopped = await requester.cancel((seller.node_id, "t"))
    assert (order.state, stopped) == (State("cancelled"), True)
    await trio.sleep(100)
    assert (launched(seller), seller.node.provider.admission.queue.waiting(name)) == (["first"], 0)


@trading
async def test_a_clock_that_is_set_back_does_not_lengthen_a_limited_wait(nodes):
    seller, buyer = await nodes.pair(paid(max_in_flight=1), max_wait_secs=10)
    await order_many(buyer, seller, 1, "sleep:100")
    await buyer.buy(seller, "paid", "hi", wait=False)
    await nodes.skip(-86400)
    await until(lambda: buyer.order(seller).phase is OrderPhase.REFUSED, 15)


@trading
async def test_a_clock_that_is_set_back_while_buy_any_chooses_does_not_lengthen_the_wait(nodes):
    sellers = [await nodes.seller(paid(price, max_in_flight=1)) for price in (1, 2)]
    buyer = await nodes.buyer(*sellers, max_wait_secs=20)
    for seller in sellers:
        await buyer.buy(seller, "paid", "sleep:100", "first", wait=False)
    buy = partial(buyer.node.requester.buy_any, Brief("t", "hi", service="paid"), wait=False)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(buy)
        await trio.sleep(0.1)
        await nodes.skip(-86400)
    await until(lambda: buyer.order(sellers[0]).phase is OrderPhase.REFUSED, 30)


@trading
async def test_buy_any_waits_at_the_cheapest_busy_provider(nodes):
    cheap, dear = [await nodes.seller(paid(price, max_in_flight=1)) for price in (1, 2)]
    buyer = await nodes.buyer(cheap, dear)
    for seller in (cheap, dear):
        await buyer.buy(seller, "paid", "sleep:100", "first", wait=False)
    buy = partial(buyer.node.requester.buy_any, Brief("t", "hi", service="paid"))
    for _ in range(2):
        assert (await buy(wait=False)).phase is OrderPhase.WAITING
    order = await buy(wait=True)
    assert (order.provider, order.state.state) == (cheap.node_id, "completed")


def held_slots(seller):
    return [task.task_id for task in seller.tasks() if task.holds_until]


@trading
async def test_purchases_that_meet_the_spend_limit_free_their_slots(nodes):
    seller, buyer = await nodes.pair(paid(), spend=(evolve(SPEND, max_per_day=PRICE),))
    orders = await together(*(partial(buyer.buy, seller, "paid", "hi", str(n)) for n in range(8)))
    assert sum(order.quoted is not None and order.refusal is not None for order in orders) == 7
    await trio.sleep(0.5)
    assert held_slots(seller) == []


@pytest.mark.parametrize("is_repeat", [False, True], ids=["first", "repeat"])
@pytest.mark.parametrize("cause", ["price", "clock"])
@trading
async def test_a_purchase_that_never_gets_a_quote_frees_its_slot(nodes, cause, is_repeat):
    seller, buyer = await nodes.pair(paid(preflight=("ask",)))
    if is_repeat:
        await buyer.buy(seller, "paid", "hi", "earlier")
    if cause == "clock":
        buyer.clock_offset_ns -= 60 * 10**9
    else:
        ask, prices = seller.launcher.ask, iter(range(PRICE + 1, 99))

        async def change_price(*arguments):
            seller.sell(paid(next(prices), preflight=("ask",)))
            return await ask(*arguments)

        seller.launcher.ask = change_price
    order = await buyer.buy(seller, "paid", "hi")
    assert (order.phase, order.quoted, held_slots(seller)) == (OrderPhase.REFUSED, None, [])


@trading
async def test_closing_an_order_frees_its_slot_but_stops_no_running_task(nodes):
    seller, buyer = await nodes.pair()
    await buyer.prepare(seller)
    await buyer.buy(seller, "paid", "sleep:9", "running", wait=False)
    for task_id in ("t", "running"):
        await buyer.node.requester.resolve((seller.node_id, task_id), "closed")
    await trio.sleep(0.5)
    assert held_slots(seller) == ["running"]

"""What the requester does when nobody watches: results, uploads and unresolved orders."""

from functools import partial

import pytest
import trio

from tallynode.config.model import ArtifactSettings
from tallynode.journal import orders
from tallynode.journal.orders import OrderPhase
from tallynode.journal.values import SECOND
from tallynode.node.artifacts.transfer import BlobClient
from tallynode.node.requester import dormant, driver
from tallynode.wire.a2a.documents import State
from tallynode.wire.artifacts import ResultReceived
from tests.support.artifacts import MIB, attached, fetch, noise, pair, stored
from tests.support.trading import KEPT, RETENTION, after, brief, paid, together, trading, until

DAY = 86400


@trading
async def test_a_result_is_fetched_unasked_and_kept_for_thirty_days(nodes):
    seller, buyer = await nodes.pair()
    await buyer.buy(seller, "paid", "big:3000", wait=False)
    await until(lambda: buyer.order(seller).download == "kept")
    await seller.crash()
    await nodes.skip(29 * DAY)
    await buyer.restart()
    await trio.sleep(10)
    assert await fetch(buyer, await buyer.buy(seller, "paid", "big:3000")) == b"x" * 3000
    await nodes.skip(2 * DAY)
    await trio.sleep(10)
    assert stored(buyer) == []


@pytest.mark.parametrize("stage", ["running", "due"])
@trading
async def test_a_buyer_that_is_down_for_days_gets_its_result(nodes, stage):
    seller, buyer = await nodes.pair(artifacts=ArtifactSettings(max_bytes=10))
    await buyer.buy(seller, "paid", "big:3000", wait=False)
    if stage == "due":
        await until(lambda: buyer.order(seller).refusal)
    await buyer.crash()
    await trio.sleep(5)
    await nodes.skip(2 * RETENTION)
    buyer.configure(artifacts=ArtifactSettings())
    await buyer.start()
    await until(lambda: buyer.order(seller).download == "kept")
    await seller.crash()
    assert (await fetch(buyer, buyer.order(seller)), buyer.queue()) == (b"x" * 3000, [])


@trading
async def test_a_result_is_acknowledged_only_once_its_order_says_that_it_is_kept(
    nodes, monkeypatch
):
    seller, buyer = await nodes.pair()
    call, downloads = BlobClient.call, []

    async def watched_call(self, peer, request, *arguments):
        if isinstance(request, ResultReceived):
            downloads.append(buyer.order(seller, request.task_id).download)
        return await call(self, peer, request, *arguments)

    monkeypatch.setattr(BlobClient, "call", watched_call)
    for task_id in ("downloaded", "already held"):
        await buyer.buy(seller, "paid", "big:3000", task_id)
        await trio.sleep(5)
    assert downloads == ["kept", "kept"]


@trading
async def test_a_result_that_does_not_come_is_unresolved(nodes):
    seller, buyer = await nodes.pair(artifacts=ArtifactSettings(max_bytes=10))
    await buyer.buy(seller, "paid", "big:3000")
    await trio.sleep(310)
    assert (buyer.order(seller).download, buyer.queue()) == ("due", ["result_not_fetched"])
    await nodes.skip(2 * KEPT)
    await until(lambda: buyer.order(seller).download == "gone")
    assert buyer.queue() == ["result_not_fetched"]
    await buyer.node.requester.resolve((seller.node_id, "t"), "closed")
    assert buyer.queue() == []


@pytest.mark.parametrize("ending", ["restart", "restart of buy any", "cancel"])
@trading
async def test_an_upload_resumes_after_a_restart_and_ends_with_a_cancel(nodes, ending):
    seller, buyer = await pair(nodes, paid())
    data, requester = noise(MIB // 2), buyer.node.requester
    work = await attached(buyer, {"a": data})
    buy = requester.buy_any if "any" in ending else partial(requester.buy, seller.node_id)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(buy, work, wait=True))
        while not any(transfer.done for transfer in requester.transfers):  # noqa: ASYNC110
            await trio.sleep(0.0001)
        nursery.cancel_scope.cancel()
    assert buyer.order(seller).phase is OrderPhase.WAITING
    if ending == "cancel":
        await requester.cancel((seller.node_id, "t"))
        await trio.sleep(60)
        assert (buyer.order(seller).state, seller.tasks()) == (State("cancelled"), [])
        return
    await buyer.restart()
    await until(lambda: buyer.order(seller).download == "kept")
    assert await fetch(buyer, buyer.order(seller)) == data


async def interrupt_many(buyer, seller, count):
    buy = partial(buyer.buy, seller, "paid", "lost")
    await together(*(partial(after, number / 100, buy, str(number)) for number in range(count)))
    await trio.sleep(1)


@trading
async def test_unresolved_orders_cost_no_task_and_leave_room_for_new_ones(nodes, monkeypatch):
    gone, there = await nodes.seller(), await nodes.seller()
    buyer = await nodes.buyer(gone, there)
    await interrupt_many(buyer, gone, 100)
    await gone.crash()
    await buyer.restart()
    monkeypatch.setattr(driver, "MAX_ACTIVE_ORDERS", 4 * dormant.ORDERS_PER_PROVIDER)
    for _ in range(20):
        await trio.sleep(5)
        assert len(buyer.node.nursery.child_tasks) < 80
    assert (await buyer.buy(there, "paid", "hi")).state.state == "completed"
    keys = [(gone.node_id, str(number)) for number in range(100)]
    assert await buyer.node.requester.resolve_many(keys, "not_paid") == 0
    assert await buyer.node.requester.resolve_many(keys, "closed") == 100
    assert buyer.queue() == []


@trading
async def test_dormant_orders_learn_what_their_provider_decided(nodes):
    seller, buyer = await nodes.pair()
    await interrupt_many(buyer, seller, 50)
    done = State("completed", result_ref="done")
    resolve = seller.node.provider.operator.resolve
    await resolve(seller.key(buyer, "0"), done)
    await until(lambda: buyer.order(seller, "0").state == done, 1)  # The provider sends a notice.
    await buyer.crash()
    for number in range(1, 50):
        await resolve(seller.key(buyer, str(number)), done)
    await trio.sleep(30)
    await buyer.start()
    await until(lambda: not buyer.queue(), dormant.ROUND_SECS)
    assert buyer.node.journal.read(lambda db: list(orders.unfinished(db))) == []


@trading
async def test_an_order_that_a_wrong_clock_made_dormant_goes_on_when_the_clock_is_corrected(nodes):
    seller, buyer = await nodes.pair()
    key = seller.node_id, "t"
    await buyer.node.requester.steps.prepare(seller.node_id, brief())
    await seller.crash()
    with trio.move_on_after(1):
        await buyer.buy(seller, "paid", "hi")
    await until(lambda: buyer.order(seller).refusal, 120)
    buyer.clock_offset_ns += DAY * SECOND
    await until(lambda: buyer.node.requester._driver.next_change(key) is None, 120)
    buyer.clock_offset_ns -= DAY * SECOND
    await seller.start()
    await until(lambda: buyer.order(seller).phase is not OrderPhase.PAYING, 3 * dormant.ROUND_SECS)

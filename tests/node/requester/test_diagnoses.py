"""The requester says why an order does not move: its retries, a wrong clock, or a duplicate."""

import shutil

import pytest
import trio

from tallynode.journal.orders import OrderPhase
from tallynode.node.admin.routes.peers import _link_view
from tallynode.node.admin.routes.status import _peers
from tallynode.node.cli.commands.doctor.links import _beyond_the_link
from tallynode.node.cli.commands.peers import _echo_lines
from tallynode.node.recovery.unresolved import order_advice
from tallynode.wire.admin.peers import PingReply
from tallynode.wire.rpc.frames import TIMEOUT, Response
from tests.support.trading import TradingHost, paid, trading, until


@trading
async def test_an_order_whose_provider_died_has_attempts_a_next_retry_and_advice(nodes):
    seller, buyer = await nodes.pair()
    await buyer.prepare(seller)
    await seller.crash()
    requester = buyer.node.requester
    order = await requester.purchase((seller.node_id, "t"))
    retries = requester.retries(order)
    assert (retries.attempts, retries.next_in_secs) == (1, None)
    assert "10.0.0.1:7450" in order.refusal.message
    assert "order purchase" in order_advice(order, buyer.now_ns(), is_retried=False)

    await buyer.buy(seller, "paid", "hi", wait=False)
    await until(lambda: requester.retries(order).next_in_secs > 0, 300)
    assert requester.retries(order).attempts > 2
    await seller.start()
    await until(lambda: buyer.order(seller).phase is OrderPhase.FINISHED)
    assert order_advice(buyer.order(seller), buyer.now_ns(), is_retried=False) is None


@pytest.mark.parametrize(("offset", "words"), [(-60, "60 s behind"), (60, "60 s ahead of")])
@trading
async def test_the_error_ping_and_doctor_give_the_difference_between_clocks(nodes, offset, words):
    seller, buyer = await nodes.pair()
    mesh = buyer.node.mesh

    def reports():
        reply = PingReply("1", True, None, None, [], _link_view(mesh, *mesh.peers()))
        findings = [finding.detail for finding in _beyond_the_link(*_peers(mesh))]
        return [*list(_echo_lines(reply, "seller"))[1:], *findings]

    await buyer.buy(seller, "paid", "hi", "earlier")
    assert reports() == []
    buyer.clock_offset_ns += offset * 10**9
    messages = [(await buyer.buy(seller, "paid", "hi")).refusal.message, *reports()]
    assert [message.count(f"clock is {words}") for message in messages] == [1, 1, 1]


@trading
async def test_the_requester_names_the_clock_if_the_provider_does_not(nodes):
    provider, buyer = await nodes.scripted()
    provider.script["quote"] = Response(TIMEOUT, b"deadline exceeded")
    buyer.clock_offset_ns -= 60 * 10**9
    order = await buyer.buy(provider, "paid", "hi")
    assert "this node's clock is 60 s behind the provider's clock" in order.refusal.message


async def start_copy(nodes, seller):
    copy = nodes.cluster.host("copy", [paid()], kind=TradingHost)
    shutil.copytree(seller.directory, copy.directory, dirs_exist_ok=True)
    copy.configure(identity=seller.identity)
    return await copy.start()


@trading
async def test_a_buyer_that_asks_the_copy_first_still_gets_the_originals_result(nodes):
    seller, buyer = await nodes.pair()
    await buyer.buy(seller, "paid", "sleep:300", wait=False)
    await trio.sleep(10)
    nodes.cluster.network.partition(seller.address, buyer.address)
    await start_copy(nodes, seller)
    await trio.sleep(1)
    assert (await buyer.step("status", seller)).phase == "interrupted"
    nodes.cluster.network.heal()
    await trio.sleep(300)
    assert (buyer.order(seller).state.state, buyer.queue()) == ("completed", [])


@trading
async def test_the_original_keeps_its_buyer_until_it_stops(nodes):
    seller, buyer = await nodes.pair()
    await buyer.buy(seller, "paid", "sleep:300", wait=False)
    await trio.sleep(10)
    copy = await start_copy(nodes, seller)
    assert (await buyer.buy(seller, "paid", "sleep:300")).state.state == "completed"
    assert [peer.duplicate for peer in buyer.node.mesh.peers()] == ["at 10.0.0.3:7450"]
    await seller.crash()
    assert (await buyer.buy(seller, "paid", "hi", "later")).state.state == "completed"
    await trio.sleep(100)
    assert (copy.runs(), buyer.node.mesh.peers()[0].duplicate) == ({"later": 1}, None)


@trading
async def test_a_restart_is_not_taken_for_a_duplicate(nodes, caplog):
    seller, buyer = await nodes.pair()
    for number in range(3):
        assert (await buyer.buy(seller, "paid", "hi", str(number))).state.state == "completed"
        await seller.restart()
    await trio.sleep(60)
    assert "duplicate" not in caplog.text

"""Buying with a token from real sellers on the mock clock, whose settlement is slow or fails."""

import pytest
import trio
from attrs import evolve

from tallynode.config.model import SpendLimit
from tallynode.journal.orders import OrderPhase
from tallynode.node.requester.events import Approve, Resolve
from tallynode.wire.a2a.documents import Brief
from tests.support import settling
from tests.support.chain import ASSET, NETWORK, TOKEN, Wallet
from tests.support.memory_chain import MemoryChain
from tests.support.trading import PRICE, paid, trading, until

PAYER, PAYEE = map(Wallet.named, ("buyer", "seller"))
LIMIT = SpendLimit(NETWORK, ASSET, max_per_task=50, max_per_day=1000)
BLIND = {"rpc_url": None}
WORK = Brief("t", "hi", service="paid")


async def buyer_and_sellers(nodes, selling, buying, prices=(PRICE,), limit=LIMIT):
    chain = nodes.cluster.chain = MemoryChain(TOKEN)
    nodes.cluster.facilitator = settling.MemoryFacilitator(chain)
    chain.mint(ASSET, PAYER.address, 100)
    works = [evolve(paid(), price=settling.price(price, PAYEE.address)) for price in prices]
    sellers = [await nodes.seller(work, spend=(), **settling.settings(**selling)) for work in works]
    wallet = settling.settings(PAYER, **buying) | {"facilitator": None}
    buyer = await nodes.buyer(*sellers, spend=(limit,), **wallet)
    await trio.sleep(2)
    return buyer, *sellers


def earned(nodes):
    return nodes.cluster.chain.held(ASSET, PAYEE.address)


@pytest.mark.parametrize("buying", [{}, BLIND], ids=["with a chain", "blind"])
@pytest.mark.parametrize("confirmations", [8, 9, 45], ids=["14 s", "16 s", "past its end"])
@trading
async def test_one_call_for_pay_and_submit_waits_for_confirmations(nodes, confirmations, buying):
    buyer, seller = await buyer_and_sellers(nodes, {"confirmations": confirmations}, buying)
    order = await buyer.buy(seller, "paid", "hi", "t")
    (moved,) = nodes.cluster.chain.uses.values()
    assert nodes.cluster.chain.head.number - moved.block + 1 >= confirmations
    assert (order.state.result_ref, order.transaction) == ("hi", moved.transaction)
    assert buyer.order(seller).billing_event and seller.runs() == {"t": 1}
    assert (earned(nodes), buyer.queue(), seller.queue()) == (PRICE, [], [])


@pytest.mark.parametrize("buying", [{}, BLIND], ids=["with a chain", "blind"])
@trading
async def test_buy_stops_watching_a_seller_that_waits_for_its_operator(nodes, buying):
    buyer, seller = await buyer_and_sellers(nodes, BLIND, buying)
    nodes.cluster.facilitator.faults["settled"].append("drop")
    with trio.fail_after(600):
        order = await buyer.buy(seller, "paid", "hi", "t")
    assert order.refusal.retryable and buyer.queue() and seller.queue() == ["settling"]
    seller.configure(**settling.settings())
    await until(lambda: buyer.order(seller).phase is OrderPhase.FINISHED)
    assert (earned(nodes), seller.runs()) == (PRICE, {"t": 1})


@pytest.mark.parametrize("fault", ["hang", 503])
@trading
async def test_the_same_buy_works_as_soon_as_the_chain_has_freed_it(nodes, fault):
    buyer, seller = await buyer_and_sellers(nodes, {}, {})
    nodes.cluster.facilitator.lasting["settle"] = fault
    assert (await buyer.buy(seller, "paid", "hi", "t")).refusal.reason == "not_paid"
    nodes.cluster.facilitator.lasting.clear()
    order = await buyer.buy(seller, "paid", "hi", "t")
    assert (order.refusal, order.phase, earned(nodes)) == (None, OrderPhase.FINISHED, PRICE)


@trading
async def test_buy_any_waits_for_approval_with_the_cheapest(nodes):
    buyer, dear, cheap = await buyer_and_sellers(
        nodes, {}, {}, (30, 20), evolve(LIMIT, approve_above=10)
    )
    for _ in range(2):
        order = await buyer.node.requester.buy_any(WORK, wait=True)
        assert (order.phase, order.provider, earned(nodes)) == (
            OrderPhase.AWAITING,
            cheap.node_id,
            0,
        )
    await trio.sleep(400)
    await buyer.step("resolve", cheap, Approve())
    assert (await buyer.node.requester.buy_any(WORK, wait=True)).state.result_ref == "hi"
    assert (earned(nodes), dear.runs(), cheap.runs()) == (20, {}, {"t": 1})


@trading
async def test_buy_any_stays_with_a_seller_that_holds_a_live_payment(nodes):
    buyer, dear, cheap = await buyer_and_sellers(nodes, {}, BLIND, (30, 20))
    nodes.cluster.facilitator.faults["verify"].append({"isValid": False})
    order = await buyer.node.requester.buy_any(WORK, wait=True)
    assert order.phase is OrderPhase.AMBIGUOUS
    await buyer.step("resolve", cheap, Resolve("not_paid"))
    await cheap.crash()
    nodes.cluster.nursery.start_soon(lambda: buyer.node.requester.buy_any(WORK, wait=True))
    await trio.sleep(50)
    assert (earned(nodes), dear.runs()) == (0, {})
    await cheap.start()
    await until(lambda: buyer.order(cheap).phase is OrderPhase.FINISHED)
    assert earned(nodes) == 20


@pytest.mark.parametrize("away", [0, 100, 4000], ids=["present", "past its end", "past the quote"])
@trading
async def test_a_payment_that_was_refused_and_then_settled_buys_its_task(nodes, away):
    buyer, seller = await buyer_and_sellers(nodes, {}, {})
    nodes.cluster.facilitator.faults["verify"].append({"isValid": False})
    buyer.node.nursery.start_soon(buyer.buy, seller, "paid", "hi", "t")
    await trio.sleep(10)
    assert buyer.order(seller).phase is OrderPhase.AMBIGUOUS
    nodes.cluster.chain.settle(buyer.order(seller).quoted.payload)
    if away:
        await buyer.crash()
        await nodes.skip(away)
        await buyer.start()
    await trio.sleep(30)
    assert (buyer.order(seller).phase, seller.runs()) == (OrderPhase.FINISHED, {"t": 1})
    assert (earned(nodes), buyer.queue(), seller.queue()) == (PRICE, [], [])

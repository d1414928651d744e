"""A prepaid balance in a token, on the chain in memory."""

import pytest
import trio
from attrs import evolve

from tallynode.config.model import SpendLimit
from tallynode.journal.orders import OrderPhase
from tallynode.journal.set_aside import held_for_others
from tests.support import settling
from tests.support.chain import ASSET, NETWORK, TOKEN, Wallet
from tests.support.memory_chain import MemoryChain
from tests.support.trading import PRICE, paid, trading, until

PAYER, PAYEE, COLD, THIRD = map(Wallet.named, ("buyer", "seller", "cold", "third"))
LIMIT = SpendLimit(NETWORK, ASSET, max_per_task=500, max_per_day=1000, prepay=200)


def sold_for(amount, wallet):
    return evolve(paid(), price=settling.price(amount, wallet.address))


async def open_pair(nodes, pair, pay_to=PAYEE, funds=1000):
    chain = nodes.cluster.chain = MemoryChain(TOKEN)
    nodes.cluster.facilitator = settling.MemoryFacilitator(chain)
    chain.mint(ASSET, PAYER.address, funds)
    spend = (evolve(LIMIT, prepay=0),)
    pair.seller = await nodes.seller(
        sold_for(PRICE, pay_to), spend=spend, **settling.settings(PAYEE)
    )
    pair.buyer = await nodes.buyer(pair.seller, spend=(LIMIT,), **settling.settings(PAYER))
    return chain


def held(pair):
    claims = pair.seller.node.journal.read(lambda db: held_for_others(db, NETWORK, ASSET))
    return sum(claim.amount for claim in claims.values())


@trading
async def test_only_top_ups_and_withdrawals_are_transactions(nodes, pair):
    chain = await open_pair(nodes, pair)
    await pair.buy("first")
    began = trio.current_time()
    assert (await pair.buy("failed", "fail")).charged == 0 and (await pair.buy()).is_completed
    assert trio.current_time() - began < 0.1 and len(chain.uses) == 1
    await until(lambda: pair.buyer.order(pair.seller, "failed").phase is OrderPhase.REFUNDED)
    assert held(pair) == 150 and pair.buyer.spent(NETWORK, ASSET) == pair.earned() == 50
    (withdrawal,) = await pair.withdraw()
    assert withdrawal.phase is OrderPhase.REFUNDED and len(chain.uses) == 2 and held(pair) == 0
    assert [chain.held(ASSET, each.address) for each in (PAYER, PAYEE)] == [950, 50]


@trading
async def test_the_seller_cannot_spend_what_it_holds_for_its_buyer(nodes, pair):
    chain = await open_pair(nodes, pair)
    await pair.buy()
    third = await nodes.seller(sold_for(26, THIRD), dials=[pair.seller], **settling.settings(THIRD))
    await trio.sleep(2)
    refusal = (await pair.seller.buy(third, "paid", "hi")).refusal
    assert refusal.reason == "insufficient_funds" and "set aside" in refusal.message
    await pair.buy("more")
    assert (await pair.seller.buy(third, "paid", "hi")).is_completed
    await pair.withdraw()
    assert chain.held(ASSET, PAYER.address) == 950


@trading
async def test_a_withdrawal_that_cannot_be_sent_stays_set_aside_and_in_both_queues(nodes, pair):
    chain = await open_pair(nodes, pair)
    await pair.buy()
    nodes.cluster.facilitator.lasting["verify"] = 503
    (withdrawal,) = await pair.withdraw()
    assert withdrawal.unfinished and held(pair) == 175
    await nodes.skip(4000)
    assert pair.seller.queue() == ["refund_owed"] and pair.buyer.queue() == [
        "transfer_not_received"
    ]
    await nodes.skip(-4000)  # The chain's clock has not moved.
    nodes.cluster.facilitator.lasting.clear()
    await until(lambda: pair.account(pair.buyer).is_empty)
    assert chain.held(ASSET, PAYER.address) == 975


@pytest.mark.parametrize(("pay_to", "funds"), [(COLD, 1000), (PAYEE, 100)])
@trading
async def test_a_cold_payee_or_a_poor_wallet_means_paying_for_each_task(nodes, pair, pay_to, funds):
    chain = await open_pair(nodes, pair, pay_to, funds)
    order = await pair.buy()
    assert order.is_completed and not order.is_prepaid and trio.current_time() < 15
    assert chain.held(ASSET, pay_to.address) == PRICE and pair.buyer.queue() == []

"""Purchases that wait for the operator, and the limit for each provider."""

from functools import partial

import pytest
import trio
from attrs import evolve

from tallynode.journal import orders
from tallynode.journal.orders import OrderPhase
from tallynode.node.recovery.audit import audit
from tallynode.node.requester.events import Approve, Deny
from tallynode.node.support.errors import Refused
from tests.support.memory import SPEND
from tests.support.trading import KEPT, PRICE, TTL, paid, together, trading, until

CAREFUL = (evolve(SPEND, approve_above=PRICE - 1),)


def waiting(buyer):
    return buyer.node.journal.read(orders.awaiting_approval)


@pytest.mark.parametrize("later", [0, TTL + 60, KEPT + 60], ids=["now", "lapsed", "forgotten"])
@trading
async def test_an_approval_outlives_the_quote_and_a_restart(nodes, later):
    seller, buyer = await nodes.pair(spend=CAREFUL)
    for _ in range(2):
        order = await buyer.buy(seller, "paid", "hi")
        assert (order.phase, order.refusal.reason) == (OrderPhase.AWAITING, "needs_approval")
    assert (await buyer.step("purchase", seller)).phase is OrderPhase.AWAITING
    assert not (await buyer.step("submit", seller)).accepted
    await buyer.restart()
    await nodes.skip(later)
    assert (waiting(buyer), buyer.spent(), buyer.queue(), seller.settler.charges) == (1, 0, [], [])

    await together(*[partial(buyer.step, "resolve", seller, Approve("worth it"))] * 2)
    await buyer.restart()
    await until(lambda: buyer.order(seller).phase is OrderPhase.FINISHED)
    done = buyer.order(seller)
    assert seller.settler.charges == [(done.quoted.quote_id, PRICE)]
    assert (done.quoted.quote_id == order.quoted.quote_id) == (later == 0)
    assert [note for _, note in done.history].count("operator: approved 25 musd: worth it") == 1
    assert (waiting(buyer), done.state.result_ref) == (0, "hi")


@trading
async def test_the_threshold_itself_needs_no_approval(nodes):
    seller, buyer = await nodes.pair(spend=(evolve(SPEND, approve_above=PRICE),))
    assert (await buyer.buy(seller, "paid", "hi")).phase is OrderPhase.FINISHED


@trading
async def test_a_price_that_rose_needs_a_new_approval(nodes):
    seller, buyer = await nodes.pair(spend=CAREFUL)
    await buyer.buy(seller, "paid", "hi")
    seller.sell(paid(PRICE + 1))
    await nodes.skip(KEPT + 120)
    await buyer.step("resolve", seller, Approve())
    order = await buyer.buy(seller, "paid", "hi")
    assert (order.phase, order.quoted.price.units, buyer.spent()) == (
        OrderPhase.AWAITING,
        PRICE + 1,
        0,
    )
    assert "no longer the 25 musd that was approved" in order.refusal.message
    for stale in (Approve(), Approve(price="25")):
        with pytest.raises(Refused, match="the price is now 26 musd"):
            await buyer.step("resolve", seller, stale)
    await buyer.step("resolve", seller, Approve(price="26"))
    assert ((await buyer.buy(seller, "paid", "hi")).phase, buyer.spent()) == (
        OrderPhase.FINISHED,
        26,
    )


@trading
async def test_an_order_taken_step_by_step_is_paid_only_by_its_own_step(nodes):
    seller, buyer = await nodes.pair(spend=CAREFUL)
    assert (await buyer.pay_for(seller)).phase is OrderPhase.AWAITING
    await buyer.step("resolve", seller, Approve())
    await nodes.skip(TTL + 60)
    assert (buyer.order(seller).phase, buyer.spent()) == (OrderPhase.PREPARED, 0)
    assert (await buyer.node.requester.purchase(buyer.order(seller).key)).phase is OrderPhase.PAID


@trading
async def test_approval_lifts_no_limit(nodes):
    seller, buyer = await nodes.pair(spend=(evolve(CAREFUL[0], max_per_day=PRICE),))
    for task_id in "ab":
        await buyer.buy(seller, "paid", "hi", task_id)
    await together(*(partial(buyer.step, "resolve", seller, Approve(), task_id=t) for t in "ab"))
    await trio.sleep(5)
    assert {buyer.order(seller, t).phase for t in "ab"} == {OrderPhase.FINISHED, OrderPhase.REFUSED}
    assert (len(seller.settler.charges), buyer.spent()) == (1, PRICE)


@trading
async def test_a_denial_is_permanent(nodes):
    seller, buyer = await nodes.pair(spend=CAREFUL)
    await buyer.buy(seller, "paid", "hi")
    denied = await buyer.step("resolve", seller, Deny("too dear"))
    assert denied.history[-1][1] == "operator: denied 25 musd: too dear"
    buyer.configure(spend=(SPEND,))
    assert await buyer.buy(seller, "paid", "hi") == await buyer.pay_for(seller) == denied
    assert await buyer.step("resolve", seller, Deny()) == denied
    assert (denied.phase, waiting(buyer), seller.settler.charges) == (OrderPhase.DENIED, 0, [])

    await buyer.buy(seller, "paid", "hi", "paid")
    await buyer.prepare(seller, "free", task_id="free")
    for task_id, event in (("t", Approve()), ("paid", Deny()), ("free", Approve())):
        with pytest.raises(Refused) as caught:
            await buyer.step("resolve", seller, event, task_id=task_id)
        assert caught.value.code == "wrong_state"


@trading
async def test_the_limit_for_a_provider_is_exact_under_load_restart_and_refund(nodes):
    one, other = await nodes.seller(), await nodes.seller()
    buyer = await nodes.buyer(one, other)

    async def buy_many(seller, batch):
        buys = (partial(buyer.buy, seller, "paid", "hi", f"{batch}{n}") for n in range(5))
        return sum(order.phase is OrderPhase.FINISHED for order in await together(*buys))

    await buyer.buy(one, "paid", "hi")  # What was spent before there was a limit counts too.
    buyer.configure(spend=(evolve(SPEND, max_per_provider_per_day=4 * PRICE - 1),))
    assert await together(partial(buy_many, one, "a"), partial(buy_many, other, "a")) == [2, 3]
    await buyer.restart()
    assert "max_per_provider_per_day" in (await buyer.buy(one, "paid", "hi", "b")).refusal.message
    await one.node.provider.operator.refund(one.key(buyer))
    await until(lambda: buyer.order(one).phase is OrderPhase.REFUNDED)
    assert (await buy_many(one, "c"), await buy_many(other, "c")) == (1, 0)
    await nodes.skip(86400)
    assert await buy_many(other, "d") == 3

    await buyer.node.journal.write(lambda db: db.execute("DELETE FROM provider_spend").close())
    assert "not the sums" in buyer.node.journal.read(audit).problems[0]
    await buyer.crash()

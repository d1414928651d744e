"""One charge for one order, within the spend limits."""

from functools import partial

import pytest
import trio
from attrs import evolve

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import OrderPhase
from tallynode.journal.values import SECOND
from tallynode.node.requester.events import Resolve
from tallynode.node.support.errors import Refused
from tallynode.wire.json_codec import decode
from tallynode.wire.payments import pay
from tallynode.wire.rpc.frames import OK, Response
from tests.support.memory import SPEND
from tests.support.trading import (
    PRICE,
    SILENCE,
    TTL,
    after,
    paid,
    together,
    trading,
    until,
    verdict,
)

REJECTED = verdict(pay.PaymentRejected("no"))


def limit(**changes):
    return (evolve(SPEND, **changes),)


@pytest.mark.behaviour(83, 89)
@trading
async def test_concurrent_purchases_send_the_stored_payload_once(nodes):
    provider, buyer = await nodes.scripted()
    quoted = (await buyer.prepare(provider)).quoted
    results = await together(*[partial(buyer.step, "purchase", provider)] * 5)
    assert {order.phase for order in results} == {OrderPhase.PAID}
    sent = [decode(request.body, pay.PayCall) for request in provider.requests["pay"]]
    assert (sent, buyer.spent()) == ([pay.PayCall(quoted.quote, quoted.payload)], PRICE)

    provider.script["pay"] = REJECTED
    assert await buyer.step("purchase", provider) == results[0]


@trading
async def test_no_payment_leaves_before_it_is_on_disk(nodes):
    provider, buyer = await nodes.scripted()
    await buyer.prepare(provider)
    buyer.disk = "full"
    with pytest.raises(JournalUnavailable):
        await buyer.step("purchase", provider)
    await trio.sleep(1)
    assert (provider.requests["pay"], buyer.spent()) == ([], 0)


@pytest.mark.behaviour(84, 85, 86, 87)
@pytest.mark.parametrize(
    "answer",
    [
        SILENCE,
        verdict(pay.InProgress()),
        verdict(pay.PendingTier("Observed", "Confirmed(1)")),
        verdict(pay.PaymentFailure(True, "timeout")),
        Response(4, b"too many calls"),
    ],
    ids=["lost", "in progress", "pending", "failure", "backpressure"],
)
@trading
async def test_a_payment_without_a_verdict_is_only_ever_sent_again(nodes, answer):
    provider, buyer = await nodes.scripted()
    provider.script["pay"] = answer
    assert (await buyer.pay_for(provider)).phase is OrderPhase.PAYING
    assert (buyer.queue(), buyer.spent()) == (["payment_unknown"], PRICE)
    await nodes.skip(TTL)
    await buyer.restart()
    buyer.configure(spend=())  # The money may be gone already, so no limit stands in the way.
    assert (await buyer.prepare(provider)).phase is OrderPhase.PAYING
    assert (await buyer.step("submit", provider)).phase is OrderPhase.PAYING

    provider.script.clear()
    assert (await buyer.step("purchase", provider)).phase is OrderPhase.PAID
    assert (len(provider.requests["quote"]), provider.distinct("pay")) == (1, 1)
    assert (provider.requests["submit"], buyer.spent()) == ([], PRICE)


@pytest.mark.behaviour(86, 88, 90)
@pytest.mark.parametrize(
    "answer",
    [
        REJECTED,
        verdict(pay.PaymentFailure(False, "400")),
        verdict(pay.Invalidated("Reorg")),
        verdict(pay.Irregular("Overpayment")),
        Response(OK, b'{"status":"new"}'),
        Response(0x8001, b"bad quote"),
    ],
    ids=["rejected", "failure", "invalidated", "exception", "unknown", "rpc error"],
)
@trading
async def test_a_refusal_after_the_payload_left_keeps_the_spend(nodes, answer):
    provider, buyer = await nodes.scripted()
    provider.script["pay"] = answer
    assert (await buyer.buy(provider, "paid", "hi")).phase is OrderPhase.AMBIGUOUS
    provider.script.clear()
    await nodes.skip(TTL)
    await buyer.restart()
    assert (await buyer.pay_for(provider)).phase is OrderPhase.AMBIGUOUS
    assert (await buyer.buy(provider, "paid", "hi")).phase is OrderPhase.AMBIGUOUS
    assert (buyer.queue(), buyer.spent()) == (["funds_ambiguous"], PRICE)
    assert [len(provider.requests[step]) for step in ("quote", "pay", "submit")] == [1, 1, 0]


@pytest.mark.parametrize("billing", [{"amount": 1}, {"quote_id": "other"}, None])
@trading
async def test_an_invalid_receipt_is_recorded(nodes, billing):
    provider, buyer = await nodes.scripted()
    provider.billing = billing
    if billing is None:
        provider.script["pay"] = verdict(pay.Served("forged", "mock:1"))
    order = await buyer.pay_for(provider)
    assert (order.phase, order.transaction) == (OrderPhase.PAID, None)
    assert order.history[-1][1].startswith("paid, but its billing event")


@pytest.mark.behaviour(90, 91)
@trading
async def test_the_operators_decision_waits_for_a_payment_that_is_on_its_way(nodes):
    seller, buyer = await nodes.pair()
    await buyer.prepare(seller)
    seller.settler.delay = 0.5
    close = partial(after, 0.1, buyer.step, "resolve", seller, Resolve("closed", "gave up"))
    await together(partial(buyer.step, "purchase", seller), close)
    order = buyer.order(seller)
    assert (order.phase, buyer.spent()) == (OrderPhase.CLOSED, PRICE)
    assert order.billing_event == seller.task(buyer).payment.billing_event


@pytest.mark.behaviour(99)
@pytest.mark.parametrize(
    ("resolution", "phase", "spent"),
    [
        ("paid", OrderPhase.PAID, PRICE),
        ("not_paid", OrderPhase.REFUSED, 0),
        ("closed", OrderPhase.CLOSED, PRICE),
    ],
)
@trading
async def test_the_operator_decides_an_ambiguous_payment(nodes, resolution, phase, spent):
    provider, buyer = await nodes.scripted()
    provider.script["pay"] = REJECTED
    await buyer.pay_for(provider)
    order = await buyer.step("resolve", provider, Resolve(resolution, "asked them"))
    assert (order.phase, buyer.spent(), buyer.queue()) == (phase, spent, [])
    assert order.history[-1][1].endswith("asked them")
    for task_id, code in (("t", "wrong_state"), ("none", "no_such_order")):
        with pytest.raises(Refused) as caught:
            await buyer.step("resolve", provider, Resolve("not_paid"), task_id=task_id)
        assert caught.value.code == code


@pytest.mark.behaviour(81)
@pytest.mark.parametrize(
    "spend",
    [(), limit(asset="other"), limit(max_per_task=PRICE - 1), limit(max_per_day=PRICE - 1)],
    ids=["none", "other asset", "per task", "per day"],
)
@trading
async def test_a_purchase_outside_the_limits_sends_no_payment(nodes, spend):
    seller, buyer = await nodes.pair(spend=spend)
    assert (await buyer.buy(seller, "paid", "hi")).refusal.reason == "spend_limit"
    assert seller.tasks() == []
    order = await buyer.pay_for(seller)
    assert (order.phase, order.refusal.reason) == (OrderPhase.REFUSED, "spend_limit")
    assert (seller.settler.charges, buyer.spent(), buyer.queue()) == ([], 0, [])

    buyer.configure(spend=limit(max_per_task=PRICE, max_per_day=PRICE))
    assert (await buyer.pay_for(seller)).phase is OrderPhase.PAID


@trading
async def test_the_daily_limit_is_exact_under_load_and_restart_until_utc_midnight(nodes):
    seller, buyer = await nodes.pair(spend=limit(max_per_day=4 * PRICE - 1))

    async def buy_many(batch):
        buys = (partial(buyer.buy, seller, "paid", "hi", f"{batch}{n}") for n in range(8))
        return sum(order.phase is OrderPhase.FINISHED for order in await together(*buys))

    assert await buy_many("a") == 3
    await buyer.restart()
    await nodes.skip(86400 - buyer.now_ns() // SECOND % 86400 - 5)
    assert (await buy_many("b"), buyer.spent()) == (0, 3 * PRICE)
    await nodes.skip(5)
    assert (await buy_many("c"), len(seller.settler.charges)) == (3, 6)

    await seller.node.provider.operator.refund(
        next(task.key for task in seller.tasks() if task.payment)
    )
    await until(
        lambda: any(task.payment and task.payment.note_delivered for task in seller.tasks())
    )
    assert buyer.spent() == 3 * PRICE  # Yesterday's refund does not raise today's limit.


@trading
async def test_amounts_beyond_64_bits_stay_exact(nodes):
    price = 2**127 + 1
    spend = limit(max_per_task=price, max_per_day=2**128 - 1)
    seller, buyer = await nodes.pair(paid(price), spend=spend)
    assert (await buyer.buy(seller, "paid", "hi")).phase is OrderPhase.FINISHED
    assert (await buyer.buy(seller, "paid", "hi", "next")).refusal.reason == "spend_limit"
    assert buyer.spent() == price


@trading
async def test_a_cap_on_the_price_also_holds_for_a_stored_quote(nodes):
    seller, buyer = await nodes.pair()
    wanted = (await buyer.prepare(seller)).brief
    buy = partial(buyer.node.requester.buy, seller.node_id, wanted, wait=True)
    assert (await buy(max_price=str(PRICE - 1))).refusal.reason == "max_price"
    assert seller.settler.charges == []
    assert (await buy(max_price=str(PRICE))).phase is OrderPhase.FINISHED

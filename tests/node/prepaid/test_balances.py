"""Buying from a prepaid balance: top-ups, refunds, limits and withdrawals."""

from functools import partial

import pytest
import trio
from attrs import evolve

from tallynode.config.model import SpendLimit
from tallynode.journal.orders import OrderPhase
from tallynode.node.executors.launcher import Answer
from tallynode.node.provider.prepaid.withdrawals import ABANDONED_AFTER_NS
from tallynode.node.settlement.settler import Declined
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.payments import prepaid
from tallynode.wire.payments.billing import read_billing
from tests.support.trading import PRICE, paid, together, trading, until

DAY = 86_400


@trading
async def test_a_task_is_one_call_and_two_commits_on_each_side(nodes, pair, monkeypatch):
    seller, buyer = await pair.open(nodes)
    await pair.buy("first")
    calls, call = [], buyer.node.mesh.call
    monkeypatch.setattr(buyer.node.mesh, "call", lambda *a, **k: calls.append(a) or call(*a, **k))
    before = [host.node.journal.commits for host in (buyer, seller)]
    order = await pair.buy()
    assert [host.node.journal.commits for host in (buyer, seller)] == [n + 2 for n in before]
    assert len(calls) == 1 and order.state.result_ref == "hi" and order.is_prepaid
    receipt = read_billing(order.billing_event)
    assert (receipt.quote_id, receipt.amount) == (order.quoted.quote_id, str(PRICE))
    assert pair.transfers() == [[200], []] and pair.balances() == (150, 150)
    assert buyer.spent() == pair.earned() == 2 * PRICE


@trading
async def test_the_balance_is_filled_before_it_runs_out_and_never_above_prepay(nodes, pair):
    _, buyer = await pair.open(nodes)
    for number in range(20):
        order = await pair.buy(f"t{number}", "fail" if number % 3 == 2 else "hi")
        assert order.is_prepaid and all(0 < balance <= 200 for balance in pair.balances())
        await trio.sleep(0.2)
    charges, refunds = pair.transfers()
    assert min(charges) >= 100 and refunds == []
    assert sum(charges) - pair.balances()[0] == buyer.spent() == pair.earned() == 14 * PRICE


@trading
async def test_more_tasks_than_the_balance_covers_run_at_once(nodes, pair):
    seller, _ = await pair.open(nodes, paid(max_in_flight=100, max_slots_per_peer=100))
    began = trio.current_time()
    bought = await together(*(partial(pair.buy, f"t{n}", "sleep:20") for n in range(40)))
    assert trio.current_time() - began < 30
    assert all(order.is_prepaid and order.is_completed for order in bought)
    assert len(pair.transfers()[0]) <= 8 and set(seller.runs().values()) == {1}


@trading
async def test_a_refund_goes_back_to_the_balance_and_an_excess_is_withdrawn(nodes, pair):
    seller, buyer = await pair.open(nodes, prepay=25)
    order = await pair.buy("t", "fail")
    assert order.charged == 0 and pair.balances() == (25, 25) and pair.transfers() == [[25], []]
    await pair.buy("u")
    await trio.sleep(5)
    await seller.node.provider.operator.refund(seller.key(buyer, "u"))
    await until(lambda: pair.transfers()[1] == [25])
    await until(lambda: pair.balances() == (25, 25))
    assert buyer.spent() == pair.earned() == 0 and buyer.queue() == seller.queue() == []


@trading
async def test_a_busy_service_queues_prepaid_purchases(nodes, pair):
    _, buyer = await pair.open(nodes, paid(max_in_flight=1))
    bought = await together(*(partial(pair.buy, f"t{n}", "sleep:2") for n in range(5)))
    assert all(order.is_prepaid and order.is_completed for order in bought)
    assert buyer.spent() == pair.earned() == 5 * PRICE
    await trio.sleep(40)
    assert pair.reasons() == [[], []]


@trading
async def test_a_refused_task_costs_nothing(nodes, pair):
    seller, buyer = await pair.open(nodes, paid(preflight=("check",)))
    await pair.buy("first")
    seller.launcher.answer = Answer(False, "not today")
    order = await pair.buy()
    assert (order.refusal.message, order.charged) == ("not today", 0)
    assert pair.balances() == (175, 175) and buyer.queue() == []


@trading
async def test_a_new_price_is_seen_before_it_is_paid(nodes, pair):
    seller, buyer = await pair.open(nodes)
    await pair.buy("first")
    seller.sell(paid(40))
    wanted = Brief("capped", "hi", service="paid")
    capped = await buyer.node.requester.buy(seller.node_id, wanted, wait=True, max_price="30")
    assert capped.refusal.reason == "max_price"
    assert (await pair.buy()).charged == 40 and pair.balances() == (135, 135)


@trading
async def test_limits_and_approvals_count_each_task_and_no_top_up(nodes, pair):
    seller, buyer = await pair.open(nodes, max_per_day=110, approve_above=20, prepay=60)
    for number in range(4):
        task_id = f"t{number}"
        assert (await pair.buy(task_id)).phase is OrderPhase.AWAITING
        if not number:
            assert pair.transfers() == [[], []]
        await buyer.node.requester.approve((seller.node_id, task_id))
        await until(lambda task_id=task_id: buyer.order(seller, task_id).is_completed)
        assert buyer.order(seller, task_id).is_prepaid
        await trio.sleep(3)
        assert buyer.spent() + pair.balances()[0] <= 110
    assert pair.transfers()[0][0] == 60 and buyer.spent() == 100
    assert (await pair.buy("over")).refusal.reason == "spend_limit"


@trading
async def test_balances_leave_less_of_the_day_for_other_providers(nodes, pair):
    _, buyer = await pair.open(nodes, max_per_day=210)
    await pair.buy()
    other = await nodes.seller(paid(), dials=[buyer])
    await trio.sleep(2)
    refusal = (await buyer.buy(other, "paid", "hi")).refusal
    assert refusal.reason == "spend_limit" and "prepaid withdraw" in refusal.message
    await pair.withdraw()
    order = await buyer.buy(other, "paid", "hi")
    assert order.is_completed and not order.is_prepaid  # The other seller is not in [[peers]].


@pytest.mark.parametrize("obstacle", ["not accepted", "dearer than prepay", "declined"])
@trading
async def test_a_task_that_no_balance_can_pay_is_paid_by_itself(nodes, pair, obstacle):
    seller, _ = await pair.open(nodes, prepay=20 if obstacle == "dearer than prepay" else 200)
    seller.configure(accept_prepaid=obstacle != "not accepted")
    collect = seller.settler.collect

    async def decline_top_ups(progress):
        if progress.payment.price.units > PRICE:
            raise Declined("no funds")
        return await collect(progress)

    if obstacle == "declined":
        seller.settler.collect = decline_top_ups
    for task_id in "abc":
        order = await pair.buy(task_id)
        assert order.is_completed and not order.is_prepaid
    assert pair.transfers() == [[PRICE] * 3, []] and trio.current_time() < 40


@trading
async def test_a_withdrawal_returns_the_balance_and_is_neither_spend_nor_income(nodes, pair):
    seller, buyer = await pair.open(nodes)
    await pair.buy()
    (withdrawal,) = await pair.withdraw()
    assert withdrawal.phase is OrderPhase.REFUNDED and pair.transfers() == [[200], [175]]
    await trio.sleep(100)
    assert pair.balances() == (0, 0) and pair.account(buyer).is_empty
    assert buyer.spent() == pair.earned() == sum(order.charged for order in pair.orders()) == PRICE
    assert await pair.withdraw() == []
    with pytest.raises(Refused, match="prepaid withdraw"):
        await seller.node.provider.operator.refund(seller.tasks()[0].key)


@pytest.mark.parametrize("cause", ["idle", "no prepay", "not accepted", "not a peer"])
@trading
async def test_a_balance_that_is_not_wanted_returns_by_itself(nodes, pair, cause):
    seller, buyer = await pair.open(nodes)
    await pair.buy()
    await nodes.skip(DAY - 100)
    await buyer.restart()
    await trio.sleep(40)
    assert pair.balances() == (175, 175)
    if cause == "idle":
        await nodes.skip(100)
    elif cause == "no prepay":
        buyer.configure(spend=(evolve(buyer.config.spend[0], prepay=0),))
    elif cause == "not accepted":
        seller.configure(accept_prepaid=False)
    else:
        buyer.configure(peers=())
    await until(lambda: pair.account(buyer).is_empty, secs=40)
    assert pair.transfers() == [[200], [175]] and pair.balances() == (0, 0)


@trading
async def test_the_seller_returns_the_balance_of_a_buyer_that_is_gone(nodes, pair):
    seller, buyer = await pair.open(nodes)
    await pair.buy()
    await buyer.crash()
    await nodes.skip(ABANDONED_AFTER_NS // 10**9)
    await until(lambda: pair.transfers() == [[200], [175]])
    await buyer.start()
    await until(lambda: pair.account(buyer).is_empty)
    await trio.sleep(100)
    assert pair.transfers() == [[200], [175]] and pair.reasons() == [[], []]
    assert buyer.queue() == seller.queue() == []


@trading
async def test_a_balance_at_a_seller_that_is_gone_is_unresolved(nodes, pair):
    seller, buyer = await pair.open(nodes)
    await pair.buy()
    await seller.crash()
    await nodes.skip(DAY + 3600)
    await until(lambda: [entry.reason for entry in pair.entries(buyer)] == ["not_returned"])
    await seller.start()
    await until(lambda: pair.account(buyer).is_empty)
    assert pair.transfers() == [[200], [175]]


@pytest.mark.parametrize("service", prepaid.BUILT_IN_SERVICES)
@trading
async def test_no_user_can_buy_a_built_in_service(nodes, pair, service):
    limit = SpendLimit("mock:net", "musd", 1, 10**6, prepay=10**6)
    seller, buyer = await nodes.pair(paid(), spend=(limit,))
    wanted = Brief("t", "mock:net musd", service=service, revision="5000")
    order = await buyer.node.requester.buy(seller.node_id, wanted, wait=True)
    assert order.refusal.reason == "no_such_service" and seller.tasks() == []

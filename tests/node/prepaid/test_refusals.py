"""What a prepaying buyer does when its seller refuses a task, changes its offer or keeps money."""

import pytest
import trio
from attrs import evolve

from tallynode.config.model import Audience
from tallynode.journal.orders import OrderPhase
from tallynode.node.executors.launcher import Answer
from tallynode.node.provider import lifecycle as selling
from tallynode.node.provider.admission import AdmissionControl
from tallynode.node.requester import events, lifecycle
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief, State
from tests.support.memory import service
from tests.support.trading import PRICE, paid, trading, until


@pytest.mark.parametrize("command", ["buy", "buy any", "prepare"])
@trading
async def test_a_refused_input_leaves_its_task_id_free(nodes, pair, command):
    seller, buyer = await pair.open(nodes, paid(preflight=("check",)))
    await pair.buy("first")
    seller.launcher.answer = Answer(False, "not this input")
    assert (await pair.buy("t", "wrong")).refusal.message == "not this input"
    seller.launcher.answer = Answer(True, "")
    if command == "buy any":
        await buyer.node.requester.buy_any(Brief("t", "right", service="paid"), wait=True)
    elif command == "prepare":
        await buyer.prepare(seller, prompt="right")
    assert (await pair.buy("t", "right")).state.result_ref == "right"
    assert buyer.spent() == pair.earned() == 2 * PRICE
    with pytest.raises(Refused, match="already names other work"):
        await pair.buy("t", "wrong")


@pytest.mark.parametrize("price", [40, None])
@pytest.mark.parametrize("revision", ["r1", "r2"])
@trading
async def test_a_changed_offer_is_read_again(nodes, pair, price, revision):
    seller, _ = await pair.open(nodes)
    await pair.buy("first")
    seller.sell(evolve(service("paid", price), revision=revision), service("other", PRICE))
    order = await pair.buy()
    assert (order.is_completed, order.charged, order.brief.revision) == (True, price or 0, revision)
    assert pair.balances() == (175 - order.charged,) * 2


@trading
async def test_a_service_that_is_gone_is_reported_as_such(nodes, pair):
    seller, _ = await pair.open(nodes)
    await pair.buy("first")
    seller.sell(service("other", PRICE))
    assert (await pair.buy()).refusal.reason == "no_such_service"


@trading
async def test_a_buyer_that_may_buy_nothing_cannot_top_up(nodes, pair):
    await pair.open(nodes, evolve(paid(), audience=Audience(allow=frozenset({1}))))
    assert (await pair.buy()).phase is OrderPhase.REFUSED and pair.transfers() == [[], []]


@trading
async def test_a_seller_that_keeps_a_top_up_gets_no_second_one(nodes, pair, monkeypatch):
    def keep(admission, now):
        return selling._finish(admission, State("failed", error="kept"), now)

    monkeypatch.setattr(selling, "_credit", keep)
    monkeypatch.setattr(AdmissionControl, "early_claim", lambda *_: ())
    seller, buyer = await pair.open(nodes)
    for task_id in "abc":
        assert (await pair.buy(task_id)).is_completed
        await nodes.skip(3600)
    assert pair.transfers()[0] == [200, PRICE, PRICE, PRICE]
    (entry,) = buyer.entries()
    assert entry.reason == "transfer_not_received"
    await buyer.node.requester.resolve((seller.node_id, entry.task_id), "closed", "written off")
    assert (
        pair.account(buyer).figures.in_transit == 0 and buyer.order(seller, entry.task_id).charged
    )


@trading
async def test_a_withdrawal_is_owed_whatever_the_seller_reports(nodes, pair):
    seller, buyer = await pair.open(nodes)
    await pair.buy()
    changes, on_change = [], buyer.node.requester._on_order_change
    buyer.node.requester._on_order_change = lambda *pair: (
        changes.append(pair[1]) or on_change(*pair)
    )
    await pair.withdraw()
    await until(lambda: pair.account(buyer).is_empty)
    await trio.sleep(1)
    order = next(each for each in changes if each.is_withdrawal and each.phase is OrderPhase.PAYING)
    for event in (events.Observed(State("completed", result_ref="")), events.Refunded("note", "0")):
        order = lifecycle.step(order, event, seller.now_ns())
        assert order.refund_due == "175" and order.queue_from is not None

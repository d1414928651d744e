"""From submit to the end of an order, through refusals and crashes of either side."""

from functools import partial

import pytest
import trio

from tallynode.journal.orders import OrderPhase
from tallynode.node.requester.events import Resolve
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Ack, State
from tallynode.wire.rpc.frames import Response
from tests.support.trading import (
    KEPT,
    NO,
    PRICE,
    SILENCE,
    TTL,
    PlainProvider,
    brief,
    denial,
    interrupted,
    paid,
    reply,
    together,
    trading,
    until,
)

DONE = State("completed", result_ref="hi")


def finished(buyer, seller, task_id="t"):
    return buyer.order(seller, task_id).phase is OrderPhase.FINISHED


@pytest.mark.behaviour(94, 95)
@pytest.mark.parametrize(
    "answer",
    [
        SILENCE,
        denial("journal_unavailable"),
        denial("not_settled"),
        reply(Ack.refused(reasons.AT_CAPACITY)),
        Response(0x8006, b"no schematic"),
    ],
    ids=["lost", "journal", "not settled", "capacity", "bare"],
)
@trading
async def test_a_retryable_refusal_is_retried_with_the_same_proof(nodes, answer):
    provider, buyer = await nodes.scripted()
    provider.script["submit"] = answer
    await buyer.pay_for(provider)
    order = await buyer.step("submit", provider)
    assert (order.phase, order.refusal.retryable) == (OrderPhase.PAID, True)

    with trio.move_on_after(40):
        await buyer.buy(provider, "paid", "hi")
    assert 2 < len(provider.requests["submit"]) < 60
    provider.script.clear()
    await until(partial(finished, buyer, provider))
    assert [len(provider.requests[step]) for step in ("quote", "pay")] == [1, 1]
    assert provider.distinct("submit") == 1


@pytest.mark.behaviour(95, 96, 98)
@pytest.mark.parametrize(
    "reason",
    [
        "no_reservation",
        "retired",
        "admission_revoked",
        "input_binding_mismatch",
        "binding_rejected",
        "binding_required",
        "missing_quote",
        "unknown_quote",
        "rejected",
    ],
)
@trading
async def test_a_permanent_refusal_is_queued_with_its_evidence(nodes, reason):
    provider, buyer = await nodes.scripted()
    in_body = reason == "rejected"
    provider.script["submit"] = reply(Ack.refused("not allowed")) if in_body else denial(reason)
    order = await buyer.buy(provider, "paid", "hi")
    assert (order.phase, buyer.spent()) == (OrderPhase.UNEXECUTABLE, PRICE)
    await buyer.restart()
    await nodes.skip(100 * KEPT)
    assert [len(provider.requests[step]) for step in ("quote", "pay", "submit")] == [1, 1, 1]

    (entry,) = buyer.entries()
    assert (entry.reason, entry.refusal.reason) == ("unexecutable", reason)
    assert (entry.quote_id, entry.billing_event) == (order.quoted.quote_id, order.billing_event)
    assert (entry.refusal.recovery is None) == in_body

    provider.script.clear()  # The operator may still try again, with the same proof.
    assert (await buyer.step("submit", provider)).accepted
    assert (provider.distinct("submit"), buyer.queue()) == (1, [])


@pytest.mark.behaviour(97)
@trading
async def test_a_revoked_task_is_queued_on_both_sides_until_its_refund_settles_both(nodes):
    seller, buyer = await nodes.pair(paid(preflight=("ask",)))
    await buyer.pay_for(seller)
    seller.launcher.answer, seller.settler.delay = NO, 5
    await buyer.step("submit", seller)
    assert (seller.queue(), buyer.queue()) == (["refund_owed"], ["unexecutable"])
    await trio.sleep(8)
    assert (seller.queue(), buyer.queue(), buyer.spent()) == ([], [], 0)


@pytest.mark.behaviour(87, 94)
@pytest.mark.parametrize("victim", ["buyer", "seller"])
@trading
async def test_buy_resumes_after_a_crash_at_any_write(nodes, victim):
    seller, buyer = await nodes.pair()
    host = buyer if victim == "buyer" else seller
    crashed_in = set()
    # The buyer writes `paying`, `submitted` and `finished`; the seller's fourth write is its claim.
    writes, prompt = (3, "sleep:0.2") if host is buyer else (4, "hi")
    for commits in range(1, writes + 1):
        task_id = str(commits)
        journal = host.node.journal
        target = journal.commits + commits
        async with trio.open_nursery() as nursery:
            nursery.start_soon(buyer.buy, seller, "paid", prompt, task_id)
            while journal.commits < target:  # noqa: ASYNC110 - on the mock clock.
                await trio.sleep(0.0001)
            nursery.cancel_scope.cancel()
        crashed_in.add(
            buyer.order(seller, task_id) if host is buyer else seller.task(buyer, task_id)
        )
        await host.restart()
        await until(
            lambda task_id=task_id: (
                (order := buyer.order(seller, task_id))
                and order.phase in (OrderPhase.FINISHED, OrderPhase.INTERRUPTED)
            )
        )
        assert seller.runs()[task_id] <= 1
        assert len(set(seller.settler.charges)) * PRICE == buyer.spent() == commits * PRICE
    assert len({order.phase for order in crashed_in}) == writes
    # Only the seller's crash after its claim loses an outcome.
    expected = (["outcome_unknown"], ["interrupted"]) if host is seller else ([], [])
    assert (seller.queue(), buyer.queue()) == expected


@trading
async def test_orders_made_step_by_step_are_left_alone(nodes):
    seller, buyer = await nodes.pair()
    await buyer.prepare(seller, task_id="quoted")
    await buyer.prepare(seller, "free", task_id="free")
    await buyer.pay_for(seller)
    await buyer.restart()
    await trio.sleep(30)
    assert (seller.runs(), len(seller.settler.charges), buyer.queue()) == ({}, 1, [])
    await nodes.skip(TTL)
    assert buyer.queue() == ["paid_not_submitted"]

    for task_id, name in (("t", "paid"), ("quoted", "paid"), ("free", "free")):
        assert (await buyer.buy(seller, name, "hi", task_id)).state == DONE
    assert (len(seller.settler.charges), buyer.queue()) == (2, [])


@trading
async def test_an_order_keeps_its_receipt_and_is_followed_to_its_end(nodes):
    seller, buyer = await nodes.pair()
    await buyer.pay_for(seller, "sleep:5")
    await buyer.step("submit", seller)
    await buyer.restart()
    await until(partial(finished, buyer, seller))
    order = buyer.order(seller)
    assert order.billing_event == seller.task(buyer).payment.billing_event
    assert await buyer.buy(seller, "paid", "sleep:5") == order


@trading
async def test_many_buys_of_one_id_are_one_purchase(nodes):
    seller, buyer = await nodes.pair()
    results = await together(*[partial(buyer.buy, seller, "paid", "hi")] * 8)
    assert {order.state for order in results} == {DONE}
    assert (seller.runs(), len(seller.settler.charges), buyer.spent()) == ({"t": 1}, 1, PRICE)


@trading
async def test_an_interrupted_order_is_queued_until_the_provider_says_how_it_ended(nodes):
    seller, buyer = await nodes.pair()
    await buyer.buy(seller, "free", "lost", "free")
    assert (await buyer.buy(seller, "paid", "lost")).state == interrupted("outcome_unknown")
    assert buyer.queue() == ["interrupted"]
    await seller.node.provider.operator.resolve(seller.key(buyer), DONE)
    await until(lambda: not buyer.queue())
    assert buyer.order(seller).state == DONE


@pytest.mark.behaviour(30)
@pytest.mark.parametrize(
    ("answer", "reason"),
    [(reply(None), "forgotten"), (Response(0x8008, b"10616 bytes, over 7084"), "reply_too_large")],
)
@trading
async def test_a_paid_task_whose_end_cannot_be_read_is_queued(nodes, answer, reason):
    provider, buyer = await nodes.scripted()
    provider.script["status"] = answer
    order = await buyer.buy(provider, "paid", "hi")
    assert (order.refusal.reason, buyer.queue()) == (reason, ["interrupted"])


@trading
async def test_a_provider_that_falls_silent_is_queued_until_it_answers(nodes):
    provider, buyer = await nodes.scripted()
    provider.script["status"] = SILENCE
    assert (await buyer.buy(provider, "paid", "hi")).phase is OrderPhase.SUBMITTED
    await nodes.skip(300)
    assert buyer.queue() == ["provider_silent"]
    provider.script.clear()
    await until(partial(finished, buyer, provider))
    assert buyer.queue() == []


@trading
async def test_cancel_withdraws_an_unpaid_order_and_stops_a_running_one(nodes):
    seller, buyer = await nodes.pair()
    for name in ("free", "paid"):
        await buyer.prepare(seller, name, task_id=name)
        order, stopped = await buyer.step("cancel", seller, task_id=name)
        assert (order.state, stopped, seller.tasks()) == (State("cancelled"), True, [])
        assert await buyer.buy(seller, name, "hi", name) == order
    await buyer.buy(seller, "paid", "sleep:99", wait=False)
    assert (await buyer.step("cancel", seller))[1] is True
    await until(partial(finished, buyer, seller))
    assert (buyer.order(seller).state, buyer.spent()) == (State("cancelled"), PRICE)


@trading
async def test_a_provider_with_no_journal_is_never_asked_again_once_it_may_have_forgotten(nodes):
    provider, buyer = await nodes.scripted(PlainProvider)
    provider.script = {"submit": SILENCE, "status": reply(None)}
    order = await buyer.buy(provider, "any", "hi")
    assert order.state == interrupted("outcome_unknown")
    sent = len(provider.requests["submit"])
    await buyer.restart()
    assert await buyer.buy(provider, "any", "hi") == order
    assert len(provider.requests["submit"]) == sent


@trading
async def test_a_task_that_is_still_being_decided_is_polled_at_a_gentle_pace(nodes):
    provider, buyer = await nodes.scripted(PlainProvider)
    provider.script["submit"], provider.state = SILENCE, State("requested")
    with trio.move_on_after(2):
        await buyer.buy(provider, "any", "hi")
    await buyer.restart()
    await trio.sleep(3)
    assert 1 < len(provider.requests["status"]) < 30


@pytest.mark.behaviour(92, 100)
@trading
async def test_an_order_is_named_by_its_provider_and_its_exact_task_id(nodes):
    one, two = await nodes.seller(), await nodes.seller()
    buyer = await nodes.buyer(one, two)
    lookalike = "t#superseded/1-0"
    for seller, task_id in ((one, "t"), (two, "t"), (one, lookalike)):
        await buyer.buy(seller, "paid", "lost", task_id)
    await buyer.step("resolve", one, Resolve("closed", "written off"))
    assert {(entry.peer, entry.task_id) for entry in buyer.entries()} == {
        (str(two.node_id), "t"),
        (str(one.node_id), lookalike),
    }


@pytest.mark.behaviour(101)
@trading
async def test_a_journal_with_orders_refuses_another_identity(nodes):
    seller, buyer = await nodes.pair()
    await buyer.prepare(seller)
    await buyer.crash()
    buyer.configure(identity=seller.identity)
    with pytest.RaisesGroup(pytest.RaisesExc(match="not the key"), flatten_subgroups=True):
        await buyer.start()


@trading
async def test_after_a_restore_nothing_is_paid_or_submitted_until_it_is_resolved(nodes):
    seller, client = await nodes.raw_pair(paid(max_in_flight=1, reservation_ttl_secs=70))
    buyer = await nodes.buyer(seller)
    await buyer.pay_for(seller)
    await nodes.skip(70)
    await client.run(brief(prompt="sleep:2"))
    with trio.move_on_after(1):
        await buyer.buy(seller, "paid", "hi")
    await nodes.restore(buyer)
    await trio.sleep(15)
    for step in ("purchase", "submit", "cancel"):
        with pytest.raises(Refused, match="backup"):
            await buyer.step(step, seller)
    assert (buyer.queue(), seller.task(buyer).launched) == (["restored"], False)

    await buyer.step("resolve", seller, Resolve("paid"))
    await until(partial(finished, buyer, seller))
    assert buyer.spent() == PRICE

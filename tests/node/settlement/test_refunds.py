"""Money goes back once, and the buyer's books follow by themselves."""

from contextlib import suppress
from functools import partial

import pytest
import trio
from msgspec.structs import replace

from tallynode.journal.orders import OrderPhase
from tallynode.node.mesh.link import link
from tallynode.node.settlement.settler import Declined, Undecided
from tallynode.node.support.errors import Refused
from tallynode.wire.payments import refund
from tallynode.wire.payments.billing import read_billing
from tests.support.trading import (
    ACCEPTED,
    KEPT,
    PRICE,
    RETENTION,
    after,
    brief,
    interrupted,
    paid,
    together,
    trading,
    until,
)


async def settled_both_ways(seller, buyer):
    await until(lambda: buyer.order(seller).phase is OrderPhase.REFUNDED)
    await trio.sleep(0.1)
    order, payment = buyer.order(seller), seller.task(buyer).payment
    assert seller.settler.refunds == seller.settler.charges == [(order.quoted.quote_id, PRICE)]
    assert (payment.state, payment.note_delivered) == ("refunded", True)
    note = refund.read_note(order.refund_note)
    assert note.billing_event_id == read_billing(order.billing_event).billing_event_id
    assert (seller.queue(), buyer.queue(), buyer.spent()) == ([], [], 0)


@pytest.mark.parametrize(
    ("prompt", "on_failure", "refunded"),
    [
        ("not_started", False, True),
        ("fail", True, True),
        ("fail", False, False),
        ("hi", True, False),
        ("lost", True, False),
    ],
)
@trading
async def test_which_endings_are_refunded(nodes, prompt, on_failure, refunded):
    seller, buyer = await nodes.pair(paid(refund_on_failure=on_failure))
    await buyer.buy(seller, "paid", prompt)
    if refunded:
        await settled_both_ways(seller, buyer)
        assert buyer.order(seller).state.state == "failed"
    else:
        await trio.sleep(3)
        assert (seller.settler.refunds, buyer.spent()) == ([], PRICE)


@pytest.mark.parametrize("restart", [False, True])
@trading
async def test_work_that_is_never_submitted_is_refunded_in_the_end(nodes, restart):
    seller, buyer = await nodes.pair()
    await buyer.pay_for(seller)
    if restart:
        await seller.restart()
    await nodes.skip(KEPT - 10)
    assert seller.settler.refunds == []
    await nodes.skip(10)
    await settled_both_ways(seller, buyer)
    await buyer.step("submit", seller)
    assert seller.runs() == {}


@pytest.mark.parametrize(("prompt", "wait"), [("hi", 0), ("lost", 0), ("hi", RETENTION)])
@trading
async def test_the_operator_refunds_once(nodes, prompt, wait):
    seller, buyer = await nodes.pair()
    await buyer.buy(seller, "paid", prompt)
    await nodes.skip(wait)

    async def attempt():
        with suppress(Refused):
            return await seller.node.provider.operator.refund(seller.key(buyer))

    assert (await together(attempt, attempt, attempt)).count(None) == 2
    await settled_both_ways(seller, buyer)
    await seller.restart()
    with pytest.raises(Refused, match="already refunded"):
        await seller.node.provider.operator.refund(seller.key(buyer))


@trading
async def test_what_cannot_be_refunded(nodes):
    seller, client = await nodes.raw_pair()
    await client.run(brief(prompt="sleep:9", task_id="running"))
    await client.run(brief("free", task_id="free"))
    await client.prepare(brief(task_id="unpaid"))
    for task_id, why in (
        ("running", "running"),
        ("free", "nothing was"),
        ("unpaid", "nothing was"),
    ):
        with pytest.raises(Refused, match=why):
            await seller.node.provider.operator.refund(seller.key(client, task_id))


@trading
async def test_launch_and_refund_exclude_each_other(nodes):
    seller, client = await nodes.raw_pair()
    outcomes = set()
    for n, lag in enumerate((0, 0.0009, 0.001, 0.0011, 0.01)):
        work = brief(prompt="sleep:9", task_id=str(n))
        proof = await client.purchase(work)

        async def give_back(key=seller.key(client, work.task_id)):  # noqa: B008
            with suppress(Refused):
                await seller.node.provider.operator.refund(key)

        await together(partial(client.submit, work, proof), partial(after, lag, give_back))
        await trio.sleep(0.01)
        refunds = seller.settler.refunds.count((proof.quote_id, PRICE))
        outcomes.add((seller.runs()[work.task_id], refunds))
    assert outcomes == {(1, 0), (0, 1)}


@pytest.mark.parametrize("fault", [Undecided("no answer"), Declined("empty wallet")], ids=repr)
@trading
async def test_an_unconfirmed_refund_bars_the_launch_and_stays_queued(nodes, fault):
    seller, client = await nodes.raw_pair()
    proof = await client.purchase(brief())
    seller.settler.fault = fault
    owed = await seller.node.provider.operator.refund(seller.key(client))
    assert owed.payment.state == "refund_owed"
    await seller.restart()
    await nodes.skip(2 * KEPT)
    assert await client.submit(brief(), proof) != ACCEPTED
    assert (await client.state(), seller.queue()) == (
        interrupted("admission_revoked"),
        ["refund_owed"],
    )

    seller.settler.fault = None
    await until(lambda: not seller.queue())
    assert (seller.settler.refunds, seller.runs()) == ([(proof.quote_id, PRICE)], {})


@trading
async def test_a_refund_that_was_sent_and_not_recorded_is_the_same_refund_after_a_crash(nodes):
    seller, buyer = await nodes.pair()
    await buyer.pay_for(seller)
    seller.settler.delay = 1
    with trio.move_on_after(0.5):
        await seller.node.provider.operator.refund(seller.key(buyer))
    seller.disk = "full"
    await trio.sleep(5)
    await seller.crash()
    seller.disk = "sound"
    await seller.start()
    await until(lambda: buyer.order(seller).phase is OrderPhase.REFUNDED)
    await seller.restart()
    await trio.sleep(5)
    # The settler is asked once more about the same quote, which is how it knows not to send again.
    assert seller.settler.refunds == seller.settler.charges * 2
    assert sum("refunded" in event for _, event in seller.task(buyer).history) == 1


@pytest.mark.parametrize("obstacle", ["down", "full disk"])
@trading
async def test_the_note_waits_until_its_buyer_has_it_on_disk(nodes, obstacle):
    seller, buyer = await nodes.pair()
    await buyer.pay_for(seller)
    if obstacle == "down":
        await buyer.crash()
    buyer.disk = "full"
    await seller.node.provider.operator.refund(seller.key(buyer))
    await trio.sleep(5)
    await seller.restart()
    assert not seller.task(buyer).payment.note_delivered
    buyer.disk = "sound"
    if obstacle == "down":
        await buyer.start()
    await settled_both_ways(seller, buyer)


@trading
async def test_the_note_reaches_a_buyer_that_has_dropped_its_idle_link(nodes, monkeypatch):
    monkeypatch.setattr(link, "KEPT_NEIGHBOURS", 0)
    monkeypatch.setattr(link, "IDLE_SECS", 20)
    hub = await nodes.seller()
    seller, buyer = await nodes.seller(dials=[hub]), await nodes.buyer(hub)
    await until(lambda: buyer.node.mesh.knows(seller.node_id))
    await buyer.pay_for(seller)
    await trio.sleep(90)
    assert not seller.node.mesh.announces(buyer.node_id, refund.SERVICE)
    await seller.node.provider.operator.refund(seller.key(buyer))
    await until(lambda: buyer.order(seller).phase == "refunded")


@trading
async def test_only_the_payees_note_for_the_whole_payment_settles_an_order(nodes):
    provider, buyer = await nodes.scripted()
    stranger = await nodes.client(buyer)
    order = await buyer.pay_for(provider)
    note = refund.RefundNote(
        object="tally.refund.note@1",
        payee=provider.identity.entity_id.hex(),
        payer=buyer.identity.entity_id.hex(),
        quote_id=order.quoted.quote_id,
        billing_event_id=None,
        network="mock:net",
        asset="musd",
        amount=str(PRICE),
        transaction="mock:2",
        refunded_at_ns=1,
    )

    async def deliver(sender, signer, **changes):
        text = refund.write_note(replace(note, **changes), signer.identity)
        body = refund.write_delivery(refund.NoteDelivery("t", text))
        await sender.mesh.call(buyer.node_id, refund.SERVICE, body)
        return buyer.order(provider).phase, buyer.spent()

    other_key = stranger.identity.entity_id.hex()
    assert await deliver(provider, stranger) == (OrderPhase.PAID, PRICE)
    assert await deliver(provider, stranger, payee=other_key) == (OrderPhase.PAID, PRICE)
    assert await deliver(stranger, provider) == (OrderPhase.PAID, PRICE)
    for change in ({"amount": "24"}, {"quote_id": "x"}, {"asset": "x"}, {"payer": other_key}):
        assert await deliver(provider, provider, **change) == (OrderPhase.PAID, PRICE)
    assert (await stranger.call(refund.SERVICE, b"\xc1")).status == 0x8000

    await buyer.pay_for(provider, task_id="other")
    for _ in range(2):
        assert await deliver(provider, provider) == (OrderPhase.REFUNDED, PRICE)

"""One payment for one reservation."""

from functools import partial

import pytest
import trio

from tallynode.journal.admissions import Phase
from tallynode.node.settlement.settler import Declined, Undecided
from tallynode.wire.json_codec import encode
from tallynode.wire.payments import mock, pay
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.pay import InProgress, PaymentRejected, Served
from tallynode.wire.payments.quote import read_quote
from tallynode.wire.payments.x402 import read_requirements
from tests.support.quotes import write_quote
from tests.support.trading import (
    ACCEPTED,
    KEPT,
    PRICE,
    TTL,
    after,
    brief,
    paid,
    template,
    together,
    trading,
    until,
)


async def quoted(nodes, *services):
    seller, client = await nodes.raw_pair(*services)
    return seller, client, await client.quote(await client.prepare(brief()))


def reissued(signed, signer, **changes):
    issued = read_quote(signed)
    names = ("caller", "capability", "input_hash", "requirements", "issued_at_ns", "expires_at_ns")
    fields = {name: getattr(issued, name) for name in names}
    return write_quote(signer, registry=issued.asset_registry, **fields | changes)


@pytest.mark.behaviour(51, 83, 84)
@trading
async def test_a_repeated_pay_gets_the_same_receipt_for_ever(nodes):
    seller, client, signed = await quoted(nodes)
    served, *repeats = await together(*[partial(client.pay, signed)] * 5)
    bill = read_billing(served.billing_event)
    assert (bill.quote_id, bill.amount) == (read_quote(signed).quote_id, str(PRICE))
    assert bill.transaction == served.transaction == mock.transaction(client.payload(signed))

    await client.submit(brief(), client.proof(signed))
    await client.state()
    await seller.restart()
    await nodes.skip(KEPT)
    assert seller.task(client).phase is Phase.RETIRED
    assert [*repeats, await client.pay(signed)] == [served] * 5
    assert len(seller.settler.charges) == 1


@pytest.mark.behaviour(72)
@trading
async def test_of_competing_pays_one_is_taken(nodes):
    seller, client = await nodes.raw_pair()
    reservation = await client.prepare(brief())
    quotes = [await client.quote(reservation) for _ in range(4)]
    seller.settler.delay = 0.5
    verdicts = await together(*(partial(client.pay, candidate) for candidate in quotes))
    losers = [
        candidate
        for candidate, verdict in zip(quotes, verdicts, strict=True)
        if verdict == InProgress()
    ]
    assert len(losers) == 3
    assert all([isinstance(await client.pay(loser), PaymentRejected) for loser in losers])
    assert len(seller.settler.charges) == 1


@pytest.mark.behaviour(71)
@pytest.mark.parametrize("how", ["cancelled", "replaced", "swept"])
@trading
async def test_a_pay_for_a_released_reservation_moves_nothing(nodes, how):
    seller, client, signed = await quoted(nodes, paid(reservation_retention_secs=5))
    await (nodes.skip(5) if how == "swept" else client.cancel())
    if how == "replaced":
        await client.prepare(brief())
    # No quote outlives the retention of its reservation.
    assert ("expired" if how == "swept" else "released") in (await client.pay(signed)).reason
    assert seller.settler.charges == []


@trading
async def test_a_pay_that_races_a_cancel_is_either_kept_or_refused(nodes):
    seller, client = await nodes.raw_pair()
    outcomes = set()
    for n, lag in enumerate((-0.01, -0.0001, 0, 0.0001, 0.0003, 0.01)):
        signed = await client.quote(await client.prepare(brief(task_id=str(n))))
        verdict, released = await together(
            partial(after, 0.01, client.pay, signed),
            partial(after, 0.01 + lag, client.cancel, str(n)),
        )
        outcomes.add((type(verdict), released))
    assert outcomes == {(Served, False), (PaymentRejected, True)}
    assert len(seller.settler.charges) == len(seller.tasks())


@trading
async def test_pays_that_are_rejected_before_settling(nodes):
    seller, client, signed = await quoted(nodes)
    first = await client.quote(await client.prepare(brief(task_id="first")))
    await client.pay(first)
    cheaper = mock.payload(read_requirements(template(1)), "id", b"")

    assert await client.pay(signed, cheaper) == PaymentRejected(pay.OTHER_REQUIREMENTS)
    assert await client.pay(signed, client.payload(first)) == PaymentRejected(pay.PAYLOAD_CONSUMED)
    assert await client.pay(first, client.payload(signed)) == PaymentRejected(pay.OTHER_PAYMENT)
    assert "another provider" in (await client.pay(reissued(signed, client.identity))).reason
    # Net, under the same key, would have signed this.
    underpriced = reissued(signed, seller.identity, requirements=template(1))
    assert "not for the price" in (await client.pay(underpriced)).reason
    await nodes.skip(TTL)
    assert await client.pay(signed) == PaymentRejected(pay.QUOTE_EXPIRED)
    assert len(seller.settler.charges) == 1


@trading
async def test_a_pay_that_cannot_be_read_is_an_rpc_error(nodes):
    _, client, signed = await quoted(nodes)
    altered = signed.replace(b'"expires_at_ns":1', b'"expires_at_ns":2')
    for body, status in (
        (b"[]", 0x8000),
        (encode(pay.PayCall(altered, client.payload(signed))), 0x8001),
        (encode(pay.PayCall(signed, b"[" * 2000)), 0x8001),
    ):
        assert (await client.call(pay.SERVICE, body)).status == status


@trading
async def test_a_declined_payment_leaves_the_reservation_open(nodes):
    seller, client, signed = await quoted(nodes)
    seller.settler.fault = Declined("insufficient_funds")
    assert await client.pay(signed) == PaymentRejected("insufficient_funds")
    assert (await client.submit(brief(), client.proof(signed))).reason == "unknown_quote"
    seller.settler.fault = None
    await client.run(brief())


@pytest.mark.behaviour(85)
@trading
async def test_a_payment_without_a_verdict_is_queued_and_pursued_across_a_restart(nodes):
    seller, client, signed = await quoted(nodes)
    seller.settler.fault = Undecided()
    assert (await client.pay(signed), seller.queue()) == (InProgress(), [])
    await nodes.skip(KEPT)
    await seller.restart()
    assert seller.queue() == ["settling"]

    seller.settler.fault = None
    await until(lambda: seller.task(client).phase is Phase.PAID)
    await trio.sleep(2)
    assert isinstance(await client.pay(signed), Served)
    assert await client.submit(brief(), client.proof(signed)) == ACCEPTED
    assert (len(seller.settler.charges), seller.settler.refunds) == (1, [])


@pytest.mark.parametrize("disk", ["full", "lying"])
@trading
async def test_a_journal_fault_is_in_progress_and_charges_once(nodes, disk):
    seller, client, signed = await quoted(nodes)
    seller.disk = disk
    assert await client.pay(signed) == InProgress()
    if disk == "full":
        assert seller.settler.charges == []
    seller.disk = "sound"
    assert isinstance(await client.pay(signed), Served)
    assert len(seller.settler.charges) == 1

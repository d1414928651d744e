"""Nothing runs unpaid: which proofs are accepted, and what the others are told."""

from functools import partial

import pytest
import trio

from tallynode.journal.admissions import Phase
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire.a2a import reasons, schematic
from tallynode.wire.a2a.documents import Ack, Reconciliation
from tallynode.wire.payments.proof import QUOTE_HEADER, SIGNATURE_HEADER, Proof
from tests.support.memory import service
from tests.support.trading import (
    ACCEPTED,
    NO,
    RETENTION,
    YES,
    after,
    brief,
    interrupted,
    paid,
    together,
    trading,
)

TOOL = "net.a2a.task/paid"


@pytest.mark.behaviour(43, 44, 51)
@trading
async def test_one_payment_buys_one_run(nodes):
    seller, client = await nodes.raw_pair()
    proof = await client.purchase(brief())
    assert (await client.status(), seller.runs()) == (None, {})
    assert await together(*[partial(client.submit, brief(), proof)] * 8) == [ACCEPTED] * 8
    await seller.restart()
    assert [await client.submit(brief(), proof), await client.submit(brief())] == [ACCEPTED] * 2
    assert (seller.runs(), seller.settler.charges) == ({"t": 1}, [(proof.quote_id, 25)])


@pytest.mark.behaviour(46, 47, 48)
@trading
async def test_an_unpaid_submit_is_refused_and_changes_nothing(nodes):
    seller, client = await nodes.raw_pair()
    assert await client.submit(brief()) == schematic.refusal("no_reservation", TOOL)
    signed = await client.quote(await client.prepare(brief()))
    proof, before = client.proof(signed), seller.task(client)
    quote_id, signature = proof.headers()
    for headers, reason, echoed in (
        ((), "missing_quote", None),
        ((signature,), "missing_quote", None),
        (((QUOTE_HEADER, b"\xff"), signature), "missing_quote", None),
        ((quote_id,), "binding_required", proof.quote_id),
        ((quote_id, signature), "unknown_quote", proof.quote_id),
        (((QUOTE_HEADER, b"\1" * 4096), signature), "unknown_quote", "\1" * 128),
    ):
        refusal = await client.submit(brief(), headers=headers)
        assert refusal == schematic.refusal(reason, TOOL, echoed)
    assert (seller.task(client), seller.runs()) == (before, {})

    await client.pay(signed)
    assert await client.submit(brief(), proof) == ACCEPTED


@pytest.mark.behaviour(48, 54)
@trading
async def test_a_paid_reservation_still_needs_its_own_signed_proof(nodes):
    seller, client = await nodes.raw_pair()
    stranger = await nodes.client(seller)
    reservation = await client.prepare(brief())
    unpaid = client.proof(await client.quote(reservation))
    proof = await client.purchase(brief())
    before = seller.task(client)
    for wrong, reason in (
        (Proof(None, None), "missing_quote"),
        (unpaid, "binding_rejected"),
        (Proof(proof.quote_id, b""), "binding_malformed"),
        (Proof(proof.quote_id, bytes(64)), "binding_rejected"),
        (Proof.sign(stranger.identity, proof.quote_id, TOOL), "binding_rejected"),
        (Proof.sign(client.identity, proof.quote_id, reservation.capability), "binding_rejected"),
    ):
        assert (await client.submit(brief(), wrong)).reason == reason
    assert (seller.task(client), seller.runs()) == (before, {})

    second = (SIGNATURE_HEADER, bytes(64))  # The first of a repeated header counts.
    assert await client.submit(brief(), headers=(*proof.headers(), second)) == ACCEPTED
    assert len(seller.settler.charges) == 1


@pytest.mark.behaviour(49)
@trading
async def test_other_work_is_refused_before_its_proof_is_looked_at(nodes):
    seller, client = await nodes.raw_pair()
    proof = await client.purchase(brief())
    for work in (brief(prompt="other"), brief(tags=("x",)), brief(revision="r0"), brief("free")):
        assert await client.submit(work, proof) == Ack.refused(reasons.id_reused("t"))
    stale = await client.submit(brief(task_id="new", revision="r0"), proof)
    assert (stale, seller.runs()) == (Ack.refused(reasons.stale_revision("r0", "r1")), {})


@pytest.mark.behaviour(50, 52, 54)
@pytest.mark.parametrize("spent", [False, True])
@trading
async def test_a_proof_opens_no_other_reservation(nodes, spent):
    seller, client = await nodes.raw_pair(paid(), service("cheap", 1))
    thief = await nodes.client(seller)
    proof = await client.purchase(brief())
    if spent:
        await client.submit(brief(), proof)
        await nodes.skip(RETENTION + 1)
    assert (await thief.submit(brief(), proof)).reason == "no_reservation"
    await thief.prepare(brief())
    await client.prepare(brief(task_id="unpaid"))
    await client.purchase(brief(task_id="paid"))
    for who, task_id in ((thief, "t"), (client, "unpaid"), (client, "paid")):
        refusal = await who.submit(brief(task_id=task_id), proof)
        assert refusal == schematic.refusal("input_binding_mismatch", TOOL, proof.quote_id)

    cheap = await client.purchase(brief("cheap", task_id="cheap"))
    resigned = Proof.sign(client.identity, cheap.quote_id, TOOL)
    assert (await client.submit(brief(task_id="unpaid"), cheap)).reason == "binding_rejected"
    assert (await client.submit(brief(task_id="unpaid"), resigned)).reason == "wrong_tool_binding"
    assert seller.runs() == ({"t": 1} if spent else {})


@trading
async def test_a_payment_that_is_still_settling_starts_nothing(nodes):
    seller, client = await nodes.raw_pair()
    signed = await client.quote(await client.prepare(brief()))
    seller.settler.delay = 0.5
    submit = partial(client.submit, brief(), client.proof(signed))
    _, refusal = await together(partial(client.pay, signed), partial(after, 0.2, submit))
    assert (refusal.reason, refusal.retryable, seller.runs()) == ("not_settled", True, {})
    assert await submit() == ACCEPTED


@pytest.mark.behaviour(45, 55, 68)
@trading
async def test_a_preflight_that_refuses_paid_work_revokes_and_refunds_it(nodes):
    seller, client = await nodes.raw_pair(paid(preflight=("ask",)))
    proof = await client.purchase(brief())
    seller.launcher.answer = NO
    assert await client.submit(brief()) == Ack.refused("not allowed")
    assert seller.task(client).phase is Phase.PAID

    revoked = schematic.refusal("admission_revoked", TOOL, proof.quote_id)
    assert await together(*[partial(client.submit, brief(), proof)] * 5) == [revoked] * 5
    assert await client.state() == interrupted("admission_revoked")
    seller.launcher.answer = YES
    await seller.restart()
    assert await client.submit(brief(), proof) == revoked
    assert await client.prepare(brief()) == Reconciliation("t")
    assert (seller.runs(), seller.settler.refunds) == ({}, [(proof.quote_id, 25)])
    assert seller.queue() == []


@pytest.mark.behaviour(55)
@trading
async def test_an_unverified_header_revokes_nothing(nodes):
    seller, client = await nodes.raw_pair(paid(preflight=("ask",)))
    await client.prepare(brief())
    seller.launcher.answer = NO
    assert await client.submit(brief()) == Ack.refused("not allowed")
    assert (await client.submit(brief(), Proof("0" * 64, bytes(64)))).reason == "unknown_quote"
    assert (seller.task(client).phase, seller.queue()) == (Phase.RESERVED, [])


@pytest.mark.behaviour(71, 72)
@trading
async def test_a_payment_pins_its_reservation_so_that_it_cannot_be_replaced(nodes):
    seller, client = await nodes.raw_pair(paid(reservation_retention_secs=5))
    reservation = await client.prepare(brief())
    signed = await client.quote(reservation)
    seller.settler.delay = 8

    async def try_to_replace():
        await trio.sleep(7)
        return await client.cancel(), await client.prepare(brief())

    _, attempts = await together(partial(client.pay, signed), try_to_replace)
    assert attempts == (False, reservation)
    assert await client.submit(brief(), client.proof(signed)) == ACCEPTED
    assert len(seller.settler.charges) == 1


@pytest.mark.behaviour(31)
@trading
async def test_a_proof_too_long_for_a_header_is_not_sent(nodes):
    _, client = await nodes.raw_pair()
    with pytest.raises(CallFailed, match="too large") as caught:
        await client.submit(brief(), Proof("q" * 4097, bytes(64)))
    assert caught.value.sent is False

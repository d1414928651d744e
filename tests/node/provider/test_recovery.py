"""Restarts, failed writes, and what the operator can do afterwards."""

import pytest
import trio

from tallynode.journal.admissions import Phase
from tallynode.node.settlement.settler import Undecided
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons, schematic
from tallynode.wire.a2a.documents import Ack, Busy, Reconciliation, Reservation, State
from tallynode.wire.payments.pay import InProgress
from tests.support.trading import (
    ACCEPTED,
    DEADLINE,
    KEPT,
    TTL,
    brief,
    free,
    interrupted,
    paid,
    trading,
    until,
)

DONE = State("completed", result_ref="hi")
FAILED = State("failed", error="lost in a fire")
OTHER = brief(task_id="other")


@pytest.mark.behaviour(39, 66)
@trading
async def test_paid_and_not_started_runs_once_on_the_same_proof(nodes):
    seller, client = await nodes.raw_pair(paid(max_in_flight=1))
    proof = await client.purchase(brief())
    await seller.crash()
    await trio.sleep(2)
    await seller.start()
    assert await client.state() == interrupted("paid_not_started")
    assert (await client.cancel(), seller.queue()) == (False, ["paid_not_started"])

    assert isinstance(await client.prepare(OTHER), Reservation)
    assert await client.submit(brief(), proof) == Ack.refused(reasons.AT_CAPACITY)
    await client.cancel("other")
    assert await client.submit(brief(), proof) == ACCEPTED
    assert (await client.state(), seller.runs(), seller.queue()) == (DONE, {"t": 1}, [])
    assert len(seller.settler.charges) == 1


@pytest.mark.behaviour(39, 67)
@pytest.mark.parametrize("make", [free, paid])
@trading
async def test_a_task_cut_short_never_runs_again_and_holds_no_slot(nodes, make):
    seller, client = await nodes.raw_pair(make(max_in_flight=1))
    work = brief(make.__name__, "sleep:9")
    proof = await client.run(work)
    assert seller.queue() == []
    await seller.restart()
    assert await client.submit(work, proof) == ACCEPTED
    await nodes.skip(DEADLINE - 60)
    assert await client.state() == interrupted("outcome_unknown")
    assert (seller.runs(), seller.settler.refunds) == ({"t": 1}, [])
    assert seller.queue() == ["outcome_unknown"]
    await client.run(brief(make.__name__, task_id="other"))

    await seller.node.provider.operator.resolve(seller.key(client), DONE)
    assert (await client.state(), seller.queue()) == (DONE, [])
    assert seller.task(client).history[-1][1] == "operator: resolved as completed: hi"


@trading
async def test_old_requesters_can_be_told_failed_in_place_of_interrupted(nodes):
    seller, client = await nodes.raw_pair(paid(interrupted_as_failed=True))
    await client.run(brief(prompt="lost"))
    assert await client.state() == State("failed", error="interrupted: outcome_unknown")
    assert seller.queue() == ["outcome_unknown"]
    seller.sell(paid())
    assert await client.state() == interrupted("outcome_unknown")


@trading
async def test_a_paid_reservation_outlives_its_slot(nodes):
    seller, client = await nodes.raw_pair(paid(max_in_flight=1))
    proof = await client.purchase(brief())
    await nodes.skip(TTL - 5)
    assert (await client.prepare(OTHER), seller.queue()) == (Busy(), [])
    await nodes.skip(5)
    assert seller.queue() == ["paid_not_submitted"]

    await client.run(brief(prompt="sleep:1", task_id="other"))
    assert await client.submit(brief(), proof) == Ack.refused(reasons.AT_CAPACITY)
    await nodes.skip(KEPT - 2 * TTL)
    await trio.sleep(0.1)
    assert await client.submit(brief(), proof) == ACCEPTED
    assert (await client.state(), seller.queue(), seller.settler.refunds) == (DONE, [], [])


@pytest.mark.behaviour(68)
@trading
async def test_resolve_bars_the_launch_and_never_refunds(nodes):
    seller, client = await nodes.raw_pair()
    proof = await client.purchase(brief())
    await seller.node.provider.operator.resolve(seller.key(client), FAILED)
    assert await client.state() == FAILED
    assert await client.prepare(brief()) == Reconciliation("t")
    for _ in range(2):  # Before its result is retired, and after.
        assert (await client.submit(brief(), proof)).reason == "admission_revoked"
        await nodes.skip(KEPT)
    assert (seller.runs(), seller.settler.refunds, seller.queue()) == ({}, [], [])


@pytest.mark.behaviour(10)
@trading
async def test_what_resolve_refuses(nodes):
    seller, client = await nodes.raw_pair()
    await client.prepare(brief(task_id="reserved"))
    for prompt in ("sleep:9", "hi", "lost"):
        await client.run(brief(prompt=prompt, task_id=prompt))
    await trio.sleep(0.1)
    before = seller.tasks()
    for task_id, outcome, code in (
        ("reserved", FAILED, "wrong_state"),
        ("sleep:9", FAILED, "wrong_state"),
        ("hi", FAILED, "wrong_state"),
        ("lost", State("failed", error="x" * 2000), "too_long"),
        ("none", FAILED, "no_such_task"),
    ):
        with pytest.raises(Refused) as caught:
            await seller.node.provider.operator.resolve(seller.key(client, task_id), outcome)
        assert caught.value.code == code
    assert seller.tasks() == before


@pytest.mark.behaviour(56)
@pytest.mark.parametrize("name", ["free", "paid"])
@trading
async def test_a_claim_that_cannot_be_written_starts_nothing(nodes, name):
    seller, client = await nodes.raw_pair()
    proof = await client.purchase(brief()) if name == "paid" else None
    seller.disk = "full"
    refusal = await client.submit(brief(name), proof)
    assert refusal == schematic.refusal("journal_unavailable", f"net.a2a.task/{name}")
    assert (await client.prepare(OTHER), await client.state(), seller.runs()) == (Busy(), None, {})
    seller.disk = "sound"
    assert await client.submit(brief(name), proof) == ACCEPTED
    assert (await client.state(), seller.runs()) == (DONE, {"t": 1})


@pytest.mark.behaviour(56)
@trading
async def test_a_claim_that_landed_although_its_write_failed_runs_once(nodes):
    seller, client = await nodes.raw_pair()
    proof = await client.purchase(brief())
    seller.disk = "lying"
    assert (await client.submit(brief(), proof)).reason == "journal_unavailable"
    assert await client.submit(brief(), proof) == ACCEPTED
    await trio.sleep(1)
    assert (await client.state(), seller.runs()) == (DONE, {"t": 1})


@pytest.mark.behaviour(65)
@trading
async def test_a_failed_final_write_frees_the_slot_and_lands_later(nodes):
    seller, client = await nodes.raw_pair(free(max_in_flight=1))
    await client.run(brief("free", "sleep:1"))
    seller.disk = "full"
    await trio.sleep(9)  # Into one of the longest pauses between attempts.
    assert await client.state() == State("running")
    seller.disk = "sound"

    await client.run(brief("free", "sleep:99", "next"))
    assert seller.task(client).phase is Phase.RUNNING
    assert not (await client.submit(brief("free", task_id="third"))).accepted
    await until(lambda: seller.task(client).phase is Phase.FINISHED)
    assert (await client.state()).result_ref == "sleep:1"
    assert not (await client.submit(brief("free", task_id="third"))).accepted


@trading
async def test_after_a_restore_nothing_launches_or_is_refunded_until_it_is_resolved(nodes):
    seller, client = await nodes.raw_pair()
    proof = await client.purchase(brief())
    signed = await client.quote(await client.prepare(OTHER))
    await nodes.restore(seller)
    assert (await client.submit(brief(), proof)).reason == "admission_revoked"
    assert await client.pay(signed) == InProgress()
    await nodes.skip(KEPT)
    with pytest.raises(Refused, match="backup"):
        await seller.node.provider.operator.refund(seller.key(client))
    assert (seller.queue(), seller.settler.refunds) == (["restored"] * 2, [])

    await seller.node.provider.operator.resolve(seller.key(client), FAILED)
    await seller.node.provider.operator.refund(seller.key(client))
    assert (seller.runs(), seller.settler.refunds) == ({}, seller.settler.charges)


@trading
async def test_money_that_moves_after_a_task_was_resolved_as_failed_is_accounted_for(nodes):
    seller, client = await nodes.raw_pair()
    seller.settler.fault = Undecided()
    assert await client.pay(await client.quote(await client.prepare(brief()))) == InProgress()
    await nodes.restore(seller)
    seller.settler.fault = None
    await seller.node.provider.operator.resolve(seller.key(client), FAILED)
    await trio.sleep(1)
    assert seller.settler.refunds == seller.settler.charges or seller.queue()

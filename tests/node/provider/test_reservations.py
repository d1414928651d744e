"""Prepare, and who gets a slot."""

from functools import partial

import pytest
import trio

from tallynode.journal.admissions import Phase
from tallynode.node.executors.launcher import NoAnswer
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Ack, Busy, Rejected, Reservation
from tests.support.trading import (
    ACCEPTED,
    KEPT,
    NO,
    TTL,
    YES,
    after,
    brief,
    free,
    paid,
    together,
    trading,
)

AT_CAPACITY = Ack.refused(reasons.AT_CAPACITY)
OTHER = brief(task_id="other")


@pytest.mark.behaviour(34)
@trading
async def test_a_brief_that_is_turned_down_reserves_nothing(nodes):
    seller, client = await nodes.raw_pair(paid(preflight=("ask",), max_tags=0))
    seller.launcher.answer = NO
    for work in (brief(), brief(tags=("x",)), brief("none"), {"task_id": "t"}, [[[]]]):
        assert isinstance(await client.prepare(work), Rejected)
    assert (seller.tasks(), len(seller.launcher.asked)) == ([], 1)


@pytest.mark.behaviour(35, 36)
@trading
async def test_a_reservation_keeps_its_admission_id(nodes):
    _, client = await nodes.raw_pair()
    first, *others = await together(*[partial(client.prepare, brief())] * 5)
    await nodes.skip(10)
    assert [*others, await client.prepare(brief())] == [first] * 5
    assert await client.prepare(brief(prompt="other")) == Rejected(reasons.id_reused("t"))

    await nodes.skip(TTL)
    renewed = await client.prepare(brief())
    assert renewed.purchase_hash == first.purchase_hash
    assert renewed.expires_at >= first.expires_at + TTL
    await client.purchase(brief())
    assert await client.prepare(brief()) == renewed


@pytest.mark.behaviour(37)
@trading
async def test_a_lapsed_reservation_frees_its_slot_and_must_win_one_again(nodes):
    _, client = await nodes.raw_pair(paid(max_in_flight=1))
    await client.prepare(brief())
    await nodes.skip(TTL - 5)
    assert await client.prepare(OTHER) == Busy()
    await nodes.skip(5)
    assert isinstance(await client.prepare(OTHER), Reservation)
    assert await client.prepare(brief()) == Busy()


@pytest.mark.behaviour(38, 41)
@pytest.mark.parametrize("call", ["prepare", "submit"])
@trading
async def test_one_of_many_gets_the_last_slot(nodes, call):
    seller, client = await nodes.raw_pair(free(max_in_flight=2, preflight=("ask",)))
    await client.prepare(brief("free"))
    racers = [partial(getattr(client, call), brief("free", "sleep:9", str(n))) for n in range(8)]
    replies = await together(*racers)
    assert replies.count(Busy() if call == "prepare" else AT_CAPACITY) == 7
    assert len(seller.tasks()) == 2
    assert await client.submit(brief("free")) == ACCEPTED


@pytest.mark.behaviour(39)
@trading
async def test_what_holds_a_slot(nodes):
    seller, client = await nodes.raw_pair(paid(max_in_flight=1), free())

    async def is_free():
        await trio.sleep(0.05)
        return await client.prepare(OTHER) != Busy() and await client.cancel("other")

    await client.run(brief("free", "sleep:99", "of another service"))
    assert await is_free()
    work = brief(prompt="sleep:1")
    await client.prepare(work)
    assert not await is_free()
    proof = await client.purchase(work)
    assert not await is_free()
    await client.submit(work, proof)
    assert not await is_free()
    await trio.sleep(1)
    assert await is_free()
    await client.run(brief(prompt="lost", task_id="interrupted"))
    assert await is_free()
    await client.purchase(brief(task_id="revoked"))
    await seller.node.provider.operator.refund(seller.key(client, "revoked"))
    assert await is_free()


@pytest.mark.behaviour(40)
@trading
async def test_a_reservation_that_lapses_during_its_preflight_waits_for_a_slot(nodes):
    seller, client = await nodes.raw_pair(
        paid(max_in_flight=1, reservation_ttl_secs=1, preflight=("ask",))
    )
    proof = await client.purchase(brief())
    await trio.sleep(0.8)
    seller.launcher.delay = 0.7

    async def rival():
        seller.launcher.delay = 0
        return await client.prepare(OTHER)

    ack, taken = await together(partial(client.submit, brief(), proof), partial(after, 0.4, rival))
    assert (ack, type(taken), seller.task(client).phase) == (AT_CAPACITY, Reservation, Phase.PAID)
    await client.cancel("other")
    assert await client.submit(brief(), proof) == ACCEPTED


@trading
async def test_a_clock_set_back_does_not_overfill_a_service(nodes):
    seller, client = await nodes.raw_pair(free(max_in_flight=1))
    await client.prepare(brief("free"))
    await nodes.skip(TTL)
    await client.run(brief("free", "sleep:99", "other"))
    await nodes.skip(-TTL)
    assert (await client.submit(brief("free")), seller.runs()) == (AT_CAPACITY, {"other": 1})


@trading
async def test_one_peer_that_never_pays_cannot_hold_a_service(nodes):
    seller, idler = await nodes.raw_pair(paid(max_in_flight=4, max_reservations_per_peer=2))
    customer = await nodes.client(seller)
    replies = await together(
        *(partial(idler.prepare, brief(task_id=task_id)) for task_id in "abcde")
    )
    held = [reply.task_id for reply in replies if reply != Busy()]
    assert len(held) == 2
    await customer.run(brief())

    await idler.purchase(brief(task_id=held[0]))  # What is paid for no longer counts.
    assert isinstance(await idler.prepare(brief(task_id="f")), Reservation)
    assert await idler.prepare(brief(task_id="g")) == Busy()


@pytest.mark.behaviour(5)
@trading
async def test_cancel_releases_a_reservation_only_for_its_owner_and_only_unpaid(nodes):
    seller, client = await nodes.raw_pair()
    stranger = await nodes.client(seller)
    await client.prepare(brief())
    assert (await stranger.cancel(), await client.cancel(), seller.tasks()) == (False, True, [])
    proof = await client.purchase(brief())
    assert await client.cancel() is False
    assert await client.submit(brief(), proof) == ACCEPTED


@pytest.mark.behaviour(69, 70)
@trading
async def test_an_id_reserved_again_after_the_sweep_is_another_purchase(nodes):
    seller, client = await nodes.raw_pair()
    first = await client.prepare(brief())
    await nodes.skip(KEPT)
    await seller.restart()
    second = await client.prepare(brief())
    assert first.commitment == second.commitment
    assert first.purchase_hash != second.purchase_hash


@trading
async def test_a_preflight_without_an_answer_means_busy_and_costs_no_admission(nodes):
    seller, client = await nodes.raw_pair(paid(preflight=("ask",)))
    proof = await client.purchase(brief())
    seller.launcher.answer = NoAnswer("timed out")
    assert await client.prepare(OTHER) == Busy()
    assert await client.submit(brief(), proof) == AT_CAPACITY
    seller.launcher.answer = YES
    assert (await client.submit(brief(), proof), seller.settler.refunds) == (ACCEPTED, [])

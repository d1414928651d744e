"""A buyer who paid ends with the result or with the money, and refunds buy no unlimited work."""

from functools import partial

import pytest
import trio

from tallynode.journal import admissions
from tallynode.journal.admissions import Phase
from tallynode.journal.values import SECOND, Owner
from tallynode.journal.writer import offline_snapshot
from tallynode.node.executors.launcher import Outcome
from tallynode.node.provider import events as on
from tallynode.node.provider.lifecycle import step
from tallynode.node.provider.refund_limit import reason_to_wait
from tallynode.node.support.errors import Refused
from tallynode.wire import artifacts
from tallynode.wire.a2a.documents import Busy, Reservation, State
from tallynode.wire.msgpack_codec import dump
from tallynode.wire.payments.refund import read_note
from tallynode.wire.rpc.frames import OK
from tests.journal import stored
from tests.support import trading as support
from tests.support.netlike import NetLikeMesh
from tests.support.trading import (
    DEADLINE,
    KEPT,
    PRICE,
    RETENTION,
    brief,
    free,
    paid,
    together,
    trading,
    until,
)


def money(seller, owner, task_id="t"):
    return seller.task(owner, task_id).payment.state


async def ends_refunded(seller, buyer, task_id="t"):
    await until(lambda: buyer.order(seller, task_id).phase == "refunded")
    assert (money(seller, buyer, task_id), seller.queue(), buyer.queue()) == ("refunded", [], [])


@pytest.mark.parametrize("promised", [True, False])
@trading
async def test_the_policy_that_was_described_is_fixed_with_the_reservation(nodes, promised):
    seller, buyer = await nodes.pair(paid(refund_on_failure=promised))
    requester = buyer.node.requester
    details = await requester.details(seller.node_id, await requester.describe(seller.node_id))
    assert details["paid"].refund_on_failure is promised
    await buyer.prepare(seller, prompt="fail")
    seller.sell(paid(refund_on_failure=not promised))
    await buyer.buy(seller, "paid", "fail")
    await trio.sleep(5)
    assert (buyer.order(seller).phase, buyer.spent()) == (
        ("refunded", 0) if promised else ("finished", PRICE)
    )


@trading
async def test_interrupted_work_is_refunded_at_its_deadline_unless_the_operator_decides(nodes):
    seller, buyer = await nodes.pair(paid(refund_on_failure=False), free())
    for task_id in ("t", "kept"):
        await buyer.buy(seller, "paid", "lost", task_id)
    await buyer.buy(seller, "free", "lost", "free")
    await seller.node.provider.operator.resolve(
        seller.key(buyer, "kept"), State("failed", error="e")
    )
    await nodes.skip(DEADLINE - 60)
    await seller.restart()
    assert seller.queue() == ["outcome_unknown"] * 2
    assert 0 < seller.entries()[0].refund_at - seller.now_ns() // SECOND < 60
    await nodes.skip(60)
    await until(lambda: not buyer.queue(), 3600)
    await ends_refunded(seller, buyer)
    assert (money(seller, buyer, "kept"), set(seller.runs().values())) == ("settled", {1})


@trading
async def test_a_shorter_deadline_applies_to_waiting_entries_and_a_longer_one_does_not(nodes):
    seller, buyer = await nodes.pair(paid())
    await buyer.buy(seller, "paid", "lost")
    seller.sell(paid(refund_unresolved_after_secs=10))
    await trio.sleep(5)
    seller.sell(paid(refund_unresolved_after_secs=KEPT))
    await trio.sleep(4)
    assert seller.queue() == ["outcome_unknown"]
    await ends_refunded(seller, buyer)


@trading
async def test_a_stop_waits_for_long_work_and_refunds_what_it_is_told_to_end(nodes):
    seller, buyer = await nodes.pair(paid(refund_on_failure=False))
    await buyer.buy(seller, "paid", "sleep:500", "finishes", wait=False)
    await buyer.buy(seller, "paid", "sleep:590", "t", wait=False)
    hurry = trio.Event()

    async def second_signal():
        await trio.sleep(550)
        hurry.set()

    assert await together(partial(seller.node.provider.drain, hurry), second_signal) == [[], None]
    assert (buyer.order(seller).phase, money(seller, buyer)) == ("refunded", "refunded")
    assert buyer.order(seller, "finishes").state.state == "completed"


@trading
async def test_a_stop_names_the_results_that_a_full_disk_has_lost(nodes):
    seller, buyer = await nodes.pair(paid())
    await buyer.buy(seller, "paid", "sleep:5", wait=False)
    seller.disk = "full"
    assert await seller.node.provider.drain(trio.Event()) == [seller.key(buyer)]
    await seller.crash()
    seller.disk = "sound"
    await seller.start()
    await nodes.skip(DEADLINE)
    await ends_refunded(seller, buyer)


@trading
async def test_a_result_that_a_net_buyer_cannot_download_is_refunded(nodes):
    seller = await nodes.seller()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "Mesh", NetLikeMesh)
        client = await nodes.client(seller)
    prompts = {"small": "hi", "t": "big:5000", "passed on": "big:5000", "fetched": "big:5000"}
    for task_id, prompt in prompts.items():
        await client.run(brief(prompt=prompt, task_id=task_id))
    assert (await client.state()).result_ref.startswith("blob:")
    assert seller.queue() == ["result_undeliverable"] * 3

    async def downloads(task_id):
        get = dump(artifacts.Get(task_id, 0, 100))
        return (await client.call(artifacts.SERVICE, get)).status == OK

    # Nobody gets both the result and the money.
    assert await downloads("fetched")
    done = State("completed", result_ref="sent by mail")
    await seller.node.provider.operator.resolve(seller.key(client, "passed on"), done)
    await nodes.skip(DEADLINE - 60)
    await trio.sleep(61)
    assert [task_id for task_id in prompts if money(seller, client, task_id) != "settled"] == ["t"]
    assert (money(seller, client), seller.queue(), await downloads("t")) == ("refunded", [], False)


@trading
async def test_a_result_waits_for_a_buyer_that_is_down_and_goes_once_it_is_read(nodes):
    seller, buyer = await nodes.pair(paid())
    await buyer.buy(seller, "paid", "sleep:9", wait=False)
    await buyer.crash()
    await trio.sleep(10)
    await nodes.skip(KEPT - 600)
    await buyer.start()
    await until(lambda: buyer.order(seller).phase == "finished")
    assert buyer.order(seller).state == State("completed", result_ref="sleep:9")
    await until(lambda: seller.task(buyer).phase is Phase.RETIRED)


@trading
async def test_a_result_that_was_offered_and_never_fetched_is_kept_and_not_refunded(nodes):
    seller, client = await nodes.raw_pair()
    await client.run(brief(prompt="big:5000"))
    assert (await client.state()).result_ref.startswith("blob:")
    await trio.sleep(120)
    await nodes.skip(KEPT - 600)
    assert (seller.task(client).phase, seller.queue()) == (Phase.FINISHED, [])
    await nodes.skip(600)
    assert (seller.task(client).phase, money(seller, client)) == (Phase.RETIRED, "settled")


@trading
async def test_a_reply_that_the_buyer_did_not_store_is_not_taken_for_read(nodes):
    seller, buyer = await nodes.pair(paid())
    await buyer.buy(seller, "paid", "sleep:9", wait=False)
    buyer.disk = "full"
    await trio.sleep(120)
    await nodes.skip(2 * RETENTION)
    buyer.disk = "sound"
    await until(lambda: buyer.order(seller).phase == "finished")
    assert buyer.order(seller).state.state == "completed"


@trading
async def test_a_refund_carries_its_own_amount(nodes):
    seller, client = await nodes.raw_pair()
    await client.run(brief(prompt="sleep:9"))
    ended = on.Ended(State("completed", result_ref="r"), refund_amount=10)
    await seller.node.provider.store.apply(seller.key(client), ended)
    await until(lambda: money(seller, client) == "refunded")
    assert read_note(seller.task(client).payment.refund_note).amount == "10"
    income = seller.node.journal.read(
        partial(seller.node.observer.income.read, now=seller.now_ns())
    )
    assert list(income.values()) == [(PRICE - 10, PRICE - 10)]
    with pytest.raises(Refused, match="already refunded"):
        await seller.node.provider.operator.refund(seller.key(client))


def test_a_reservation_from_format_3_keeps_its_terms(tmp_path):
    with offline_snapshot(stored.load(tmp_path / "journal.db", 3)) as db:
        [running] = [task for task in admissions.everything(db) if task.task_id == "running"]
    lost = State("interrupted", detail="outcome_unknown")
    for event in (
        on.Ended(State("failed", error="e")),
        on.Ended(State("completed", result_ref="blob:0"), undeliverable=True),
        on.Ended(lost, stopped=True),
        on.Restarted(),
    ):
        ended, effect = step(running, event, running.updated_at)
        assert (ended.payment.state, ended.refund_at, effect) == ("settled", None, None)


def waits(seller, client):
    terms, owner = seller.node.provider.catalog.described["paid"], Owner.peer(client.node_id)
    return seller.node.journal.read(lambda db: reason_to_wait(db, owner, terms, seller.now_ns()))


async def fail_slowly(seller, client, count, secs=100):
    """Run tasks at once that each fail after `secs`."""

    async def run(job, cancel, report):
        await trio.sleep(secs)
        return Outcome("failed", error="timed out")

    seller.launcher.run = run
    first = len(seller.tasks())
    for number in range(first, first + count):
        await client.run(brief(task_id=f"slow{number}"))
    await trio.sleep(secs + 1)
    del seller.launcher.run


@trading
async def test_a_buyer_past_its_limit_waits_before_it_pays_and_others_do_not(nodes):
    seller, client = await nodes.raw_pair(paid(timeout_secs=100), free())
    other = await nodes.client(seller)
    await fail_slowly(seller, client, 4)
    assert waits(seller, client) is None
    await fail_slowly(seller, client, 2)
    await seller.restart()
    assert "to this buyer" in waits(seller, client)
    assert await client.prepare(brief()) == Busy()
    assert len(seller.settler.refunds) == len(seller.settler.charges) == 6
    await other.run(brief())
    await client.run(brief("free", task_id="free"))
    await nodes.skip(1800)
    assert isinstance(await client.prepare(brief()), Reservation)


@trading
async def test_new_identities_meet_the_limit_of_the_service_and_customers_do_not(nodes):
    seller, customer = await nodes.raw_pair(paid(timeout_secs=100))
    await customer.run(brief())
    await fail_slowly(seller, customer, 1, secs=5)
    abusers = [await nodes.client(seller) for _ in range(5)]
    await abusers[-1].run(brief())  # One small purchase does not buy an exemption.
    for abuser in abusers:
        await fail_slowly(seller, abuser, 4)
    newcomer = await nodes.client(seller)
    for client in (newcomer, abusers[-1]):
        assert "of this service" in waits(seller, client)
        assert await client.prepare(brief(task_id="next")) == Busy()
    await customer.run(brief(task_id="next"))
    seller.sell(paid(timeout_secs=100, max_refunded_secs=5000))
    await newcomer.run(brief())


@trading
async def test_ordinary_failures_cause_no_delay(nodes):
    seller, client = await nodes.raw_pair(paid(timeout_secs=100))
    for number in range(20):  # Far more than the limit is refunded, but as much again is paid for.
        await fail_slowly(seller, client, 1)
        await client.run(brief(task_id=f"good{number}"))
        await client.run(brief(prompt="fail", task_id=f"quick{number}"))
        await trio.sleep(0.1)
    assert waits(seller, client) is None

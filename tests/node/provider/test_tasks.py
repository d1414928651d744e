"""A task from submit to retirement, and who may see it."""

from functools import partial

import pytest
import trio
from blake3 import blake3

from tallynode.journal import admissions
from tallynode.journal.admissions import Phase
from tallynode.node.provider.recovery import SWEEP_BATCH
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import documents, reasons
from tallynode.wire.a2a.bodies import MAX_BRIEF_BYTES, unwrap, wrap
from tallynode.wire.a2a.documents import Ack, Brief, Existing, Rejected, Reservation, Retired, State
from tallynode.wire.json_codec import encode
from tests.support.trading import (
    ACCEPTED,
    KEPT,
    NO,
    PRICE,
    RETENTION,
    YES,
    after,
    brief,
    free,
    interrupted,
    paid,
    together,
    trading,
)

SLOW = brief("free", "sleep:5")


@pytest.mark.behaviour(1, 2, 5, 10, 21)
@pytest.mark.parametrize(
    ("prompt", "end"),
    [
        ("hi", State("completed", result_ref="hi")),
        ("fail", State("failed", error="asked to")),
        ("lost", interrupted("outcome_unknown")),
    ],
)
@trading
async def test_a_task_ends_once_and_for_good(nodes, prompt, end):
    seller, client = await nodes.raw_pair(free())
    assert (await client.status(), await client.cancel()) == (None, False)
    work = brief("free", prompt)
    await client.run(work)
    assert await client.state() == end
    record, stored = await client.status(), seller.task(client)

    assert await client.cancel() is False
    assert await client.submit(work) == ACCEPTED
    assert await client.prepare(work) == Existing("t")
    await seller.restart()

    assert (await client.status(), seller.task(client)) == (record, stored)
    assert [event for _, event in stored.history] == ["reserved", "launched", end.state]
    assert (record.brief, seller.runs(), seller.settler.charges) == (work, {"t": 1}, [])


@pytest.mark.behaviour(3, 6)
@trading
async def test_many_identical_submits_are_one_task_that_can_be_cancelled(nodes):
    seller, client = await nodes.raw_pair()
    assert await together(*[partial(client.submit, SLOW)] * 10) == [ACCEPTED] * 10
    assert await client.state() == State("running")
    assert await client.cancel() is True
    assert (await client.state(), seller.runs()) == (State("cancelled"), {"t": 1})


@pytest.mark.behaviour(4)
@trading
async def test_an_accepted_cancel_wins_over_a_result(nodes):
    seller, client = await nodes.raw_pair()
    run = seller.launcher.run
    seller.launcher.run = lambda job, cancel, report: run(job, trio.Event(), report)
    await client.run(SLOW)
    assert await client.cancel() is True
    await trio.sleep(6)
    assert await client.state() == State("cancelled")


@pytest.mark.behaviour(4)
@trading
async def test_a_cancel_that_overtakes_its_submit_stops_the_task(nodes):
    seller, client = await nodes.raw_pair(free(preflight=("ask",)))
    await client.prepare(SLOW)
    seller.launcher.delay = 0.5
    ack, stopped = await together(partial(client.submit, SLOW), partial(after, 0.2, client.cancel))
    assert (stopped, ack, seller.runs()) == (True, Ack.refused(reasons.RELEASED), {})


@pytest.mark.behaviour(7, 8, 9)
@pytest.mark.parametrize("name", ["free", "paid"])
@trading
async def test_a_task_id_belongs_to_one_owner_and_one_brief(nodes, name):
    seller, alice = await nodes.raw_pair()
    bob = await nodes.client(seller)
    await alice.run(brief(name, "sleep:1"))
    assert await alice.submit(brief(name, "other")) == Ack.refused(reasons.id_reused("t"))
    assert (await bob.status(), await bob.cancel()) == (None, False)

    await bob.run(brief(name, "bob's"))
    await trio.sleep(1)
    assert [(await requester.state()).result_ref for requester in (alice, bob)] == [
        "sleep:1",
        "bob's",
    ]


@pytest.mark.behaviour(11, 57)
@trading
async def test_a_result_is_retired_on_its_offers_terms_and_its_id_stays_spent(nodes):
    seller, client = await nodes.raw_pair(free(retention_secs=10), paid())
    await client.run(brief("free", task_id="f"))
    await client.run(brief("free", "sleep:100", "running"))
    proof = await client.run(brief())
    assert await client.state("f") == await client.state() == State("completed", result_ref="hi")
    await trio.sleep(11)
    assert await client.state("f") is None
    assert await client.state() == State("completed", result_ref="hi")
    await nodes.skip(RETENTION)
    assert (await client.state(), await client.state("running")) == (None, State("running"))
    assert seller.node.journal.read(lambda db: admissions.output(db, seller.key(client))) is None

    await seller.restart()
    assert await client.submit(brief("free", task_id="f")) == Ack.refused(reasons.retired("f"))
    assert (await client.submit(brief(), proof)).reason == "retired"
    assert await client.prepare(brief(prompt="other work")) == Retired("t")
    assert (seller.runs(), len(seller.settler.charges)) == ({"f": 1, "running": 1, "t": 1}, 1)


@pytest.mark.behaviour(11)
@trading
async def test_forget_takes_only_what_has_ended_and_is_settled(nodes):
    seller, client = await nodes.raw_pair()
    for prompt in ("hi", "sleep:9", "lost"):
        await client.run(brief("free", prompt, prompt))
    await trio.sleep(0.1)
    await seller.node.provider.operator.forget(seller.key(client, "hi"))
    assert await client.prepare(brief("free", "hi", "hi")) == Retired("hi")
    for task_id, why in (("sleep:9", "running"), ("lost", "unresolved"), ("none", "no task")):
        with pytest.raises(Refused, match=why):
            await seller.node.provider.operator.forget(seller.key(client, task_id))


@pytest.mark.behaviour(69)
@trading
async def test_the_sweep_works_in_small_batches_and_spares_what_is_unsettled(nodes):
    seller, client = await nodes.raw_pair(
        free(max_in_flight=200, reservation_retention_secs=RETENTION),
        paid(refund_unresolved_after_secs=2 * KEPT),
    )
    count = 2 * SWEEP_BATCH + 1
    await together(*(partial(client.run, brief("free", task_id=str(n))) for n in range(count)))
    await client.run(brief(prompt="lost"))
    await client.prepare(brief(task_id="unpaid"))
    await trio.sleep(0.1)
    commits = seller.node.journal.commits

    await nodes.skip(RETENTION)
    assert seller.node.journal.commits - commits == 3
    assert [admission.phase for admission in seller.tasks()].count(Phase.RETIRED) == count
    assert seller.task(client, "unpaid").phase is Phase.RESERVED
    await nodes.skip(KEPT)
    assert seller.task(client, "unpaid") is None
    assert (await client.state(), seller.queue()) == (
        interrupted("outcome_unknown"),
        ["outcome_unknown"],
    )


@pytest.mark.behaviour(12, 34, 41, 42)
@pytest.mark.parametrize("prepared", [False, True])
@trading
async def test_a_refused_free_submit_leaves_nothing(nodes, prepared):
    seller, client = await nodes.raw_pair(free(preflight=("ask",)))
    if prepared:
        assert isinstance(await client.prepare(SLOW), Reservation)
    seller.launcher.answer = NO
    assert await client.submit(SLOW) == Ack.refused("not allowed")
    assert await client.prepare(SLOW) == Rejected("not allowed")
    assert seller.tasks() == []

    seller.launcher.answer = YES
    await client.run(brief("free", "other work"))
    assert (await client.state()).result_ref == "other work"


@pytest.mark.behaviour(13)
@trading
async def test_only_a_brief_that_names_no_service_goes_to_the_default(nodes):
    seller, client = await nodes.raw_pair(free())
    plain = Brief("t", "hi")
    assert await client.submit(plain) == Ack.refused(reasons.no_service(None))
    seller.sell(free(default=True))
    assert await client.submit(brief("other")) == Ack.refused(reasons.no_service("other"))
    assert await client.submit(plain) == ACCEPTED
    record = unwrap((await client.call(documents.STATUS, wrap("t"))).body, dict)
    assert record["brief"] == {"task_id": "t", "prompt": "hi", "context_refs": [], "tags": []}
    assert seller.launcher.jobs[0].service == "free"


@pytest.mark.behaviour(28, 29)
@trading
async def test_a_brief_at_the_limit_is_read_back_and_one_over_it_is_refused(nodes):
    ceiling = 1178 - len("paid") - len("r1")
    seller, client = await nodes.raw_pair(paid(max_prompt_bytes=ceiling))

    def padded(size):
        spare = size - len(encode(brief(prompt="z" * ceiling, context_refs=("",))))
        return brief(prompt="z" * ceiling, context_refs=("z" * spare,))

    refusal = await client.prepare(padded(MAX_BRIEF_BYTES + 1))
    assert ("1388" in refusal.reason, "1387" in refusal.reason, seller.tasks()) == (True, True, [])
    await client.run(padded(MAX_BRIEF_BYTES))
    assert (await client.state()).state == "completed"
    assert (await client.status()).brief == padded(MAX_BRIEF_BYTES)


@pytest.mark.behaviour(30)
@trading
async def test_a_large_result_is_stored_whole_and_named_by_its_hash(nodes):
    seller, client = await nodes.raw_pair()
    await client.run(brief("free", "big:100000"))
    output = b"x" * 100000
    assert (await client.state()).result_ref == f"blob:{blake3(output).hexdigest()}"
    assert seller.node.journal.read(lambda db: admissions.output(db, seller.key(client))) == output


@pytest.mark.parametrize(
    "task_id",
    ["", "a\0b", "x" * 513, "\1" * 86, "market:1"],
    ids=lambda task_id: ascii(task_id[:8]),
)
@trading
async def test_task_ids_that_are_refused(nodes, task_id):
    seller, client = await nodes.raw_pair()
    work = brief("free", task_id=task_id)
    assert "task id" in (await client.submit(work)).reason
    assert "task id" in (await client.prepare(work)).reason
    assert (await client.status(task_id), seller.tasks()) == (None, [])


@trading
async def test_a_paid_task_takes_at_most_five_syncs(nodes):
    seller, client = await nodes.raw_pair()
    commits = seller.node.journal.commits
    await client.run(brief())
    assert (await client.state()).state == "completed"
    assert seller.node.journal.commits - commits <= 5
    assert [amount for _, amount in seller.settler.charges] == [PRICE]

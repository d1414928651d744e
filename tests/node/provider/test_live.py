"""Progress, partial output, questions and purchases by tasks, between whole nodes in memory."""

import math
from functools import partial

import pytest
import trio

from tallynode.config.model import MayBuy
from tallynode.journal import high_water, orders, task_budgets
from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import (
    MAX_LIVE_OUTPUT_BYTES,
    Ask,
    Began,
    Buy,
    Log,
    Outcome,
    Output,
    Progress,
)
from tallynode.node.provider import read_output
from tallynode.node.requester.lifecycle import open_question
from tallynode.node.support.aio import move_on_when
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import live
from tallynode.wire.admin.follow import LogEvent, OutputEvent, ProgressEvent
from tallynode.wire.msgpack_codec import dump
from tests.support.memory import MemoryLauncher
from tests.support.trading import PRICE, after, brief, paid, together, trading, until


class ScriptedLauncher(MemoryLauncher):
    """Runs an async function of the test in place of a program. The function gets a `Script`."""

    def __init__(self, function):
        super().__init__()
        self._function, self._scripts = function, {}

    async def run(self, job, cancel, report):
        self.jobs.append(job)
        report(Began())
        script = self._scripts[job.id] = Script(job, report)
        async with move_on_when(cancel):
            ending = await self._function(script)
            return ending if isinstance(ending, Outcome) else Outcome("completed", ending)
        return outcomes.CANCELLED

    def respond(self, job_id, result):
        self._scripts[job_id].results[result.call] = result


class Script:
    def __init__(self, job, report):
        self.job, self.report, self.results, self._calls = job, report, {}, 0

    async def write(self, *parts):
        for part in parts:
            self.report(Output(part))
            await trio.sleep(1)

    async def call(self, kind, *fields):
        number = self._calls = self._calls + 1
        self.report(kind(number, *fields))
        await until(lambda: number in self.results, 10**5)
        result = self.results[number]
        return result.data if result.error is None else f"error: {result.error}".encode()


async def selling(nodes, function, dials=(), **keys):
    seller = nodes.cluster.host("shop", [paid(**keys)], dials)
    seller.launcher = ScriptedLauncher(function)
    await seller.start()
    return seller, await nodes.buyer(seller)


async def events_of(follower):
    events = []
    while more := await follower.next():
        events += more
    return events


async def followed(buyer, seller, prompt="hi", task_id="t", **options):
    await buyer.buy(seller, "paid", prompt, task_id, wait=False)
    return await events_of(buyer.node.requester.follow((seller.node_id, task_id), **options))


def output_in(events):
    return b"".join(event.data for event in events if isinstance(event, OutputEvent))


def sale(seller, buyer, task_id="t"):
    return seller.node.provider.store.get(buyer.key(buyer, task_id))


@trading
async def test_reports_arrive_in_order_and_cost_no_commit(nodes):
    commits = []

    async def work(script):
        await trio.sleep(10)
        commits.append([host.node.journal.read(high_water.count) for host in (seller, buyer)])
        script.report(Progress(0.5, "half"))
        script.report(Log("private"))
        await script.write(b"caf\xc3", b"\xa9")
        script.report(Output(b"!"))
        script.report(Progress(None, "then"))
        await script.write(b"\xff")
        commits.append([host.node.journal.read(high_water.count) for host in (seller, buyer)])
        return b"caf\xc3\xa9!\xff, and more"

    seller, buyer = await selling(nodes, work)
    assert await followed(buyer, seller) == [
        ProgressEvent(0.5, "half"),
        OutputEvent(0, "caf"),
        OutputEvent(3, "é"),
        OutputEvent(5, "!"),
        ProgressEvent(None, "then"),
        OutputEvent(6, "", "/w=="),
        OutputEvent(7, ", and more"),
    ]
    assert commits[0] == commits[1]
    assert output_in(await followed(buyer, seller, offset=5)) == b"!\xff, and more"
    assert output_in(await followed(buyer, seller, output=False)) == b""
    follow = partial(seller.node.provider.follow, buyer.key(buyer))
    assert LogEvent("private") in await events_of(follow())
    assert LogEvent("private") not in await events_of(follow(as_buyer=True))
    stranger = await nodes.client(seller)
    wanted = dump(live.FollowRequest("t", live.Position(), False))
    assert (await stranger.call(live.FOLLOW, wanted)).body == dump(None)


@trading
async def test_a_follower_resumes_after_a_lost_link_and_a_flood_is_bounded(nodes):
    parts = [b"%d," % number for number in range(60)] + [b"x" * MAX_LIVE_OUTPUT_BYTES]

    async def work(script):
        await script.write(*parts)
        for number in range(1000):
            script.report(Progress(number / 1000, ""))
        held = seller.node.provider.tasks.live.get(buyer.key(buyer))
        sizes.extend((len(held.output), len(held.progress)))
        return b"".join(parts)

    async def outage():
        nodes.cluster.network.loss = 1
        await trio.sleep(40)
        nodes.cluster.network.loss = 0

    sizes = []
    seller, buyer = await selling(nodes, work, max_output_bytes=2 * MAX_LIVE_OUTPUT_BYTES)
    events, _ = await together(partial(followed, buyer, seller), partial(after, 5, outage))
    assert output_in(events) == b"".join(parts)
    assert sizes == [MAX_LIVE_OUTPUT_BYTES, live.MAX_PROGRESS_NOTES]


async def fail_late(script):
    if script.job.prompt == "times out":
        await trio.sleep(script.job.timeout_secs)
    elif script.job.prompt == "hangs":
        await trio.sleep(script.job.timeout_secs * 0.19)
    await script.write(b"the answer")
    if script.job.prompt == "stalls":
        script.report(Progress(0.2, ""))
    return {
        "overflows": outcomes.too_much_output(script.job),
        "times out": outcomes.timed_out(script.job),
        "hangs": outcomes.timed_out(script.job),
        "stalls": outcomes.timed_out(script.job),
        "raises": Outcome("failed", error="raised ValueError"),
    }.get(script.job.prompt, b"the answer")


@pytest.mark.parametrize(
    ("prompt", "reads", "charged"),
    [
        ("overflows", True, PRICE),
        ("times out", True, PRICE),
        ("hangs", True, math.ceil(PRICE * 0.19)),
        ("stalls", True, PRICE // 5),
        ("raises", True, 0),
        ("overflows", False, 0),
        ("times out", False, 0),
    ],
)
@trading
async def test_who_pays_for_a_task_that_fails_after_its_output(nodes, prompt, reads, charged):
    seller, buyer = await selling(nodes, fail_late)
    assert output_in(await followed(buyer, seller, prompt, output=reads)) == b"the answer" * reads
    await trio.sleep(30)
    assert (buyer.order(seller).state.state, buyer.order(seller).charged) == ("failed", charged)
    assert (buyer.spent(), buyer.queue()) == (charged, [])
    # A buyer who has its money back cannot read the output afterwards.
    late = await events_of(buyer.node.requester.follow((seller.node_id, "t")))
    assert output_in(late) == b"the answer" * bool(charged)


@pytest.mark.parametrize("how", ["raises", "hangs"])
@trading
async def test_a_buyer_who_reads_and_is_refunded_too_often_gets_output_only_at_the_end(nodes, how):
    seller, buyer = await selling(nodes, fail_late)
    tries = range(read_output.MAX_PER_BUYER + 1)
    read = [output_in(await followed(buyer, seller, how, f"t{number}")) for number in tries]
    assert read == [b"the answer"] * read_output.MAX_PER_BUYER + [b""]
    await seller.restart()
    assert output_in(await followed(buyer, seller, how, "after a restart")) == b""
    assert output_in(await followed(buyer, seller, "completes")) == b"the answer"


async def ask_twice(script):
    return await script.call(Ask, "Which?") + b"+" + await script.call(Ask, "And?")


@trading
async def test_questions_are_answered_with_one_payment_also_after_a_restart(nodes):
    seller, buyer = await selling(nodes, ask_twice)
    key, wanted = (seller.node_id, "t"), brief(revision=None)
    order = await buyer.node.requester.buy(key[0], wanted, wait=True, until_question=True)
    assert (order.question.number, order.question.text) == (1, "Which?")
    await buyer.restart()
    requester = buyer.node.requester
    with pytest.raises(Refused, match="the limit is 65536"):
        await requester.reply(key, "x" * 65537)
    assert open_question(await requester.reply(key, "this")) is None
    await requester.providers.get(key[0]).reply("t", 1, "this")  # A repeated call is harmless.
    await until(lambda: open_question(buyer.order(seller)))
    with pytest.raises(Refused, match="question 2, not 1"):
        await requester.reply(key, "this", 1)
    await requester.reply(key, "that", 2)
    order = await buyer.buy(seller, "paid", "hi")
    assert (order.state.result_ref, buyer.spent()) == ("this+that", PRICE)
    with pytest.raises(Refused, match="not waiting for a reply"):
        await requester.reply(key, "more")


@trading
async def test_an_unanswered_question_is_a_cancel_and_an_old_buyer_is_not_asked(nodes):
    seller, buyer = await selling(nodes, ask_twice, timeout_secs=30)
    order = await buyer.buy(seller, "paid", "hi")
    assert (order.state.state, order.charged) == ("cancelled", PRICE)
    assert "unanswered" in sale(seller, buyer).log
    old = await nodes.client(seller)
    await old.run(brief())
    assert "cannot answer questions" in (await after(1, old.state)).result_ref


async def reselling(nodes, function, per_day=1000):
    supplier = await nodes.seller(paid(10))
    may_buy = MayBuy(("paid",), "mock:net", "musd", "25", str(per_day))
    seller, buyer = await selling(nodes, function, [supplier], may_buy=may_buy)
    return supplier, seller, buyer


def purchases(seller, buyer, task_id="t"):
    admission_id = sale(seller, buyer, task_id).admission_id
    return seller.node.journal.read(lambda db: orders.for_task(db, admission_id))


@trading
async def test_purchases_at_the_same_time_stay_within_the_budget(nodes):
    async def work(script):
        buy = partial(script.call, Buy, supplier.name)
        results.extend(await together(*[partial(buy, "paid", "hi")] * 4))
        results.extend([await buy("other", "hi"), await script.call(Buy, "nobody", "paid", "hi")])
        return b"done"

    results = []
    supplier, seller, buyer = await reselling(nodes, work)
    await buyer.buy(seller, "paid", "hi")
    assert results.count(b"hi") == 2
    assert sum(b"left of the task's budget (5 musd)" in result for result in results) == 2
    assert b"does not list 'other'" in results[4] and b"no peer's name" in results[5]
    assert sum(order.charged for order in purchases(seller, buyer)) == 20


@pytest.mark.parametrize("how", ["cancel", "crash"])
@trading
async def test_the_end_of_a_task_cancels_its_purchases(nodes, how):
    supplier, seller, buyer = await reselling(
        nodes, lambda script: script.call(Buy, "any", "paid", "sleep:500")
    )
    await buyer.buy(seller, "paid", "hi", wait=False)
    await until(supplier.runs)
    await (seller.restart() if how == "crash" else buyer.step("cancel", seller))
    await until(lambda: not seller.node.journal.read(task_budgets.open_keys))
    assert [order.state.state for order in purchases(seller, buyer)] == ["cancelled"]


@trading
async def test_spending_for_refunded_tasks_has_a_daily_limit(nodes):
    async def work(script):
        result = await script.call(Buy, supplier.name, "paid", "sleep:5")
        return result if script.job.prompt == "keep" else Outcome("failed", error=result.decode())

    async def buy_many(prompt):
        names = [f"{prompt}{number}" for number in range(8)]
        return await together(*(partial(buyer.buy, seller, "paid", prompt, name) for name in names))

    supplier, seller, buyer = await reselling(nodes, work, per_day=50)
    assert {order.state.result_ref for order in await buy_many("keep")} == {"sleep:5"}
    errors = [order.state.error for order in await buy_many("fail")]
    assert errors.count("sleep:5") == 3  # A fourth budget of 25 would not fit beside 30.
    assert sum("max_refunded_per_day" in error for error in errors) == 5
    await seller.restart()
    assert "max_refunded_per_day" in (await buyer.buy(seller, "paid", "fail", "a")).state.error
    await nodes.skip(86_400)
    assert (await buyer.buy(seller, "paid", "keep", "b")).state.result_ref == "sleep:5"

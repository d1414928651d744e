"""Tasks whose work goes on outside the daemon, and services that say when they are down."""

from functools import partial

import pytest
import trio
from attrs import evolve
from msgspec.structs import replace

from tallynode.config.model import WorkerSettings
from tallynode.node.executors.launcher import Outcome
from tallynode.node.provider.reattach import ABORT_SECS
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Ack, Busy, Rejected, Reservation, State
from tests.support.trading import (
    ACCEPTED,
    SlowLauncher,
    brief,
    free,
    interrupted,
    paid,
    together,
    trading,
)

RUNNING = State("running")
DONE = State("completed", result_ref="done")


class Server(SlowLauncher):
    """Its work ends when `outcome` is set. While it is `down`, it can say nothing."""

    def __init__(self):
        super().__init__()
        self.requests, self.outcome, self.down, self.start_secs = [], None, False, 0

    def sent(self, verb):
        return [job for job in self.requests if job.verb == verb]

    async def run(self, job, cancel, report=None):
        self.requests.append(job)
        await trio.sleep(0.001)
        if self.down:
            return Outcome("lost", log="no route")
        if job.verb == "health":
            return Outcome("completed", final=True)
        if job.verb == "run":
            self.jobs.append(job)
            await trio.sleep(self.start_secs)
            return Outcome("lost", handle="h")
        if job.verb == "abort":
            self.outcome = self.outcome or Outcome("cancelled")
        while self.outcome is None:
            if cancel.is_set():
                return Outcome("cancelled")
            await trio.sleep(0.5)
        return replace(self.outcome, final=True)

    def finish(self):
        self.outcome = Outcome("completed", b"done")


def external_service(make=paid, builtin=None, **keys):
    options = WorkerSettings(builtin=builtin, reattach=True, health=True)
    return evolve(make(**keys), executor="worker", worker=options)


async def open_stall(nodes, service=None, **keys):
    seller, client = await nodes.raw_pair(service or external_service(**keys))
    seller.launcher = Server()
    await seller.restart()
    return seller, client, seller.launcher


@pytest.mark.parametrize("stored", [True, False])
@trading
async def test_a_restart_keeps_the_slot_and_reports_the_real_outcome(nodes, stored):
    seller, client, server = await open_stall(nodes, max_in_flight=1)
    server.start_secs = 0 if stored else 100
    await client.run(brief())
    assert await client.state() == RUNNING
    await seller.restart()
    assert (await client.state(), seller.queue()) == (RUNNING, [])
    assert await client.prepare(brief(task_id="other")) == Busy()
    await seller.crash()
    server.finish()
    await seller.start()
    assert (await client.state(), seller.runs(), seller.queue()) == (DONE, {"t": 1}, [])
    assert server.sent("attach")[-1].handle == ("h" if stored else None)
    assert server.sent("abort") == []


@trading
async def test_a_stop_waits_for_the_handle_and_for_nothing_else(nodes):
    seller, client, server = await open_stall(nodes)
    server.start_secs = 3
    await client.run(brief())
    began = trio.current_time()
    await seller.node.provider.drain(trio.Event())
    assert 3 <= trio.current_time() - began < 5
    assert await client.state() == RUNNING
    server.finish()
    await seller.restart()
    assert (await client.state(), server.sent("attach")[-1].handle) == (DONE, "h")
    assert (len(server.sent("run")), server.sent("abort")) == (1, [])


@trading
async def test_the_time_limit_runs_from_the_claim(nodes):
    seller, client, server = await open_stall(nodes, timeout_secs=100)
    await client.run(brief())
    ends_at = trio.current_time() + 100
    await trio.sleep(60)
    seller.sell(external_service(timeout_secs=1000))
    await seller.restart()
    await trio.sleep_until(ends_at - 1)
    assert server.sent("abort") == []
    await trio.sleep(2)
    assert len(server.sent("abort")) == 1
    assert await client.state() == State("failed", error="timed out after 100 s")


@trading
async def test_work_that_ended_while_the_daemon_was_away_counts_after_the_limit_too(nodes):
    seller, client, server = await open_stall(nodes, timeout_secs=100)
    await client.run(brief())
    await client.state()
    await seller.crash()
    server.finish()
    await trio.sleep(500)
    await seller.start()
    assert await client.state() == DONE


@trading
async def test_a_cancel_that_was_answered_survives_a_crash(nodes):
    seller, client, server = await open_stall(nodes)
    await client.run(brief())
    await client.state()
    server.down = True
    assert await client.cancel()
    await seller.crash()
    server.down = False
    await seller.start()
    assert (await client.state(), server.outcome.kind) == (State("cancelled"), "cancelled")


@trading
async def test_a_server_that_stays_away_leaves_the_outcome_unknown_only_at_the_end(nodes):
    seller, client, server = await open_stall(nodes, timeout_secs=100)
    await client.run(brief())
    await client.state()
    server.down = True
    await seller.restart()
    await trio.sleep(100 + ABORT_SECS - 5)
    assert seller.queue() == []
    await trio.sleep(15)
    assert await client.state() == interrupted("outcome_unknown")
    assert "no route" in seller.task(client).log
    assert (seller.queue(), seller.runs()) == (["outcome_unknown"], {"t": 1})
    assert len(server.requests) < 60


@pytest.mark.parametrize(
    "builtin, now, asked",
    [
        (None, [external_service(argv=("python", "new"))], "new"),
        ("a2a", [external_service(builtin="a2a", argv=("python", "new"))], "old"),
        (None, [paid(argv=("python", "new"))], "old"),
        (None, [], "old"),
    ],
)
@trading
async def test_a_changed_config_still_looks_where_the_work_is(nodes, builtin, now, asked):
    seller, client, server = await open_stall(nodes, builtin=builtin, argv=("python", "old"))
    await client.run(brief())
    await client.state()
    seller.sell(*now)
    await seller.crash()
    server.finish()
    await seller.start()
    assert (await client.state(), server.requests[-1].program.argv[-1]) == (DONE, asked)


@trading
async def test_a_task_that_could_not_outlive_the_daemon_is_not_looked_for(nodes):
    seller, client = await nodes.raw_pair(paid())
    await client.run(brief(prompt="sleep:100"))
    seller.launcher = Server()
    await seller.crash()
    seller.sell(external_service())
    await seller.start()
    assert (await client.state(), seller.launcher.requests) == (interrupted("outcome_unknown"), [])


@trading
async def test_a_service_that_is_down_takes_no_money_and_keeps_what_was_paid(nodes):
    seller, client, server = await open_stall(nodes)
    seller.sell(external_service(), external_service(free))
    proof = await client.purchase(brief())
    server.down = True
    down = "service {!r} is unavailable now; try again later"
    assert await client.prepare(brief(task_id="other")) == Rejected(down.format("paid"))
    assert await client.submit(brief("free", task_id="f")) == Ack.refused(down.format("free"))
    assert await client.submit(brief(), proof) == Ack.refused(reasons.AT_CAPACITY)
    assert [admission.task_id for admission in seller.tasks()] == ["t"]
    server.down = False
    assert await client.submit(brief(), proof) == ACCEPTED


@trading
async def test_buyers_who_ask_together_share_one_probe(nodes):
    _, client, server = await open_stall(nodes)
    await client.status()
    replies = await together(*(partial(client.prepare, brief(task_id=f"t{n}")) for n in range(10)))
    assert all(isinstance(reply, Reservation) for reply in replies)
    assert 1 <= len(server.sent("health")) <= 2

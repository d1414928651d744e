"""The market under races, crashes and damage."""

import random
import sqlite3
from contextlib import closing, suppress
from functools import partial

import pytest
import trio

from tallynode.config.model import Agent, MarketSettings
from tallynode.journal.writer import offline_snapshot, offline_transaction, open_journal
from tallynode.node.market import operations as op
from tallynode.node.market import store
from tallynode.node.market.store import MarketStore
from tallynode.node.recovery import offline
from tallynode.node.recovery.audit import audit
from tallynode.node.support.errors import Refused
from tallynode.wire.msgpack_codec import dump
from tests.journal import stored
from tests.support.memory import open_cluster, run_seeded, service

NAMES = ("ann", "bob", "cat")


async def perform(host, operation, key=None, **fields):
    return await host.node.market.perform(operation, operation.params(**fields), None, key)


async def do(host, actor, task, action):
    return await perform(host, op.DO, actor=actor, task=task, action=action, text="x")


async def hire(host, *actions, provider="bob", price="60"):
    task = (await perform(host, op.HIRE, actor="ann", provider=provider, text="x", price=price)).id
    for action in actions:
        await do(host, provider, task, action)
    return task


async def opened(cluster):
    market = MarketSettings(review_secs=100, agents=(Agent("bot", "work"),))
    host = await cluster.host("m", [service("work", 1)], market=market).start()
    for name in NAMES:
        await perform(host, op.ADD_PROFILE, name=name)
    await perform(host, op.DEPOSIT, name="ann", amount="100")
    return host


def run_scenario(directory, scenario, seed=0):
    async def main():
        async with open_cluster(directory, seed) as cluster:
            host = await opened(cluster)
            await scenario(host)
            assert host.node.journal.read(audit).problems == []

    run_seeded(main, seed)


async def two_awards(host):
    listing = (await perform(host, op.POST, actor="ann", text="x", price="10")).id
    tasks = [
        await perform(host, op.APPLY, actor=name, listing=listing, text="x") for name in NAMES[1:]
    ]
    return [partial(do, host, "ann", task.id, "approve") for task in tasks], {(90, 10)}


async def two_approvals(host):
    return [partial(do, host, "bob", await hire(host), "approve") for _ in "ab"], {(40, 60)}


async def accept_and_dispute(host):
    task = await hire(host, "approve", "deliver")
    moves = ("ann", task, "accept"), ("bob", task, "dispute")
    return [partial(do, host, *move) for move in moves], {(40, 0), (40, 60)}


async def accept_and_deadline(host):
    task = await hire(host, "approve", "deliver")
    host.clock_offset_ns += 100 * 10**9
    await trio.sleep(0.5 - trio.current_time() % 0.5)
    return [partial(do, host, "ann", task, "accept")], {(40, 0)}


async def one_key_twice(host):
    return [partial(perform, host, op.WITHDRAW, "k", actor="ann", amount="30")] * 2, {(70, 0)}


@pytest.mark.parametrize("crash_after", [None, 0.0001, 0.0003])
@pytest.mark.parametrize(
    "race", [two_awards, two_approvals, accept_and_dispute, accept_and_deadline, one_key_twice]
)
def test_a_race_moves_money_once(tmp_path, race, crash_after):
    winners = set()

    async def attempt(call):
        with suppress(Refused):
            await call()
            winners.add(call)

    async def scenario(host):
        calls, balances = await race(host)
        for limit in (crash_after or 1, 1):
            with trio.move_on_after(limit):
                async with trio.open_nursery() as nursery:
                    for call in calls if crash_after else reversed(calls):
                        nursery.start_soon(attempt, call)
                        await trio.lowlevel.checkpoint()
            if crash_after:
                await host.restart()
        ann = await perform(host, op.BALANCE, actor="ann")
        assert (int(ann.available), int(ann.held)) in balances
        assert len(winners) <= 1

    run_scenario(tmp_path, scenario, seed=round((crash_after or 0) * 10_000))


def test_the_deadline_restarts_on_redelivery_and_stops_in_a_dispute(tmp_path):
    async def scenario(host):
        again, disputed = [await hire(host, "approve", "deliver", price="5") for _ in "ab"]
        await trio.sleep(90)
        await do(host, "ann", again, "continue")
        await do(host, "bob", again, "deliver")
        await do(host, "ann", disputed, "dispute")
        for wait, paid in ((90, ["0", "0"]), (20, ["5", "0"])):
            await trio.sleep(wait)
            assert [
                (await perform(host, op.SHOW, task=task)).paid for task in (again, disputed)
            ] == paid

    run_scenario(tmp_path, scenario)


def test_a_crash_at_any_moment_leaves_an_agents_task_delivered_or_interrupted(tmp_path):
    async def scenario(host):
        endings = set()
        for step in range(12):
            await trio.sleep(1)
            task = await hire(host, provider="bot", price="1")
            await trio.sleep(step * 0.00015)
            await host.restart()
            await trio.sleep(1)
            last = (await perform(host, op.SHOW, task=task)).thread[-1]
            endings.add("interrupted" if "interrupted" in last.text else last.action)
        assert endings == {"deliver", "interrupted"}
        assert set(host.runs().values()) == {1}

    run_scenario(tmp_path, scenario)


def test_after_a_restore_no_agent_runs_and_no_deadline_accepts(tmp_path):
    async def scenario(host):
        delivered = await hire(host, "approve", "deliver")
        await host.node.provider.drain(trio.Event())
        task = await hire(host, provider="bot", price="1")
        await trio.sleep(1)
        await host.crash()
        with offline_transaction(host.directory / "journal.db") as db:
            offline.quarantine(db, host.now_ns())
        await host.start()
        await trio.sleep(110)
        assert (await perform(host, op.SHOW, task=task)).state == "TASK_STATE_REJECTED"
        assert (await perform(host, op.SHOW, task=delivered)).paid == "0"
        assert not host.runs()

    run_scenario(tmp_path, scenario)


async def test_a_key_stored_by_the_first_release_still_gets_its_reply(tmp_path, nursery):
    with open_journal(stored.load(tmp_path / "journal.db", 3), trio.to_thread.run_sync) as journal:
        nursery.start_soon(journal.run)
        market = MarketStore(journal, MarketSettings, lambda: 0, random.randbytes)
        withdrawal = op.WITHDRAW.params(actor="bob", amount="3")
        assert (await market.perform(op.WITHDRAW, withdrawal, None, "key")).available == "7"
        assert market.read(lambda context: context.profile("bob")).available == 7


def test_a_request_of_the_first_release_keeps_its_fingerprint():
    hire = op.HIRE.params(actor="a", provider="b", text="x", price="1")
    released = dump(["hire", {"as": "a", "provider": "b", "text": "x", "price": "1"}])
    assert store._encoded("hire", hire) == released


def insert_transfer(kind, reference):
    row = f"NULL, 0, '{kind}', '{reference}', NULL, 'outside', 'bob', 'available', '1'"
    return f"INSERT INTO transfer VALUES ({row})"


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("UPDATE profile SET available = '999' WHERE name = 'bob'", "not the sum"),
        ("UPDATE profile SET held = '0'", "not to zero"),
        (insert_transfer("funding", "q"), "has no payment"),
        (insert_transfer("payment", "market:x"), "which is not a task"),
        (insert_transfer("withdrawal", "p"), "wrong accounts"),
        ("UPDATE deal SET waiting_on = 'bob'", "disagree with its record"),
        # A market in a real token whose every payout is missing.
        (
            "UPDATE meta SET value = CAST('eip155:1 0x01' AS BLOB) WHERE name = 'market_unit'",
            "has no payout of its amount",
        ),
        ("DELETE FROM entry WHERE number = 2", "has a gap"),
        ("UPDATE directory SET stars = 5", "disagrees with the tasks"),
        ("UPDATE running_balance SET held = '1'", "running balance"),
    ],
)
def test_verify_finds_damage(tmp_path, damage, problem):
    path = stored.load(tmp_path / "journal.db")
    with closing(sqlite3.connect(path)) as db:
        db.executescript(damage)
    with offline_snapshot(path) as db:
        assert problem in "\n".join(audit(db).problems)

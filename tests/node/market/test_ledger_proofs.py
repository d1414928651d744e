"""The market against a model that shares no code with it, then races, crashes and damage."""

import random
import sqlite3
from contextlib import closing, suppress
from functools import partial

import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tallynode.config.model import Agent, MarketSettings
from tallynode.journal import schema
from tallynode.journal.writer import offline_snapshot, offline_transaction, open_journal
from tallynode.node.market import audit as market_audit
from tallynode.node.market import operations as op
from tallynode.node.market.context import MarketContext
from tallynode.node.market.store import MarketStore
from tallynode.node.recovery import offline
from tallynode.node.recovery.audit import audit
from tallynode.node.support.errors import Refused
from tests.journal import stored
from tests.support.memory import open_cluster, run_seeded, service

NAMES = ("ann", "bob", "cat")
# (state, side, action): the next state. Sides are c and p, and o for the operator.
MODEL = {
    ("asked", "p", "approve"): "working",
    ("asked", "p", "reject"): "over",
    ("asked", "c", "cancel"): "over",
    ("working", "p", "deliver"): "delivered",
    ("reworking", "p", "deliver"): "delivered",
    ("disputed", "o", "rule"): "over",
    **{("working", side, "cancel"): "over" for side in "cp"},
    **{(state, "c", "accept"): "over" for state in ("delivered", "reworking")},
    **{(state, "c", "continue"): "reworking" for state in ("delivered", "reworking")},
    **{(s, x, "dispute"): "disputed" for s in ("working", "delivered", "reworking") for x in "cp"},
}


class Ledger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        schema.migrate(self.db)
        self.context = MarketContext(self.db, 0, None, MarketSettings(), random.Random(0).randbytes)
        self.free, self.tasks = dict.fromkeys(NAMES, 20), []
        for name in NAMES:
            self.perform(op.ADD_PROFILE, name=name)
            self.perform(op.DEPOSIT, name=name, amount="20")

    def teardown(self):
        self.db.close()

    def perform(self, operation, **fields):
        self.db.execute("BEGIN")
        with suppress(Refused), self.db:
            return operation.run(self.context, operation.params(**fields))

    @precondition(lambda self: sum(task["state"] != "over" for task in self.tasks) < 3)
    @rule(names=st.permutations(NAMES), price=st.integers(0, 25))
    def hire(self, names, price):
        c, p, outsider = names
        task = self.perform(op.HIRE, actor=c, provider=p, text="x", price=str(price)).id
        assert self.perform(op.SHOW, actor=outsider, task=task) is None
        self.tasks.append({"id": task, "c": c, "p": p, "o": None, "price": price, "state": "asked"})

    @precondition(lambda self: self.tasks)
    @rule(rng=st.randoms(use_true_random=True))
    def act(self, rng):
        task = rng.choice(self.tasks[-3:])
        for _ in range(4):  # Mostly moves that the model allows, so that tasks get far.
            moves = [key[1:] for key in MODEL if key[0] == task["state"] or rng.random() < 0.05]
            self.move(task, *rng.choice(moves or [key[1:] for key in MODEL]))

    def move(self, task, side, action):
        price, after = task["price"], MODEL.get((task["state"], side, action))
        if action == "approve" and self.free[task["c"]] < price:
            after = None
        share = {"accept": price, "rule": price // 3}.get(action, 0)
        split = {"ruling": "split", "price": str(share)} if action == "rule" else {}
        done = self.perform(
            op.DO, actor=task[side], task=task["id"], action=action, text="x", **split
        )
        assert (done is None) == (after is None)
        if after == "working":
            self.free[task["c"]] -= price
        elif after == "over" and task["state"] != "asked":
            self.free[task["p"]] += share
            self.free[task["c"]] += price - share
        task["state"] = after or task["state"]

    @rule(name=st.sampled_from(NAMES), amount=st.integers(1, 25))
    def withdraw(self, name, amount):
        done = self.perform(op.WITHDRAW, actor=name, amount=str(amount))
        assert (done is not None) == (amount <= self.free[name])
        self.free[name] -= amount if done else 0

    @invariant()
    def balances_agree(self):
        for name in NAMES:
            mine = [task for task in self.tasks if task["c"] == name]
            held = sum(task["price"] for task in mine if task["state"] not in ("asked", "over"))
            seen = self.perform(op.BALANCE, actor=name)
            assert (int(seen.available), int(seen.held)) == (self.free[name], held)
        assert list(market_audit.problems(self.db)) == []


TestLedger = Ledger.TestCase
TestLedger.settings = settings(max_examples=100, stateful_step_count=40)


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
        store = MarketStore(journal, MarketSettings, lambda: 0, random.randbytes)
        withdrawal = op.WITHDRAW.params(actor="bob", amount="3")
        assert (await store.perform(op.WITHDRAW, withdrawal, None, "key")).available == "7"
        assert store.read(lambda context: context.profile("bob")).available == 7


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
    ],
)
def test_verify_finds_damage(tmp_path, damage, problem):
    path = stored.load(tmp_path / "journal.db")
    with closing(sqlite3.connect(path)) as db:
        db.executescript(damage)
    with offline_snapshot(path) as db:
        assert problem in "\n".join(audit(db).problems)

"""The journal's two shortcuts: remembering recent records, and committing without the queue."""

import sqlite3
from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trio.testing
from msgspec.structs import replace

from tallynode.journal import database, meta, orders, recent, writer
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Order, OrderPhase
from tallynode.journal.thread import AdaptiveCommitter
from tallynode.journal.writer import open_journal
from tallynode.wire.a2a.documents import Brief
from tests.journal.test_writer import Disk, fail_writes

OLD = Order(provider=1, brief=Brief("t", "hi"), phase=OrderPhase.PREPARED, updated_at=1)
NEW = replace(OLD, updated_at=2)


@asynccontextmanager
async def running(directory, disk=None, committer=None):
    database.create(path := directory / "journal.db")
    with open_journal(path, disk or Disk(), committer=committer) as journal:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(journal.run)
            await journal.write(lambda db: orders.save(db, None, OLD))
            yield journal, nursery
            nursery.cancel_scope.cancel()


def stored(journal):
    return journal.read(lambda db: orders.get(db, OLD.key))


def change(db):
    orders.save(db, OLD, NEW)


async def test_a_record_is_remembered_but_not_shown_before_its_sync(tmp_path):
    async with running(tmp_path, disk := Disk()) as (journal, nursery):
        assert stored(journal) is OLD
        disk.may_sync = trio.Event()
        nursery.start_soon(journal.write, change)
        await trio.testing.wait_all_tasks_blocked()
        assert stored(journal) == OLD
        disk.may_sync.set()
        await trio.testing.wait_all_tasks_blocked()
        assert stored(journal) is NEW


@pytest.mark.parametrize("error", [ValueError, sqlite3.OperationalError])
@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_change_that_is_rolled_back_is_forgotten(tmp_path, error, is_shared):
    def fail(db):
        change(db)
        raise error

    async def write(transaction):
        with suppress(ValueError, JournalUnavailable):
            await journal.write(transaction)

    async with running(tmp_path) as (journal, _):
        async with trio.open_nursery() as writes:
            for transaction in (fail, lambda db: meta.put(db, "other", 1))[: 1 + is_shared]:
                writes.start_soon(write, transaction)
        assert stored(journal) == OLD


async def test_the_remembered_records_are_few_and_small(tmp_path):
    def add_many(db):
        for number in range(2 * recent.MAX_RECORDS):
            orders.save(db, None, replace(OLD, provider=2 + number))
        orders.save(db, OLD, replace(OLD, brief=Brief("t", "x" * recent.MAX_RECORD_BYTES)))
        return db.recent.records

    async with running(tmp_path) as (journal, _):
        records = await journal.write(add_many)
        assert len(stored(journal).brief.prompt) == recent.MAX_RECORD_BYTES
        assert len(records) <= recent.MAX_RECORDS and OLD.key not in records


async def write_alone(journal, times):
    """Return the names of the tasks in which the transactions ran."""

    def note(db):
        meta.put(db, "count", len(names))
        names.append(trio.lowlevel.current_task().name.rpartition(".")[2])

    names = []
    for _ in range(times):
        await journal.write(note)
    return names


async def test_lone_writes_skip_the_queue_and_overlapping_writes_share_it_again(tmp_path):
    async with running(tmp_path, committer=AdaptiveCommitter(lambda: 0)) as (journal, _):
        assert (await write_alone(journal, 100)).count("run") < 20
        before = journal.commits
        async with trio.open_nursery() as writers:
            for _ in range(40):
                writers.start_soon(write_alone, journal, 10)
        assert journal.commits - before < 50


async def test_a_direct_commit_that_fails_starts_no_effect_and_the_journal_recovers(tmp_path):
    async with running(tmp_path, committer=AdaptiveCommitter(lambda: 0)) as (journal, _):
        assert (await write_alone(journal, writer.LONE_AFTER_BATCHES + 1))[-1] != "run"
        fail_writes(journal.path)
        effects = []
        with pytest.raises(JournalUnavailable):
            await journal.write(change, lambda: effects.append("started"))
        assert stored(journal) == OLD and not effects
        await journal.write(change)
        assert stored(journal) == NEW and journal.failure is None


async def test_an_effect_that_fails_after_a_direct_commit_stops_the_node(tmp_path):
    with pytest.RaisesGroup(ZeroDivisionError):
        async with running(tmp_path, committer=AdaptiveCommitter(lambda: 0)) as (journal, _):
            await write_alone(journal, writer.LONE_AFTER_BATCHES + 1)
            with suppress(ZeroDivisionError):  # A handler's error is only logged.
                await journal.write(change, lambda: 1 / 0)
            await trio.sleep(10)

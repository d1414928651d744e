"""Group commit, and what a failed commit leaves behind."""

import os
import sqlite3
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import trio
import trio.testing

from tallynode.journal import database, meta, writer
from tallynode.journal.errors import JournalLocked, JournalUnavailable
from tallynode.journal.writer import offline_snapshot, open_journal

put, get = (
    lambda name: lambda db: meta.put(db, name, 1),
    lambda name: lambda db: meta.get(db, name),
)


class Disk:
    """Runs the journal's blocking calls. While `may_sync` is unset, a commit waits to sync."""

    def __init__(self):
        self.may_sync = trio.Event()
        self.may_sync.set()

    async def __call__(self, call):
        await self.may_sync.wait()
        return call()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "node").mkdir()
    database.create(tmp_path / "node" / "journal.db")
    return tmp_path / "node" / "journal.db"


@asynccontextmanager
async def running(path, run_blocking=None, on_reopen=lambda: None):
    with open_journal(path, run_blocking or Disk()) as journal:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(journal.run, on_reopen)
            yield journal
            nursery.cancel_scope.cancel()


def swap_log(path, file, flags):
    """Point SQLite's descriptor of the log elsewhere, so that the kernel fails its calls."""
    for entry in Path("/proc/self/fd").iterdir():
        if entry.resolve() == database.log_of(path).resolve():
            other = os.open(file, flags)
            os.dup2(other, int(entry.name))
            os.close(other)


def fail_writes(path):
    swap_log(path, database.log_of(path), os.O_RDONLY)


def fail_syncs(path):
    swap_log(path, os.devnull, os.O_RDWR)


def commits_in_log(path):
    data = database.log_of(path).read_bytes()
    frame = 24 + int.from_bytes(data[8:12])
    return sum(data[at + 4 : at + 8] != bytes(4) for at in range(32, len(data), frame))


async def test_writes_that_wait_together_share_one_commit(path):
    async with running(path, trio.to_thread.run_sync) as journal:
        async with trio.open_nursery() as nursery:
            for n in range(200):
                nursery.start_soon(journal.write, put(f"k{n}"))
        # The writer may wake before the last of them has queued.
        assert 1 <= journal.commits == commits_in_log(path) <= 2
        assert all(journal.read(get(f"k{n}")) for n in range(200))
        synchronous = await journal.write(lambda db: db.execute("PRAGMA synchronous").fetchone())
        assert synchronous == (2,)  # FULL: every commit is synced.


async def test_a_lone_transaction_that_fails_leaves_nothing(path):
    def half_done(db):
        meta.put(db, "half", 1)
        raise LookupError

    async with running(path) as journal:
        with pytest.raises(LookupError):
            await journal.write(half_done)
        await journal.write(put("next"))
        assert (journal.read(get("half")), journal.read(get("next"))) == (None, 1)


async def test_a_write_that_changes_nothing_commits_nothing(path):
    async with running(path) as journal:
        assert await journal.write(get("absent")) is None
        assert journal.commits == 0


@pytest.mark.parametrize("error", [ValueError, sqlite3.IntegrityError])
async def test_one_failed_transaction_spares_its_batch(path, error):
    effects = []

    def half_done(db):
        meta.put(db, "half", 1)
        raise error

    async def fail():
        with pytest.raises(error):
            await journal.write(half_done, partial(effects.append, "half"))

    disk = Disk()
    async with running(path, disk) as journal:
        disk.may_sync = trio.Event()
        async with trio.open_nursery() as nursery:
            for job in (
                partial(journal.write, put("holds the writer")),
                partial(journal.write, put("before"), partial(effects.append, "before")),
                fail,
                partial(journal.write, put("after"), partial(effects.append, "after")),
            ):
                nursery.start_soon(job)
                await trio.testing.wait_all_tasks_blocked()
            disk.may_sync.set()
        assert [journal.read(get(name)) for name in ("before", "half", "after")] == [1, None, 1]
        assert (effects, journal.commits) == (["before", "after"], 2)


@pytest.mark.behaviour(63)
async def test_nothing_shows_before_the_sync_and_cancelling_stops_only_the_wait(path):
    disk, effects = Disk(), []
    async with running(path, disk) as journal:
        disk.may_sync = trio.Event()
        async with trio.open_nursery() as nursery:
            for name in ("in the batch", "in the queue"):
                nursery.start_soon(journal.write, put(name), partial(effects.append, name))
                await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        assert (journal.read(get("in the batch")), effects) == (None, [])
        with pytest.raises(JournalLocked), offline_snapshot(path):
            pass
        disk.may_sync.set()
        await trio.testing.wait_all_tasks_blocked()
        assert effects == ["in the batch", "in the queue"]
    with offline_snapshot(path) as db:
        assert all(meta.get(db, name) for name in effects)


async def test_the_queue_is_bounded(path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_QUEUED", 1)
    disk = Disk()
    async with running(path, disk) as journal, trio.open_nursery() as nursery:
        disk.may_sync = trio.Event()
        for name in "ab":
            nursery.start_soon(journal.write, put(name))
            await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(JournalUnavailable, match="queue is full"):
            await journal.write(put("c"))
        disk.may_sync.set()


@pytest.mark.behaviour(62)
@pytest.mark.parametrize("fault", [fail_writes, fail_syncs])
async def test_an_io_error_fails_the_batch_and_has_no_effect(path, fault, autojump_clock):
    effects = []
    async with running(path) as journal:
        await journal.write(put("old"))
        journal.close()  # Moves it out of the log, which is about to be unreadable.
        await journal.write(put("opens the log"))
        fault(path)
        with pytest.raises(JournalUnavailable, match="I/O error"):
            await journal.write(put("lost"), partial(effects.append, "lost"))
        assert "I/O error" in journal.failure
        await journal.write(put("new"))
        assert [journal.read(get(name)) for name in ("old", "lost", "new")] == [1, None, 1]
        assert (effects, journal.failure) == ([], None)


async def test_the_journal_recovers_by_itself_after_a_failed_reopen(path, autojump_clock):
    """Every request reads before it writes, so no write would come to reopen the journal."""
    reopened = []
    async with running(path, on_reopen=partial(reopened.append, True)) as journal:
        await journal.write(put("old"))
        fail_writes(path)
        away = path.parent.rename(path.parent.with_name("away"))
        with suppress(JournalUnavailable):
            await journal.write(put("lost"))
        await trio.sleep(10)
        with pytest.raises(JournalUnavailable):
            journal.read(get("old"))
        away.rename(path.parent)
        await trio.sleep(10)
        assert (journal.read(get("old")), journal.failure, reopened) == (1, None, [True])

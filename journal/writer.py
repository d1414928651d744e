"""The open journal, with group commit.

A read runs at once on the event loop. A write is a function of a connection, and is queued. One
task, `Journal.run`, takes the queued writes as a batch, runs each in its own savepoint, and commits
the batch with a single sync. Only then does it call each write's `then` and wake its caller. While
writes come one at a time and the disk is quick, `Journal.write` skips the queue and commits in the
caller's task. The code calls that a *direct commit*.

If a commit fails, nobody knows whether it reached the disk. Every write of the batch gets
`JournalUnavailable`, the journal is reopened, and `on_reopen` lets the node resume whatever the
journal turns out to hold.
"""

import logging
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import trio
from attrs import Factory, define

from tallynode.journal import database, high_water, lock, meta
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalLocked, JournalUnavailable, JournalUnusable
from tallynode.journal.recent import RecentRecords
from tallynode.journal.thread import AdaptiveCommitter
from tallynode.wire.errors import Malformed

log = logging.getLogger(__name__)

T = TypeVar("T")

# Runs a blocking call to its end. The daemon uses a thread, and a simulation calls it directly.
RunBlocking = Callable[[Callable[[], Any]], Awaitable[Any]]

MAX_QUEUED = 20_000
MAX_BATCH = 256  # Transactions run on the event loop, which one batch must not hold for long.
# Direct commits begin after this many batches in a row have each held only one write.
LONE_AFTER_BATCHES = 8
# After this many direct commits in a row, the next write takes the queue.
MAX_DIRECT_COMMITS = 15
PAUSE_AFTER_FAILURE_SECS = 0.1
PROBE_EVERY_SECS = 1.0
PROBE_BYTES = 1 << 17


@define
class _Write(Generic[T]):
    """A queued write, and its outcome once `done` is set."""

    transaction: Callable[[Db], T]
    then: Callable[[], None] | None
    done: trio.Event = Factory(trio.Event)
    result: Any = None
    error: Exception | None = None


def _probe(db: Db) -> None:
    """Test the disk with a write that needs more space than a sale, and leaves no row behind."""
    meta.put(db, meta.PROBE, bytes(PROBE_BYTES))
    meta.drop(db, meta.PROBE)


class Journal:
    """The database of a running node. Get one from `open_journal`, and start `run` to write."""

    def __init__(
        self, path: Path, run_blocking: RunBlocking, committer: AdaptiveCommitter | None = None
    ) -> None:
        self.path = path
        self.commits = 0  # The number of commits that this process has made.
        self.failure: str | None = None  # Why the last batch failed, or None if it succeeded.
        self._run_scan = run_blocking
        self._run_commit = committer.run if committer else run_blocking
        self._committer = committer
        self._on_reopen: Callable[[], None] = lambda: None
        self._on_commit: Callable[[float], None] = lambda secs: None
        self._lone_batches = self._direct_commits = 0
        # If the `then` of a direct commit raises, `run` raises the same error to stop the node.
        self._effect_error: Exception | None = None
        self._queue: list[_Write[Any]] = []
        self._queued = trio.Event()
        self._scanning = trio.Lock()
        self._connections: tuple[Db, Db] | None = None
        self._recent = RecentRecords()
        self._in_batch = False
        self._commit_count = 0  # The number of the last commit in the journal's whole life.
        self._mark = high_water.MarkWriter(path)

    def read(self, query: Callable[[Db], T]) -> T:
        """Run a short, indexed query on the event loop. The query sees only synced writes."""
        if self._connections is None:
            raise JournalUnavailable(self.failure or "the journal is closed")
        writer, reader = self._connections
        try:
            # During a batch the writing connection shows unsynced rows. At other times it is the
            # quicker one, because every commit empties the cache of the reading connection.
            return query(reader if self._in_batch else writer)
        except (sqlite3.DatabaseError, Malformed) as error:
            raise JournalUnavailable(f"the journal cannot be read: {error} ({self.path})") from None

    async def scan(self, query: Callable[[Db], T]) -> T:
        """Run a long query on one snapshot, off the event loop."""

        def on_snapshot() -> T:
            with database.explained(self.path), closing(database.connect(self.path)) as db:
                db.execute("BEGIN")
                return query(db)

        # Scans run one at a time, so that they never use up the threads that commits need.
        async with self._scanning:
            result: T = await self._run_scan(on_snapshot)
        return result

    async def write(
        self,
        transaction: Callable[[Db], T],
        then: Callable[[], None] | None = None,
        *,
        within_secs: float = 0,
    ) -> T:
        """Run `transaction`, and return its result once its changes are on disk.

        If `transaction` raises, none of its changes is stored. Otherwise `then` is called after the
        sync. Cancelling the caller stops only the wait: the write and `then` still happen.

        A write that is not urgent gives `within_secs`. It then waits up to that long for another
        write, so that both share one sync.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if len(self._queue) >= MAX_QUEUED:
            raise JournalUnavailable("the journal's write queue is full")
        write = _Write(transaction, then)
        if self._committer and not within_secs and self._try_skip_queue(self._committer):
            self._commit_directly([write], self._committer)
        else:
            await self._wait_in_queue(write, within_secs)
        if write.error is not None:
            raise write.error
        result: T = write.result
        return result

    async def _wait_in_queue(self, write: _Write[Any], within_secs: float) -> None:
        self._queue.append(write)
        try:
            if within_secs:
                with trio.move_on_after(within_secs):
                    await write.done.wait()
        finally:
            if not write.done.is_set():
                self._queued.set()
        await write.done.wait()

    async def run(
        self,
        on_reopen: Callable[[], None] = lambda: None,
        on_commit: Callable[[float], None] = lambda secs: None,
    ) -> NoReturn:
        """Commit the queued writes in batches, for as long as the node runs.

        `on_reopen` is called between batches after one has failed, because a failed batch may have
        reached the disk without its effects. `on_commit` receives the seconds that each sync took.
        """
        self._on_reopen, self._on_commit = on_reopen, on_commit
        while True:
            if not self._queue:
                await self._wait_for_work()
            if self._effect_error is not None:
                raise self._effect_error
            batch, self._queue = self._queue[:MAX_BATCH], self._queue[MAX_BATCH:]
            self._lone_batches = self._lone_batches + 1 if len(batch) == 1 else 0
            try:
                if commit := self._run_writes(batch):
                    began = trio.current_time()
                    await self._run_commit(commit)
                    self._note_commit(began)
                else:
                    await trio.lowlevel.checkpoint()
            except (sqlite3.Error, JournalUnavailable) as error:
                self._fail(batch, error)
                await trio.sleep(PAUSE_AFTER_FAILURE_SECS)
                continue
            self._finish(batch)
            if self._queue:  # A commit that ran on the event loop has not let other tasks run.
                await trio.lowlevel.checkpoint()

    def _try_skip_queue(self, committer: AdaptiveCommitter) -> bool:
        """Return True, and count a direct commit, if no other write would share this one's commit.

        Only the queue can show that writes have begun to overlap, so some writes still take it.
        """
        if self._queue or self._in_batch or self.failure or not committer.is_disk_quick():
            return False
        if self._lone_batches < LONE_AFTER_BATCHES or self._direct_commits >= MAX_DIRECT_COMMITS:
            self._direct_commits = 0
            return False
        self._direct_commits += 1
        return True

    def _commit_directly(self, batch: list[_Write[Any]], committer: AdaptiveCommitter) -> None:
        """Do in the caller's task what `run` would do, which saves two task switches."""
        try:
            if commit := self._run_writes(batch):
                began = trio.current_time()
                committer.run_here(commit)
                self._note_commit(began)
        except (sqlite3.Error, JournalUnavailable) as error:
            self._fail(batch, error)
            self._queued.set()
            return
        try:
            self._finish(batch)
        except Exception as error:  # An effect that cannot start must stop the node.
            self._effect_error = error
            self._queued.set()
            raise

    def _note_commit(self, began: float) -> None:
        self._on_commit(trio.current_time() - began)
        self.commits += 1
        if self.failure is not None:
            log.warning("the journal takes writes again")
            self.failure = None

    def _finish(self, batch: list[_Write[Any]]) -> None:
        self._in_batch = False
        self._recent.unsynced.clear()
        for write in batch:
            if write.then is not None and write.error is None:
                write.then()
            write.done.set()

    async def _wait_for_work(self) -> None:
        self._queued = trio.Event()
        if self.failure is None:
            await self._queued.wait()
        else:
            # A request reads before it writes, and so queues no write while the journal is closed.
            # Without the probe, nothing would ever reopen the journal.
            with trio.move_on_after(PROBE_EVERY_SECS):
                await self._queued.wait()
        self._queue = self._queue or [_Write(_probe, None)]

    def _run_writes(self, batch: list[_Write[Any]]) -> Callable[[], None] | None:
        """Run a batch, and return the function that commits it, or None if nothing has changed."""
        self._in_batch = True
        db, _ = self._connections or self._reopen()
        before = db.total_changes
        db.execute("BEGIN IMMEDIATE")
        shared = len(batch) > 1  # A lone write needs no savepoint: a rollback undoes it.
        for write in batch:
            changes_so_far = db.total_changes
            if shared:
                db.execute("SAVEPOINT write")
            try:
                write.result = write.transaction(db)
            except Exception as error:
                if isinstance(error, sqlite3.Error) and not isinstance(
                    error, sqlite3.IntegrityError
                ):
                    raise  # A storage error may have rolled back the other savepoints too.
                if isinstance(error, Malformed):
                    error = JournalUnavailable(f"a journal record is damaged: {error}")
                write.error = error
                if db.total_changes != changes_so_far:
                    self._recent.records.clear()
                if shared:
                    db.execute("ROLLBACK TO write")
            if shared:
                db.execute("RELEASE write")
        if db.total_changes == before or all(write.error is not None for write in batch):
            db.rollback()
            return None
        high_water.set_count(db, self._commit_count + 1)

        def commit() -> None:
            db.commit()
            self._commit_count += 1
            self._mark.write(self._commit_count)

        return commit

    def _fail(self, batch: list[_Write[Any]], error: Exception) -> None:
        if self.failure is None:
            log.error("the journal refused a write; nothing starts until it takes one: %s", error)
        self.failure = f"the journal refused a write: {error} ({self.path})"
        for write in batch:
            write.error = JournalUnavailable(self.failure)
            write.done.set()
        self.close()
        try:
            self._reopen()
        except JournalUnavailable as cause:
            self.failure = f"the journal cannot be reopened: {cause}"

    def _reopen(self) -> tuple[Db, Db]:
        try:
            connections = self.open()
            self._on_reopen()
        except (JournalLocked, JournalUnusable, JournalUnavailable) as error:
            self.close()
            raise JournalUnavailable(str(error).partition("\n")[0]) from None
        return connections

    def open(
        self, inspect: Callable[[Db], object] = lambda db: None, without_log: int | None = None
    ) -> tuple[Db, Db]:
        writer = database.open_checked(self.path, without_log)
        try:
            with database.explained(self.path):
                try:
                    inspect(writer)
                except Malformed as error:
                    raise database.damaged(self.path, error) from None
                self._commit_count = high_water.count(writer)
                reader = database.connect(self.path)
        except BaseException:
            database.close_untouched(writer, self.path)
            raise
        reader.execute("PRAGMA query_only = ON")
        self._recent = writer.recent = reader.recent = RecentRecords()
        reader.sees_unsynced = False
        self._connections = writer, reader
        return self._connections

    def close(self) -> None:
        for db in self._connections or ():
            db.close()
        self._connections = None
        self._mark.close()


@contextmanager
def open_journal(
    path: Path,
    run_blocking: RunBlocking,
    inspect: Callable[[Db], object] = lambda db: None,
    committer: AdaptiveCommitter | None = None,
) -> Iterator[Journal]:
    """Lock and open the journal at `path`.

    `inspect` reads the records that the start relies on, so that damage in them is reported before
    anything is written. `run_blocking` runs scans, and also commits unless `committer` is given.
    """
    journal = Journal(path, run_blocking, committer)
    with lock.own(path), closing(journal):
        database.require_whole_log(path)
        journal.open(inspect, database.count_without_log(path))
        yield journal


@contextmanager
def offline_snapshot(path: Path) -> Iterator[Db]:
    """Open the journal of a stopped node. Changes are stored only if the caller commits."""
    with lock.own(path), database.explained(path):
        database.require_whole_log(path)
        db = database.open_checked(path, database.count_without_log(path))
        try:
            db.execute("BEGIN")
            yield db
        except Malformed as error:
            raise database.damaged(path, error) from None
        finally:
            if db.in_transaction or not db.total_changes:
                database.close_untouched(db, path)
            db.close()


@contextmanager
def offline_transaction(path: Path) -> Iterator[Db]:
    """Run one transaction on the journal of a stopped node, and commit it on success."""
    with offline_snapshot(path) as db:
        yield db
        high_water.set_count(db, number := high_water.count(db) + 1)
        db.commit()
        with closing(high_water.MarkWriter(path)) as mark:
            mark.write(number)

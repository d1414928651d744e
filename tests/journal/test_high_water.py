"""A journal that has gone back in time is refused, and a good one never is."""

import shutil
from contextlib import contextmanager

import pytest
import trio

from tallynode.journal import database, high_water, meta
from tallynode.journal.errors import JournalUnusable
from tallynode.journal.writer import offline_snapshot, offline_transaction, open_journal
from tallynode.node.recovery import offline
from tests.journal import stored
from tests.support.daemon import service


@pytest.fixture
def path(tmp_path):
    (tmp_path / "node").mkdir()
    database.create(tmp_path / "node" / "journal.db")
    return tmp_path / "node" / "journal.db"


def files(path):
    return {file: file.read_bytes() for file in path.parent.iterdir() if file.suffix != ".owner"}


def put_back(path, kept):
    for file in files(path):
        file.unlink()
    for file, data in kept.items():
        file.write_bytes(data)


def run(path, commits=2, *, killed=False, checkpoint_after=None):
    """Make some commits, and return the files as they were after each. A kill keeps the log."""
    states = []

    async def main(journal):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(journal.run)
            for number in range(commits):
                await journal.write(lambda db: meta.put(db, "value", len(states)))
                if number == checkpoint_after:
                    journal.read(lambda db: db.execute("PRAGMA wal_checkpoint").fetchall())
                states.append(files(path))
            nursery.cancel_scope.cancel()

    with open_journal(path, trio.to_thread.run_sync) as journal:
        trio.run(main, journal)
    if killed:
        put_back(path, states[-1])
    return states


@contextmanager
def refused(path):
    before = files(path)
    with pytest.raises(JournalUnusable, match=r"(?s)gone back in time.*tallynode restore"):
        yield
    assert files(path) == before


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("format_3", [False, True])
def test_an_earlier_copy_is_refused_whether_or_not_a_log_is_left(path, killed, format_3):
    stored.load(path, 3) if format_3 else run(path)
    earlier = path.read_bytes()
    run(path)
    run(path, killed=killed)
    path.write_bytes(earlier)
    with pytest.raises(JournalUnusable, match="tallynode restore"):
        run(path)
    if not format_3:  # With another format's file, the log may just look like damage.
        with refused(path), offline_snapshot(path):
            pass


def test_a_copy_from_before_the_last_checkpoint_is_refused(path):
    states = run(path, 6, killed=True, checkpoint_after=2)
    path.write_bytes(states[1][path])
    with refused(path):
        run(path)


@pytest.mark.parametrize("loss", ["deleted", "emptied", "last commit cut"])
def test_a_lost_log_is_refused(path, loss):
    run(path, killed=True)
    log = database.log_of(path)
    if loss == "deleted":
        log.unlink()
    else:
        log.write_bytes(b"" if loss == "emptied" else log.read_bytes()[:-100])
    with pytest.raises(JournalUnusable, match="gone back in time"):
        run(path)


def test_an_offline_write_raises_the_mark_too(path):
    earlier = path.read_bytes()
    with offline_transaction(path) as db:
        meta.put(db, "imported", 1)
    path.write_bytes(earlier)
    with refused(path):
        run(path)


def test_no_crash_or_power_loss_makes_a_good_journal_fail(path):
    """The mark is not synced, so the disk may hold any earlier mark, a part of one, or none."""
    stored.load(path, 3)
    mark, log = high_water.mark_of(path), database.log_of(path)
    states = run(path, 5, checkpoint_after=2)
    for number, state in enumerate(states):
        marks = [earlier[mark] for earlier in states[: number + 1]]
        for left in (*marks, b"", bytes(12), b"\xff" * 12, marks[-1][:7], None):
            put_back(path, state)
            mark.unlink() if left is None else mark.write_bytes(left)
            run(path, 1)
        if number:  # The power failed during this commit, before its mark was written.
            put_back(path, state | {mark: marks[-2]})
            if len(state[log]) > len(states[number - 1][log]):
                log.write_bytes(state[log][:-100])
            run(path, 1)


def test_a_restore_goes_ahead_of_the_journal_that_it_replaces(path, tmp_path):
    run(path)
    offline.backup(path.parent, tmp_path / "copy")
    mark = high_water.mark_of(path)
    stale_mark = run(path, 5)[0][mark]
    mark.write_bytes(stale_mark)
    replaced = offline.restore(path.parent, tmp_path / "copy").previous
    restored = files(path)
    mark.write_bytes(stale_mark)  # As after a power loss.
    run(path)
    put_back(path, restored)
    shutil.copy(replaced, path)
    with refused(path):
        run(path)


def test_a_daemon_exits_65_until_restore_and_a_moved_directory_starts(daemons, tmp_path):
    node = daemons("node", [service("free")]).start()
    journal = node.directory / "journal.db"
    node.stop()
    earlier = journal.read_bytes()
    node.start().kill()
    shutil.copytree(node.directory, tmp_path / "moved", ignore=shutil.ignore_patterns("*.sock"))
    assert offline.verify(tmp_path / "moved").ok

    database.log_of(journal).unlink()
    done = node.cli("run", timeout=60)
    assert done.returncode == 65 and f"tallynode restore {journal}" in done.stderr.decode()
    assert journal.read_bytes() == earlier
    node.json("restore", journal)
    assert node.start().json("verify")["ok"]

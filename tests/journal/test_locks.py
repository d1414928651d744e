"""One owner at a time."""

import os
import subprocess
import sys

import pytest

from tallynode.journal import database, meta
from tallynode.journal.errors import JournalLocked
from tallynode.journal.writer import offline_snapshot, offline_transaction, open_journal
from tests.support.daemon import eventually, service


@pytest.mark.behaviour(58)
def test_a_second_opener_in_this_process_is_refused(tmp_path):
    database.create(path := tmp_path / "journal.db")
    with open_journal(path, None) as journal:
        for opener in (open_journal(path, None), offline_snapshot(path), offline_transaction(path)):
            with pytest.raises(JournalLocked, match=f"process {os.getpid()}\n"), opener:
                pass
        assert journal.read(lambda db: meta.get(db, "absent")) is None
    with open_journal(path, None):
        pass


@pytest.mark.behaviour(58)
@pytest.mark.parametrize("sidecar", ["kept", "deleted"])
def test_a_second_daemon_exits_75_and_names_the_holder(daemons, tmp_path, sidecar):
    node = daemons("node").start()
    # Both open and close further connections, which must not cost the daemon its lock.
    node.json("backup", tmp_path / "copy")
    node.json("verify")
    for command in (["run"], ["restore", tmp_path / "copy"]):
        if sidecar == "deleted":
            (node.directory / "journal.db.owner").unlink()
        done = node.cli(*command)
        assert done.returncode == 75, done.stderr
        assert f"in use by process {node.process.pid} " in done.stderr.decode()
    script = "import sqlite3; sqlite3.connect('journal.db', timeout=0).execute('DELETE FROM meta')"
    other = subprocess.run([sys.executable, "-c", script], cwd=node.directory, capture_output=True)
    assert b"database is locked" in other.stderr
    node.kill()
    assert node.start().json("verify")["ok"]


@pytest.mark.behaviour(59)
def test_a_stopping_daemon_owns_the_journal_until_its_task_is_gone(daemons):
    stubborn = ["/bin/sh", "-c", "trap '' TERM; echo $$ > marks/pid; exec sleep 600"]
    seller = daemons("seller", [service("work", 25, command=stubborn)])
    seller.node["stop_timeout_secs"] = 1
    seller.start()
    buyer = daemons("buyer")
    buyer.peers = [seller.as_peer()]
    buyer.start().json("buy", "seller", "work", "x", "--task-id", "t", "--no-wait")
    file = seller.marks / "pid"
    task = int(eventually(lambda: file.exists() and file.read_text()))

    def released():
        try:
            with offline_snapshot(seller.directory / "journal.db"):
                return True
        except JournalLocked:
            return False

    assert not released()
    seller.process.terminate()
    eventually(released, 60)
    assert not os.path.exists(f"/proc/{task}")
    assert seller.process.wait(60) == 0
    assert seller.start().task("t")["detail"] == "outcome_unknown"


@pytest.mark.behaviour(64)
def test_journals_that_share_a_stem_share_no_file(tmp_path):
    paths = [tmp_path / "journal.a", tmp_path / "journal.b"]
    for path in paths:
        database.create(path)
    with offline_transaction(paths[0]) as a, offline_transaction(paths[1]) as b:
        meta.put(a, "name", b"journal.a")
        meta.put(b, "name", b"journal.b")
    for path in paths:
        with offline_snapshot(path) as db:
            assert meta.get(db, "name") == path.name.encode()

"""A journal that cannot be trusted stops the start, and is left as it was."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tallynode.config.load import load
from tallynode.journal import database
from tallynode.journal.errors import JournalUnusable
from tallynode.node.daemon import own_journal
from tallynode.node.recovery import offline
from tests.journal import stored

PAGE = 4096


def test_an_old_sqlite_is_refused_with_the_version_that_is_needed(tmp_path, monkeypatch):
    database.create(path := tmp_path / "journal.db")
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 29, 0))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.29.0")
    with pytest.raises(JournalUnusable, match=r"needs SQLite 3\.30 or later.* has SQLite 3\.29\.0"):
        database.connect(path)
    with pytest.raises(JournalUnusable, match="needs SQLite"):
        database.create(tmp_path / "new.db")
    assert not (tmp_path / "new.db").exists()
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 30, 0))
    database.connect(path).close()


def sql(script):
    def change(path):
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)

    return change


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def leave_log(path):
    """As a killed daemon does: the last commit is only in the log."""
    log = database.log_of(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("INSERT INTO meta VALUES ('last', 1)")
        files = {file: file.read_bytes() for file in (path, log)}
    for file, data in files.items():
        file.write_bytes(data)


def root_of(path, name):
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        return (db.execute(query, (name,)).fetchone()[0] - 1) * PAGE


def garble_schema(path):
    overwrite(path, path.read_bytes().index(b"CREATE TABLE launch"), b"CR\xff\xfeTE")


def foreign(path):
    path.unlink()
    sql("PRAGMA journal_mode = WAL; CREATE TABLE meta (name, value)")(path)


# For each kind of damage: a change before the last commit, a change after that commit, and the
# cause that the error must name.
DAMAGE = {
    "header": (None, lambda path: overwrite(path, 0, b"x" * 100), "is damaged"),
    "schema page": (None, lambda path: overwrite(path, 100, b"\xff" * 400), "is damaged"),
    "schema text": (None, garble_schema, "is damaged"),
    "table": (None, lambda p: overwrite(p, root_of(p, "admission"), bytes(PAGE)), "is damaged"),
    "truncated": (None, lambda path: os.truncate(path, path.stat().st_size // 2), "is damaged"),
    "one byte": (None, lambda path: os.truncate(path, 1), "is damaged"),
    "record": (
        sql("UPDATE admission SET body = x'c1'"),
        None,
        "is damaged: admission 5: MessagePack data is malformed",
    ),
    "trigger": (sql("DROP TRIGGER launch_is_paid"), None, "lacks launch_is_paid"),
    "foreign": (foreign, None, "is not a tallynode journal"),
    "newer": (sql("PRAGMA user_version = 99"), None, "has format 99, newer"),
    "format 1": (sql("PRAGMA user_version = 1"), None, "has format 1, which no released"),
    "format 2": (sql("PRAGMA user_version = 2"), None, "has format 2, which no released"),
    "emptied": (None, lambda path: os.truncate(path, 0), "is empty"),
    "missing": (None, lambda path: path.unlink(), "is missing"),
}


@pytest.fixture
def node(daemons):
    node = daemons("node")
    node.write_config()
    node.journal = stored.load(node.directory / "journal.db")
    return node


def files(node):
    found = node.directory.glob("journal.db*")
    return {file.name: file.read_bytes() for file in found if file.suffix != ".owner"}


def damage(node, name, *, killed):
    before, after, cause = DAMAGE[name]
    for change in (before, killed and leave_log, after):
        if change:
            change(node.journal)
    return cause


def assert_exits_65(done, cause):
    assert done.returncode == 65, done.stderr
    assert cause in done.stderr.decode()
    assert b"journal.db" in done.stderr and b"Traceback" not in done.stderr


@pytest.mark.parametrize("name", DAMAGE)
def test_the_daemon_exits_65_and_leaves_journal_and_log_alone(node, name):
    cause = damage(node, name, killed=True)
    before = files(node)
    assert before["journal.db-wal"]
    assert_exits_65(node.cli("run", timeout=60), cause)
    assert files(node) == before


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_also_refused_after_a_clean_stop(node, name):
    cause = damage(node, name, killed=False)
    before = files(node)
    with pytest.raises(JournalUnusable, match=cause), own_journal(load(node.config), None):
        pass
    assert files(node) == before


@pytest.mark.parametrize("name", DAMAGE)
def test_verify_finds_the_damage_and_changes_nothing(node, name):
    damage(node, name, killed=True)
    before = files(node)
    try:
        assert not offline.verify(node.directory).ok
    except JournalUnusable as error:
        assert "journal.db" in str(error)
    assert files(node) == before


@pytest.mark.parametrize("offset", [0, 17, PAGE], ids=["magic", "salt", "first commit"])
def test_a_damaged_log_is_not_taken_for_a_shorter_one(node, offset):
    log = database.log_of(node.journal)
    with closing(sqlite3.connect(node.journal, isolation_level=None)) as db:
        for name in "abc":
            db.execute("INSERT INTO meta VALUES (?, 1)", (name,))
        kept = {file: file.read_bytes() for file in (node.journal, log)}
    for file, data in kept.items():
        file.write_bytes(data)
    overwrite(log, offset, b"damage")
    before = files(node)
    with pytest.raises(JournalUnusable, match="its log"), own_journal(load(node.config), None):
        pass
    assert files(node) == before


@pytest.mark.parametrize("tear", [lambda d: d[:-100], lambda d: d[:-100] + b"x" * 100])
def test_a_last_commit_torn_by_a_power_cut_is_no_damage(node, tear):
    leave_log(node.journal)
    log = database.log_of(node.journal)
    log.write_bytes(tear(log.read_bytes()))
    assert offline.verify(node.directory).ok


def test_a_network_file_system_is_refused(node, tmp_path):
    device = node.directory.stat().st_dev
    mounts = tmp_path / "mountinfo"
    numbers = f"{os.major(device)}:{os.minor(device)}"
    mounts.write_text(f"36 25 {numbers} / /srv rw,relatime shared:1 - nfs4 files:/srv rw\n")
    script = (
        "import pathlib; from tallynode.journal import lock; from tallynode.node.cli import main;"
        f"lock.MOUNTS = pathlib.Path({str(mounts)!r}); main.main()"
    )
    before = files(node)
    command = [sys.executable, "-c", script, "--config", node.config, "run"]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert_exits_65(done, "network file system (nfs4)")
    assert files(node) == before


def test_a_backup_is_not_run_as_it_is(node, tmp_path):
    offline.backup(node.directory, tmp_path / "copy")
    shutil.copy(tmp_path / "copy", node.journal)
    before = files(node)
    assert_exits_65(node.cli("run", timeout=60), f"tallynode restore {node.journal}")
    assert files(node) == before
    assert node.json("restore", node.journal)["tasks"]
    assert offline.verify(node.directory).ok

"""Finding and reading the stores, and taking all of them or nothing."""

import fcntl
import os
import sqlite3
from contextlib import closing

import pytest

from tallynode.node.net_import import stores
from tallynode.node.support.errors import Refused

JOURNAL, ENGINE, LOG = "a2a-journal.json", "payment-engine.json", "billing.jsonl"


def dump(node):
    """Return the journal as SQL, without the count that every commit raises."""
    with closing(sqlite3.connect(node.directory / "journal.db")) as db:
        return [line for line in db.iterdump() if 'INTO "commit_count"' not in line]


def assert_refused(migration, node, cause, *names):
    before = dump(node)
    with pytest.raises(Refused, match=cause):
        migration.into(node, *names)
    assert dump(node) == before


def test_the_command_finds_renamed_stores_and_leaves_them_as_they_are(migration):
    for number, file in enumerate(sorted(migration.stores.iterdir())):
        file.rename(migration.stores / f"store {number}").chmod(0o400)
    (migration.stores / "store 0.owner").touch(0o400)
    (migration.stores / "store 0.tmp.12.1").write_text('{"records": [')
    (migration.stores / "notes").write_text("ImportedHost on Monday.")

    def files():
        return {
            file: (file.read_bytes(), file.stat().st_mtime_ns)
            for file in migration.stores.iterdir()
        }

    seller, before = migration.node("seller"), files()
    done = seller.cli("import", migration.stores)
    assert done.returncode == 0, done.stderr
    words = " ".join(done.stdout.decode().split())
    assert f"admission journal: {migration.stores}/store 0" in words
    assert f"not a store: {migration.stores}/notes" in words
    assert "revoked of 3221756434078359521 cannot run" in words
    assert files() == before
    assert migration.contents(seller)[0]["completed"].launched


def test_a_running_net_or_daemon_is_refused(migration):
    seller = migration.node("seller")
    with (migration.stores / f"{JOURNAL}.owner").open("w") as sidecar:
        fcntl.flock(sidecar, fcntl.LOCK_EX)
        failure = seller.json(
            "import", migration.stores / JOURNAL, migration.stores / ENGINE, exits=75
        )
        assert "Net is still running" in failure["detail"]
    assert seller.start().json("import", migration.stores, exits=75)["code"] == "journal_locked"
    assert seller.json("task", "list") == []


@pytest.mark.parametrize("side", ["seller", "buyer"])
def test_a_dry_run_and_a_second_import_change_nothing(migration, side):
    node = migration.node(side)
    empty, planned = dump(node), migration.into(node, dry_run=True)
    assert dump(node) == empty
    assert migration.into(node) == planned
    once = dump(node)
    migration.now += 3600 * 10**9
    again = migration.into(node)
    assert (again.tasks, again.orders) == (0, 0)
    assert (again.already_imported, dump(node)) == (planned.tasks + planned.orders, once)


def test_a_clash_with_the_journal_refuses_the_whole(migration):
    seller, whole = migration.node("seller"), migration.read(JOURNAL)
    with migration.editing(JOURNAL) as journal:
        del journal["records"][1], journal["ledger"][1]
    migration.into(seller)
    with migration.editing(JOURNAL) as journal:  # Net was started again, and sold more.
        journal |= whole
        journal["records"][3]["state"] = {"admission": "launched"}
    assert_refused(migration, seller, r"records\[3\]: the journal already has task 'paid-never")


def test_a_payment_that_the_journal_has_under_another_task_is_a_clash(migration):
    seller, whole = migration.node("seller"), migration.read(JOURNAL)
    with migration.editing(JOURNAL) as journal:
        del journal["records"][3]
    migration.into(seller)
    with migration.editing(JOURNAL) as journal:
        journal |= whole
    assert_refused(migration, seller, r"records\[3\]: its payment .* belongs to task 'payment:")


def test_stores_of_another_identity_are_refused(migration):
    assert_refused(
        migration, migration.node("stranger"), "(?s)no task.*5149965159660718691.*--identity-key"
    )
    assert_refused(migration, migration.node("buyer"), "no task, payment or purchase", JOURNAL)


def test_half_of_a_providers_stores_is_refused(migration):
    seller = migration.node("seller")
    assert_refused(migration, seller, "name Net's payment engine store too", JOURNAL, LOG)
    assert_refused(migration, seller, "name Net's admission journal too", ENGINE)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        (JOURNAL, b'"launched",', b'"flying",', r"records\[2\]: .*'flying'.*state.admission"),
        (JOURNAL, b'"quoted-only"', b'"revoked"', r"records\[5\]: repeats .* records\[4\]"),
        (JOURNAL, b'"detached": []', b'"detached": 1', "detached: Expected `array`"),
        (JOURNAL, b'"detached": []', b'"ledger": []', "repeats a key"),
        (JOURNAL, b'"detached": []', b'"x": ' + b"[" * 9999, "is not JSON"),
        (JOURNAL, b'"slot_floor":', b"", "is not JSON: .* line"),
        (JOURNAL, b"echo this", b"\xe9cho", "is not UTF-8"),
        (JOURNAL, b'"updated_at": 1', b'"updated_at": 991', r"records\[0\]: .*updated_at"),
        (ENGINE, b'"amount":"2500"', b'"amount":"2501"', r"quotes\['[0-9a-f]{64}.*signature"),
        (LOG, b"}\n", b"}\n{\n", "line 2: "),
        ("a2a-purchases.json", b'"quoted"}', b'"guessed"}', r"attempts\[.*quoted-only'\]: "),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_and_stops_the_import(migration, name, old, new, cause):
    file = migration.stores / name
    file.write_bytes(file.read_bytes().replace(old, new))
    assert_refused(migration, migration.node("seller"), f"{name}: .*{cause}")


@pytest.mark.parametrize(
    "spoil", [lambda d: d[:500], lambda d: bytes(len(d)), lambda d: d.decode().encode("utf-16")]
)
def test_a_damaged_store_of_any_name_is_not_passed_over(migration, spoil):
    (migration.stores / "bought").write_bytes(
        spoil((migration.stores / "a2a-purchases.json").read_bytes())
    )
    assert_refused(migration, migration.node("seller"), "bought: is not")


def test_stores_that_went_through_windows_read_the_same(migration):
    seller = migration.node("seller")
    migration.into(seller)
    for file in migration.stores.iterdir():
        file.write_bytes(b"\xef\xbb\xbf\r\n" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert migration.into(seller).already_imported == 6


def test_what_is_no_single_store_is_refused(migration):
    seller = migration.node("seller")
    assert_refused(migration, seller, "catalog.json: is not one of Net's stores", "catalog.json")
    assert_refused(migration, seller, "absent: is not a file or a directory", "absent")
    (migration.stores / "old").write_bytes((migration.stores / JOURNAL).read_bytes())
    assert_refused(migration, seller, "old is a store of the same kind")
    os.truncate(migration.stores / "old", stores.MAX_STORE_BYTES + 1)
    assert_refused(migration, seller, "old: .* over the limit of 268,435,456")

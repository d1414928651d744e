"""`verify` covers every table."""

import sqlite3
from contextlib import closing

import pytest

from tallynode.journal import backup, schema
from tallynode.node.recovery.audit import audit
from tests.journal import stored


def tables_that_verify_skips(db, monkeypatch):
    """The journal is empty, so a table counts as read only if the whole table is queried."""
    monkeypatch.setattr(backup, "integrity_problems", lambda db: [])
    rows = db.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
    # SQLite keeps a full-text index in tables of its own, which are read through the index.
    internal = ("sqlite_", *(f"{name}_" for name, sql in rows if "VIRTUAL TABLE" in sql))
    unread = {name for name, _ in rows if not name.startswith(internal)}

    def authorize(action, table, *_):
        if action == sqlite3.SQLITE_READ:
            unread.discard(table)
        return sqlite3.SQLITE_OK

    db.set_authorizer(authorize)
    assert audit(db).ok
    return unread


@pytest.mark.parametrize("added", [set(), {"later"}], ids=["the schema", "a table with no check"])
def test_every_table_is_read(monkeypatch, added):
    """If this fails for a new table, add a check for that table to journal/table_checks.py."""
    with closing(sqlite3.connect(":memory:")) as db:
        schema.migrate(db)
        for name in added:
            db.execute(f"CREATE TABLE {name} (value)")
        assert tables_that_verify_skips(db, monkeypatch) == added


FAULTS = {
    "meta": "UPDATE meta SET value = x'00' WHERE name = 'entity'",
    "output": "INSERT INTO output SELECT id, x'00' FROM admission WHERE phase = 'retired'",
    "credited": "INSERT INTO credited VALUES ('n', '0xAB')",
    "refund_budget": "INSERT INTO refund_budget VALUES (1, 'n', 'a', '-5')",
    "refunded_time": "INSERT INTO refunded_time VALUES ('s', '', x'', -1, 0)",
    "outflow": "INSERT INTO outflow VALUES ('n', 'a', '0x', '1', 0)",
    "prepaid_account": "INSERT INTO prepaid_account VALUES"
    " (1, 'provider', 'n', 'a', x'01', '0', '0', '0', 0, 0, 0, 0, x'80')",
    "spend": "UPDATE spend SET carried = 'much'",
    "choice": "INSERT INTO choice VALUES ('t', x'01', 0, 0)",
    "provider_record": "INSERT INTO provider_record VALUES (x'01', 's', 0, 0, 0, 0, '', 0)",
    "artifact": "INSERT INTO artifact VALUES (1, '../a', 'local', x'', '', 0, 0, 'whole', 0, 0, 0)",
    "artifact_hold": "INSERT INTO artifact_hold VALUES (1, 't', -2, '', 0)",
    "conversation": "INSERT INTO conversation VALUES (1, 'k', 'k', 0, 'c', x'c1', '')",
    "conversation_text": "INSERT INTO conversation_text VALUES (1, 'k', 'text')",
    "task_claim": "INSERT INTO task_claim VALUES ('', 'c')",
    "payout": "INSERT INTO payout VALUES (1, 'p', 1, x'c1')",
    "peer_pin": "UPDATE peer_pin SET node_id = x'01'",
    "peer_contact": "UPDATE peer_contact SET body = x'c1'",
    "listing": "DELETE FROM listing_words",
    "listing_words": "INSERT INTO listing_words (rowid, text) VALUES (99, 'stray')",
    "entry": "UPDATE entry SET artifact = NULL",
    "held_result": "INSERT INTO held_result SELECT id, x'00' FROM deal LIMIT 1",
    "market_request": "UPDATE market_request SET fingerprint = x'00'",
}


def test_a_fault_in_a_table_is_found_and_names_the_table(tmp_path):
    with closing(sqlite3.connect(stored.load(tmp_path / "journal.db"))) as db:
        assert audit(db).problems == []
        for table, fault in FAULTS.items():
            db.execute(fault)
            problems = audit(db).problems
            assert any(f"table {table} has " in problem for problem in problems), table
            db.rollback()

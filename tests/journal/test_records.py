"""The stored format, the rules that SQLite itself enforces, and `verify`."""

import re
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from tallynode.journal import admissions, database, orders, schema
from tallynode.journal import orders as purchases
from tallynode.journal.admissions import Phase
from tallynode.journal.values import Money
from tallynode.journal.writer import offline_snapshot
from tallynode.node.provider import events as on
from tallynode.node.provider import lifecycle
from tallynode.node.recovery.audit import audit
from tests.journal import stored


@pytest.fixture
def db(tmp_path):
    with offline_snapshot(stored.load(tmp_path / "journal.db", 3)) as db:
        yield db


def task(db, task_id):
    return next(
        admission for admission in admissions.everything(db) if admission.task_id == task_id
    )


def row(task_id):
    return f"(SELECT id FROM admission WHERE task_id = '{task_id}')"


def test_every_earlier_format_has_a_stored_journal_that_passes_verify(tmp_path):
    assert set(stored.formats()) >= set(range(schema.OLDEST_FORMAT, schema.FORMAT))
    for format_ in stored.formats():
        with offline_snapshot(stored.load(tmp_path / f"{format_}.db", format_)) as db:
            assert (audit(db).problems, schema.format_of(db)) == ([], schema.FORMAT)


def test_a_step_upgrades_a_journal_whole_or_not_at_all(tmp_path, monkeypatch):
    path, following = stored.load(tmp_path / "journal.db"), schema.FORMAT + 1
    with closing(database.connect(path)) as db:
        monkeypatch.setitem(schema._STEPS, following, "CREATE TABLE added (a); DROP TABLE absent;")
        with pytest.raises(sqlite3.OperationalError):
            schema.migrate(db, following)
        db.rollback()
        assert schema.format_of(db) == schema.FORMAT
        monkeypatch.setitem(schema._STEPS, following, "CREATE TABLE added (a);")
        schema.migrate(db, following)
        assert (schema.format_of(db), schema.missing_parts(db)) == (following, [])


def test_format_3_reads_as_it_was_written(db):
    sold = {admission.task_id: admission for admission in admissions.everything(db)}
    bought = {order.brief.task_id: order for order in orders.everything(db)}
    assert {
        name: (
            admission.phase,
            admission.launched,
            admission.payment and admission.payment.state,
            bought[name].phase,
        )
        for name, admission in sold.items()
    } == {
        "free": ("finished", True, None, "finished"),
        "completed": ("finished", True, "settled", "finished"),
        "retired": ("retired", True, "settled", "finished"),
        "refunded": ("finished", True, "refunded", "refunded"),
        "interrupted": ("interrupted", True, "settled", "interrupted"),
        "running": ("running", True, "settled", "submitted"),
        "reserved": ("reserved", False, None, "prepared"),
        "paid": ("paid", False, "settled", "paid"),
        "owed": ("revoked", False, "refund_owed", "paid"),
        "settling": ("settling", False, "settling", "paying"),
    }
    assert sold["completed"].price == Money("mock:net", "musd", "25")
    assert admissions.output(db, sold["completed"].key) == b"x"
    assert sum(orders.totals(db).values()) == 7 * 25


@pytest.mark.behaviour(61)
def test_a_claim_and_its_ledger_entry_are_one_write(db):
    paid = task(db, "paid")
    claimed, _ = lifecycle.step(paid, on.Claim(paid.payment.quote_id), paid.updated_at)

    def seen():
        return task(db, "paid").phase, admissions.in_ledger(db, paid.key)

    admissions.save(db, paid, claimed)
    assert seen() == (Phase.RUNNING, True)
    with pytest.raises(sqlite3.IntegrityError, match="UNIQUE"):
        admissions.save(db, paid, claimed)
    db.rollback()
    assert seen() == (Phase.PAID, False)


@pytest.mark.parametrize(
    ("script", "refusal"),
    [
        *(
            (f"INSERT INTO launch VALUES ({row(name)}, 0)", "only once its price is settled")
            for name in ("reserved", "settling", "owed")
        ),
        (
            f"UPDATE payment SET amount = '24'; INSERT INTO launch VALUES ({row('paid')}, 0)",
            "only once its price is settled",
        ),
        (f"INSERT INTO launch VALUES ({row('retired')}, 0)", "UNIQUE"),
        ("DELETE FROM launch", "only grows"),
        (f"UPDATE launch SET admission = {row('reserved')} WHERE rowid = 1", "only grows"),
        (f"DELETE FROM payment WHERE admission = {row('paid')}", "never deleted"),
        ("DELETE FROM admission WHERE task_id = 'paid'", "FOREIGN KEY"),
        ("DELETE FROM admission WHERE task_id = 'retired'", "FOREIGN KEY"),
        ("UPDATE payment SET quote_id = 'one'", "UNIQUE"),
        ("UPDATE payment SET replay_key = 'one'", "UNIQUE"),
        ("UPDATE spend SET total = '-1'", "CHECK"),
    ],
)
def test_sqlite_refuses_what_would_break_an_invariant(db, script, refusal):
    with pytest.raises(sqlite3.IntegrityError, match=refusal):
        db.executescript(script)


def test_the_mark_of_a_task_that_net_ran_lets_no_unpaid_work_launch(db):
    marked = replace(task(db, "reserved"), task_id="new", admission_id="0", launched_by_net=True)
    admissions.save(db, None, marked)
    with pytest.raises(sqlite3.IntegrityError, match="only once its price is settled"):
        admissions.save(db, marked, replace(marked, phase=Phase.RUNNING, launched=True))


def edit(task_id, paid=None, **fields):
    def change(db):
        old = task(db, task_id)
        new = replace(old, **fields)
        if paid is not None:
            new = replace(new, payment=replace(old.payment, **paid(db)))
        admissions.save(db, old, new)

    return change


def edit_order(task_id, **fields):
    def change(db):
        old = next(order for order in orders.everything(db) if order.brief.task_id == task_id)
        orders.save(db, old, replace(old, **fields))

    return change


def sql(script):
    return lambda db: db.executescript(f"PRAGMA foreign_keys = OFF; {script}")


def another_bill(db):
    return {"billing_event": task(db, "paid").payment.billing_event}


CORRUPTIONS = [
    (sql("DROP TRIGGER launch_is_kept; DELETE FROM launch"), "'completed'.*launch ledger"),
    (sql("DROP TRIGGER payment_is_kept; DELETE FROM payment"), "'running'.*without a settled"),
    (sql("DELETE FROM admission WHERE task_id = 'retired'"), "launch has rows that belong to no"),
    (sql("UPDATE purchase SET body = x'00'"), "cannot be read"),
    (sql("UPDATE spend SET total = '1'"), "spend totals"),
    (sql("UPDATE earning SET refunded = '1'"), "earnings"),
    (sql("UPDATE admission SET queue_from = NULL"), "'interrupted'.*queue_from"),
    (sql("UPDATE admission SET price = NULL"), "'reserved'.*price"),
    (sql("UPDATE payment SET state = 'settled'"), "'settling'.*state"),
    (sql("UPDATE purchase SET unfinished = 0"), "order 'running'.*unfinished"),
    (edit("completed", phase=Phase.PAID), "'completed'.*ran, yet is paid"),
    (edit("paid", phase=Phase.RUNNING), "'paid'.*without a claim"),
    (edit("paid", price=Money("mock:net", "musd", "26")), "'paid'.*costs 26 musd"),
    (edit("paid", commitment="0"), "'paid'.*committed to"),
    (edit("interrupted", queue_from=None), "'interrupted'.*unresolved queue"),
    (edit("running", launched_by_net=True), "'running'.*run by Net"),
    (edit("completed", another_bill), "'completed'.*another payment"),
    (edit("paid", lambda db: {"state": "refund_owed"}), "'paid'.*can still run"),
    (edit("refunded", lambda db: {"refund_note": "{}"}), "'refunded'.*is invalid"),
    (edit_order("paid", spent_on=None), "order 'paid'.*no spend limit"),
    (edit_order("paid", phase=purchases.OrderPhase.REFUNDED), "order 'paid'.*without a note"),
]


@pytest.mark.parametrize(("corrupt", "named"), CORRUPTIONS, ids=[n for _, n in CORRUPTIONS])
def test_verify_names_a_corruption(db, corrupt, named):
    corrupt(db)
    found = audit(db)
    assert not found.ok
    assert any(re.search(named, problem) for problem in found.problems), found.problems

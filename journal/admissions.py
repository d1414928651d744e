"""SQL for tasks sold: admissions, their payments and output, and the launch ledger."""

from collections.abc import Iterator
from sqlite3 import Connection

from attrs import frozen
from msgspec.structs import replace

from tallynode.journal import earnings
from tallynode.journal.sales import Admission, Key, Payment, Phase
from tallynode.journal.values import Owner
from tallynode.wire.a2a.hashes import purchase_hash
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import dump, load

TABLES = """
CREATE TABLE admission (
    id INTEGER PRIMARY KEY,
    owner_kind TEXT NOT NULL,
    owner_id BLOB NOT NULL,
    task_id TEXT NOT NULL,
    service TEXT NOT NULL,
    price TEXT,
    entity BLOB,
    entity_proof TEXT,
    phase TEXT NOT NULL,
    purchase_hash TEXT,
    holds_until INTEGER,
    due_at INTEGER,
    queue_from INTEGER,
    body BLOB NOT NULL,
    UNIQUE (owner_kind, owner_id, task_id)
);
CREATE UNIQUE INDEX admission_purchase ON admission (purchase_hash)
    WHERE purchase_hash IS NOT NULL;
CREATE INDEX admission_slot ON admission (service, holds_until, phase, owner_kind, owner_id)
    WHERE holds_until IS NOT NULL;
CREATE INDEX admission_due ON admission (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX admission_queue ON admission (queue_from) WHERE queue_from IS NOT NULL;

CREATE TABLE payment (
    admission INTEGER PRIMARY KEY REFERENCES admission,
    quote_id TEXT NOT NULL UNIQUE,
    replay_key TEXT UNIQUE,
    network TEXT NOT NULL,
    asset TEXT NOT NULL,
    amount TEXT NOT NULL,
    paid_at INTEGER NOT NULL,
    state TEXT NOT NULL,
    note_for BLOB,
    body BLOB NOT NULL
);
CREATE INDEX payment_note ON payment (note_for) WHERE note_for IS NOT NULL;
CREATE TRIGGER payment_is_kept BEFORE DELETE ON payment WHEN old.state != 'settling'
BEGIN SELECT RAISE(ABORT, 'a settled payment is never deleted'); END;

CREATE TABLE launch (
    admission INTEGER PRIMARY KEY REFERENCES admission,
    launched_at INTEGER NOT NULL
);
CREATE TRIGGER launch_is_paid BEFORE INSERT ON launch
WHEN (SELECT price FROM admission WHERE id = new.admission) IS NOT NULL AND NOT EXISTS (
    SELECT 1 FROM payment JOIN admission ON id = admission
    WHERE id = new.admission AND state = 'settled' AND amount = price
)
BEGIN SELECT RAISE(ABORT, 'a priced task is launched only once its price is settled'); END;
CREATE TRIGGER launch_is_kept BEFORE DELETE ON launch
BEGIN SELECT RAISE(ABORT, 'the launch ledger only grows'); END;
CREATE TRIGGER launch_is_fixed BEFORE UPDATE ON launch
BEGIN SELECT RAISE(ABORT, 'the launch ledger only grows'); END;

CREATE TABLE output (admission INTEGER PRIMARY KEY REFERENCES admission, data BLOB NOT NULL);
"""

_SELECT = "SELECT id, a.body, p.body FROM admission a LEFT JOIN payment p ON p.admission = id"
_KEY = "owner_kind = ? AND owner_id = ? AND task_id = ?"
_ID = f"(SELECT id FROM admission WHERE {_KEY})"
_PAYABLE = (Phase.RESERVED, Phase.SETTLING, Phase.PAID, Phase.STRANDED)


@frozen
class Load:
    """The slots of one service that are taken."""

    held: int
    running: int
    unpaid_by_owner: int


def _key(key: Key) -> tuple[str, bytes, str]:
    owner, task_id = key
    return owner.kind, owner.id, task_id


def _decode(row: tuple[int, bytes, bytes | None]) -> Admission:
    try:
        it = load(row[1], Admission)
        return it if row[2] is None else replace(it, payment=load(row[2], Payment))
    except Malformed as error:
        raise Malformed(f"admission {row[0]}: {error}") from None


def _where(db: Connection, condition: str, *values: object) -> list[Admission]:
    return [_decode(row) for row in db.execute(f"{_SELECT} WHERE {condition}", values).fetchall()]


def _one(db: Connection, condition: str, *values: object) -> Admission | None:
    rows = db.execute(f"{_SELECT} WHERE {condition}", values).fetchall()
    return _decode(rows[0]) if rows else None


def get(db: Connection, key: Key) -> Admission | None:
    return _one(db, _KEY, *_key(key))


def by_purchase(db: Connection, purchase: str) -> Admission | None:
    """Finds only what has yet to launch."""
    return _one(db, "purchase_hash = ?", purchase)


def by_quote(db: Connection, quote_id: str) -> Admission | None:
    return _one(db, "quote_id = ?", quote_id)


def is_consumed(db: Connection, replay_key: str) -> bool:
    return bool(db.execute("SELECT 1 FROM payment WHERE replay_key = ?", (replay_key,)).fetchall())


def rival(db: Connection, new: Admission) -> Admission | None:
    """An admission that already has the reservation, quote or payload of a new one."""
    paid = new.payment
    return _one(
        db,
        "id IN (SELECT id FROM admission WHERE purchase_hash = ?"
        "       UNION SELECT admission FROM payment WHERE quote_id = ? OR replay_key = ?)",
        *(_columns(new)["purchase_hash"], paid and paid.quote_id, paid and paid.replay_key),
    )


def _keys(db: Connection, condition: str, *values: object) -> list[Key]:
    rows = db.execute(
        f"SELECT owner_kind, owner_id, task_id FROM admission WHERE {condition}", values
    )
    return [(Owner(kind, id_), task_id) for kind, id_, task_id in rows]


def due(db: Connection, now: int, limit: int) -> list[Key]:
    return _keys(db, "due_at <= ? ORDER BY due_at LIMIT ?", now, limit)


def lapsed(db: Connection, service: str, owner: Owner, now: int, but_newest: int) -> list[Key]:
    """One owner's unpaid reservations that hold no slot."""
    return _keys(
        db,
        "service = ? AND holds_until <= ? AND phase = 'reserved' AND +owner_kind = ?"
        " AND owner_id = ? ORDER BY holds_until DESC LIMIT -1 OFFSET ?",
        *(service, now, owner.kind, owner.id, but_newest),
    )


def queued(db: Connection, now: int) -> list[Admission]:
    return _where(db, "queue_from <= ? ORDER BY queue_from", now)


def at_stake(db: Connection) -> list[Admission]:
    """Everything that runs, or whose money is not yet accounted for."""
    return _where(
        db,
        "id IN (SELECT id FROM admission INDEXED BY admission_slot"
        "       WHERE holds_until IS NOT NULL AND phase = 'running'"
        "       UNION SELECT id FROM admission WHERE queue_from IS NOT NULL)",
    )


def undelivered_notes(db: Connection, owner: Owner, limit: int) -> list[Admission]:
    return _where(db, "note_for = ? LIMIT ?", owner.id, limit)


def page(db: Connection, after: int, limit: int) -> list[tuple[int, Admission]]:
    rows = db.execute(f"{_SELECT} WHERE id > ? ORDER BY id LIMIT ?", (after, limit)).fetchall()
    return [(row[0], _decode(row)) for row in rows]


def newest(db: Connection, before: int, limit: int) -> list[tuple[int, Admission]]:
    query = f"{_SELECT} WHERE id < ? ORDER BY id DESC LIMIT ?"
    return [(row[0], _decode(row)) for row in db.execute(query, (before, limit)).fetchall()]


def everything(db: Connection) -> Iterator[Admission]:
    after = 0
    while rows := page(db, after, 500):
        yield from (admission for _, admission in rows)
        after = rows[-1][0]


def load_of(db: Connection, service: str, owner: Owner, now: int) -> Load:
    return Load(
        *db.execute(
            "SELECT count(*), count(*) FILTER (WHERE phase = 'running'),"
            " count(*) FILTER (WHERE phase = 'reserved' AND owner_kind = ? AND owner_id = ?)"
            " FROM admission WHERE service = ? AND holds_until > ?",
            (owner.kind, owner.id, service, now),
        ).fetchall()[0]
    )


def any_of(db: Connection, service: str) -> bool:
    """Reads the whole table."""
    query = "SELECT 1 FROM admission WHERE service = ? LIMIT 1"
    return bool(db.execute(query, (service,)).fetchall())


def is_running(db: Connection, key: Key) -> bool:
    query = f"SELECT 1 FROM admission WHERE {_KEY} AND phase = 'running'"
    return bool(db.execute(query, _key(key)).fetchall())


def in_ledger(db: Connection, key: Key) -> bool:
    return bool(db.execute(f"SELECT 1 FROM launch WHERE admission = {_ID}", _key(key)).fetchall())


def output(db: Connection, key: Key) -> bytes | None:
    rows = db.execute(f"SELECT data FROM output WHERE admission = {_ID}", _key(key)).fetchall()
    return rows[0][0] if rows else None


def put_output(db: Connection, key: Key, data: bytes) -> None:
    db.execute(f"INSERT INTO output VALUES ({_ID}, ?)", (*_key(key), data))


def delete(db: Connection, key: Key) -> None:
    """The foreign keys refuse this for anything that was paid for or launched."""
    db.execute(f"DELETE FROM admission WHERE {_KEY}", _key(key))


def _columns(it: Admission) -> dict[str, object]:
    """What is copied out of the record, for queries and triggers."""
    payable = it.price is not None and (it.phase in _PAYABLE or it.restored)
    return {
        # What the ledger's trigger demands. A row that arrives launched can never launch here.
        "price": None if it.launched and it.launched_by_net else it.price and it.price.amount,
        "phase": it.phase.value,
        "purchase_hash": purchase_hash(it.admission_id, it.commitment) if payable else None,
        "holds_until": it.holds_until,
        "due_at": it.due_at,
        "queue_from": it.queue_from,
    }


def stale_columns(db: Connection, it: Admission) -> list[str]:
    """The columns that do not say what the record says."""
    expected = _columns(it)
    if (paid := it.payment) is not None:
        expected |= {"quote_id": paid.quote_id, "state": paid.state, "amount": paid.price.amount}
    query = f"SELECT {', '.join(expected)} FROM admission LEFT JOIN payment ON admission = id"
    if (row := db.execute(f"{query} WHERE {_KEY}", _key(it.key)).fetchone()) is None:
        return ["task_id"]
    return [name for name, found in zip(expected, row, strict=True) if found != expected[name]]


def save(db: Connection, old: Admission | None, new: Admission) -> None:
    """Store `new` in place of `old`. A claim and its ledger entry are one write."""
    key = _key(new.key)
    body = dump(new if new.payment is None else replace(new, payment=None))
    price, *changing = _columns(new).values()
    if old is None:
        proof = new.origin.trust.name.lower() if new.origin else new.entity and "announced"
        db.execute(
            "INSERT INTO admission VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*key, new.service, price, new.entity, proof, *changing, body),
        )
    else:
        db.execute(
            "UPDATE admission SET price = coalesce(?, price), phase = ?, purchase_hash = ?,"
            f" holds_until = ?, due_at = ?, queue_from = ?, body = ? WHERE {_KEY}",
            (price, *changing, body, *key),
        )
    if new.payment is not (old and old.payment):
        _save_payment(db, new)
        earnings.count(db, old, new)
    if new.launched and not (old and old.launched):
        db.execute(f"INSERT INTO launch VALUES ({_ID}, ?)", (*key, new.updated_at))
    if new.phase is Phase.RETIRED:
        db.execute(f"DELETE FROM output WHERE admission = {_ID}", key)


def _save_payment(db: Connection, admission: Admission) -> None:
    key, payment = _key(admission.key), admission.payment
    if payment is None:
        db.execute(f"DELETE FROM payment WHERE admission = {_ID}", key)
        return
    to_tell = payment.refund_note and not payment.note_delivered and admission.owner.kind == "peer"
    price = payment.price
    db.execute(
        f"INSERT INTO payment VALUES ({_ID}, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (admission)"
        " DO UPDATE SET state = excluded.state, note_for = excluded.note_for, body = excluded.body",
        (
            *key,
            *(payment.quote_id, payment.replay_key),
            *(price.network, price.asset, price.amount, payment.paid_at),
            *(payment.state, admission.owner.id if to_tell else None, dump(payment)),
        ),
    )

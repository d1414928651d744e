"""Orders, which are the records of bought tasks, their SQL, and the daily spend totals."""

from collections.abc import Iterator
from enum import StrEnum
from sqlite3 import Connection

from msgspec import Struct

from tallynode.journal.values import History, Money, node_bytes
from tallynode.wire.a2a.documents import Brief, Offer, State
from tallynode.wire.a2a.schematic import Schematic
from tallynode.wire.msgpack_codec import dump, load

Key = tuple[int, str]  # The provider's node id, and the task id.


class OrderPhase(StrEnum):
    PREPARED = "prepared"
    REFUSED = "refused"  # Before any money was exposed. It may be prepared again.
    AWAITING = "awaiting_approval"
    DENIED = "denied"  # By the operator, unpaid.
    PAYING = "paying"  # The payload may have left. Only these same bytes are ever sent.
    AMBIGUOUS = "funds_ambiguous"  # Refused after the payload left.
    PAID = "paid"
    UNEXECUTABLE = "unexecutable"  # Paid, and refused in a way that no retry cures.
    SUBMITTING = "submitting"  # To a provider with no journal, which must not be asked twice.
    SUBMITTED = "submitted"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    REFUNDED = "refunded"
    CLOSED = "closed"  # By the operator.


class Refusal(Struct, frozen=True):
    reason: str
    message: str
    retryable: bool
    schematic: Schematic | None = None


class Quoted(Struct, frozen=True, kw_only=True):
    """A checked quote, and the one payload that will ever be sent for it."""

    quote_id: str
    quote: bytes
    payload: bytes  # On a chain a bearer secret, and empty until it is signed.
    payee: bytes
    price: Money
    expires_at: int  # When we stop paying it: a little before the provider stops taking it.
    reserved_until: int
    shown: str | None = None  # The price in its token's units, for the history.
    decided_by: int | None = None  # When the chain should have said what became of the payload.

    @property
    def label(self) -> str:
        return self.shown or str(self.price)

    def __repr__(self) -> str:
        return f"<quote {self.quote_id} for {self.price}>"


class Approval(Struct, frozen=True):
    """The operator's leave to pay this much for the order, under whichever quote."""

    price: Money
    at: int
    note: str


class RefundClaim(Struct, frozen=True):
    """A provider's refund note that the chain has yet to bear out."""

    note: str
    transaction: str
    decided_by: int


class Order(Struct, frozen=True, kw_only=True):
    provider: int
    brief: Brief
    phase: OrderPhase
    updated_at: int
    offer: Offer | None = None  # None for a provider that has no catalog.
    quoted: Quoted | None = None  # None for free work.
    driven: bool = False  # `buy` began it, so the daemon takes each next step by itself.
    max_price: str | None = None  # What `buy` allowed: "2500", in atomic units, or "0.25 USDC".
    approval: Approval | None = None
    spent_on: int | None = None  # The UTC day whose limit its price counts against.
    lacks_receipt: bool = False  # The chain showed it paid before its provider said so.
    live_until: int | None = None  # Resolved as not paid, though its payment is good until then.
    billing_event: str | None = None
    transaction: str | None = None
    accepted: bool = False
    state: State | None = None  # As the provider last reported it.
    refusal: Refusal | None = None  # Why it failed, or stands still.
    refund_claim: RefundClaim | None = None
    refund_note: str | None = None
    restored: bool = False  # From a backup, so anything may have happened to it since.
    imported: str | None = None  # A digest of the record in Net's store that it was made from.
    history: History = ()
    # These follow from the fields above. The lifecycle sets them, and the journal indexes them.
    unfinished: bool = True
    queue_from: int | None = None

    @property
    def key(self) -> Key:
        return self.provider, self.brief.task_id


TABLES = """
CREATE TABLE purchase (
    id INTEGER PRIMARY KEY,
    provider BLOB NOT NULL,
    task_id TEXT NOT NULL,
    phase TEXT NOT NULL,
    unfinished INTEGER NOT NULL,
    queue_from INTEGER,
    body BLOB NOT NULL,
    UNIQUE (provider, task_id)
);
CREATE INDEX purchase_unfinished ON purchase (id) WHERE unfinished;
CREATE INDEX purchase_queue ON purchase (queue_from) WHERE queue_from IS NOT NULL;

CREATE TABLE spend (
    day INTEGER NOT NULL,
    network TEXT NOT NULL,
    asset TEXT NOT NULL,
    total TEXT NOT NULL CHECK (total NOT LIKE '-%'),
    carried TEXT NOT NULL DEFAULT '0',
    PRIMARY KEY (day, network, asset)
) WITHOUT ROWID;

CREATE TABLE provider_spend (
    day INTEGER NOT NULL,
    provider BLOB NOT NULL,
    network TEXT NOT NULL,
    asset TEXT NOT NULL,
    total TEXT NOT NULL CHECK (total NOT LIKE '-%'),
    PRIMARY KEY (day, provider, network, asset)
) WITHOUT ROWID;
"""

# Providers spell an EVM address in any case, and each spelling has its row. A limit is on them all.
_SAME_ASSET = "network = ? AND asset = ? COLLATE NOCASE"
_SELECT = "SELECT id, body FROM purchase"


def _rows(db: Connection, condition: str, *values: object) -> list[tuple[int, Order]]:
    rows = db.execute(f"{_SELECT} WHERE {condition}", values).fetchall()
    return [(id_, load(body, Order)) for id_, body in rows]


def _where(db: Connection, condition: str, *values: object) -> list[Order]:
    return [order for _, order in _rows(db, condition, *values)]


def get(db: Connection, key: Key) -> Order | None:
    query = "SELECT body FROM purchase WHERE provider = ? AND task_id = ?"
    rows = db.execute(query, (node_bytes(key[0]), key[1])).fetchall()
    return load(rows[0][0], Order) if rows else None


def unfinished(db: Connection) -> list[Order]:
    return _where(db, "unfinished ORDER BY id")


def awaiting_approval(db: Connection) -> int:
    query = "SELECT count(*) FROM purchase WHERE unfinished AND phase = ?"
    return int(db.execute(query, (OrderPhase.AWAITING.value,)).fetchone()[0])


def queued(db: Connection, now: int) -> list[Order]:
    return _where(db, "queue_from <= ? ORDER BY queue_from", now)


def page(db: Connection, after: int, limit: int) -> list[tuple[int, Order]]:
    return _rows(db, "id > ? ORDER BY id LIMIT ?", after, limit)


def everything(db: Connection) -> Iterator[Order]:
    after = 0
    while rows := page(db, after, 500):
        yield from (order for _, order in rows)
        after = rows[-1][0]


def _spend(db: Connection, day: int, price: Money) -> tuple[int, int]:
    """The sum of that day's orders, and what was carried over with no order to show for it."""
    rows = db.execute(
        "SELECT total, carried FROM spend WHERE day = ? AND network = ? AND asset = ?",
        (day, price.network, price.asset),
    ).fetchall()
    return (int(rows[0][0]), int(rows[0][1])) if rows else (0, 0)


def _put_spend(db: Connection, day: int, price: Money, total: int, carried: int) -> None:
    db.execute(
        "INSERT OR REPLACE INTO spend VALUES (?, ?, ?, ?, ?)",
        (day, price.network, price.asset, str(total), str(carried)),
    )


def spent(db: Connection, day: int, price: Money) -> int:
    """That day's total in the asset of `price`, with what is only held."""
    query = f"SELECT total, carried FROM spend WHERE day = ? AND {_SAME_ASSET}"
    rows = db.execute(query, (day, price.network, price.asset)).fetchall()
    return sum(int(total) + int(carried) for total, carried in rows)


def spent_with(db: Connection, day: int, provider: int, price: Money) -> int:
    query = f"SELECT total FROM provider_spend WHERE day = ? AND provider = ? AND {_SAME_ASSET}"
    rows = db.execute(query, (day, node_bytes(provider), price.network, price.asset)).fetchall()
    return sum(int(total) for (total,) in rows)


def _add_to_provider(db: Connection, day: int, provider: int, price: Money, units: int) -> None:
    key = day, node_bytes(provider), price.network, price.asset
    query = "SELECT total FROM provider_spend WHERE (day, provider, network, asset) = (?, ?, ?, ?)"
    total = units + sum(int(before) for (before,) in db.execute(query, key).fetchall())
    db.execute("INSERT OR REPLACE INTO provider_spend VALUES (?, ?, ?, ?, ?)", (*key, str(total)))


def provider_totals(db: Connection) -> dict[tuple[int, int, str, str], int]:
    rows = db.execute("SELECT * FROM provider_spend WHERE total != '0'")
    return {
        (day, int.from_bytes(provider, "big"), network, asset): int(total)
        for day, provider, network, asset, total in rows
    }


def carry(db: Connection, day: int, amount: Money) -> None:
    """Count spend that no order accounts for. Carrying it again adds nothing."""
    total, carried = _spend(db, day, amount)
    if amount.units > carried:
        _put_spend(db, day, amount, total, amount.units)


def totals(db: Connection) -> dict[tuple[int, str, str], int]:
    rows = db.execute("SELECT day, network, asset, total FROM spend WHERE total != '0'")
    return {(day, network, asset): int(total) for day, network, asset, total in rows}


def hold_of(order: Order | None) -> tuple[int, Money] | None:
    if order is None or order.quoted is None or order.spent_on is None:
        return None
    return order.spent_on, order.quoted.price


def _columns(it: Order) -> dict[str, object]:
    return {"phase": it.phase.value, "unfinished": it.unfinished, "queue_from": it.queue_from}


def stale_columns(db: Connection, it: Order) -> list[str]:
    """The columns that do not say what the record says."""
    expected = _columns(it)
    query = f"SELECT {', '.join(expected)} FROM purchase WHERE provider = ? AND task_id = ?"
    if (row := db.execute(query, (node_bytes(it.provider), it.brief.task_id)).fetchone()) is None:
        return ["task_id"]
    return [name for name, found in zip(expected, row, strict=True) if found != expected[name]]


def save(db: Connection, old: Order | None, new: Order) -> None:
    """Store `new` in place of `old`. The day's totals move with it, so they never differ."""
    key = node_bytes(new.provider), new.brief.task_id
    changing = *_columns(new).values(), dump(new)
    if old is None:
        db.execute("INSERT INTO purchase VALUES (NULL, ?, ?, ?, ?, ?, ?)", (*key, *changing))
    else:
        db.execute(
            "UPDATE purchase SET phase = ?, unfinished = ?, queue_from = ?, body = ?"
            " WHERE provider = ? AND task_id = ?",
            (*changing, *key),
        )
    if hold_of(old) == hold_of(new):
        return
    for it, sign in ((old, -1), (new, 1)):
        if it is not None and (hold := hold_of(it)) is not None:
            day, price = hold
            total, carried = _spend(db, day, price)
            _put_spend(db, day, price, total + sign * price.units, carried)
            _add_to_provider(db, day, it.provider, price, sign * price.units)

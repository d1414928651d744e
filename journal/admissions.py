"""The tasks that this node sells: the record of each, called an admission, and its SQL.

An admission is stored as one msgpack body, and its payment as another. A few fields are also
copied into columns, for indexes and for the triggers that guard the money rules. The `launch`
table is the launch ledger: it has one row for every admission that was ever claimed.

`node/provider/lifecycle.py` decides how an admission may change. Times are Unix nanoseconds.
"""

from collections.abc import Iterator
from enum import StrEnum
from sqlite3 import Connection
from typing import Literal, TypedDict, Unpack

from attrs import frozen
from msgspec import Struct, field
from msgspec.structs import replace

from tallynode.config.model import MayBuy, WorkerSettings
from tallynode.journal import earnings, recent
from tallynode.journal import prepaid as accounts
from tallynode.journal.prepaid import AccountKey, Figures, Posting, TopUp
from tallynode.journal.values import AT_ONCE, History, Money, Owner, Tracking
from tallynode.wire.a2a.documents import Brief, Offer, State
from tallynode.wire.a2a.hashes import purchase_hash
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import node_id_of
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import funding, prepaid
from tallynode.wire.trust import Trust

Key = tuple[Owner, str]  # The owner of a task, and the task id that the owner chose.
PaymentState = Literal["settling", "settled", "refund_owed", "refunded"]

_NOT_SALES = (funding.SERVICE_ID, *prepaid.BUILT_IN_SERVICES)


class Phase(StrEnum):
    """How far the work of an admission has got. The state of its payment is kept separately."""

    RESERVED = "reserved"  # The task is prepared and unpaid.
    SETTLING = "settling"  # A payment was received, and its outcome is not yet known.
    PAID = "paid"  # The task is paid for, and waits to be submitted.
    STRANDED = "stranded"  # The task was paid for and not launched before a restart. It can run.
    RUNNING = "running"  # The claim is on disk, so the task may have been launched.
    INTERRUPTED = "interrupted"  # The task may have been launched, and its outcome is unknown.
    REVOKED = "revoked"  # The task was never launched, and never will be.
    FINISHED = "finished"  # The task has an outcome.
    RETIRED = "retired"  # The result is deleted. The row stays, so the task id is never reused.


class ExecutorSpec(Struct, frozen=True, kw_only=True):
    """How a service runs. It is stored so that a task can run after its revision is withdrawn."""

    executor: Literal["command", "worker"]
    argv: tuple[str, ...]
    directory: str
    preflight: tuple[str, ...] | None
    timeout_secs: int
    max_output_bytes: int
    max_reservations_per_peer: int
    refund_on_failure: bool
    interrupted_as_failed: bool
    max_slots_per_peer: int | None = None
    max_memory_bytes: int | None = None
    max_attachment_bytes: int = 0
    max_long_prompt_bytes: int = 0
    worker: WorkerSettings | None = None
    service: str = ""  # The id of the service, which names the home of its programs.
    sandbox: bool = True
    writable: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    env_file: str | None = None
    # None in a reservation from format 3, whose unresolved work waits for the operator for ever.
    refund_unresolved_after_secs: int | None = None
    max_refunded_secs: int | None = None
    max_refunded_secs_per_peer: int | None = None
    may_buy: MayBuy | None = None


class ExternalRun(Struct, frozen=True, kw_only=True):
    """What is needed to find a task's work again, when that work outlives the daemon."""

    executor_spec: ExecutorSpec = field(name="recipe")  # As it was when the task was claimed.
    started_at: int
    handle: str | None = None  # The external system's name for the work, once that is known.
    resumed: bool = (
        False  # The daemon has restarted since the claim, so it must not start the work.
    )
    cancelled: bool = False  # The owner has asked for the work to be cancelled.


class Terms(Struct, frozen=True, kw_only=True):
    """The terms on which a task is admitted: the public offer, its prices and how the task runs."""

    offer: Offer
    price: Money | None  # The first price of the offer, or None if the service is free.
    executor_spec: ExecutorSpec = field(name="recipe")
    other_prices: tuple[Money, ...] = ()  # The requester may pay one of these instead.
    metered: bool = False  # The prices are ceilings, and the task says what it has used.

    @property
    def prices(self) -> tuple[Money, ...]:
        return (self.price, *self.other_prices) if self.price else ()


class PaymentChanges(TypedDict, total=False):
    """The fields of a `Payment` that can change, in a form that mypy checks."""

    state: PaymentState
    transaction: str | None
    billing_event: str | None
    refund_note: str | None
    note_delivered: bool
    sent: bool
    overdue_at: int
    doubt: str | None
    refund_asked: bool
    refund_from: str | None
    refund_amount: str | None
    tracking: Tracking | None
    trusts_chain: bool


class Payment(Struct, frozen=True, kw_only=True):
    """The payment for one admission, and the refund of that payment if there is one."""

    state: PaymentState
    quote_id: str
    payer: bytes  # The entity id of the requester that asked for the quote.
    capability: str
    price: Money
    paid_at: int
    requirements: bytes = b""  # The x402 requirements that were quoted.
    payload: bytes = b""  # On a real network this is a bearer secret. Never log or show it.
    replay_key: str | None = None  # Equal for all payloads that would move the same money.
    transaction: str | None = None
    billing_event: str | None = None  # The signed receipt.
    refund_note: str | None = None  # The signed statement that the payment was returned.
    note_delivered: bool = False
    sent: bool = False  # The facilitator may have been asked to settle this payment.
    # When a transfer that is still undecided enters the unresolved queue. 0 means no time is set.
    overdue_at: int = field(default=0, name="patient_until")
    doubt: str | None = None  # Why the last attempt left the transfer undecided.
    refund_asked: bool = False  # The operator asked for the refund, so it needs no refund budget.
    refund_from: str | None = None  # The only wallet that may send the refund.
    tracking: Tracking | None = None  # For the payment, and from `refund_from` on for the refund.
    # The remainder of a price that the task has used in part, in atomic units. With None, a refund
    # undoes the whole sale.
    refund_amount: str | None = None
    # A transfer on the chain counts even if its nonce is not derived from the quote and the
    # facilitator's reply was lost. The paywall needs this, because its clients choose their nonces.
    trusts_chain: bool = False
    # This is set if a prepaid balance has paid. The refund of a `task` goes back to that balance,
    # and the refund of a `withdrawal` goes to the wallet that `payload` names.
    prepaid: Literal["task", "withdrawal"] | None = None
    voucher: bytes = b""  # This is empty for a withdrawal that this node made by itself.

    @property
    def refund(self) -> Money:
        """The money that is returned if this payment is refunded."""
        return replace(self.price, amount=self.refund_amount or self.price.amount)

    @property
    def charged(self) -> int:
        """What has arrived, less a refund that is owed or sent."""
        if self.state in ("refund_owed", "refunded"):
            return self.price.units - self.refund.units
        return self.price.units if self.has_settled else 0

    @property
    def has_settled(self) -> bool:
        """Whether the money has arrived, even if it has since been returned."""
        return self.state != "settling"

    @property
    def known_transaction(self) -> str | None:
        """The payment's transaction, or while it is settling, the one that may hold the payment."""
        if self.transaction is None and not self.has_settled and self.tracking is not None:
            return self.tracking.transaction
        return self.transaction

    def changed(self, **changes: Unpack[PaymentChanges]) -> "Payment":
        return replace(self, **changes)

    def __repr__(self) -> str:
        """Leave out the payload, which is a secret."""
        return f"<{self.state} payment of {self.price} for quote {self.quote_id}>"


class Origin(Struct, frozen=True, omit_defaults=True):
    """The session on which a task was created: how well it proved its peer, and its address."""

    trust: Trust
    source: str
    # The generation of the caller's certificate, if the call had an organisation's proof.
    generation: int | None = None


class Admission(Struct, frozen=True, kw_only=True):
    """The provider's record of one task, from its reservation onwards."""

    owner: Owner
    task_id: str
    service: str
    revision: str
    admission_id: str  # Random, so that a payment for one reservation cannot pay for a later one.
    commitment: str  # The hash of the offer and the brief.
    phase: Phase
    price: Money | None
    brief: Brief | None  # None once the admission is retired.
    terms: Terms | None  # None once the task has finished.
    retention_secs: int  # How long the result is kept.
    updated_at: int
    expires_at: int = 0  # A reservation holds its slot until this time.
    kept_until: int = 0  # A task that has not launched by this time is dropped or refunded.
    entity: bytes | None = None  # The owner's public key, if its node announced one.
    origin: Origin | None = None
    payment: Payment | None = None
    launched: bool = False
    external_run: ExternalRun | None = field(default=None, name="outside")
    outcome: State | None = None
    ended_as: str | None = None  # The state of the outcome, once the outcome itself is retired.
    log: str = ""
    # The task completed, but its owner cannot download the result and has not been refunded yet.
    undeliverable: bool = False
    # A session in the owner's name was refused for its address, and the result is not yet read.
    owner_refused: bool = False
    # The deadline of an interrupted task or an undeliverable result, at which it is refunded.
    refund_at: int | None = None
    unread_until: int | None = None  # An outcome is kept this long, unless its owner reads it.
    restored: bool = False  # The record comes from a backup, so it may be out of date.
    imported: str | None = None  # A digest of the records in Net's stores that this was made from.
    launched_by_net: bool = False  # Net ran the task before the import, and checked its payment.
    # The agreed price of an agent's run at a peer's market. Credits have an empty network.
    hire_price: Money | None = None
    history: History = ()
    # The lifecycle derives the last three fields from the others, and the journal indexes them.
    holds_until: int | None = None  # The admission takes a slot of its service until this time.
    due_at: int | None = None  # When the sweep drops, refunds or retires the admission.
    queue_from: int | None = None  # When the admission enters the unresolved queue.

    @property
    def key(self) -> Key:
        return self.owner, self.task_id

    @property
    def is_funding(self) -> bool:
        """Whether the payment funds a balance: a profile's at the market, or a prepaid one."""
        return self.service in (funding.SERVICE_ID, prepaid.TOP_UP)

    @property
    def is_sale(self) -> bool:
        """Whether the payment is income. Money that enters or leaves a balance is not."""
        return self.service not in _NOT_SALES

    @property
    def is_credited(self) -> bool:
        """Whether this is a funding task whose payment has been credited to the balance."""
        return self.is_funding and self.launched

    @property
    def is_credited_to_market(self) -> bool:
        return self.service == funding.SERVICE_ID and self.launched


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
class SlotUsage:
    """How many slots of one service are taken."""

    held: int  # By reservations and by running tasks.
    running: int
    held_by_owner: int  # By the owner that was asked about.
    unpaid_by_owner: int  # By that owner's unpaid reservations.


def _key(key: Key) -> tuple[str, bytes, str]:
    owner, task_id = key
    return owner.kind, owner.id, task_id


def _decode(row: tuple[int, bytes, bytes | None]) -> Admission:
    try:
        admission = load(row[1], Admission)
        return admission if row[2] is None else replace(admission, payment=load(row[2], Payment))
    except Malformed as error:
        raise Malformed(f"admission {row[0]}: {error}") from None


def _where(db: Connection, condition: str, *values: object) -> list[Admission]:
    return [_decode(row) for row in db.execute(f"{_SELECT} WHERE {condition}", values).fetchall()]


def _one(db: Connection, condition: str, *values: object) -> Admission | None:
    rows = db.execute(f"{_SELECT} WHERE {condition}", values).fetchall()
    return _decode(rows[0]) if rows else None


def get(db: Connection, key: Key) -> Admission | None:
    def query() -> tuple[Admission | None, int]:
        rows = db.execute(f"{_SELECT} WHERE {_KEY}", _key(key)).fetchall()
        return (_decode(rows[0]), len(rows[0][1])) if rows else (None, 0)

    return recent.read(db, key, query)


def by_purchase(db: Connection, purchase: str) -> Admission | None:
    """Find an admission by its purchase hash, which is indexed only until the task launches."""
    keys = _keys(db, "purchase_hash = ?", purchase)
    return get(db, keys[0]) if keys else None


def by_quote(db: Connection, quote_id: str) -> Admission | None:
    return _one(db, "quote_id = ?", quote_id)


def by_replay_key(db: Connection, replay_key: str) -> Admission | None:
    return _one(db, "replay_key = ?", replay_key)


def is_consumed(db: Connection, replay_key: str) -> bool:
    return bool(db.execute("SELECT 1 FROM payment WHERE replay_key = ?", (replay_key,)).fetchall())


def rival(db: Connection, new: Admission) -> Admission | None:
    """Return an admission that already has the reservation, quote or payload of `new`."""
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


def beginning_with(db: Connection, key: Key, limit: int) -> list[Key]:
    """Return an owner's admissions whose task ids begin with the id in `key`, in order."""
    condition = (
        "owner_kind = ? AND owner_id = ? AND task_id BETWEEN ? AND ? ORDER BY task_id LIMIT ?"
    )
    return _keys(db, condition, *_key(key), f"{key[1]}\U0010ffff", limit)


def due(db: Connection, now: int, limit: int) -> list[Key]:
    """Return the admissions on which the sweep must act."""
    return _keys(db, "due_at <= ? ORDER BY due_at LIMIT ?", now, limit)


def lapsed(db: Connection, service: str, owner: Owner, now: int, keep: int) -> list[Key]:
    """Return one owner's unpaid reservations that hold no slot, except the newest `keep`."""
    return _keys(
        db,
        "service = ? AND holds_until <= ? AND phase = 'reserved' AND +owner_kind = ?"
        " AND owner_id = ? ORDER BY holds_until DESC LIMIT -1 OFFSET ?",
        *(service, now, owner.kind, owner.id, keep),
    )


def refunded_after(db: Connection, service: str, deadline: int, limit: int) -> list[Key]:
    """Return a service's unresolved admissions whose `refund_at` is later than `deadline`."""
    return _keys(
        db,
        "queue_from = ? AND +due_at > ? AND +service = ?"
        " AND phase IN ('interrupted', 'finished') LIMIT ?",
        *(AT_ONCE, deadline, service, limit),
    )


def has_completed_purchase(db: Connection, owner: Owner) -> bool:
    """Whether the owner has paid for a task that ran to its end and was not refunded in full."""
    query = (
        "SELECT payment.body FROM admission JOIN payment ON payment.admission = id"
        " JOIN launch ON launch.admission = id WHERE owner_kind = ? AND owner_id = ?"
        " AND phase IN ('finished', 'retired') AND queue_from IS NULL AND state = ?"
        " AND service NOT IN (?, ?, ?) LIMIT ?"
    )
    return any(
        load(body, Payment).charged
        for state, limit in (("settled", 1), ("refunded", 64))
        for (body,) in db.execute(
            query, (owner.kind, owner.id, state, *_NOT_SALES, limit)
        ).fetchall()
    )


_AT_STAKE = (
    "id IN (SELECT id FROM admission INDEXED BY admission_slot"
    "       WHERE holds_until IS NOT NULL AND phase = 'running'"
    "       UNION SELECT id FROM admission WHERE queue_from IS NOT NULL)"
)


def at_stake(db: Connection) -> Iterator[Admission]:
    """Yield every admission that is running, or whose money is not yet accounted for."""
    return map(_decode, db.execute(f"{_SELECT} WHERE {_AT_STAKE}"))


def in_progress(db: Connection) -> list[Admission]:
    """Return the admissions that are running or paid for, or whose transfer is undecided."""
    is_moving = "phase IN ('running', 'paid') OR state IN ('settling', 'refund_owed')"
    return _where(db, f"{_AT_STAKE} AND ({is_moving})")


def unstarted_of_wallets(db: Connection) -> list[Admission]:
    """Return the paywall's admissions that are paid for, and whose tasks can still be launched."""
    return _where(db, f"{_AT_STAKE} AND +owner_kind = 'wallet' AND phase IN ('paid', 'stranded')")


def unaccounted(db: Connection, service: str) -> list[Admission]:
    """Return one service's admissions that are in the unresolved queue or are due to enter it."""
    return _where(db, "queue_from IS NOT NULL AND +service = ?", service)


def undelivered_notes(db: Connection, owner: Owner, limit: int) -> list[Admission]:
    return _where(db, "note_for = ? ORDER BY p.admission LIMIT ?", owner.id, limit)


def page(db: Connection, after: int, limit: int) -> list[tuple[int, Admission]]:
    rows = db.execute(f"{_SELECT} WHERE id > ? ORDER BY id LIMIT ?", (after, limit)).fetchall()
    return [(row[0], _decode(row)) for row in rows]


def newest(db: Connection, before: int, limit: int) -> list[tuple[int, Admission]]:
    query = f"{_SELECT} WHERE id < ? ORDER BY id DESC LIMIT ?"
    return [(row[0], _decode(row)) for row in db.execute(query, (before, limit)).fetchall()]


def position_of(db: Connection, key: Key) -> int | None:
    position: int | None = db.execute(f"SELECT {_ID}", _key(key)).fetchone()[0]
    return position


def everything(db: Connection) -> Iterator[Admission]:
    after = 0
    while rows := page(db, after, 500):
        yield from (admission for _, admission in rows)
        after = rows[-1][0]


def slot_usage(db: Connection, service: str, owner: Owner, now: int) -> SlotUsage:
    return SlotUsage(
        *db.execute(
            "SELECT count(*), count(*) FILTER (WHERE phase = 'running'),"
            " count(*) FILTER (WHERE owner_kind = ? AND owner_id = ?),"
            " count(*) FILTER (WHERE phase = 'reserved' AND owner_kind = ? AND owner_id = ?)"
            " FROM admission WHERE service = ? AND holds_until > ?",
            (owner.kind, owner.id, owner.kind, owner.id, service, now),
        ).fetchall()[0]
    )


def slots_by_owner(db: Connection, service: str, now: int) -> dict[Owner, tuple[int, int]]:
    """Return how many slots of a service each owner holds, and how many of those are unpaid."""
    rows = db.execute(
        "SELECT owner_kind, owner_id, count(*), count(*) FILTER (WHERE phase = 'reserved')"
        " FROM admission WHERE service = ? AND holds_until > ? GROUP BY +owner_kind, +owner_id",
        (service, now),
    )
    return {Owner(kind, id_): (held, unpaid) for kind, id_, held, unpaid in rows}


def any_of(db: Connection, service: str) -> bool:
    """Whether the service has any admission. This query may read the whole table."""
    query = "SELECT 1 FROM admission WHERE service = ? LIMIT 1"
    return bool(db.execute(query, (service,)).fetchall())


def is_running(db: Connection, key: Key) -> bool:
    admission = get(db, key)
    return admission is not None and admission.phase is Phase.RUNNING


def in_ledger(db: Connection, key: Key) -> bool:
    return bool(db.execute(f"SELECT 1 FROM launch WHERE admission = {_ID}", _key(key)).fetchall())


def output(db: Connection, key: Key) -> bytes | None:
    rows = db.execute(f"SELECT data FROM output WHERE admission = {_ID}", _key(key)).fetchall()
    return rows[0][0] if rows else None


def put_output(db: Connection, key: Key, data: bytes) -> None:
    db.execute(f"INSERT INTO output VALUES ({_ID}, ?)", (*_key(key), data))


def delete(db: Connection, key: Key) -> None:
    """Delete a reservation. The foreign keys refuse this if it was paid for or launched."""
    db.execute(f"DELETE FROM admission WHERE {_KEY}", _key(key))
    recent.written(db, key, None)


def _columns(admission: Admission) -> dict[str, object]:
    """Return the values that are copied from the record into columns, for queries and triggers."""
    payable = admission.price is not None and (admission.phase in _PAYABLE or admission.restored)
    return {
        # The trigger `launch_is_paid` demands a settled payment of this amount. A task that Net
        # launched before the import can never launch here, so nothing is demanded for that task.
        "price": None
        if admission.launched and admission.launched_by_net
        else admission.price and admission.price.amount,
        "phase": admission.phase.value,
        "purchase_hash": purchase_hash(admission.admission_id, admission.commitment)
        if payable
        else None,
        "holds_until": admission.holds_until,
        "due_at": admission.due_at,
        "queue_from": admission.queue_from,
    }


def stale_columns(db: Connection, admission: Admission) -> list[str]:
    """Return the names of the columns that disagree with the record."""
    expected = _columns(admission)
    if (paid := admission.payment) is not None:
        expected |= {"quote_id": paid.quote_id, "state": paid.state, "amount": paid.price.amount}
    query = f"SELECT {', '.join(expected)} FROM admission LEFT JOIN payment ON admission = id"
    if (row := db.execute(f"{query} WHERE {_KEY}", _key(admission.key)).fetchone()) is None:
        return ["task_id"]
    return [name for name, found in zip(expected, row, strict=True) if found != expected[name]]


def save(db: Connection, old: Admission | None, new: Admission) -> None:
    """Store `new` in place of `old`. A claim is entered in the launch ledger by the same write."""
    key = _key(new.key)
    body = dump(new if new.payment is None else replace(new, payment=None))
    price, *changing = _columns(new).values()
    if old is None:
        # Nothing reads the columns `entity` and `entity_proof`, so they are left empty.
        db.execute(
            "INSERT INTO admission VALUES (NULL, ?, ?, ?, ?, ?, NULL, NULL, ?, ?, ?, ?, ?, ?)",
            (*key, new.service, price, *changing, body),
        )
    else:
        db.execute(
            "UPDATE admission SET price = coalesce(?, price), phase = ?, purchase_hash = ?,"
            f" holds_until = ?, due_at = ?, queue_from = ?, body = ? WHERE {_KEY}",
            (price, *changing, body, *key),
        )
    recent.written(db, new.key, new, len(body))
    if new.payment is not (old and old.payment):
        _save_payment(db, new)
        _count_earnings(db, old, new)
    is_same_entry = old and old.payment is new.payment and old.launched == new.launched
    if not is_same_entry and (posting := posting_of(new)):
        accounts.post(db, posting_of(old) if old else None, posting, new.updated_at)
    if new.launched and not (old and old.launched):
        db.execute(f"INSERT INTO launch VALUES ({_ID}, ?)", (*key, new.updated_at))
    if new.phase is Phase.RETIRED:
        db.execute(f"DELETE FROM output WHERE admission = {_ID}", key)


def posting_of(admission: Admission) -> Posting | None:
    """Return what an admission adds to its payer's prepaid account, if it adds anything."""
    payment = admission.payment
    is_top_up = admission.service == prepaid.TOP_UP and admission.launched
    if payment is None or not (payment.prepaid or is_top_up):
        return None
    price = payment.price
    key = AccountKey("provider", node_id_of(payment.payer), price.network, price.asset)
    if is_top_up:
        top_up = TopUp(payment.quote_id, payment.billing_event)
        return Posting(key, Figures(price.units), payment.payer, top_up)
    # The requester learns of a refund from its note, and so too of a withdrawal with no voucher.
    awaits_note = payment.state != "settled" and not payment.note_delivered
    if payment.prepaid == "withdrawal":
        return Posting(key, Figures(-price.units, undecided=awaits_note and not payment.voucher))
    return Posting(key, Figures(-payment.charged, undecided=awaits_note))


def _count_earnings(db: Connection, old: Admission | None, new: Admission) -> None:
    if (payment := new.payment) is None or not new.is_sale:
        return
    before = old.payment.state if old and old.payment else None
    if payment.has_settled and before in (None, "settling"):
        earnings.add(db, "sale", payment.paid_at, new.service, payment.price)
    if payment.state == "refunded" and before != "refunded":
        earnings.add(db, "refund", new.updated_at, new.service, payment.refund)


def _save_payment(db: Connection, admission: Admission) -> None:
    key, payment = _key(admission.key), admission.payment
    if payment is None:
        db.execute(f"DELETE FROM payment WHERE admission = {_ID}", key)
        return
    note_is_due = (
        payment.refund_note and not payment.note_delivered and admission.owner.kind == "peer"
    )
    price = payment.price
    db.execute(
        f"INSERT INTO payment VALUES ({_ID}, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (admission)"
        " DO UPDATE SET state = excluded.state, note_for = excluded.note_for, body = excluded.body",
        (
            *key,
            *(payment.quote_id, payment.replay_key),
            *(price.network, price.asset, price.amount, payment.paid_at),
            *(payment.state, admission.owner.id if note_is_due else None, dump(payment)),
        ),
    )

"""Orders, which are the records of bought tasks, their SQL, and the daily spend totals."""

from collections.abc import Iterator
from enum import StrEnum
from sqlite3 import Connection
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tallynode.journal import prepaid as accounts
from tallynode.journal import recent, task_budgets
from tallynode.journal.prepaid import AccountKey, Figures, Posting, TopUp
from tallynode.journal.values import NEVER, History, Money, node_bytes
from tallynode.wire.a2a.documents import Brief, Offer, State
from tallynode.wire.a2a.live import Question
from tallynode.wire.a2a.schematic import Schematic
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import funding, mock, prepaid

Key = tuple[int, str]  # An order is identified by its provider's node id and its task id.
# What became of a result whose reference names an artifact. It is `due` until the daemon has `kept`
# a copy, has learned that the reference is only `text`, or has been told that the result is `gone`.
Download = Literal["due", "kept", "text", "gone"]


class OrderPhase(StrEnum):
    """How far an order has come. `node/requester/lifecycle.py` explains the transitions."""

    WAITING = "waiting"  # The order has no slot yet: it uploads inputs, or the provider is busy.
    PREPARED = "prepared"
    REFUSED = "refused"  # No money has left this node, and the order may be prepared again.
    AWAITING = "awaiting_approval"
    DENIED = "denied"  # The operator refused the purchase, and nothing was paid.
    PAYING = "paying"  # The payload may have been sent. Only the same bytes are ever sent again.
    AMBIGUOUS = "funds_ambiguous"  # The provider refused the payment after the payload was sent.
    PAID = "paid"
    UNEXECUTABLE = "unexecutable"  # The order is paid, and its submit was refused permanently.
    SUBMITTING = "submitting"  # A submit may have reached a provider that must not get a second.
    SUBMITTED = "submitted"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    REFUNDED = "refunded"
    CLOSED = "closed"  # The operator closed the order.


IN_DOUBT = (OrderPhase.PAYING, OrderPhase.AMBIGUOUS)
SETTLED = (OrderPhase.FINISHED, OrderPhase.REFUNDED, OrderPhase.CLOSED, OrderPhase.DENIED)


class Refusal(Struct, frozen=True):
    """Why a step of an order failed. `reason` is for scripts, and `message` is for people."""

    reason: str
    message: str
    retryable: bool
    schematic: Schematic | None = None


class Quoted(Struct, frozen=True, kw_only=True):
    """A checked quote, and the one payload that will ever be sent for it."""

    quote_id: str
    quote: bytes
    # For a payment on a chain, the payload is empty until it is signed. After that it is a secret,
    # because whoever holds it can settle the payment.
    payload: bytes
    payee: bytes
    price: Money
    expires_at: int  # We stop paying the quote at this time, a little before it really expires.
    reserved_until: int
    shown: str | None = None  # This is the price in its token's units, for the order's history.
    decided_by: int | None = None  # By this time the chain should show the payment's outcome.
    prepaid: bool = False  # The payload is a voucher on a prepaid balance, and there is no quote.

    @property
    def label(self) -> str:
        return self.shown or str(self.price)

    def __repr__(self) -> str:
        return f"<quote {self.quote_id} for {self.price}>"


class Approval(Struct, frozen=True):
    """The operator's permission to pay up to this price for an order, under any of its quotes."""

    price: Money
    at: int
    note: str

    def covers(self, price: Money) -> bool:
        same_asset = (self.price.network, self.price.asset) == (price.network, price.asset)
        return same_asset and price.units <= self.price.units


class RefundClaim(Struct, frozen=True):
    """A provider's refund note that the chain has not confirmed yet."""

    note: str
    transaction: str
    decided_by: int  # From this time on, the unconfirmed refund is in the unresolved queue.
    remainder: str | None = None  # The amount, if only the unused part of the price is returned.


class WebRequest(Struct, frozen=True):
    """The HTTP request of an order that `fetch` began. The body is the prompt of its brief."""

    url: str  # The query may hold a key, so the URL is never logged or listed.
    origin: str
    method: str
    content_type: str | None  # This is None if the request has no body.
    result_url: str | None = None  # The address at which the server says that the result will be.


class Order(Struct, frozen=True, kw_only=True):
    """The requester's record of one task that it buys from one provider."""

    provider: int
    brief: Brief
    phase: OrderPhase
    updated_at: int
    offer: Offer | None = None  # This is None if the provider has no catalog.
    quoted: Quoted | None = None  # This is None if the work is free.
    web: WebRequest | None = None  # This is set if the provider is an x402 server on the web.
    driven: bool = False  # `buy` began the order, so the daemon takes each next step by itself.
    max_price: str | None = None  # This is the cap given to `buy`, such as "2500" or "0.25 USDC".
    wait_until: int | None = None  # The order is given up if it has no slot by this time.
    approval: Approval | None = None
    spent_on: int | None = None  # The price counts against the limits of this UTC day.
    lacks_receipt: bool = False  # The chain showed the payment before the provider confirmed it.
    # The operator resolved the order as not paid, but its payment can be settled until this time.
    live_until: int | None = None
    billing_event: str | None = None
    transaction: str | None = None
    accepted: bool = False
    state: State | None = None  # This is the task's state as the provider last reported it.
    question: Question | None = None  # This is the latest question that the task has asked.
    has_replied: bool = False  # The provider has taken a reply to that question.
    download: Download | None = None
    refusal: Refusal | None = None  # This says why the order failed, or why it is not moving.
    refund_claim: RefundClaim | None = None
    refund_note: str | None = None
    # Both amounts are in atomic units. The provider has said that it owes `refund_due`, which has
    # not arrived yet. `remainder` is the unused part of a metered price, once that has arrived.
    refund_due: str | None = None
    remainder: str | None = None
    restored: bool = False  # The order comes from a backup, so this record may be out of date.
    imported: str | None = None  # This is a digest of the record in Net's store that it came from.
    history: History = ()
    # The last two fields follow from the others. The lifecycle sets them, and the journal indexes
    # them. The daemon looks at an `unfinished` order when it starts, and an order is in the
    # unresolved queue from the time `queue_from`.
    unfinished: bool = True
    queue_from: int | None = None

    @property
    def key(self) -> Key:
        return self.provider, self.brief.task_id

    @property
    def is_completed(self) -> bool:
        return self.state is not None and self.state.state == "completed"

    @property
    def is_prepaid(self) -> bool:
        return self.quoted is not None and self.quoted.prepaid

    @property
    def is_top_up(self) -> bool:
        return self.brief.service == prepaid.TOP_UP

    @property
    def is_withdrawal(self) -> bool:
        return self.brief.service == prepaid.WITHDRAWAL

    @property
    def transfer(self) -> prepaid.Transfer | None:
        return prepaid.TRANSFERS.get(self.brief.service)

    @property
    def is_spend(self) -> bool:
        """Money that enters or leaves a prepaid balance is not spend, unless a top-up is lost."""
        if not self.is_top_up:
            return not self.is_withdrawal
        has_ended = self.phase in (OrderPhase.FINISHED, OrderPhase.CLOSED)
        return has_ended and not self.is_completed and self.refund_due is None

    @property
    def charged(self) -> int:
        """What was paid or may have been, less the refunds that have arrived or are due."""
        if self.quoted is None or self.spent_on is None or not self.is_spend:
            return 0
        return self.quoted.price.units - int(self.remainder or self.refund_due or 0)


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

FORMAT_4 = """
CREATE INDEX purchase_unresolved ON purchase (provider, id) WHERE queue_from IS NOT NULL;
"""

# Providers write an EVM address in upper or lower case, and each spelling has its own row. A limit
# applies to the sum of those rows.
_SAME_ASSET = "network = ? AND asset = ? COLLATE NOCASE"
_SELECT = "SELECT id, body FROM purchase"


def _rows(db: Connection, condition: str, *values: object) -> list[tuple[int, Order]]:
    rows = db.execute(f"{_SELECT} WHERE {condition}", values).fetchall()
    return [(id_, load(body, Order)) for id_, body in rows]


def _where(db: Connection, condition: str, *values: object) -> list[Order]:
    return [order for _, order in _rows(db, condition, *values)]


def get(db: Connection, key: Key) -> Order | None:
    def query() -> tuple[Order | None, int]:
        select = "SELECT body FROM purchase WHERE provider = ? AND task_id = ?"
        rows = db.execute(select, (node_bytes(key[0]), key[1])).fetchall()
        return (load(rows[0][0], Order), len(rows[0][0])) if rows else (None, 0)

    return recent.read(db, key, query)


def _prefix_bounds(prefix: str) -> tuple[str, str]:
    """Return the two texts between which the task ids that we make with this prefix sort."""
    return prefix, prefix + "~"


def for_task(db: Connection, admission_id: str) -> list[Order]:
    """Return the orders that a sold task has placed, oldest first."""
    prefix = task_budgets.purchase_prefix(admission_id)
    condition = (
        f"task_id GLOB '{task_budgets.PREFIX}*' AND task_id > ? AND task_id < ? ORDER BY +id"
    )
    return _where(db, condition, *_prefix_bounds(prefix))


def spent_for_task(db: Connection, admission_id: str) -> int:
    """Return what the orders of a sold task count against its budget, in atomic units."""
    counted = filter(None, map(hold_of, for_task(db, admission_id)))
    return sum(money.units for _, money in counted)


def unfinished(db: Connection) -> Iterator[Order]:
    """Yield the unfinished orders, without holding them all in memory."""
    return _in_pages(db, "unfinished")


def providers_with_unresolved(db: Connection) -> list[int]:
    """Return the providers of the orders that are unresolved, or will be if nothing happens."""
    query = (
        "SELECT provider FROM purchase INDEXED BY purchase_unresolved"
        " WHERE queue_from IS NOT NULL AND provider > ? ORDER BY provider LIMIT 1"
    )
    found = [b""]
    while row := db.execute(query, (found[-1],)).fetchone():
        found.append(row[0])
    return [int.from_bytes(provider, "big") for provider in found[1:]]


def unresolved_with(
    db: Connection, provider: int, now: int, before: int | None, limit: int
) -> list[tuple[int, Order]]:
    """Return one page of the unresolved orders with a provider, newest first."""
    condition = "provider = ? AND queue_from <= ? AND id < ? ORDER BY id DESC LIMIT ?"
    return _rows(db, condition, node_bytes(provider), now, before or NEVER, limit)


def awaiting_approval(db: Connection) -> int:
    query = "SELECT count(*) FROM purchase WHERE unfinished AND phase = ?"
    return int(db.execute(query, (OrderPhase.AWAITING.value,)).fetchone()[0])


def page(
    db: Connection,
    after: int,
    limit: int,
    provider: int | None = None,
    unresolved_at: int | None = None,
) -> list[tuple[int, Order]]:
    """Return orders with their positions, oldest first, and only those that match the filters."""
    filters = {
        "+provider = ?": None if provider is None else node_bytes(provider),
        "+queue_from <= ?": unresolved_at,
        "id > ?": after,
    }
    given = {condition: value for condition, value in filters.items() if value is not None}
    return _rows(db, f"{' AND '.join(given)} ORDER BY id LIMIT ?", *given.values(), limit)


def newest(db: Connection, before: int, limit: int) -> list[tuple[int, Order]]:
    return _rows(db, "id < ? ORDER BY id DESC LIMIT ?", before, limit)


def position_of(db: Connection, key: Key) -> int | None:
    query = "SELECT id FROM purchase WHERE provider = ? AND task_id = ?"
    rows = db.execute(query, (node_bytes(key[0]), key[1])).fetchall()
    return rows[0][0] if rows else None


def everything(db: Connection) -> Iterator[Order]:
    return _in_pages(db, "1")


def _in_pages(db: Connection, condition: str) -> Iterator[Order]:
    after = 0
    while rows := _rows(db, f"{condition} AND id > ? ORDER BY id LIMIT 500", after):
        yield from (order for _, order in rows)
        after = rows[-1][0]


def _spend(db: Connection, day: int, price: Money) -> tuple[int, int]:
    """Return the sum of that day's orders, and the imported spend that belongs to no order."""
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
    """Return that day's total in the asset of `price`, including payments still in progress."""
    query = f"SELECT total, carried FROM spend WHERE day = ? AND {_SAME_ASSET}"
    rows = db.execute(query, (day, price.network, price.asset)).fetchall()
    return sum(int(total) + int(carried) for total, carried in rows)


def spent_between(db: Connection, first_day: int, last_day: int) -> list[tuple[int, Money]]:
    """Return each day's total in each asset, for the days on which money was spent."""
    rows = db.execute("SELECT * FROM spend WHERE day BETWEEN ? AND ?", (first_day, last_day))
    return [
        (day, Money(network, asset, str(amount)))
        for day, network, asset, total, carried in rows
        if (amount := int(total) + int(carried))
    ]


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
    """Record imported spend that belongs to no order. Recording it again adds nothing."""
    total, carried = _spend(db, day, amount)
    if amount.units > carried:
        _put_spend(db, day, amount, total, amount.units)


def totals(db: Connection) -> dict[tuple[int, str, str], int]:
    rows = db.execute("SELECT day, network, asset, total FROM spend WHERE total != '0'")
    return {(day, network, asset): int(total) for day, network, asset, total in rows}


def hold_of(order: Order | None) -> tuple[int, Money] | None:
    """Return the day and the amount with which the order counts against the limits, if it does.

    A refund of real money frees the limits only once the chain shows it. For mock money and for a
    prepaid balance there is no proof but the provider's word, so a refund counts once it is due.
    """
    if order is None or order.quoted is None or order.spent_on is None or not order.is_spend:
        return None
    price = order.quoted.price
    is_on_chain = price.network != mock.NETWORK and not order.quoted.prepaid
    held = price.units - int(order.remainder or 0) if is_on_chain else order.charged
    return order.spent_on, price if held == price.units else replace(price, amount=str(held))


def account_of(order: Order) -> AccountKey | None:
    """Return the prepaid account that the order fills or draws on, if there is one."""
    if order.is_top_up:
        return AccountKey("requester", order.provider, *prepaid.top_up_asset(order.brief))
    if order.quoted is None or not order.quoted.prepaid:
        return None
    price = order.quoted.price
    return AccountKey("requester", order.provider, price.network, price.asset)


def unconfirmed_top_up(db: Connection, key: AccountKey) -> Order | None:
    """Return a top-up of the account that may be paid, and whose end the provider never reported.

    Such a top-up is still under way, or the operator has closed it.
    """
    condition = "provider = ? AND task_id > ? AND task_id < ? AND phase NOT IN (?, ?)"
    bounds = _prefix_bounds(prepaid.TOP_UP_PREFIX)
    ended = OrderPhase.FINISHED.value, OrderPhase.REFUNDED.value
    found = _where(db, condition, node_bytes(key.peer), *bounds, *ended)
    paid = (order for order in found if order.is_top_up and order.spent_on is not None)
    return next((order for order in paid if account_of(order) == key), None)


def posting_of(order: Order | None) -> Posting | None:
    """Return what an order adds to a prepaid account, if it adds anything."""
    if order is None or (key := account_of(order)) is None:
        return None
    if order.is_top_up:
        return _top_up_posting(order, key)
    if order.quoted is None or (order.spent_on is None and order.phase is not OrderPhase.REFUNDED):
        return None
    amount, in_doubt = order.quoted.price.units, order.phase in IN_DOUBT
    if order.is_withdrawal:
        has_ended = order.phase in SETTLED and not (order.refund_due or order.refund_claim)
        return Posting(key, Figures(-amount, 0 if has_ended else amount, undecided=in_doubt))
    running = 0 if order.phase in SETTLED else order.charged
    return Posting(key, Figures(-order.charged, running=running, undecided=in_doubt))


def _top_up_posting(order: Order, key: AccountKey) -> Posting | None:
    amount = funding.amount_in(order.brief.revision or "") or 0
    if order.quoted is not None and order.spent_on is not None and order.is_completed:
        top_up = TopUp(order.quoted.quote_id, order.billing_event)
        return Posting(key, Figures(amount), order.quoted.payee, top_up)
    if order.spent_on is None:
        is_dropped = order.phase is OrderPhase.REFUSED and not order.driven
        is_under_way = order.phase not in SETTLED and not is_dropped
    else:
        is_under_way = not order.is_spend
    return Posting(key, Figures(in_transit=amount, undecided=1)) if is_under_way else None


def _columns(order: Order) -> dict[str, object]:
    return {
        "phase": order.phase.value,
        "unfinished": order.unfinished,
        "queue_from": order.queue_from,
    }


def stale_columns(db: Connection, order: Order) -> list[str]:
    """Return the names of the indexed columns that disagree with the order's record."""
    expected = _columns(order)
    query = f"SELECT {', '.join(expected)} FROM purchase WHERE provider = ? AND task_id = ?"
    if (
        row := db.execute(query, (node_bytes(order.provider), order.brief.task_id)).fetchone()
    ) is None:
        return ["task_id"]
    return [name for name, found in zip(expected, row, strict=True) if found != expected[name]]


def delete(db: Connection, key: Key) -> None:
    """Delete an order that has never been paid for or submitted."""
    query = "DELETE FROM purchase WHERE provider = ? AND task_id = ?"
    db.execute(query, (node_bytes(key[0]), key[1]))
    recent.written(db, key, None)


def save(db: Connection, old: Order | None, new: Order) -> None:
    """Store `new` in place of `old`, and update the daily totals in the same transaction."""
    key = node_bytes(new.provider), new.brief.task_id
    changing = *_columns(new).values(), (body := dump(new))
    if old is None:
        db.execute("INSERT INTO purchase VALUES (NULL, ?, ?, ?, ?, ?, ?)", (*key, *changing))
    else:
        db.execute(
            "UPDATE purchase SET phase = ?, unfinished = ?, queue_from = ?, body = ?"
            " WHERE provider = ? AND task_id = ?",
            (*changing, *key),
        )
    recent.written(db, new.key, new, len(body))
    accounts.post(db, posting_of(old), posting_of(new), new.updated_at)
    old_hold, new_hold = hold_of(old), hold_of(new)
    if old_hold == new_hold:
        return
    for hold, sign in ((old_hold, -1), (new_hold, 1)):
        if hold is not None:
            day, price = hold
            amount = sign * price.units
            total, carried = _spend(db, day, price)
            _put_spend(db, day, price, total + amount, carried)
            _add_to_provider(db, day, new.provider, price, amount)

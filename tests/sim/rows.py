"""What a node has on disk, read with raw SQL and none of the node's own code."""

import sqlite3

import msgpack
from attrs import astuple, frozen

TOP_UP, WITHDRAWAL = "tally.prepaid.top_up", "tally.prepaid.withdrawal"

_SALES = """
SELECT a.owner_id, a.task_id, a.phase, a.queue_from, l.admission IS NOT NULL,
       p.state, p.quote_id, p.amount, p.note_for IS NOT NULL, a.body
FROM admission a LEFT JOIN payment p ON p.admission = a.id LEFT JOIN launch l ON l.admission = a.id
"""
_ORDERS = "SELECT provider, task_id, phase, queue_from, body FROM purchase"
_ACCOUNTS = """
SELECT role, peer, balance, in_transit, running, undecided, is_unresolved, body FROM prepaid_account
"""
_DOWNLOAD = (
    "SELECT file FROM artifact WHERE owner_kind = 'local' AND state = 'whole' AND digest = ?"
)


@frozen
class Sale:
    phase: str
    queue_from: int | None
    launched: bool
    money: str | None
    quote_id: str | None
    amount: str | None
    note_waits: bool
    body: dict

    @property
    def price(self):
        return self.body["price"] and int(self.body["price"]["amount"])

    def __str__(self):
        return self.phase + (f", {self.money}" if self.money else "")


@frozen
class Order:
    phase: str
    queue_from: int | None
    body: dict

    @property
    def quote_id(self):
        return self.body["quoted"] and self.body["quoted"]["quote_id"]

    @property
    def price(self):
        return self.body["quoted"] and int(self.body["quoted"]["price"]["amount"])

    @property
    def remainder(self):
        return self.body["remainder"] and int(self.body["remainder"])

    @property
    def service(self):
        return self.body["brief"]["service"]

    @property
    def is_prepaid(self):
        return bool(self.body["quoted"] and self.body["quoted"]["prepaid"])

    @property
    def held(self):
        """What counts against the limits. A promised refund is enough unless a chain can show it.

        A withdrawal is never spend, and a top-up is spend only if it has ended with no credit.
        """
        due = self.body["refund_due"]
        if self.service in (TOP_UP, WITHDRAWAL):
            is_credited = (self.body["state"] or {}).get("state") == "completed"
            is_lost = self.phase in ("finished", "closed") and not (is_credited or due)
            return self.price if self.service == TOP_UP and is_lost else 0
        is_on_trust = self.is_prepaid or self.body["quoted"]["price"]["network"] == "mock:net"
        return self.price - int(self.body["remainder"] or (is_on_trust and due) or 0)

    @property
    def day(self):
        return self.body["spent_on"]

    def __str__(self):
        refusal = self.body["refusal"]
        why = f" ({refusal['reason']}: {refusal['message']})" if refusal else ""
        return self.phase + (", driven" if self.body["driven"] else "") + why


@frozen
class Account:
    balance: int
    in_transit: int
    running: int
    undecided: int
    is_unresolved: bool
    is_disputed: bool

    @classmethod
    def of(cls, *row):
        evidence = msgpack.unpackb(row[-1]).get("evidence")
        return cls(*map(int, row[:4]), bool(row[4]), bool(evidence))

    @property
    def is_empty(self):
        return not any(astuple(self))


class Rows:
    """As of the last `refresh`. `sales` and `orders` go by (the other node's name, task id).

    `accounts` go by (this node's role, the other node's name).
    """

    def __init__(self, path, names):
        self.sales, self.orders, self.spend, self.accounts = {}, {}, {}, {}
        self._names = names
        self._store = path.with_name("artifacts") / "store"
        self._raw = {Sale: {}, Order: {}}
        # It stays open, so a node that stops leaves its log uncheckpointed, as a killed one does.
        self._db = sqlite3.connect(f"{path.as_uri()}?mode=rw&vfs=unix-excl", uri=True)

    def refresh(self):
        """Returns the sales and the orders that changed, each as (key, old, new)."""
        spend = self._db.execute("SELECT day, total FROM spend WHERE total != '0'")
        self.spend = {day: int(total) for day, total in spend}
        self.accounts = {
            (role, self._names[peer]): Account.of(*row)
            for role, peer, *row in self._db.execute(_ACCOUNTS)
        }
        return self._changes(_SALES, Sale, self.sales), self._changes(_ORDERS, Order, self.orders)

    def payment(self, quote_id):
        row = self._db.execute(
            "SELECT body FROM payment WHERE quote_id = ?", (quote_id,)
        ).fetchone()
        return msgpack.unpackb(row[0]) if row else {}

    def result(self, ref):
        """Return the bytes of a bought result, or None if they are not on this node's disk."""
        if not ref.startswith("blob:"):
            return ref.encode()
        row = self._db.execute(_DOWNLOAD, (ref.removeprefix("blob:"),)).fetchone()
        return (self._store / row[0]).read_bytes() if row else None

    def net_earnings(self):
        totals = self._db.execute("SELECT paid, refunded FROM earning")
        return sum(int(paid) - int(refunded) for paid, refunded in totals)

    def close(self):
        self._db.close()

    def _changes(self, query, kind, known):
        before = self._raw[kind]
        now = {(self._names[row[0]], row[1]): row[2:] for row in self._db.execute(query)}
        self._raw[kind] = now
        changes = [(key, known.pop(key), None) for key in before if key not in now]
        for key, row in now.items():
            if before.get(key) != row:
                new = kind(*row[:-1], msgpack.unpackb(row[-1]))
                changes.append((key, known.get(key), new))
                known[key] = new
        return changes

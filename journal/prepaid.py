"""The accounts of prepaid balances, which the provider and the requester each keep for themselves.

The entries of an account are the admissions or orders that use the balance. Each such record has a
`Posting`, which follows from its state. Saving a record adds the change in its posting to the
account, in the same write, so an account is always the sum of its records and of the operator's
corrections.
"""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any, Literal

from attrs import Factory, evolve, field, frozen
from msgspec import Struct
from msgspec.structs import replace

from tallynode.journal import recent
from tallynode.journal.values import Money, node_bytes
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments.prepaid import AccountTerms

FORMAT_4 = """
CREATE TABLE prepaid_account (
    id INTEGER PRIMARY KEY,
    role TEXT NOT NULL,
    network TEXT NOT NULL,
    asset TEXT NOT NULL COLLATE NOCASE,
    peer BLOB NOT NULL,
    balance TEXT NOT NULL CHECK (role = 'requester' OR balance NOT LIKE '-%'),
    in_transit TEXT NOT NULL,
    running TEXT NOT NULL,
    undecided INTEGER NOT NULL,
    version INTEGER NOT NULL,
    used_at INTEGER NOT NULL,
    is_unresolved INTEGER NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (role, network, asset, peer)
);
CREATE INDEX prepaid_unresolved ON prepaid_account (id) WHERE is_unresolved;
"""

Role = Literal["provider", "requester"]


@frozen
class AccountKey:
    """Names an account by this node's role, the other node and the asset."""

    role: Role
    peer: int
    network: str
    asset: str = field(eq=str.lower)  # An EVM address may be written in either letter case.

    def money(self, amount: int) -> Money:
        return Money(self.network, self.asset, str(amount))


@frozen
class Figures:
    """The sums of an account, or one record's share of those sums."""

    balance: int = 0
    # Only a requester keeps the next two. They are the top-ups and withdrawals that are under way,
    # and the debits of tasks that have not ended and so may still be refunded.
    in_transit: int = 0
    running: int = 0
    undecided: int = 0  # The number of entries that the other node may not have booked alike.

    def plus(self, other: "Figures", sign: int = 1) -> "Figures":
        return Figures(
            self.balance + sign * other.balance,
            self.in_transit + sign * other.in_transit,
            self.running + sign * other.running,
            self.undecided + sign * other.undecided,
        )


NOTHING = Figures()


class TopUp(Struct, frozen=True):
    """The latest top-up of an account. A withdrawal goes to the wallet that paid this top-up."""

    quote_id: str
    receipt: str | None


@frozen
class Posting:
    """What one admission or order adds to an account."""

    key: AccountKey
    figures: Figures
    entity: bytes | None = None  # The other node's public key, which a top-up makes known.
    top_up: TopUp | None = None


class Evidence(Struct, frozen=True):
    """The signed statements of both nodes, from one comparison."""

    ours: str
    theirs: str
    their_balance: str
    difference: str  # This node's balance less the other node's.
    at: int
    is_accepted: bool = False  # The operator has decided to leave this difference.


class Details(Struct, frozen=True, omit_defaults=True):
    """The part of an account that seldom changes."""

    entity: bytes | None = None
    top_up: TopUp | None = None
    correction: str = "0"  # The sum of the operator's corrections to the balance.
    terms: AccountTerms | None = None  # At a requester, these come from the last comparison.
    evidence: Evidence | None = None
    restored_at: int | None = None  # At a provider, the account comes from a backup.
    unreturned_since: int | None = None  # At a requester, the provider does not return the balance.


@frozen
class Account:
    """One node's record of one prepaid balance. `version` grows with each change of a figure."""

    key: AccountKey
    figures: Figures = NOTHING
    version: int = 0
    used_at: int = 0
    details: Details = Factory(Details)

    @property
    def balance(self) -> int:
        return self.figures.balance

    @property
    def is_disputed(self) -> bool:
        return self.details.evidence is not None and self.details.evidence.difference != "0"

    @property
    def unresolved_since(self) -> int | None:
        """When the account entered the unresolved queue, or None if it is not in that queue."""
        details, evidence = self.details, self.details.evidence
        if details.restored_at is not None:
            return details.restored_at
        if evidence is not None and self.is_disputed and not evidence.is_accepted:
            return evidence.at
        return details.unreturned_since

    @property
    def is_empty(self) -> bool:
        """Whether the account holds nothing, expects nothing and needs nobody's attention."""
        is_quiet = not self.is_disputed and self.unresolved_since is None
        return is_quiet and self.figures == NOTHING

    def changed(self, **details: Any) -> "Account":
        return evolve(self, details=replace(self.details, **details))

    def compared(self, ours: str, theirs: str, their_balance: int, now: int) -> "Account":
        """Return the account after a comparison that no entry in flight can have distorted."""
        difference, earlier = str(self.balance - their_balance), self.details.evidence
        if difference == "0" and self.details.restored_at is None:
            return self if earlier is None else self.changed(evidence=None)
        evidence = Evidence(ours, theirs, str(their_balance), difference, now)
        if earlier is None or earlier.difference != difference:
            return self.changed(evidence=evidence)
        if earlier.their_balance == evidence.their_balance:
            return self
        return self.changed(
            evidence=replace(evidence, at=earlier.at, is_accepted=earlier.is_accepted)
        )

    def resolved(self, balance: int, now: int) -> "Account":
        """Return the account after the operator has said what its balance is."""
        change, evidence = balance - self.balance, self.details.evidence
        if evidence is not None:
            difference = int(evidence.difference) + change
            evidence = replace(evidence, difference=str(difference), is_accepted=True)
        corrected = self.changed(
            correction=str(int(self.details.correction) + change),
            evidence=None if evidence is None or evidence.difference == "0" else evidence,
            restored_at=None,
            unreturned_since=None,
        )
        figures = evolve(self.figures, balance=balance)
        return evolve(corrected, figures=figures, version=self.version + 1, used_at=now)


_SELECT = (
    "SELECT id, role, peer, network, asset, balance, in_transit, running, undecided, version,"
    " used_at, body FROM prepaid_account"
)
_KEY = "role = ? AND network = ? AND asset = ? AND peer = ?"


def _key(key: AccountKey) -> tuple[str, str, str, bytes]:
    return key.role, key.network, key.asset, node_bytes(key.peer)


def _rows(db: Connection, condition: str, *values: object) -> list[tuple[int, Account]]:
    found = []
    for row in db.execute(f"{_SELECT} WHERE {condition}", values).fetchall():
        position, role, peer, network, asset, balance, in_transit, running, undecided = row[:9]
        key = AccountKey(role, int.from_bytes(peer, "big"), network, asset)
        figures = Figures(int(balance), int(in_transit), int(running), undecided)
        found.append((position, Account(key, figures, row[9], row[10], load(row[11], Details))))
    return found


def _where(db: Connection, condition: str, *values: object) -> list[Account]:
    return [account for _, account in _rows(db, condition, *values)]


def get(db: Connection, key: AccountKey) -> Account:
    """Return an account. One that was never used is empty."""
    return recent.read(db, key, lambda: (next(iter(_where(db, _KEY, *_key(key))), Account(key)), 0))


def of_requester(db: Connection) -> list[Account]:
    """Return this node's accounts at providers. Only a node in [[peers]] gets such an account."""
    return _where(db, "role = 'requester'")


def with_peer(db: Connection, peer: int) -> list[Account]:
    return _where(db, "peer = ?", node_bytes(peer))


def unresolved(db: Connection) -> list[Account]:
    return _where(db, "is_unresolved ORDER BY id")


def unused_since(db: Connection, time: int, limit: int) -> list[Account]:
    """Return the balances that this node holds for requesters that have stopped using them."""
    condition = "role = 'provider' AND balance != '0' AND used_at <= ? AND NOT is_unresolved"
    return _where(db, f"{condition} LIMIT ?", time, limit)


def page(db: Connection, after: int, limit: int) -> list[tuple[int, Account]]:
    return _rows(db, "id > ? ORDER BY id LIMIT ?", after, limit)


def everything(db: Connection) -> Iterator[Account]:
    after = 0
    while rows := page(db, after, 500):
        yield from (account for _, account in rows)
        after = rows[-1][0]


def total(db: Connection, role: Role, network: str, asset: str) -> int | None:
    """Return the sum of the balances in an asset, including money in transit.

    None means that the node has no account in this role and asset.
    """
    query = (
        "SELECT balance, in_transit FROM prepaid_account"
        " WHERE role = ? AND network = ? AND asset = ?"
    )
    rows = db.execute(query, (role, network, asset)).fetchall()
    amounts = [max(0, int(balance)) + int(in_transit) for balance, in_transit in rows]
    return sum(amounts) if amounts else None


def save(db: Connection, account: Account) -> None:
    figures = account.figures
    db.execute(
        "INSERT INTO prepaid_account VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        " ON CONFLICT (role, network, asset, peer) DO UPDATE SET"
        " (balance, in_transit, running, undecided, version, used_at, is_unresolved, body)"
        " = (?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)",
        (
            *_key(account.key),
            *(str(figures.balance), str(figures.in_transit), str(figures.running)),
            *(figures.undecided, account.version, account.used_at),
            *(account.unresolved_since is not None, dump(account.details)),
        ),
    )
    recent.written(db, account.key, account)


def post(db: Connection, old: Posting | None, new: Posting | None, now: int) -> None:
    """Replace a record's posting. The table refuses a provider's balance that would be negative."""
    if old == new:
        return
    if old is not None and new is not None and old.key != new.key:
        post(db, old, None, now)
        old = None
    if (posting := new or old) is None:
        return
    account = get(db, posting.key)
    figures = account.figures.plus(new.figures if new else NOTHING)
    if old is not None:
        figures = figures.plus(old.figures, -1)
    if new is not None and new.top_up is not None and not (old and old.top_up == new.top_up):
        account = account.changed(entity=new.entity, top_up=new.top_up)
    save(db, Account(account.key, figures, account.version + 1, now, account.details))

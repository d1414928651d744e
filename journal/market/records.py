"""What a market stores. A market task is a `Deal` here, to tell it from a prepaid one."""

from enum import StrEnum
from typing import Literal

from attrs import frozen

from tallynode.journal.values import Owner

Party = Literal["client", "provider"]
Pot = Literal["available", "held", "outside"]


@frozen
class Profile:
    name: str
    owner: Owner
    available: int = 0
    held: int = 0


@frozen
class Account:
    """One pot of a profile, or the world outside, from which deposits come."""

    profile: str | None
    pot: Pot


OUTSIDE = Account(None, "outside")


@frozen
class Transfer:
    """Both entries of one booking, so that the ledger cannot but sum to zero."""

    kind: Literal["deposit", "funding", "withdrawal", "hold", "payment", "release"]
    reference: str  # With `kind`, unique for ever: nothing is booked twice.
    source: Account
    target: Account
    amount: int


@frozen(kw_only=True)
class Listing:
    id: str
    client: str
    text: str
    price: str
    state: Literal["open", "awarded", "withdrawn"] = "open"
    created_at: int


class Phase(StrEnum):
    SUBMITTED = "submitted"
    WORKING = "working"
    PAUSED = "paused"
    DELIVERED = "delivered"
    DISPUTED = "disputed"
    COMPLETED = "completed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"


@frozen(kw_only=True)
class Deal:
    id: str
    client: str
    provider: str
    listing: str | None
    text: str
    price: str
    phase: Phase
    turn: Party  # Who may approve it; while it is paused, who paused it.
    countered: bool = False  # Its price was changed, and the other side has yet to agree.
    has_work: bool = False  # The provider has sent an artifact, or delivered.
    paid: str = "0"  # What the provider got in the end.
    version: int = 0  # The number of entries in its thread.
    review_by: int | None = None
    waiting_on: str | None = None  # The profile in whose inbox it is.
    # How far an agent has got with it. A restore bars what an agent may have run already.
    agent: Literal["countered", "started", "held", "delivered", "barred"] | None = None
    created_at: int
    updated_at: int


@frozen(kw_only=True)
class Entry:
    """One action in a task's thread."""

    number: int
    at: int
    author: str | None  # None is the market: its operator, or a rule that acted by itself.
    action: str
    text: str = ""
    price: str | None = None
    artifact_name: str | None = None
    artifact_bytes: int | None = None

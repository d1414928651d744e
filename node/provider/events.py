"""What can happen to an admission, and what the daemon must then do."""

from enum import Enum, auto

from attrs import frozen

from tallynode.journal.admissions import ExternalRun, Payment
from tallynode.wire.a2a.documents import State


class Effect(Enum):
    """Carried out only after the change that asks for it is on disk."""

    SETTLE = auto()
    LAUNCH = auto()
    REFUND = auto()


@frozen
class Renew:
    """A lapsed reservation was prepared again, and won a slot."""

    still_offered: bool = True  # If not, it is kept no longer than was first promised.


@frozen
class Release:
    """An unpaid reservation is given up."""


@frozen
class Pay:
    payment: Payment


@frozen
class Progressed:
    """A real transfer got further, or met an obstacle, and has no verdict yet."""

    note: str
    payment: Payment


@frozen
class Settled:
    transaction: str
    billing_event: str


@frozen
class Declined:
    """The settler is sure that no money moved."""

    reason: str


@frozen
class Claim:
    quote_id: str | None  # Of the proof that was checked.
    outside: ExternalRun | None = None


@frozen
class HandedOver:
    """Its work goes on outside the daemon, under a handle."""

    outside: ExternalRun


@frozen
class CancelAsked:
    """Its work outside the daemon is to be ended."""


@frozen
class Reclaim:
    """A claim landed although its commit reported failure, so nothing was started for it."""


@frozen
class Revoke:
    reason: str


@frozen
class Ended:
    outcome: State
    log: str = ""
    refund: bool = False


@frozen
class Restarted:
    pass


@frozen
class Restored:
    pass


@frozen
class Due:
    """Its `due_at` has passed."""


@frozen
class Resolve:
    outcome: State


@frozen
class Refund:
    pass


@frozen
class Forget:
    pass


@frozen
class Refunded:
    note: str


@frozen
class NoteDelivered:
    pass


Event = (
    Renew
    | Release
    | Pay
    | Progressed
    | Settled
    | Declined
    | Claim
    | HandedOver
    | CancelAsked
    | Reclaim
    | Revoke
    | Ended
    | Restarted
    | Restored
    | Due
    | Resolve
    | Refund
    | Forget
    | Refunded
    | NoteDelivered
)

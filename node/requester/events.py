"""What can happen to an order."""

from typing import Literal

from attrs import field, frozen

from tallynode.journal.orders import Quoted, RefundClaim, Refusal
from tallynode.wire.a2a.documents import Brief, Offer, State

Resolution = Literal["paid", "not_paid", "closed"]


@frozen
class Prepared:
    brief: Brief
    offer: Offer | None
    quoted: Quoted | None


@frozen
class Drive:
    """`buy` takes the order over."""

    max_price: str | None = None


@frozen
class Stalled:
    """A step got no answer, or one that may be different next time."""

    refusal: Refusal


@frozen
class TurnedDown:
    """This attempt is over. What that means for the money depends on how far it got."""

    refusal: Refusal


@frozen
class Held:
    """Its price needs the operator's approval."""

    refusal: Refusal


@frozen
class Approve:
    note: str = ""


@frozen
class Deny:
    note: str = ""


@frozen
class Paying:
    pass


@frozen
class Signed:
    payload: bytes = field(repr=False)
    decided_by: int | None = None


@frozen
class Transferred:
    """The chain shows the payment."""

    transaction: str


@frozen
class Unpaid:
    """No money moved, and none can: nothing was signed, or the chain shows that it is void."""

    refusal: Refusal


@frozen
class ReceiptReceived:
    billing_event: str | None
    transaction: str | None
    doubt: str | None = None  # What is wrong with the receipt that the provider sent.


@frozen
class Sending:
    pass


@frozen
class NotSent:
    refusal: Refusal


@frozen
class Observed:
    state: State


@frozen
class Lost:
    """The provider can no longer say what became of a task that it may have run."""

    refusal: Refusal


@frozen
class Withdraw:
    pass


@frozen
class RefundClaimed:
    claim: RefundClaim


@frozen
class Refunded:
    note: str


@frozen
class Resolve:
    resolution: Resolution
    note: str = ""


@frozen
class Restored:
    pass


Event = (
    Prepared
    | Drive
    | Stalled
    | TurnedDown
    | Held
    | Approve
    | Deny
    | Paying
    | Signed
    | Transferred
    | Unpaid
    | ReceiptReceived
    | Sending
    | NotSent
    | Observed
    | Lost
    | Withdraw
    | RefundClaimed
    | Refunded
    | Resolve
    | Restored
)

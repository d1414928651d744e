"""The events that can change an order. `lifecycle.py` says what each one does in each phase."""

from attrs import field, frozen

from tallynode.journal.orders import Quoted, RefundClaim, Refusal
from tallynode.wire.a2a.documents import Brief, Offer, State
from tallynode.wire.a2a.live import Question
from tallynode.wire.admin.orders import Resolution


@frozen
class Prepared:
    """The prepare step succeeded. `quoted` is None for a free task."""

    brief: Brief
    offer: Offer | None
    quoted: Quoted | None


@frozen
class Drive:
    """`buy` asks the daemon to take each next step of the order, up to this price.

    If the order has no slot by the time `wait_until`, the daemon gives the order up. `max_wait_ns`
    is the length of that wait, which still holds if the clock is set back after `buy` was called.
    """

    max_price: str | None = None
    wait_until: int | None = None
    max_wait_ns: int | None = None

    def deadline(self, now: int) -> int | None:
        """Return `wait_until`, or an earlier time if the clock has been set back since `buy`."""
        if self.wait_until is None or self.max_wait_ns is None:
            return self.wait_until
        return min(self.wait_until, now + self.max_wait_ns)


@frozen
class Stalled:
    """A step got no answer, or a refusal that may not be repeated on the next try."""

    refusal: Refusal


@frozen
class AttemptRefused:
    """The current attempt is over. What that means for the money depends on the order's phase."""

    refusal: Refusal


@frozen
class ApprovalNeeded:
    """The order's price needs the operator's approval."""

    refusal: Refusal


@frozen
class Approve:
    """The operator allows the order to be paid at its quoted price."""

    note: str = ""
    price: str | None = None  # The price that the operator means, in atomic units or as shown.


@frozen
class Deny:
    """The operator refuses the purchase permanently."""

    note: str = ""


@frozen
class Paying:
    """The spend policy allows the price, which counts against the limits from this event on."""


@frozen
class Signed:
    """The wallet signed the payment. The chain should have decided its outcome by `decided_by`."""

    payload: bytes = field(repr=False)
    decided_by: int | None = None


@frozen
class Transferred:
    """The chain shows that the payment was made."""

    transaction: str


@frozen
class Unpaid:
    """No money moved and none can: the payment is unsigned, expired, or a refused voucher."""

    refusal: Refusal


@frozen
class ReceiptReceived:
    """The provider says that it was paid. `defect` says what is wrong with its receipt, if any."""

    billing_event: str | None
    transaction: str | None
    defect: str | None = None


@frozen
class Sending:
    """A submit is about to be sent to a provider that has no journal."""


@frozen
class NotSent:
    """The submit that `Sending` announced never left this node."""

    refusal: Refusal


@frozen
class ResultUrlReceived:
    """An x402 server has accepted the task, and has named the address of its result."""

    url: str = field(repr=False)


@frozen
class Observed:
    """The provider reported the state of the task."""

    state: State


@frozen
class Asked:
    """The provider reported the question on which the task waits, or that there is none."""

    question: Question | None


@frozen
class Replied:
    """The provider has taken the reply to the task's question."""

    question: Question


@frozen
class Downloaded:
    """The daemon has the task's result. `is_text` says that the reference itself is the result."""

    is_text: bool = False


@frozen
class DownloadFailed:
    """The result could not be fetched. Unless the refusal is retryable, the result is gone."""

    refusal: Refusal


@frozen
class Lost:
    """The provider cannot say what became of a task that it may have run."""

    refusal: Refusal


@frozen
class Withdraw:
    """The requester gives up an order that is neither paid nor submitted."""


@frozen
class RefundDue:
    """The provider reported, with the task's end, that it returns this much of the payment."""

    amount: int


@frozen
class RefundClaimed:
    """The provider says that it refunded the payment, and the chain has yet to confirm that."""

    claim: RefundClaim


@frozen
class Refunded:
    """The payment was returned. `note` is the provider's signed refund note."""

    note: str
    remainder: str | None = None  # The amount, if only the unused part of the price was returned.


@frozen
class Resolve:
    """The operator records what they have established about the order."""

    resolution: Resolution
    note: str = ""


@frozen
class Restored:
    """The order was restored from a backup, so its record may be out of date."""


Event = (
    Prepared
    | Drive
    | Stalled
    | AttemptRefused
    | ApprovalNeeded
    | Approve
    | Deny
    | Paying
    | Signed
    | Transferred
    | Unpaid
    | ReceiptReceived
    | Sending
    | NotSent
    | ResultUrlReceived
    | Observed
    | Asked
    | Replied
    | Downloaded
    | DownloadFailed
    | Lost
    | Withdraw
    | RefundDue
    | RefundClaimed
    | Refunded
    | Resolve
    | Restored
)


def failure(refusal: Refusal) -> Stalled | AttemptRefused:
    """Return the event for a step that has failed with this refusal."""
    return Stalled(refusal) if refusal.retryable else AttemptRefused(refusal)

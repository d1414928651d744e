"""The events that can happen to an admission, and the effects that `lifecycle.step` can ask for."""

from enum import Enum, auto

from attrs import frozen

from tallynode.journal.admissions import ExternalRun, Payment
from tallynode.wire.a2a.documents import State


class Effect(Enum):
    """Something that the daemon does only after the change that asks for it is on disk."""

    SETTLE = auto()
    LAUNCH = auto()
    REFUND = auto()


@frozen
class Renew:
    """A lapsed reservation was prepared again, and a slot was free for it."""

    # If its price is not offered any more, the reservation is kept only as long as first promised.
    still_offered: bool = True


@frozen
class Release:
    """An unpaid reservation is given up."""


@frozen
class Pay:
    """The requester has sent a payment for its reservation."""

    payment: Payment


@frozen
class Debit:
    """The requester's prepaid balance pays for its reservation. The payment is settled already."""

    payment: Payment


@frozen
class Withdraw:
    """A payment takes money out of a prepaid balance, to be refunded to the payer's wallet."""

    payment: Payment


@frozen
class Progressed:
    """A payment or refund has advanced or met an obstacle, and is still undecided."""

    note: str
    payment: Payment


@frozen
class Settled:
    """The payment has arrived."""

    transaction: str
    billing_event: str


@frozen
class PaymentDeclined:
    """It is certain that no money has moved for the payment, and that none will."""

    reason: str


@frozen
class Claim:
    """The task was submitted, and takes its only chance to be launched."""

    quote_id: str | None  # The quote named by the proof of payment, which the caller has checked.
    external_run: ExternalRun | None = None


@frozen
class ClaimConfirmed:
    """A claim reached the disk although its commit reported a failure, and is launched now."""


@frozen
class HandleReceived:
    """A worker has named the external work by which the task continues."""

    external_run: ExternalRun


@frozen
class CancelRequested:
    """The owner has cancelled a task whose work runs outside the daemon."""


@frozen
class Revoke:
    """The preflight has refused a task that was already paid for."""

    reason: str


@frozen
class Ended:
    """A running task has an outcome. The lifecycle decides whether its payment is returned."""

    outcome: State
    log: str = ""
    never_began: bool = False  # No program did any of the work.
    stopped: bool = False  # The task was interrupted because this node itself ended the work.
    given_up: bool = False  # The program cancelled the task, although nobody had asked it to.
    undeliverable: bool = False  # The task completed, but its owner cannot download the result.
    # The share of its price that a failed task keeps, because its owner has read partial output.
    paid_share: float | None = None
    refund_amount: int = 0  # The part of the price that is returned even if the task completed.


@frozen
class ResultRead:
    """The owner has the task's outcome, and its result if there is one."""


@frozen
class OwnerRefused:
    """A session in the owner's name asked for the task, and was refused because of its address."""

    refund_at: int  # The refund's deadline, if the task has finished already.


@frozen
class ResultDownloading:
    """The owner has begun to download a result that was thought to be undeliverable."""


@frozen
class DeadlineShortened:
    """The service's `refund_unresolved_after_secs` was lowered while the task was unresolved."""

    refund_at: int


@frozen
class Restarted:
    """The daemon has started, and found the task running or paid for."""


@frozen
class Restored:
    """The journal was restored from a backup in which the admission was unfinished."""


@frozen
class Due:
    """The admission's `due_at` has passed."""


@frozen
class Resolve:
    """The operator records the outcome of a task that is unresolved."""

    outcome: State


@frozen
class Refund:
    """The operator asks for the payment to be returned."""


@frozen
class Abort:
    """The operator cancels a running task. Its payment is returned, however the task then ends."""


@frozen
class Forget:
    """The operator deletes a result before its retention has ended."""


@frozen
class Refunded:
    """The payment has been returned. `note` is the signed refund note."""

    note: str


@frozen
class NoteDelivered:
    """The requester has stored the refund note."""


Event = (
    Renew
    | Release
    | Pay
    | Debit
    | Withdraw
    | Progressed
    | Settled
    | PaymentDeclined
    | Claim
    | ClaimConfirmed
    | HandleReceived
    | CancelRequested
    | Revoke
    | Ended
    | ResultRead
    | OwnerRefused
    | ResultDownloading
    | DeadlineShortened
    | Restarted
    | Restored
    | Due
    | Resolve
    | Refund
    | Abort
    | Forget
    | Refunded
    | NoteDelivered
)

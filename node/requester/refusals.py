"""The error of a failed step, and how each kind of refusal from a provider maps to that error."""

from tallynode.journal.orders import Refusal
from tallynode.wire.a2a import reasons, schematic
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_PAYMENT, STATUS_REFUSED
from tallynode.wire.a2a.documents import Busy, Existing, Reconciliation, Rejected, Retired
from tallynode.wire.payments import pay, quote
from tallynode.wire.payments.prepaid import VoucherRefusal
from tallynode.wire.rpc.frames import ADMISSION_DENIED, Response

# These are the values of `Refusal.reason` on which the requester's own code acts.
UNREACHABLE = "unreachable"
BUSY = "busy"
STILL_SETTLING = "still_settling"
PAYMENT_PENDING = "payment_pending"
NOT_ADMITTED = "not_admitted"
NOT_A_MEMBER = "provider_not_member"
BALANCE_REFUSED = "balance_refused"
NOT_NEEDED = "not_needed"

QUOTE_EXPIRED = Refusal("quote_expired", "the quote expired unpaid; prepare the order again", True)
PROVIDER_DENIED = Refusal("provider_denied", "this provider is in `deny` under [buying]", False)
BALANCE_LOW = Refusal("balance_low", "the prepaid balance does not cover the price just now", True)
BEHIND_OTHERS = Refusal(BUSY, "the provider is busy: earlier purchases wait for a slot", True)

_MAX_MESSAGE_LENGTH = 512
_STATUS_REPLY_TOO_LARGE = 0x8008
_NOT_IN_JOURNAL = (
    ", which this journal does not show: was it restored or made anew? Ask the provider's operator"
    " for the result or a refund; another task id buys the work again"
)


class StepError(Exception):
    """A step did not get what it asked for. `sent` is False only if nothing left this node."""

    def __init__(self, refusal: Refusal, *, sent: bool = True) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal
        self.sent = sent


def permanent_error(reason: str, message: str) -> StepError:
    message = reasons.shorten(message, _MAX_MESSAGE_LENGTH)
    return StepError(Refusal(reason, message, retryable=False))


def retryable_error(reason: str, message: str) -> StepError:
    message = reasons.shorten(message, _MAX_MESSAGE_LENGTH)
    return StepError(Refusal(reason, message, retryable=True))


def from_status(response: Response) -> StepError:
    """Return the error for a reply whose RPC status is not OK."""
    text = reasons.shorten(response.body.decode(errors="replace"), _MAX_MESSAGE_LENGTH)
    if response.status == STATUS_PAYMENT and (found := schematic.read(response.headers)):
        # We never act on `safe_to_requote`, because the first payment may still be valid.
        retryable = found.retryable or found.recovery.safe_to_retry
        return StepError(Refusal(found.reason, text or found.message, retryable, found))
    if response.status == ADMISSION_DENIED:
        # A paid order must outlast this refusal, because renewed credentials end it.
        return retryable_error(NOT_ADMITTED, "the provider has not admitted this node's call")
    if response.status == _STATUS_REPLY_TOO_LARGE:
        return permanent_error("reply_too_large", text)
    if response.status in (STATUS_BAD_REQUEST, STATUS_REFUSED):
        if text == quote.PAID:
            message = f"the provider has been paid for this task id{_NOT_IN_JOURNAL}"
            return permanent_error("already_paid", message)
        if text == quote.SETTLING:
            return retryable_error(STILL_SETTLING, text)
        if text in (quote.LAPSED, quote.TOO_MANY):
            return retryable_error(BUSY, text)
        return permanent_error("rejected", text)
    return retryable_error("provider_error", f"the provider answered {response.status:#x}: {text}")


def from_reason(reason: str) -> StepError:
    """Return the error for a refused submit or prepare, whose reply has a text but no code."""
    if reasons.is_retryable(reason):
        return retryable_error(BUSY, reason)
    is_invalid = reason.startswith(reasons.INVALID_INPUT)
    return permanent_error("invalid_input" if is_invalid else "rejected", reason)


def from_prepare_reply(reply: Existing | Reconciliation | Retired | Busy | Rejected) -> StepError:
    """Return the error for a reply to a prepare that is not a reservation."""
    match reply:
        case Busy():
            message = "the provider is busy: it has no free slot for this service"
            return retryable_error(BUSY, message)
        case Rejected(reason):
            return from_reason(reason)
        case Existing():
            message = f"the provider has already started this task{_NOT_IN_JOURNAL}"
            return permanent_error("existing", message)
        case Reconciliation():
            return permanent_error("reconciliation", "the provider revoked the task with this id")
        case Retired():
            message = "a task with this id already ran, and its result is gone"
            return permanent_error("retired", message)


def from_voucher_refusal(refusal: VoucherRefusal) -> StepError:
    """Return the error for a refused voucher. A new attempt may use another voucher, or none."""
    if refusal.reason == "rejected":
        return from_reason(refusal.message)
    reason = {"busy": BUSY, "changed": "offer_changed"}.get(refusal.reason, BALANCE_REFUSED)
    return retryable_error(reason, refusal.message)


def from_verdict(verdict: pay.Verdict) -> StepError:
    """Return the error for a verdict other than `served`. No verdict proves that no money moved."""
    match verdict:
        case pay.PaymentFailure(retryable, message):
            return (retryable_error if retryable else permanent_error)("payment_failed", message)
        case pay.PaymentRejected(reason):
            return permanent_error("payment_rejected", reason)
        case pay.Invalidated(reason):
            return permanent_error("payment_invalidated", reason)
        case pay.Irregular(kind):
            return permanent_error("payment_exception", kind)
        case pay.PendingTier(reached, required):
            message = f"the payment is {reached}, and must be {required}"
            return retryable_error(PAYMENT_PENDING, message)
    return retryable_error(PAYMENT_PENDING, "the provider is still settling the payment")

"""What a provider's answers mean to a buyer. Pure."""

from tallynode.journal.orders import Refusal
from tallynode.wire.a2a import reasons, schematic
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_PAYMENT, STATUS_REFUSED
from tallynode.wire.a2a.documents import Busy, Existing, Reconciliation, Rejected, Retired
from tallynode.wire.payments import pay, quote
from tallynode.wire.rpc.frames import Response

UNREACHABLE = "unreachable"
BUSY = "busy"
STILL_SETTLING = "still_settling"
PENDING = "payment_pending"
_STATUS_REPLY_TOO_LARGE = 0x8008
_EARLIER = (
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
    return StepError(Refusal(reason, reasons.shorten(message, 512), retryable=False))


def retryable_error(reason: str, message: str) -> StepError:
    return StepError(Refusal(reason, reasons.shorten(message, 512), retryable=True))


def of_status(response: Response) -> StepError:
    """For any reply whose RPC status is not Ok."""
    text = reasons.shorten(response.body.decode(errors="replace"), 512)
    if response.status == STATUS_PAYMENT and (found := schematic.read(response.headers)):
        # `safe_to_requote` is never acted on: the first payment may still be good.
        again = found.retryable or found.recovery.safe_to_retry
        return StepError(Refusal(found.reason, text or found.message, again, found))
    if response.status == _STATUS_REPLY_TOO_LARGE:
        return permanent_error("reply_too_large", text)
    if response.status in (STATUS_BAD_REQUEST, STATUS_REFUSED):
        if text == quote.PAID:
            return permanent_error(
                "already_paid", f"the provider has been paid for this task id{_EARLIER}"
            )
        if text == quote.SETTLING:
            return retryable_error(STILL_SETTLING, text)
        lapsed = text in (quote.LAPSED, quote.TOO_MANY)
        return retryable_error(BUSY, text) if lapsed else permanent_error("rejected", text)
    return retryable_error("provider_error", f"the provider answered {response.status:#x}: {text}")


def of_reason(reason: str) -> StepError:
    """For a refusal in an ack or a prepare reply, of which the words are all we have."""
    return (
        retryable_error(BUSY, reason)
        if reasons.is_retryable(reason)
        else permanent_error("rejected", reason)
    )


def of_prepare(reply: Existing | Reconciliation | Retired | Busy | Rejected) -> StepError:
    match reply:
        case Busy():
            return retryable_error(
                BUSY, "the provider is busy: it has no free slot for this service"
            )
        case Rejected(reason):
            return of_reason(reason)
        case Existing():
            return permanent_error(
                "existing", f"the provider has already started this task{_EARLIER}"
            )
        case Reconciliation():
            return permanent_error("reconciliation", "the provider revoked the task with this id")
        case Retired():
            return permanent_error(
                "retired", "a task with this id already ran, and its result is gone"
            )


def of_verdict(verdict: pay.Verdict) -> StepError:
    """For every verdict but `served`. None of them proves that no money moved."""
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
            return retryable_error(PENDING, f"the payment is {reached}, and must be {required}")
    return retryable_error(PENDING, "the provider is still settling the payment")

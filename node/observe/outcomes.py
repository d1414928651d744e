"""What one change of a task or an order amounts to. Pure."""

from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission
from tallynode.journal.orders import Order

TASK_OUTCOMES = ("completed", "failed", "cancelled", "interrupted", "revoked")
ORDER_OUTCOMES = ("completed", "failed", "cancelled", "interrupted", "refused", "closed")

_TASK_ENDS = (admissions.Phase.FINISHED, admissions.Phase.INTERRUPTED, admissions.Phase.REVOKED)
_ORDER_ENDS = {
    orders.OrderPhase.INTERRUPTED: "interrupted",
    orders.OrderPhase.DENIED: "refused",
    orders.OrderPhase.AMBIGUOUS: "refused",
    orders.OrderPhase.UNEXECUTABLE: "refused",
    orders.OrderPhase.CLOSED: "closed",
}


def task_outcome(old: Admission | None, new: Admission) -> str | None:
    """How the task ended, if this change ended it. Resolving it later is no second end."""
    if new.phase not in _TASK_ENDS or (old is not None and old.phase in _TASK_ENDS):
        return None
    if new.phase is admissions.Phase.FINISHED and new.outcome is not None:
        return new.outcome.state
    return new.phase.value


def is_earned(it: Admission | None) -> bool:
    return it is not None and it.payment is not None and it.payment.has_settled


def is_refunded(it: Admission | None) -> bool:
    return it is not None and it.payment is not None and it.payment.state == "refunded"


def _order_end(it: Order | None) -> str | None:
    if it is None:
        return None
    if it.phase is orders.OrderPhase.FINISHED and it.state is not None:
        return it.state.state
    if it.phase is orders.OrderPhase.REFUSED and not it.driven:  # A driven one is tried again.
        return "refused"
    if it.phase is orders.OrderPhase.REFUNDED:  # The note may overtake the news of how it ended.
        return it.state.state if it.state is not None and it.state.ended else None
    if it.phase is orders.OrderPhase.AMBIGUOUS and it.quoted and it.quoted.decided_by:
        return None  # The chain will say how it goes on.
    return _ORDER_ENDS.get(it.phase)


def order_outcome(old: Order | None, new: Order) -> str | None:
    """How the order ended, if this change brought it to a halt."""
    return _order_end(new) if _order_end(old) is None else None


def is_spent(it: Order | None) -> bool:
    """Whether its price counts against the spend limit."""
    return it is not None and it.spent_on is not None

"""Changing the provider that a task id goes to. Each function runs inside one transaction."""

from collections.abc import Iterator

from tallynode.journal import choices, orders
from tallynode.journal.database import Db
from tallynode.journal.orders import Key, Order, OrderPhase
from tallynode.node.requester import events as on
from tallynode.node.requester import lifecycle
from tallynode.node.requester.refusals import STILL_SETTLING
from tallynode.node.support.errors import Refused

_TAKEN = ("existing", "retired", "reconciliation", "already_paid")


class Bound(Refused):
    def __init__(self) -> None:
        super().__init__("wrong_state", "this order may be paid for or running")


def was_taken(it: Order) -> bool:
    """Whether the provider says that it has run this task, or been paid for it."""
    reason = it.refusal and it.refusal.reason
    # With a quote on record, what it is settling is a payment that we know to be void.
    return reason in _TAKEN or (reason == STILL_SETTLING and it.quoted is None)


def may_leave(it: Order) -> bool:
    """Priced work cannot start unpaid. Free work can start on a submit whose reply was lost.

    An order that waits for approval stays too: the operator was asked about this provider.
    """
    unpaid = it.phase in (OrderPhase.PREPARED, OrderPhase.REFUSED) and it.live_until is None
    return it.quoted is not None and unpaid and not (it.restored or was_taken(it))


def abandon(db: Db, it: Order, provider: int, now: int) -> Order:
    """End the order for good and choose `provider`, so that no crash can leave both alive."""
    if not may_leave(it):
        raise Bound
    choices.abandon(db, it.brief.task_id)
    choices.choose(db, (provider, it.brief.task_id))
    return lifecycle.step(it, on.Withdraw(), now)


def replace(db: Db, task_id: str, provider: int | None) -> None:
    """For a task id whose choice, if it has one, has led to no order."""
    if (old := choices.chosen(db, task_id)) is not None and orders.get(db, (old, task_id)):
        raise Bound
    choices.forget(db, task_id)
    if provider is not None:
        choices.choose(db, (provider, task_id))


def problems(db: Db) -> Iterator[str]:
    def is_dead(key: Key) -> bool:
        it = orders.get(db, key)
        if it is None or it.accepted or it.spent_on is not None:
            return False
        return it.phase in (OrderPhase.FINISHED, OrderPhase.REFUNDED)

    for provider, task_id in choices.all_abandoned(db):
        if not is_dead((provider, task_id)):
            yield f"order {task_id!r} with {provider} was left for another, yet is not withdrawn"

"""The rules for moving a task id from one provider to another, which `buy any` must never break.

A task id has at most one chosen provider, and the journal says which. The id moves only while the
work is certainly neither paid for nor running. The functions that take a `Db` run inside one
transaction.
"""

from collections.abc import Iterator

from tallynode.journal import choices, orders
from tallynode.journal.database import Db
from tallynode.journal.orders import Key, Order, OrderPhase
from tallynode.node.requester import events, lifecycle
from tallynode.node.requester.refusals import BUSY, STILL_SETTLING
from tallynode.node.support.errors import Refused

_TAKEN_REASONS = ("existing", "retired", "reconciliation", "already_paid")


class ChoiceIsFinal(Refused):
    """The task id cannot move to another provider."""

    def __init__(self) -> None:
        super().__init__("wrong_state", "this order may be paid for or running")


def was_taken(order: Order) -> bool:
    """Say whether the provider claims that it has run this task, or has been paid for it."""
    reason = order.refusal and order.refusal.reason
    # If the order has a quote, the payment that is being settled is one that we know has expired.
    return reason in _TAKEN_REASONS or (reason == STILL_SETTLING and order.quoted is None)


def may_leave(order: Order) -> bool:
    """Say whether the order may be abandoned for another provider.

    Priced work cannot start unpaid, so an unpaid order may be abandoned. Free work may not be,
    because it can start on a submit whose reply was lost. An order that waits for approval stays
    too, because the operator was asked about this provider.
    """
    was_never_prepared = order.phase is OrderPhase.REFUSED and order.offer is None
    if order.phase is OrderPhase.WAITING or (was_never_prepared and order.quoted is None):
        return lifecycle.cannot_start(order) and not (order.restored or was_taken(order))
    unpaid = order.phase in (OrderPhase.PREPARED, OrderPhase.REFUSED) and order.live_until is None
    return order.quoted is not None and unpaid and not (order.restored or was_taken(order))


def is_stuck(order: Order) -> bool:
    """Say whether the order may be abandoned, and its provider has refused it or is silent."""
    return order.refusal is not None and order.refusal.reason != BUSY and may_leave(order)


def is_queued(order: Order) -> bool:
    """Say whether the order may be abandoned, and waits for a slot at a provider that is busy."""
    return lifecycle.waits_for_slot(order) and not is_stuck(order) and may_leave(order)


def abandon(db: Db, order: Order, provider: int, now: int) -> Order:
    """Withdraw the order and choose `provider` together, so that no crash leaves both active."""
    if not may_leave(order):
        raise ChoiceIsFinal
    choices.abandon(db, order.brief.task_id)
    choices.choose(db, (provider, order.brief.task_id))
    return lifecycle.step(order, events.Withdraw(), now)


def discard_unprepared(db: Db, key: Key) -> None:
    """Delete a refused order that was stored only so that its upload could resume."""
    order = orders.get(db, key)
    if order and order.phase is OrderPhase.REFUSED and order.offer is None and not order.driven:
        orders.delete(db, key)


def replace(db: Db, task_id: str, provider: int | None) -> None:
    """Replace a choice that has led to no order. A `provider` of None only removes the choice."""
    if (old := choices.chosen(db, task_id)) is not None and orders.get(db, (old, task_id)):
        raise ChoiceIsFinal
    choices.forget(db, task_id)
    if provider is not None:
        choices.choose(db, (provider, task_id))


def problems(db: Db) -> Iterator[str]:
    """Describe, for the audit, each abandoned order that could still be paid for or run."""

    def is_withdrawn(key: Key) -> bool:
        order = orders.get(db, key)
        if order is None or order.accepted or order.spent_on is not None:
            return False
        return order.phase in (OrderPhase.FINISHED, OrderPhase.REFUNDED)

    for provider, task_id in choices.all_abandoned(db):
        if not is_withdrawn((provider, task_id)):
            yield f"order {task_id!r} with {provider} was left for another, yet is not withdrawn"

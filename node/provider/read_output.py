"""Who pays for partial output that a buyer has read, when the task then does not complete.

A buyer can steer almost any program past its output limit or its timeout. A task that reaches one
of these limits after its buyer has read output therefore stays paid, and the buyer can read the
rest of what the task wrote. But a program may also hang by its own fault, so the buyer of a task
that timed out pays only for the work up to the last output.

Any other failure is the program's own, so the buyer is refunded as usual, and can read no more. A
program may still have an input that makes it fail late. So a buyer who has been refunded a few such
tasks of a service in one day gets that service's output only once a task has completed. When many
such tasks were refunded, the same holds for every buyer who has never completed a purchase. A task
that timed out, and returned most of its price, counts as refunded here.
"""

from collections import deque
from collections.abc import Callable

from tallynode.journal.values import SECOND, Owner
from tallynode.node.executors.launcher import Outcome
from tallynode.node.provider.live import LiveTask

PERIOD_NS = 86_400 * SECOND
MAX_PER_BUYER = 3
MAX_PER_SERVICE = 12
_MAX_REMEMBERED = 1024  # For each service.
MOSTLY_REFUNDED_BELOW = 0.5  # A task that keeps a smaller share of its price counts as refunded.
_LEAST_SHARE = 1e-9  # Output that was read is never free.


def paid_share(task: LiveTask, outcome: Outcome, time_share: float) -> float | None:
    """Return the share of the price that a failed task keeps, or None if the usual rules apply.

    A task that timed out keeps the share of the work that it said it had done, provided that it
    said so after writing all of its output. Otherwise the task keeps `time_share`, which is the
    share of its timeout that had passed at its last output.
    """
    if outcome.kind != "failed" or outcome.limit is None or not task.read_bytes:
        return None
    if outcome.limit == "output":
        return 1.0
    last = task.progress[-1] if task.progress else None
    if last and last.fraction and last.offset == len(task.output):
        return last.fraction
    return max(time_share, _LEAST_SHARE)


def is_mostly_refunded(share: float | None) -> bool:
    """Return whether a share that `paid_share` gave counts towards the limits on refunds."""
    return share is not None and share < MOSTLY_REFUNDED_BELOW


class RefundedReads:
    """Remembers the tasks that were refunded after their buyers had read output."""

    def __init__(self, has_completed_purchase: Callable[[Owner], bool]) -> None:
        self._has_completed_purchase = has_completed_purchase
        self._by_service: dict[str, deque[tuple[int, Owner]]] = {}

    def add(self, service: str, owner: Owner, now: int) -> None:
        self._by_service.setdefault(service, deque(maxlen=_MAX_REMEMBERED)).append((now, owner))

    def must_withhold(self, service: str, owner: Owner, now: int) -> bool:
        """Return whether a new task's output is kept from its buyer while the task runs."""
        recent = [who for at, who in self._by_service.get(service, ()) if now - at < PERIOD_NS]
        if recent.count(owner) >= MAX_PER_BUYER:
            return True
        return len(recent) >= MAX_PER_SERVICE and not self._has_completed_purchase(owner)

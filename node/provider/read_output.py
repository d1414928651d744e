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

from contextlib import suppress

from tallynode.journal import admissions, meta
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND, Owner
from tallynode.node.executors.launcher import Outcome
from tallynode.node.provider.live import LiveTask
from tallynode.node.provider.store import AdmissionStore
from tallynode.wire.msgpack_codec import dump, load

PERIOD_NS = 86_400 * SECOND
MAX_PER_BUYER = 3
MAX_PER_SERVICE = 12
_MAX_REMEMBERED = 4096
MOSTLY_REFUNDED_BELOW = 0.5  # A task that keeps a smaller share of its price counts as refunded.
_LEAST_SHARE = 1e-9  # Output that was read is never free.

_RefundedRead = tuple[int, str, Owner]  # The time, the service and the buyer.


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
    """Remembers the tasks that were refunded after their buyers had read output.

    The list is read from the journal once, so that a launch needs no query.
    """

    def __init__(self, store: AdmissionStore) -> None:
        self._store = store
        self._remembered: list[_RefundedRead] | None = None

    def _recent(self) -> list[_RefundedRead]:
        if self._remembered is None:
            with suppress(JournalUnavailable):
                self._remembered = self._store.read(_stored)
        now = self._store.now()
        return [read for read in self._remembered or () if now - read[0] < PERIOD_NS]

    def add(self, service: str, owner: Owner) -> None:
        """Count a task at once. `save` must follow, so that the count outlasts a restart."""
        self._remembered = [*self._recent(), (self._store.now(), service, owner)]
        del self._remembered[:-_MAX_REMEMBERED]

    async def save(self) -> None:
        await self._store.commit_with_retry(
            lambda transaction: meta.put(transaction.db, meta.REFUNDED_READS, dump(self._recent()))
        )

    def must_withhold(self, service: str, owner: Owner) -> bool:
        """Return whether a new task's output is kept from its buyer while the task runs."""
        owners = [who for _, refunded, who in self._recent() if refunded == service]
        if owners.count(owner) >= MAX_PER_BUYER:
            return True
        return len(owners) >= MAX_PER_SERVICE and not self._has_completed_purchase(owner)

    def _has_completed_purchase(self, owner: Owner) -> bool:
        with suppress(JournalUnavailable):
            return self._store.read(lambda db: admissions.has_completed_purchase(db, owner))
        return False


def _stored(db: Db) -> list[_RefundedRead]:
    stored = meta.get(db, meta.REFUNDED_READS)
    return load(stored, list[_RefundedRead]) if isinstance(stored, bytes) else []

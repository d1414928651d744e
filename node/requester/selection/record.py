"""The rules for a provider's record: what counts as a failure, and when `buy any` passes over."""

from typing import Literal

from attrs import evolve

from tallynode.journal import provider_records
from tallynode.journal.database import Db
from tallynode.journal.orders import Order, OrderPhase
from tallynode.journal.provider_records import COMPLETED, FAILED, ProviderRecord
from tallynode.journal.values import SECOND

RECENT_TASKS = 12
POOR_SHARE = 3  # A record is poor if at least one in this many recent tasks has failed.
FIRST_PASS_OVER_NS = 3600 * SECOND  # Each further recent failure doubles this time.
MAX_PASS_OVER_NS = 7 * 86400 * SECOND

_Outcome = Literal["completed", "failed"]
# In these phases the provider has the payment or the task, and has not delivered.
_UNDELIVERED = (OrderPhase.AMBIGUOUS, OrderPhase.UNEXECUTABLE, OrderPhase.INTERRUPTED)


def _outcome(order: Order | None) -> _Outcome | None:
    """Return how the order has ended for the buyer. None means not yet, or by the buyer's wish."""
    if order is None:
        return None
    state = order.state.state if order.state else None
    if state == "completed":
        return "failed" if order.download == "gone" else "completed"
    if state == "cancelled":
        return None
    was_written_off = order.phase is OrderPhase.CLOSED and order.spent_on is not None
    has_failed = state in ("failed", "interrupted") or order.phase in _UNDELIVERED
    return "failed" if has_failed or was_written_off else None


def updated(record: ProviderRecord, old: Order | None, new: Order) -> ProviderRecord:
    """Return the record after an order's change. A changed outcome replaces the earlier one."""
    before, after = _outcome(old), _outcome(new)
    if _is_newly_refunded(old, new):
        record = evolve(record, refunds=record.refunds + 1)
    if before == after:
        return record
    # An order that ended before the journal kept records was never counted.
    if before == "failed" and record.failures:
        recent = "".join(record.recent.rsplit(FAILED, 1))
        record = evolve(record, tasks=record.tasks - 1, failures=record.failures - 1, recent=recent)
    elif old and before == "completed" and record.tasks > record.failures:
        recent = "".join(record.recent.rsplit(COMPLETED, 1))
        total_ms = max(0, record.completed_ms - _duration_ms(old))
        record = evolve(record, tasks=record.tasks - 1, completed_ms=total_ms, recent=recent)
    if after is None:
        return record
    recent = (record.recent + (FAILED if after == "failed" else COMPLETED))[-RECENT_TASKS:]
    record = evolve(record, tasks=record.tasks + 1, recent=recent)
    if after == "failed":
        return evolve(record, failures=record.failures + 1, failed_at=new.updated_at)
    return evolve(record, completed_ms=record.completed_ms + _duration_ms(new))


def save_change(db: Db, old: Order | None, new: Order) -> None:
    """Update the provider's record, in the transaction that changes the order."""
    if _outcome(old) != _outcome(new) or _is_newly_refunded(old, new):
        key = new.provider, new.brief.service or ""
        provider_records.put(db, *key, updated(provider_records.get(db, *key), old, new))


def is_passed_over(record: ProviderRecord, now: int) -> bool:
    """Say whether `buy any` tries this provider only after all others, whatever its price.

    The time is limited, because a provider that is never tried could never improve its record.
    """
    failures = record.recent.count(FAILED)
    if record.failed_at is None or not failures or failures * POOR_SHARE < len(record.recent):
        return False
    return now < record.failed_at + min(FIRST_PASS_OVER_NS << (failures - 1), MAX_PASS_OVER_NS)


def mean_secs(record: ProviderRecord) -> float | None:
    completed = record.tasks - record.failures
    return round(record.completed_ms / completed / 1000, 3) if completed else None


def _is_newly_refunded(old: Order | None, new: Order) -> bool:
    return new.phase is OrderPhase.REFUNDED and (old is None or old.phase is not new.phase)


def _duration_ms(order: Order) -> int:
    return max(0, order.updated_at - order.history[0][0]) // 10**6 if order.history else 0

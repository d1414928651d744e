"""How much is kept on account at a provider, and when it is withdrawn. These rules do no I/O."""

from tallynode.config.model import SpendLimit
from tallynode.journal.orders import SETTLED, Order, OrderPhase
from tallynode.journal.prepaid import Account
from tallynode.journal.values import SECOND

# An idle balance that has not come back this long after it was due is shown to the operator.
RETURN_GRACE_NS = 3600 * SECOND


def payee(account: Account) -> str | None:
    """Return the payee of the prices that the balance can pay. None means that it can pay none.

    A balance is used only while both nodes agree on it, and the provider takes vouchers for it.
    """
    terms = account.details.terms
    if terms is None or terms.pay_to is None or terms.is_held or account.is_disputed:
        return None
    return terms.pay_to.lower()


def top_up_amount(account: Account, limit: SpendLimit, room_today: int, needed: int = 0) -> int:
    """Return the amount of the top-up that is due now, or 0.

    `room_today` is what `max_per_day` leaves after the day's spend and all balances. `needed` is
    what a waiting purchase lacks. If no purchase waits, the balance is filled once half of it is
    spent for good. The debit of a running task may yet come back, and would then overfill it.
    """
    figures = account.figures
    if figures.in_transit or payee(account) is None:
        return 0
    unfilled = limit.prepay - max(0, figures.balance)
    if needed:
        amount = min(unfilled, room_today)
        return amount if amount >= needed else 0
    unfilled -= figures.running
    amount = min(unfilled, room_today)
    # A small amount is not worth a transaction until a purchase needs it.
    return amount if 2 * unfilled >= limit.prepay and 4 * amount >= limit.prepay else 0


def excess(account: Account, limit: SpendLimit | None, now: int) -> int:
    """Return how much of a balance that is at rest should be withdrawn.

    That is the whole balance if it is idle, or if the config or the provider no longer allows it.
    Otherwise it is any part above `prepay`, which refunds or a new config can cause.
    """
    terms = account.details.terms
    is_taken = terms is None or terms.pay_to is not None
    kept = limit.prepay if limit and is_taken and now < idle_at(account, limit) else 0
    return max(0, account.balance - kept)


def withdrawable(account: Account) -> int:
    """Return the balance, or as much of a disputed balance as the provider admits."""
    evidence = account.details.evidence
    return account.balance - max(0, int(evidence.difference) if evidence else 0)


def idle_at(account: Account, limit: SpendLimit | None) -> int:
    return account.used_at + (limit.prepay_idle_secs * SECOND if limit else 0)


def is_return_overdue(account: Account, limit: SpendLimit | None, now: int) -> bool:
    return account.balance > 0 and now >= idle_at(account, limit) + RETURN_GRACE_NS


def has_succeeded(transfer: Order) -> bool:
    """Whether a top-up is in the balance, or a withdrawal is in the wallet."""
    return transfer.is_completed if transfer.is_top_up else transfer.phase is OrderPhase.REFUNDED


def has_failed(transfer: Order) -> bool:
    """Whether a top-up or a withdrawal has ended without moving its money."""
    if transfer.phase is OrderPhase.REFUSED:
        return not transfer.driven
    return transfer.phase in SETTLED and not (transfer.is_completed or has_succeeded(transfer))

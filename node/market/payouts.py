"""The records of payouts in a real token, and what the operator can do with one that is owed."""

from msgspec.structs import replace

from tallynode.journal import meta, payouts
from tallynode.journal.database import Db
from tallynode.journal.market.ledger import Transfer
from tallynode.journal.payouts import Payout
from tallynode.journal.values import SECOND, Money
from tallynode.node.market.context import MarketContext
from tallynode.node.support.errors import Refused
from tallynode.wire.payments import evm, mock
from tallynode.wire.payments.facilitator import (
    AMOUNT_TOO_LOW,
    MAX_TRANSACTION_BYTES,
    is_transaction,
)

MAX_OWED = 1024
MAX_OWED_PER_PROFILE = 16
# A payout that is still owed after this time appears in the unresolved queue.
OVERDUE_AFTER_NS = 120 * SECOND


def queue_payout(context: MarketContext, withdrawal: Transfer, to: str | None) -> None:
    """Record the payout of a withdrawal, in the withdrawal's own transaction. Raises Refused."""
    network, asset = context.settings.network, context.settings.asset
    if network is None or asset is None or network == mock.NETWORK:
        if to is not None:
            raise Refused("bad_request", "this market sends no money, so it takes no address")
        return
    if context.caller is not None and meta.get(context.db, meta.PAYOUTS_HELD) is not None:
        why = "this market was restored from a backup, and pays out once its operator has compared"
        raise Refused("restored", f"{why} the balances with the chain and run `market reopen`")
    if to is None:
        raise Refused("bad_request", f"give the address on {network} that is to be paid, as `to`")
    try:
        address = evm.checksummed(to)
    except ValueError as error:
        raise Refused("bad_request", f"`to` {error}") from None
    if int(address, 16) == 0 or evm.same(address, asset):
        raise Refused(
            "bad_request",
            "`to` is the zero address or the token contract; funds sent there cannot be recovered",
        )
    owed, profile = payouts.owed_payouts(context.db), withdrawal.source.profile or ""
    if not evm.same(address, context.wallet() or ""):  # Such a payout is only booked.
        _require_minimum(context, withdrawal.amount, owed)
    if (
        len(owed) >= MAX_OWED
        or sum(other.profile == profile for other in owed) >= MAX_OWED_PER_PROFILE
    ):
        raise Refused("busy", "too many payouts are waiting to be sent; try again later")
    money = Money(network, asset, str(withdrawal.amount))
    payout = Payout(
        id=withdrawal.reference, profile=profile, to=address, money=money, asked_at=context.now
    )
    payouts.save_payout(context.db, payout)


def _require_minimum(context: MarketContext, amount: int, owed: list[Payout]) -> None:
    """Refuse an amount below `min_payout`, or one that the facilitator has shown to be too low."""
    too_low = [other.money.units for other in owed if other.refusal == AMOUNT_TOO_LOW]
    least = max(context.settings.min_payout, max(too_low, default=0) + 1)
    if amount < least:
        raise Refused("bad_request", f"this market pays out no less than {least} atomic units")


def overdue(db: Db, now: int) -> list[Payout]:
    """Return the payouts that are in the unresolved queue, oldest first."""
    return [
        payout
        for payout in payouts.owed_payouts(db)
        if payout.stuck or payout.asked_at + OVERDUE_AFTER_NS <= now
    ]


def ask_to_cancel(context: MarketContext, payout_id: str) -> Payout:
    """Have the sender return a payout to its balance, once the money can no longer be sent."""
    return _save(context, replace(_require_owed(context, payout_id), cancel_asked=True))


def record_as_sent(context: MarketContext, payout_id: str, transaction: str) -> Payout:
    if not is_transaction(transaction):
        why = f"give only the hash: up to {MAX_TRANSACTION_BYTES} letters and digits"
        raise Refused("bad_request", why)
    payout = _require_owed(context, payout_id)
    return _save(context, replace(payout, transaction=transaction, doubt=None))


def _require_owed(context: MarketContext, payout_id: str) -> Payout:
    if (payout := payouts.payout(context.db, payout_id)) is None:
        raise Refused("no_such_payout", f"this market has no payout {payout_id!r} in a real token")
    if not payout.is_owed:
        raise Refused("wrong_state", f"this payout is already {payout.ended or 'sent'}")
    return payout


def _save(context: MarketContext, payout: Payout) -> Payout:
    payouts.save_payout(context.db, payout)
    return payout

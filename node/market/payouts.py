"""Pays out withdrawals in a real token. Each is recorded first, and then sent exactly once."""

import logging
import math
from contextlib import suppress
from typing import NoReturn

import trio
from msgspec.structs import replace

from tallynode.journal import meta, payouts
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.market.ledger import Transfer
from tallynode.journal.payouts import Payout
from tallynode.journal.values import SECOND, Money
from tallynode.journal.writer import Journal
from tallynode.node.market.context import MarketContext
from tallynode.node.settlement.retry import TransferRunner
from tallynode.node.settlement.settler import AlreadyDecided, Declined, Undecided
from tallynode.node.settlement.x402.send import OutgoingTransfer
from tallynode.node.settlement.x402.settler import X402Settler
from tallynode.node.support.errors import Refused
from tallynode.wire.payments import evm, mock

log = logging.getLogger(__name__)

MAX_OWED = 1024
MAX_OWED_PER_PROFILE = 16
MAX_AT_ONCE = 4
CHECK_EVERY_SECS = 1.0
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


def overdue(db: Db, now: int) -> list[Payout]:
    return [
        payout for payout in payouts.owed_payouts(db) if payout.asked_at + OVERDUE_AFTER_NS <= now
    ]


class PayoutTransfer:
    """The sending of one payout, as the retry loop's `OwedTransfer`."""

    def __init__(self, journal: Journal, settler: X402Settler, payout: Payout) -> None:
        self.name = payout.id
        self._journal = journal
        self._settler = settler
        self._payout = payout

    async def attempt(self) -> str:
        payout = self._journal.read(lambda db: payouts.payout(db, self.name))
        if payout is None or payout.transaction is not None:
            raise AlreadyDecided
        self._payout = payout
        if (wallet := payout.wallet) is None:
            wallet = self._settler.wallet()
            await self._save(replace(payout, wallet=wallet))
        transfer = OutgoingTransfer(
            asset=self._settler.asset(payout.money),
            wallet=wallet,
            to=payout.to,
            amount=payout.money.units,
            nonce=evm.payout_nonce(payout.id),
            since=payout.asked_at,
        )
        return await self._settler.send(transfer)

    async def record_outcome(self, outcome: str | Declined) -> None:
        if isinstance(outcome, Declined):  # `send` never declines a debt, so this would be a bug.
            raise outcome
        await self._save(replace(self._payout, transaction=outcome, doubt=None))
        log.info("%s to %s is sent, in %s", self.name, self._payout.profile, outcome)

    async def record_doubt(self, error: Undecided) -> None:
        if self._payout.doubt != str(error):
            await self._save(replace(self._payout, doubt=str(error)))

    def max_pause_secs(self) -> float:
        return math.inf

    async def _save(self, payout: Payout) -> None:
        await self._journal.write(lambda db: payouts.save_payout(db, payout))
        self._payout = payout


async def send_payouts(journal: Journal, settler: X402Settler) -> NoReturn:
    """Hand every payout that the journal says is owed to the retry loop."""
    async with trio.open_nursery() as nursery:
        runner: TransferRunner[PayoutTransfer] = TransferRunner(nursery, MAX_AT_ONCE)
        while True:
            with suppress(JournalUnavailable):
                for payout in journal.read(payouts.owed_payouts):
                    runner.start(PayoutTransfer(journal, settler, payout))
            await trio.sleep(CHECK_EVERY_SECS)

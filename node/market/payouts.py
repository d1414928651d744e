"""Pays out withdrawals in a real token. Each is recorded first, and then sent exactly once."""

import logging
from contextlib import suppress
from typing import Any, NoReturn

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
from tallynode.node.settlement.settler import Confirming, Undecided
from tallynode.node.settlement.x402.authorization import LOOK_EVERY_SECS
from tallynode.node.settlement.x402.send import Sending
from tallynode.node.settlement.x402.settler import X402Settler
from tallynode.node.support.aio import backoff
from tallynode.node.support.errors import Refused
from tallynode.wire.payments import evm, mock
from tallynode.wire.payments.signing import digest

log = logging.getLogger(__name__)

MAX_OWED = 1024
MAX_OWED_PER_PROFILE = 16
MAX_AT_ONCE = 4
LONGEST_PAUSE_SECS = 60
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


class Payouts:
    def __init__(self, journal: Journal, cashier: X402Settler) -> None:
        self._journal = journal
        self._cashier = cashier
        self._slots = trio.Semaphore(MAX_AT_ONCE)
        self._under_way: set[str] = set()

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            while True:
                with suppress(JournalUnavailable):
                    for it in self._journal.read(payouts.owed_payouts):
                        if it.id not in self._under_way:
                            self._under_way.add(it.id)
                            nursery.start_soon(self._until_sent, it.id)
                await trio.sleep(LOOK_EVERY_SECS / 2)

    async def _until_sent(self, payout_id: str) -> None:
        pauses = backoff(1, LONGEST_PAUSE_SECS)
        while True:
            try:
                async with self._slots:
                    await self._attempt(payout_id)
            except Confirming:
                await trio.sleep(LOOK_EVERY_SECS)
            except Undecided as error:
                await trio.sleep(max(next(pauses), error.wait_secs))
            except JournalUnavailable:
                await trio.sleep(next(pauses))
            else:
                self._under_way.remove(payout_id)
                return

    async def _attempt(self, payout_id: str) -> None:
        it = self._journal.read(lambda db: payouts.payout(db, payout_id))
        if it is None or it.transaction is not None:
            return
        try:
            if (wallet := it.wallet) is None:
                it = await self._keep(it, wallet=(wallet := self._cashier.wallet()))
            sending = Sending(
                asset=self._cashier.asset(it.money),
                wallet=wallet,
                to=it.to,
                amount=it.money.units,
                nonce="0x" + digest(b"tally.payout.nonce@1", it.id.encode()),
                since=it.asked_at,
            )
            transaction = await self._cashier.send(sending)
        except Undecided as error:
            if it.doubt != str(error):
                if not isinstance(error, Confirming):
                    log.warning("%s is still owed: %s", it.id, error)
                await self._keep(it, doubt=str(error))
            raise
        await self._keep(it, transaction=transaction, doubt=None)
        log.info("%s to %s is sent, in %s", it.id, it.profile, transaction)

    async def _keep(self, old: Payout, **fields: Any) -> Payout:
        new = replace(old, **fields)
        await self._journal.write(lambda db: payouts.save_payout(db, new))
        return new

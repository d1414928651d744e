"""Sends each payout that the journal says is owed exactly once, or else cancels the payout."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import trio
from msgspec.structs import replace

from tallynode.journal import payouts
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.market.ledger import OUTSIDE, Account, Transfer
from tallynode.journal.payouts import Payout
from tallynode.node.market.context import MarketContext
from tallynode.node.market.store import MarketStore
from tallynode.node.settlement.retry import TransferRunner
from tallynode.node.settlement.settler import (
    AlreadyDecided,
    Declined,
    Stuck,
    Undecided,
    Unsendable,
)
from tallynode.node.settlement.x402.send import OutgoingTransfer
from tallynode.node.settlement.x402.settler import X402Settler
from tallynode.node.settlement.x402.tracker import Tracker
from tallynode.wire.payments import evm

log = logging.getLogger(__name__)

MAX_AT_ONCE = 4
CHECK_EVERY_SECS = 1.0


class PayoutTransfer:
    """The sending of one payout, as the retry loop's `OwedTransfer`."""

    def __init__(self, store: MarketStore, settler: X402Settler, payout: Payout) -> None:
        self.name = payout.id
        self._store = store
        self._settler = settler
        self._payout = payout

    async def attempt(self) -> str:
        """Raises Declined only for a cancelled payout, once the chain shows that nothing moved."""
        self._payout = payout = self._store.read(self._require_owed)
        if (wallet := payout.wallet) is None:
            await self._save(wallet=(wallet := self._settler.wallet()))
        if evm.same(wallet, payout.to) and not payout.cancel_asked:
            await self._save(ended="booked", doubt=None)
            log.info("%s goes to the market's own wallet, so it is only booked", self.name)
            raise AlreadyDecided
        transfer = OutgoingTransfer(
            asset=self._settler.asset(payout.money),
            wallet=wallet,
            to=payout.to,
            amount=payout.money.units,
            nonce=evm.payout_nonce(payout.id),
            since=payout.asked_at,
            tracker=Tracker(payout.tracking, lambda _, tracking: self._save(tracking=tracking)),
        )
        if payout.cancel_asked:
            return await self._settler.abandon(transfer, await self._stop_signing())
        if payout.refusal is not None:
            raise Unsendable(payout.refusal)
        try:
            return await self._settler.send(transfer)
        except Unsendable as error:
            await self._stop_signing(refusal=error.reason)
            raise

    async def record_outcome(self, outcome: str | Declined) -> None:
        if isinstance(outcome, str):
            await self._save(transaction=outcome, doubt=None)
            log.info("%s to %s is sent, in %s", self.name, self._payout.profile, outcome)
            return

        def cancel(context: MarketContext, payout: Payout) -> Payout:
            account = Account(payout.profile, "available")
            context.transfer(Transfer("reversal", payout.id, OUTSIDE, account, payout.money.units))
            return replace(payout, ended="cancelled", doubt=None)

        await self._change(cancel)
        log.info("%s is cancelled, and %s has the amount back", self.name, self._payout.profile)

    async def record_doubt(self, error: Undecided) -> None:
        if self._payout.doubt != str(error):
            await self._save(doubt=str(error), stuck=self._payout.stuck or isinstance(error, Stuck))

    def max_pause_secs(self) -> float:
        return math.inf

    async def _stop_signing(self, **changes: Any) -> int:
        """Journal that no more authorizations will be signed, and return when that was decided."""
        if (stopped_at := self._payout.stopped_at) is None:
            stopped_at = self._store.read(lambda context: context.now)
            await self._save(stopped_at=stopped_at, **changes)
        return stopped_at

    async def _save(self, **changes: Any) -> None:
        await self._change(lambda _, payout: replace(payout, **changes))

    async def _change(self, change: Callable[[MarketContext, Payout], Payout]) -> None:
        """Change the stored payout, which the operator may have changed since it was read."""

        def write(context: MarketContext) -> Payout:
            changed = change(context, self._require_owed(context))
            payouts.save_payout(context.db, changed)
            return changed

        self._payout = await self._store.change(write)

    def _require_owed(self, context: MarketContext) -> Payout:
        if (payout := payouts.payout(context.db, self.name)) is None or not payout.is_owed:
            raise AlreadyDecided
        return payout


async def send_payouts(store: MarketStore, settler: X402Settler) -> NoReturn:
    """Hand every payout that the journal says is owed to the retry loop."""
    async with trio.open_nursery() as nursery:
        runner: TransferRunner[PayoutTransfer] = TransferRunner(nursery, MAX_AT_ONCE)
        cancelling: set[str] = set()
        while True:
            with suppress(JournalUnavailable):
                owed = store.read(lambda context: payouts.owed_payouts(context.db))
                for payout in owed:
                    runner.start(PayoutTransfer(store, settler, payout))
                    if payout.cancel_asked and payout.id not in cancelling:
                        runner.wake(payout.id)
                cancelling = {payout.id for payout in owed if payout.cancel_asked}
            await trio.sleep(CHECK_EVERY_SECS)

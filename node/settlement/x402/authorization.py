"""Settling one EIP-3009 authorization through the facilitator, and checking that on the chain."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from attrs import Factory, frozen

from tallynode.config.tokens import Asset
from tallynode.node.chain.authorization import (
    AuthorizationStatus,
    Pending,
    Used,
    authorization_status,
)
from tallynode.node.chain.reader import Chain, ChainUnavailable, SearchUnfinished, WrongChain
from tallynode.node.settlement.retry import POLL_CHAIN_SECS
from tallynode.node.settlement.settler import Confirming, Stuck, Undecided
from tallynode.node.settlement.x402.facilitator import (
    Facilitator,
    SettlementFailed,
    SettlementPending,
)
from tallynode.node.settlement.x402.tracker import Tracker
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Authorization

NOT_ON_CHAIN = "the chain does not show the transfer that the facilitator reported"
# An RPC node may be a few seconds behind the facilitator's. These are the pauses between looks for
# the receipt of a transaction that the facilitator has reported as mined.
_RECEIPT_PAUSES_SECS = (0.5, 1, 1, 2)
_POLL_TAG_SECS = 10  # The blocks that are safe or finalized advance only every few minutes.


@frozen
class AuthorizationOnChain:
    """An authorization together with the chain that decides whether it was used."""

    chain: Chain
    asset: Asset
    authorization: Authorization
    since: int  # The authorization cannot have been used before this time, in Unix seconds.
    tracker: Tracker = Factory(Tracker)

    async def status(self) -> AuthorizationStatus:
        """Ask the chain, and journal the progress of a search that a later attempt will need."""
        searched_from = self.tracker.cursor.next_block
        try:
            status = await self._read_status()
        except Undecided:
            if self.tracker.cursor.next_block != searched_from:
                await self.tracker.save("searching the chain")
            raise
        if isinstance(status, Used) and not status.is_confirmed:
            await self.tracker.save(f"the chain shows {status.transfer.transaction}")
        return status

    async def _read_status(self) -> AuthorizationStatus:
        try:
            return await authorization_status(
                self.chain,
                self.asset.asset,
                self.authorization,
                self.asset.confirmations,
                since=self.since,
                hints=self.tracker.reported,
                cursor=self.tracker.cursor,
            )
        except WrongChain as error:
            raise Stuck(str(error)) from None
        except SearchUnfinished as error:
            raise Confirming(str(error)) from None
        except ChainUnavailable as error:
            failure = Undecided(f"the chain cannot be read: {error}")
            failure.wait_secs = error.wait_secs
            raise failure from None

    def require_confirmations(self, used: Used) -> None:
        if used.is_confirmed:
            return
        if isinstance(needed := self.asset.confirmations, int):
            raise Confirming(f"the transfer waits for {needed} confirmations")
        waiting = Confirming(f"the transfer waits until its block is {needed}")
        waiting.wait_secs = _POLL_TAG_SECS
        raise waiting

    def matches(self, used: Used) -> bool:
        """Whether the transfer that used the nonce has this authorization's payee and amount.

        The payer may have signed a different authorization with the same nonce.
        """
        moved, expected = used.transfer, self.authorization
        return evm.same(moved.payee, expected.payee) and moved.amount == expected.value

    async def settle(
        self,
        facilitator: Facilitator,
        payload: bytes,
        requirements: bytes,
        *,
        needs_reply: bool = False,
        on_refusal: Callable[[], Awaitable[object]] | None = None,
    ) -> Used:
        """Ask the facilitator to settle. Raise Undecided unless the chain shows the nonce used.

        Unless `needs_reply` is set, the wait for the facilitator ends once the chain has decided.
        `on_refusal` is called if the facilitator says that it did not settle.
        """
        transaction, pauses, error = None, [], Undecided(NOT_ON_CHAIN)
        async with trio.open_nursery() as nursery:
            if not needs_reply:
                nursery.start_soon(self._cancel_once_decided, nursery.cancel_scope)
            try:
                transaction = await facilitator.settle(
                    payload, requirements, self.asset.network, self.authorization.value
                )
                pauses = list(_RECEIPT_PAUSES_SECS)
            except SettlementPending as pending:
                transaction, error = pending.transaction, pending
            except Undecided as failure:
                error = failure
            nursery.cancel_scope.cancel()
        if on_refusal is not None and isinstance(error, SettlementFailed):
            await on_refusal()
        await self.tracker.report(transaction)
        status = await self.status()
        for pause in pauses:
            if isinstance(status, Pending):
                await trio.sleep(pause)
                status = await self.status()
        if isinstance(status, Used):
            return status
        raise error

    async def _cancel_once_decided(self, call: trio.CancelScope) -> None:
        """Stop waiting for a facilitator that has settled and then does not reply."""
        while True:
            await trio.sleep(POLL_CHAIN_SECS)
            with suppress(Undecided):
                if not isinstance(await self._read_status(), Pending):
                    call.cancel()

"""Taking one EIP-3009 authorization through the facilitator, with the chain as the judge."""

from contextlib import suppress

import trio
from attrs import frozen

from tallynode.config.tokens import Asset
from tallynode.node.chain.authorization import (
    AuthorizationStatus,
    Pending,
    Used,
    authorization_status,
)
from tallynode.node.chain.reader import Chain, ChainUnavailable, WrongChain
from tallynode.node.settlement.settler import Confirming, Stuck, Undecided
from tallynode.node.settlement.x402.facilitator import Facilitator, reason
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Authorization
from tallynode.wire.payments.facilitator import Settlement

LOOK_EVERY_SECS = 2.0
MAX_TRANSACTION_BYTES = 128


def is_transaction(text: str) -> bool:
    return 0 < len(text) <= MAX_TRANSACTION_BYTES and text.isascii() and text.isalnum()


def reported(reply: Settlement, network: str, amount: int) -> str:
    """The transaction of a reply that claims this very payment. Raises Undecided."""
    if not reply.success:
        raise Undecided(f"the facilitator did not settle: {reason(reply.error_reason)}")
    if reply.network != network or reply.amount not in (None, str(amount)):
        raise Undecided("the facilitator reports a transfer of another amount or network")
    if not is_transaction(transaction := reply.transaction or ""):
        raise Undecided("the facilitator reports success with no readable transaction")
    return transaction


@frozen
class Watch:
    chain: Chain
    asset: Asset
    it: Authorization
    since: int  # Unix seconds, before which it cannot have been used.

    async def fate(self, hint: str | None = None) -> AuthorizationStatus:
        asset, depth = self.asset.asset, self.asset.confirmations
        try:
            return await authorization_status(
                self.chain, asset, self.it, depth, since=self.since, hint=hint
            )
        except WrongChain as error:
            raise Stuck(str(error)) from None
        except ChainUnavailable as error:
            raise Undecided(f"the chain cannot be read: {error}") from None

    def require_deep(self, used: Used) -> None:
        if used.depth < self.asset.confirmations:
            raise Confirming(f"it waits for {self.asset.confirmations} confirmations")

    def is_whole(self, used: Used) -> bool:
        """A nonce may have been spent by another authorization than the one that we hold."""
        moved = used.transfer
        return evm.same(moved.payee, self.it.payee) and moved.amount == self.it.value

    async def settle(self, facilitator: Facilitator, payload: bytes, terms: bytes) -> Used:
        """Raises Undecided unless the chain then shows its nonce used."""
        hint, fault = None, Undecided("the chain does not show what the facilitator reported")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._cancel_once_used, nursery.cancel_scope)
            try:
                reply = await facilitator.settle(payload, terms)
                hint = reported(reply, self.asset.network, self.it.value)
            except Undecided as error:
                fault = error
            nursery.cancel_scope.cancel()
        if isinstance(fate := await self.fate(hint), Used):
            return fate
        raise fault

    async def _cancel_once_used(self, call: trio.CancelScope) -> None:
        """A facilitator that has settled and then hangs is not waited for."""
        while True:
            await trio.sleep(LOOK_EVERY_SECS)
            with suppress(Undecided):
                if not isinstance(await self.fate(), Pending):
                    call.cancel()

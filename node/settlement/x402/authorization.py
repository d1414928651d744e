"""Settling one EIP-3009 authorization through the facilitator, and checking that on the chain."""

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
from tallynode.node.settlement.retry import POLL_CHAIN_SECS
from tallynode.node.settlement.settler import Confirming, Stuck, Undecided
from tallynode.node.settlement.x402.facilitator import Facilitator
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Authorization

NOT_ON_CHAIN = "the chain does not show the transfer that the facilitator reported"


@frozen
class AuthorizationOnChain:
    """An authorization together with the chain that decides whether it was used."""

    chain: Chain
    asset: Asset
    authorization: Authorization
    since: int  # The authorization cannot have been used before this time, in Unix seconds.

    async def status(self, hint: str | None = None) -> AuthorizationStatus:
        """Ask the chain. `hint` is a transaction that is said to have used the authorization."""
        token, depth = self.asset.asset, self.asset.confirmations
        try:
            return await authorization_status(
                self.chain, token, self.authorization, depth, since=self.since, hint=hint
            )
        except WrongChain as error:
            raise Stuck(str(error)) from None
        except ChainUnavailable as error:
            raise Undecided(f"the chain cannot be read: {error}") from None

    def require_confirmations(self, used: Used) -> None:
        if used.depth < self.asset.confirmations:
            raise Confirming(f"the transfer waits for {self.asset.confirmations} confirmations")

    def matches(self, used: Used) -> bool:
        """Whether the transfer that used the nonce has this authorization's payee and amount.

        The payer may have signed a different authorization with the same nonce.
        """
        moved, expected = used.transfer, self.authorization
        return evm.same(moved.payee, expected.payee) and moved.amount == expected.value

    async def settle(self, facilitator: Facilitator, payload: bytes, requirements: bytes) -> Used:
        """Ask the facilitator to settle. Raise Undecided unless the chain shows the nonce used."""
        transaction, error = None, Undecided(NOT_ON_CHAIN)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._cancel_once_decided, nursery.cancel_scope)
            try:
                transaction = await facilitator.settle(
                    payload, requirements, self.asset.network, self.authorization.value
                )
            except Undecided as failure:
                error = failure
            nursery.cancel_scope.cancel()
        if isinstance(status := await self.status(transaction), Used):
            return status
        raise error

    async def _cancel_once_decided(self, call: trio.CancelScope) -> None:
        """Stop waiting for a facilitator that has settled and then does not reply."""
        while True:
            await trio.sleep(POLL_CHAIN_SECS)
            with suppress(Undecided):
                if not isinstance(await self.status(), Pending):
                    call.cancel()

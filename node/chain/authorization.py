"""Finds out whether an EIP-3009 authorization was used. Only the chain can prove that."""

from attrs import frozen

from tallynode.config.tokens import Asset
from tallynode.node.chain.reader import Chain, ChainUnavailable, TokenTransfer
from tallynode.wire.payments.evm import Authorization

_SLOWEST_BLOCK_SECS = 15  # This is above the block time of the slowest well-known chain.
_LAG_SECS = 60  # This covers an RPC server that is behind its chain, and our pauses between polls.


def confirmation_timeout_secs(asset: Asset) -> int:
    """Return how long the chain may take to confirm a transfer, or that none took place.

    The provider and the requester both wait this long before they tell their operators.
    """
    return _LAG_SECS + asset.confirmations * _SLOWEST_BLOCK_SECS


@frozen
class Used:
    """The authorization's nonce moved money. The caller must check the amount and the payee."""

    transfer: TokenTransfer
    depth: int  # A transfer in the newest block has a depth of 1.


@frozen
class Pending:
    """The authorization has moved no money, but can still be used."""


@frozen
class Expired:
    """The authorization has moved no money, and never will."""

    why: str


AuthorizationStatus = Used | Pending | Expired


async def authorization_status(
    chain: Chain,
    asset: str,
    authorization: Authorization,
    confirmations: int = 1,
    *,
    since: int = 0,
    hint: str | None = None,
) -> AuthorizationStatus:
    """Read the authorization's status from the chain. Raises ChainUnavailable.

    `Expired` is returned only if a block that is `confirmations` deep shows it. `since` is a time
    before which the authorization cannot have been used, and `hint` is a transaction that is said
    to have used it. Both only shorten the search.
    """
    # The state is read at a numbered block, because one URL may lead to several servers, and the
    # server that answers the next call may be behind this one.
    head = await chain.block()
    if not await chain.is_used(asset, authorization.payer, authorization.nonce, head.number):
        confirmed = head
        if head.time >= authorization.valid_before and confirmations > 1:
            confirmed = await chain.block(max(head.number - confirmations + 1, 0))
        return (
            Expired("the authorization expired unused")
            if confirmed.time >= authorization.valid_before
            else Pending()
        )

    transfer = (
        await chain.transfer(asset, hint, authorization.nonce, authorization.payer)
        if hint
        else None
    )
    if transfer is None and (found := await chain.search(asset, authorization, since)):
        if found.cancelled:
            is_confirmed = head.number - found.block + 1 >= confirmations
            return Expired("the authorization was cancelled") if is_confirmed else Pending()
        transfer = await chain.transfer(
            asset, found.transaction, authorization.nonce, authorization.payer
        )
    if transfer is None:
        raise ChainUnavailable("the authorization is used, but the chain shows no transfer for it")
    return Used(transfer, max(head.number - transfer.block + 1, 1))

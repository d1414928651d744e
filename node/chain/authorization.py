"""What became of an authorization. Only the chain can say: a facilitator's word proves nothing."""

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
    """Its nonce moved money. Whether that is the right amount and payee, the caller checks."""

    transfer: TokenTransfer
    depth: int  # 1 in the newest block.


@frozen
class Pending:
    """It has moved nothing, and still may."""


@frozen
class Expired:
    """It has moved nothing, and never will."""

    why: str


AuthorizationStatus = Used | Pending | Expired


async def authorization_status(
    chain: Chain,
    asset: str,
    it: Authorization,
    confirmations: int = 1,
    *,
    since: int = 0,
    hint: str | None = None,
) -> AuthorizationStatus:
    """`Expired` rests on a block `confirmations` deep. Raises ChainUnavailable.

    `since` is a time before which it cannot have been used, and `hint` a transaction that is said
    to have used it. Both only shorten the search.
    """
    # The state is read at a numbered block: behind one URL, the next server may lag this one.
    head = await chain.block()
    if not await chain.is_used(asset, it.payer, it.nonce, head.number):
        deep = head
        if head.time >= it.valid_before and confirmations > 1:
            deep = await chain.block(max(head.number - confirmations + 1, 0))
        return (
            Expired("the authorization expired unused")
            if deep.time >= it.valid_before
            else Pending()
        )

    transfer = await chain.transfer(asset, hint, it.nonce, it.payer) if hint else None
    if transfer is None and (found := await chain.search(asset, it, since)):
        if found.cancelled:
            is_deep = head.number - found.block + 1 >= confirmations
            return Expired("the authorization was cancelled") if is_deep else Pending()
        transfer = await chain.transfer(asset, found.transaction, it.nonce, it.payer)
    if transfer is None:
        raise ChainUnavailable("the authorization is used, but the chain shows no transfer for it")
    return Used(transfer, max(head.number - transfer.block + 1, 1))

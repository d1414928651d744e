"""Finds out whether an EIP-3009 authorization was used. Only the chain can prove that."""

from collections.abc import Sequence

from attrs import frozen

from tallynode.config.tokens import Asset, Confirmations
from tallynode.node.chain.reader import Block, Chain, ChainUnavailable, SearchCursor, TokenTransfer
from tallynode.wire.payments.evm import Authorization

_SLOWEST_BLOCK_SECS = 15  # This is above the block time of the slowest well-known chain.
_LAG_SECS = 60  # This covers an RPC server that is behind its chain, and our pauses between polls.
# A rollup's block is safe once its data is on Ethereum, and final some 15 minutes after that.
_TAG_SECS = {"safe": 1800, "finalized": 3600}


def confirmation_timeout_secs(asset: Asset) -> int:
    """Return how long the chain may take to confirm a transfer, or that none took place.

    The provider and the requester both wait this long before they tell their operators.
    """
    if isinstance(asset.confirmations, str):
        return _TAG_SECS[asset.confirmations]
    return _LAG_SECS + asset.confirmations * _SLOWEST_BLOCK_SECS


@frozen
class Used:
    """The authorization's nonce moved money. The caller must check the amount and the payee."""

    transfer: TokenTransfer
    is_confirmed: bool


@frozen
class Pending:
    """The authorization has moved no money, but can still be used."""


@frozen
class Expired:
    """The authorization has moved no money, and never will."""

    why: str


AuthorizationStatus = Used | Pending | Expired


async def last_confirmed(chain: Chain, confirmations: Confirmations, head: Block) -> int:
    """Return the number of the newest block whose transfers count as confirmed."""
    if isinstance(confirmations, str):
        return (await chain.block(confirmations)).number
    return head.number - confirmations + 1


async def authorization_status(
    chain: Chain,
    asset: str,
    authorization: Authorization,
    confirmations: Confirmations = 1,
    *,
    since: int = 0,
    hints: Sequence[str] = (),
    cursor: SearchCursor | None = None,
) -> AuthorizationStatus:
    """Read the authorization's status from the chain. Raises ChainUnavailable.

    `Expired` is returned only if a confirmed block shows the expiry. The last three arguments only
    save a search of the logs, or shorten it. `since` is a time before which the authorization
    cannot have been used, `hints` are transactions that are said to have used it, and `cursor`
    carries the progress of the search from one call to the next.
    """
    cursor = cursor or SearchCursor()
    payer, nonce = authorization.payer, authorization.nonce
    # Everything is judged against one numbered block, because one URL may lead to several servers,
    # and because a rollup gives a receipt before its newest block holds the transaction.
    head = await chain.block()
    for hint in dict.fromkeys(filter(None, (cursor.transaction, *reversed(hints)))):
        if transfer := await chain.transfer(asset, hint, nonce, payer):
            confirmed = await last_confirmed(chain, confirmations, head)
            return Used(transfer, transfer.block <= confirmed)

    if not await chain.is_used(asset, payer, nonce, head.number):
        cursor.next_block, cursor.transaction = head.number, None
        if head.time < authorization.valid_before:
            return Pending()
        confirmed = await last_confirmed(chain, confirmations, head)
        block = head if confirmed >= head.number else await chain.block(max(confirmed, 0))
        has_expired = block.time >= authorization.valid_before
        return Expired("the authorization expired unused") if has_expired else Pending()

    if found := await chain.search(asset, authorization, since, cursor):
        is_confirmed = found.block <= await last_confirmed(chain, confirmations, head)
        if found.cancelled:
            return Expired("the authorization was cancelled") if is_confirmed else Pending()
        cursor.transaction = found.transaction
        if transfer := await chain.transfer(asset, found.transaction, nonce, payer):
            return Used(transfer, is_confirmed)
    raise ChainUnavailable("the authorization is used, but the chain shows no transfer for it")

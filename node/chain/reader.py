"""The seam between the daemon and a chain, which it only ever reads."""

from collections.abc import Callable
from typing import Protocol

from attrs import frozen

from tallynode.wire.payments.evm import Authorization


class ChainUnavailable(Exception):
    """The chain gave no answer that can be relied on. The message holds no URL."""


class WrongChain(ChainUnavailable):
    """The RPC URL leads to another chain than its asset is on."""


@frozen
class Block:
    number: int
    time: int  # Unix seconds.


@frozen
class TokenTransfer:
    """What one authorization moved."""

    transaction: str
    payer: str
    payee: str
    amount: int
    block: int


@frozen
class Consumed:
    """Where a nonce was used up: by a transfer, or by its owner, who `cancelled` it."""

    transaction: str
    block: int
    cancelled: bool = False


class Chain(Protocol):
    """One network. `asset` is a token's address. Every call may raise ChainUnavailable."""

    async def block(self, number: int | None = None) -> Block:
        """By default the newest."""

    async def balance(self, asset: str, owner: str) -> int: ...

    async def is_used(self, asset: str, payer: str, nonce: str, block: int) -> bool:
        """As of that block, which must be recent. A cancelled nonce counts as used."""

    async def search(self, asset: str, it: Authorization, since: int) -> Consumed | None:
        """Look for its nonce in the blocks from the time `since` to the end of its life."""

    async def transfer(
        self, asset: str, transaction: str, nonce: str, payer: str | None = None
    ) -> TokenTransfer | None:
        """What that transaction moved under this nonce. None if it is not mined, or nothing."""


ChainAt = Callable[[str, str], Chain]  # From a network and its RPC URL.


def no_chain(network: str, url: str) -> Chain:
    raise ChainUnavailable(f"this node has no way to reach {network}")

"""The interface through which the daemon reads a chain. The daemon never writes to one."""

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
    """A block's number and its timestamp in Unix seconds."""

    number: int
    time: int


@frozen
class TokenTransfer:
    """The transfer of tokens that one authorization made."""

    transaction: str
    payer: str
    payee: str
    amount: int
    block: int


@frozen
class Consumed:
    """The transaction that used up a nonce, either by a transfer or by cancelling the nonce."""

    transaction: str
    block: int
    cancelled: bool = False


class Chain(Protocol):
    """Reads one network. `asset` is a token's address. Every call may raise ChainUnavailable."""

    async def block(self, number: int | None = None) -> Block:
        """Return the block with this number, or by default the newest block."""

    async def balance(self, asset: str, owner: str) -> int: ...

    async def is_used(self, asset: str, payer: str, nonce: str, block: int) -> bool:
        """Say whether the nonce was used or cancelled as of `block`, which must be recent."""

    async def search(self, asset: str, authorization: Authorization, since: int) -> Consumed | None:
        """Look for the authorization's nonce in the blocks from `since` until it expires."""

    async def transfer(
        self, asset: str, transaction: str, nonce: str, payer: str | None = None
    ) -> TokenTransfer | None:
        """Return the transfer that a mined transaction made under this nonce, if there is one."""


ChainAt = Callable[[str, str], Chain]  # This takes a network and its RPC URL.


def no_chain(network: str, url: str) -> Chain:
    raise ChainUnavailable(f"this node has no way to reach {network}")

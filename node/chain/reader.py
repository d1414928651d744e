"""The interface through which the daemon reads a chain. The daemon never writes to one."""

from collections.abc import Callable
from typing import Protocol

from attrs import define, frozen

from tallynode.config.tokens import BlockTag
from tallynode.wire.payments.evm import Authorization


class ChainUnavailable(Exception):
    """The chain gave no answer that can be relied on. The message holds no URL."""

    wait_secs: float = 0  # The least time to wait before the chain is asked again.


class SearchUnfinished(ChainUnavailable):
    """A search has made as many queries as it may make at once. Its cursor says where to go on."""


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


@define
class SearchCursor:
    """How far the search for one nonce has got. The search updates the cursor as it goes."""

    next_block: int | None = None  # The nonce was not used before this block.
    transaction: str | None = None  # The transaction in which the nonce was last found.


class Chain(Protocol):
    """Reads one network. `asset` is a token's address. Every call may raise ChainUnavailable."""

    async def block(self, number: int | BlockTag | None = None) -> Block:
        """Return the block with this number or tag, or by default the newest block."""

    async def balance(self, asset: str, owner: str) -> int: ...

    async def is_used(self, asset: str, payer: str, nonce: str, block: int) -> bool:
        """Say whether the nonce was used or cancelled as of `block`, which must be recent."""

    async def search(
        self, asset: str, authorization: Authorization, since: int, cursor: SearchCursor
    ) -> Consumed | None:
        """Look for the authorization's nonce, forwards from the cursor or else from `since`."""

    async def transfer(
        self, asset: str, transaction: str, nonce: str, payer: str | None = None
    ) -> TokenTransfer | None:
        """Return the transfer that a mined transaction made under this nonce, if there is one."""


ChainAt = Callable[[str, tuple[str, ...]], Chain]  # This takes a network and its RPC URLs.


def no_chain(network: str, urls: tuple[str, ...]) -> Chain:
    raise ChainUnavailable(f"this node has no way to reach {network}")

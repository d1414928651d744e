"""Reads a chain through Ethereum's JSON-RPC, using only what a hosted, pruned node allows."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import trio
from msgspec import Struct

from tallynode.config.tokens import BlockTag
from tallynode.node.chain.http import Http
from tallynode.node.chain.reader import (
    Block,
    ChainUnavailable,
    Consumed,
    SearchCursor,
    SearchUnfinished,
    TokenTransfer,
)
from tallynode.node.chain.rpc_node import CallRefused, Log, Quantity, RateLimited, RpcNode
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Authorization

T = TypeVar("T")

# ERC-20 and EIP-3009 fix these function selectors and event topics.
BALANCE_OF = "0x70a08231"
AUTHORIZATION_STATE = "0xe94a0102"
TRANSFER = "0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef"
USED = "0x98de503528ee59b575ef0c0a2576a82497bfc029a5685b209e9ec333479b10a5"
CANCELED = "0x1cdd46ff242716cdaa72d159d339a485b3438398348d68f09d7c8c0a59353d81"

MAX_LOG_QUERIES = 40  # For one call of `search`.
RECENT_BLOCKS = 50  # Even a node that keeps few logs has those of this many blocks.
# A call waits out a rate limit this many times, if each pause is short. Otherwise the call fails.
MAX_RATE_PAUSES = 2
LONGEST_RATE_PAUSE_SECS = 10

_HASH = re.compile(r"0x[0-9a-fA-F]{64}")


class _Block(Struct):
    number: Quantity
    timestamp: Quantity


class _Receipt(Struct, rename="camel"):
    status: Quantity
    block_number: Quantity | None
    logs: list[Log]


_BLOCK_OR_NULL: Any = _Block | None
_RECEIPT_OR_NULL: Any = _Receipt | None


def _topic(value: str) -> str:
    return "0x" + evm.word(value).hex()


def _address(topic: str) -> str:
    return evm.checksummed("0x" + topic[-40:].lower())


class RpcChain:
    """A `Chain` behind one or more RPC URLs. A call that fails at one URL is made at the next."""

    def __init__(self, http: Http, network: str, *urls: str) -> None:
        self._network = network
        # The node that answered last comes first.
        self.nodes = [RpcNode(http, network, url) for url in urls]

    async def block(self, number: int | BlockTag | None = None) -> Block:
        which = hex(number) if isinstance(number, int) else number or "latest"
        found = await self._call(_BLOCK_OR_NULL, "eth_getBlockByNumber", which, False)
        if found is None:
            raise self._failure(f"does not have the block {which}")
        return Block(int(found.number, 16), int(found.timestamp, 16))

    async def balance(self, asset: str, owner: str) -> int:
        return await self._view(asset, "latest", BALANCE_OF, owner)

    async def is_used(self, asset: str, payer: str, nonce: str, block: int) -> bool:
        return await self._view(asset, hex(block), AUTHORIZATION_STATE, payer, nonce) != 0

    async def search(
        self, asset: str, authorization: Authorization, since: int, cursor: SearchCursor
    ) -> Consumed | None:
        topics = [[USED, CANCELED], _topic(authorization.payer), authorization.nonce]
        query: dict[str, object] = {"address": asset, "topics": topics}
        head = await self.block()
        if cursor.next_block is None:
            cursor.next_block = await self._block_from(max(since, authorization.valid_after), head)
        try:
            found = await self._scan(query, cursor, head.number)
        except CallRefused:
            # Some nodes serve only the logs of recent blocks, and the transfer may be among those.
            if (recent := head.number - RECENT_BLOCKS) > cursor.next_block:
                with suppress(CallRefused):
                    if found := await self._scan(query, SearchCursor(recent), head.number):
                        return found
            raise
        if found is None:
            reached = await self.block(min(max(cursor.next_block - 1, 0), head.number))
            if reached.number < head.number and reached.time < authorization.valid_before:
                raise SearchUnfinished(f"the search of the logs of {self._network} goes on")
            # A reorganization, or a node that was behind, has made the search pass the transfer.
            cursor.next_block = None
        return found

    async def logs(self, query: dict[str, object], first: int, last: int) -> tuple[list[Log], int]:
        """Make one log query, as `RpcNode.logs` does."""
        return await self._ask(lambda node: node.logs(query, first, last))

    async def _scan(
        self, query: dict[str, object], cursor: SearchCursor, last: int
    ) -> Consumed | None:
        """Move the cursor forwards until a log matches, `last` is passed or the queries run out."""
        for _ in range(MAX_LOG_QUERIES):
            if (first := cursor.next_block or 0) > last:
                break
            logs, end = await self.logs(query, first, last)
            for log in logs:
                if log.topics and not log.removed:
                    cursor.next_block = block = int(log.block_number, 16)
                    return Consumed(log.transaction_hash, block, evm.same(log.topics[0], CANCELED))
            cursor.next_block = end + 1
        return None

    async def transfer(
        self, asset: str, transaction: str, nonce: str, payer: str | None = None
    ) -> TokenTransfer | None:
        if not _HASH.fullmatch(transaction):
            return None
        receipt = await self._call(_RECEIPT_OR_NULL, "eth_getTransactionReceipt", transaction)
        if receipt is None or receipt.block_number is None or int(receipt.status, 16) != 1:
            return None
        logs = [
            (*map(str.lower, log.topics), log.data)
            for log in receipt.logs
            if evm.same(log.address, asset) and len(log.topics) == 3
        ]
        # One transaction may settle many payments. The Transfer event of each payment comes
        # directly after the event that names its nonce.
        for (event, signer, used, _), (moved, sender, payee, amount) in pairwise(logs):
            is_match = (event, used, moved, sender) == (USED, nonce, TRANSFER, signer)
            if is_match and (payer is None or signer == _topic(payer)) and _HASH.fullmatch(amount):
                parties = _address(signer), _address(payee)
                block = int(receipt.block_number, 16)
                return TokenTransfer(transaction.lower(), *parties, int(amount, 16), block)
        return None

    async def _block_from(self, time: int, head: Block) -> int:
        """Return the number of a block that is not later than the first one at or after `time`."""
        if head.time < time:
            return head.number
        late, stride = head.number, 16
        while (early := max(late - stride, 0)) and (await self.block(early)).time >= time:
            late, stride = early, stride * 4
        while late - early > 1:
            middle = (early + late) // 2
            if (await self.block(middle)).time >= time:
                late = middle
            else:
                early = middle
        return late if early else 0

    async def _view(self, asset: str, block: str, selector: str, *arguments: str) -> int:
        data = selector + b"".join(map(evm.word, arguments)).hex()
        result = await self._call(str, "eth_call", {"to": asset, "data": data}, block)
        if not _HASH.fullmatch(result):  # An address with no code answers "0x", which is not zero.
            raise self._failure(f"knows no such token as {asset}")
        return int(result, 16)

    async def _call(self, kind: type[T], method: str, *params: object) -> T:
        return await self._ask(lambda node: node.call(kind, method, *params))

    async def _ask(self, request: Callable[[RpcNode], Awaitable[T]]) -> T:
        """Return the answer of the first node that gives one, and wait out a short rate limit."""
        pauses_left = MAX_RATE_PAUSES
        while True:
            errors = []
            for node in tuple(self.nodes):
                try:
                    answer = await request(node)
                except ChainUnavailable as error:
                    errors.append(error)
                else:
                    self.nodes.sort(key=lambda other: other is not node)
                    return answer
            limits = [error for error in errors if isinstance(error, RateLimited)]
            if not limits:
                raise errors[0]
            shortest = min(limits, key=lambda error: error.wait_secs)
            if not pauses_left or shortest.wait_secs > LONGEST_RATE_PAUSE_SECS:
                raise shortest
            pauses_left -= 1
            await trio.sleep(shortest.wait_secs)

    def _failure(self, what: str) -> ChainUnavailable:
        return ChainUnavailable(f"the RPC server of {self._network} {what}")


def rpc_chains(http: Http) -> Callable[[str, tuple[str, ...]], RpcChain]:
    """Return a factory that keeps one reader per network and URLs, so that limits are shared."""
    return cache(lambda network, urls: RpcChain(http, network, *urls))

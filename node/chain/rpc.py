"""Reads a chain through Ethereum's JSON-RPC, using only what a hosted, pruned node allows."""

import re
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, TypeVar

import msgspec
import trio
from msgspec import Meta, Struct

from tallynode.node.chain.http import Http, NoReply
from tallynode.node.chain.reader import Block, ChainUnavailable, Consumed, TokenTransfer, WrongChain
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Address, Authorization, Word

T = TypeVar("T")

# ERC-20 and EIP-3009 fix these function selectors and event topics.
BALANCE_OF = "0x70a08231"
AUTHORIZATION_STATE = "0xe94a0102"
TRANSFER = "0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef"
USED = "0x98de503528ee59b575ef0c0a2576a82497bfc029a5685b209e9ec333479b10a5"
CANCELED = "0x1cdd46ff242716cdaa72d159d339a485b3438398348d68f09d7c8c0a59353d81"

# Each hosted node has its own limit on how many blocks one log query may cover. When a query is
# refused, the next smaller span is tried.
LOG_SPANS = (500, 100, 10, 5)
MAX_LOG_QUERIES = 400
MAX_CALLS_AT_ONCE = 8

_Quantity = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{1,16}\Z")]
_HASH = re.compile(r"0x[0-9a-fA-F]{64}")


class _Error(Struct):
    code: int = 0


class _Answer(Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: _Error | None = None


class _Block(Struct):
    number: _Quantity
    timestamp: _Quantity


class _Log(Struct, rename="camel"):
    address: Address
    topics: list[Word]
    data: str
    block_number: _Quantity
    transaction_hash: Word
    removed: bool = False


class _Receipt(Struct, rename="camel"):
    status: _Quantity
    block_number: _Quantity | None
    logs: list[_Log]


_BLOCK_OR_NULL: Any = _Block | None
_RECEIPT_OR_NULL: Any = _Receipt | None
_QUANTITY: Any = _Quantity


class _Declined(ChainUnavailable):
    """The server understood the call, and would not answer it."""


def _topic(value: str) -> str:
    return "0x" + evm.word(value).hex()


def _address(topic: str) -> str:
    return evm.checksummed("0x" + topic[-40:].lower())


class RpcChain:
    """A `Chain` behind one RPC URL. It checks the chain id before it trusts any answer."""

    def __init__(self, http: Http, network: str, url: str) -> None:
        self._http = http
        self._network = network
        self._url = url
        self._chain_id_checked = False
        self._slots = trio.Semaphore(MAX_CALLS_AT_ONCE)

    async def block(self, number: int | None = None) -> Block:
        which = "latest" if number is None else hex(number)
        found = await self._call(_BLOCK_OR_NULL, "eth_getBlockByNumber", which, False)
        if found is None:
            raise self._failure(f"does not have the block {which}")
        return Block(int(found.number, 16), int(found.timestamp, 16))

    async def balance(self, asset: str, owner: str) -> int:
        return await self._view(asset, "latest", BALANCE_OF, owner)

    async def is_used(self, asset: str, payer: str, nonce: str, block: int) -> bool:
        return await self._view(asset, hex(block), AUTHORIZATION_STATE, payer, nonce) != 0

    async def search(self, asset: str, authorization: Authorization, since: int) -> Consumed | None:
        topics = [[USED, CANCELED], _topic(authorization.payer), authorization.nonce]
        last = await self._block_from(authorization.valid_before)
        spans = list(LOG_SPANS)
        for _ in range(MAX_LOG_QUERIES):
            first = max(last - spans[0] + 1, 0)
            query = {"address": asset, "topics": topics}
            query |= {"fromBlock": hex(first), "toBlock": hex(last)}
            try:
                logs = await self._call(list[_Log], "eth_getLogs", query)
            except _Declined:
                del spans[0]
                if not spans:
                    raise
                continue
            for log in logs:
                if log.topics and not log.removed:
                    cancelled = evm.same(log.topics[0], CANCELED)
                    return Consumed(log.transaction_hash, int(log.block_number, 16), cancelled)
            if first == 0 or (await self.block(first)).time < max(since, authorization.valid_after):
                return None
            last = first - 1
        raise self._failure(f"showed nothing in {MAX_LOG_QUERIES} log queries")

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

    async def _block_from(self, time: int) -> int:
        """Return the number of the first block at or after `time`, or else of the newest block."""
        head = await self.block()
        if head.time <= time:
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
        return late

    async def _view(self, asset: str, block: str, selector: str, *arguments: str) -> int:
        data = selector + b"".join(map(evm.word, arguments)).hex()
        result = await self._call(str, "eth_call", {"to": asset, "data": data}, block)
        if not _HASH.fullmatch(result):  # An address with no code answers "0x", which is not zero.
            raise self._failure(f"knows no such token as {asset}")
        return int(result, 16)

    async def _call(self, kind: type[T], method: str, *params: object) -> T:
        if not self._chain_id_checked:
            found = int(await self._send(_QUANTITY, "eth_chainId"), 16)
            if found != evm.chain_id(self._network):
                raise WrongChain(f"the rpc_url of {self._network} leads to eip155:{found}")
            self._chain_id_checked = True
        return await self._send(kind, method, *params)

    async def _send(self, kind: type[T], method: str, *params: object) -> T:
        """Make one call. Errors leave out the server's text, which may repeat a key in the URL."""
        body = msgspec.json.encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        try:
            async with self._slots:  # Each request has a timeout, which bounds this wait.
                reply = await self._http.request("POST", self._url, body=body)
        except NoReply as error:
            self._chain_id_checked = False  # The next answer may come from another server.
            raise self._failure(f"did not answer: {error}") from None
        if reply.status != 200:
            failure = _Declined if reply.status in (400, 413) else ChainUnavailable
            raise self._failure(f"answered {method} with HTTP {reply.status}", failure)
        try:
            answer = msgspec.json.decode(reply.body, type=_Answer)
            if answer.error is None:
                return msgspec.json.decode(answer.result, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._failure(f"gave an answer to {method} that cannot be read") from None
        raise self._failure(f"refused {method} with the code {answer.error.code}", _Declined)

    def _failure(
        self, what: str, kind: type[ChainUnavailable] = ChainUnavailable
    ) -> ChainUnavailable:
        return kind(f"the RPC server of {self._network} {what}")


def rpc_chains(http: Http) -> Callable[[str, str], RpcChain]:
    """Return a factory that keeps one reader per network and URL, so that limits are shared."""
    return cache(lambda network, url: RpcChain(http, network, url))

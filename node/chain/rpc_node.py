"""One server of Ethereum's JSON-RPC, and what this process has learned about its limits."""

from typing import Annotated, Any, TypeVar

import msgspec
import trio
from msgspec import Meta, Struct

from tallynode.node.chain.http import Http, NoReply
from tallynode.node.chain.reader import ChainUnavailable, WrongChain
from tallynode.node.support.aio import backoff
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Address, Word

T = TypeVar("T")

# Each hosted node has its own limit on how many blocks one log query may cover. When a query is
# refused, the next smaller span is tried.
LOG_SPANS = (500, 100, 10, 5)
MAX_CALLS_AT_ONCE = 8
# The pauses after a server has refused a call for its rate, if the server does not name a time.
_RATE_PAUSES_SECS = 1, 30

Quantity = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{1,16}\Z")]
_QUANTITY: Any = Quantity


class Log(Struct, rename="camel"):
    """An event that a contract has emitted, as Ethereum's JSON-RPC reports the event."""

    address: Address
    topics: list[Word]
    data: str
    block_number: Quantity
    transaction_hash: Word
    removed: bool = False


class _Error(Struct):
    code: int = 0


class _Answer(Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: _Error | None = None


class CallRefused(ChainUnavailable):
    """The server understood the call, and would not answer it."""


class RateLimited(ChainUnavailable):
    """The server has asked for a pause, of which `wait_secs` remain."""


class RpcNode:
    """The server behind one RPC URL. Its chain id is checked before any answer is trusted."""

    def __init__(self, http: Http, network: str, url: str) -> None:
        self.log_span = LOG_SPANS[0]  # The most blocks that the next log query will cover.
        self._http = http
        self._network = network
        self._url = url
        self._chain_id_checked = False
        self._slots = trio.Semaphore(MAX_CALLS_AT_ONCE)
        self._paused_until = 0.0
        self._pauses = backoff(*_RATE_PAUSES_SECS)

    async def call(self, kind: type[T], method: str, *params: object) -> T:
        if not self._chain_id_checked:
            found = int(await self._send(_QUANTITY, "eth_chainId"), 16)
            if found != evm.chain_id(self._network):
                raise WrongChain(f"the rpc_url of {self._network} leads to eip155:{found}")
            self._chain_id_checked = True
        return await self._send(kind, method, *params)

    async def logs(self, query: dict[str, object], first: int, last: int) -> tuple[list[Log], int]:
        """Query as many blocks from `first` to `last` as the server allows at once.

        Return the logs, and the number of the last block that the query covered.
        """
        span = self.log_span
        while True:
            end = min(first + span - 1, last)
            blocks = {"fromBlock": hex(first), "toBlock": hex(end)}
            try:
                logs = await self.call(list[Log], "eth_getLogs", query | blocks)
            except CallRefused:
                if not (smaller := [other for other in LOG_SPANS if other <= end - first]):
                    raise
                span = smaller[0]
            else:
                # A span is kept only once it has worked, because a server may also refuse a query
                # for the age of its blocks.
                self.log_span = min(self.log_span, span)
                return logs, end

    async def _send(self, kind: type[T], method: str, *params: object) -> T:
        """Make one call. Errors leave out the server's text, which may repeat a key in the URL."""
        body = msgspec.json.encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        try:
            async with self._slots:  # Each request has a timeout, which bounds this wait.
                if trio.current_time() < self._paused_until:
                    raise self._rate_limited()
                reply = await self._http.request("POST", self._url, body=body)
        except NoReply as error:
            self._chain_id_checked = False  # The next answer may come from another server.
            raise self._failure(f"did not answer: {error}") from None
        if reply.status == 429 or (reply.status == 503 and reply.wait_secs):
            raise self._pause(reply.wait_secs)
        if reply.status != 200:
            failure = CallRefused if reply.status in (400, 403, 413) else ChainUnavailable
            raise self._failure(f"answered {method} with HTTP {reply.status}", failure)
        try:
            answer = msgspec.json.decode(reply.body, type=_Answer)
            if answer.error is None:
                self._pauses = backoff(*_RATE_PAUSES_SECS)
                return msgspec.json.decode(answer.result, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._failure(f"gave an answer to {method} that cannot be read") from None
        if answer.error.code == 429:
            raise self._pause(reply.wait_secs)
        raise self._failure(f"refused {method} with the code {answer.error.code}", CallRefused)

    def _pause(self, asked_secs: float) -> ChainUnavailable:
        """Send nothing to this server for as long as the server has asked."""
        until = trio.current_time() + (asked_secs or next(self._pauses))
        self._paused_until = max(self._paused_until, until)
        return self._rate_limited()

    def _rate_limited(self) -> ChainUnavailable:
        error = self._failure("limits the rate of our calls (HTTP 429)", RateLimited)
        error.wait_secs = max(self._paused_until - trio.current_time(), 0)
        return error

    def _failure(
        self, what: str, kind: type[ChainUnavailable] = ChainUnavailable
    ) -> ChainUnavailable:
        return kind(f"the RPC server of {self._network} {what}")

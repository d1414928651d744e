"""Serves each operation as a `tally.market.*` RPC service, on behalf of the request's signer."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND, Owner
from tallynode.node.access import rules
from tallynode.node.access.guard import Access
from tallynode.node.market.operations import OPERATIONS, Operation
from tallynode.node.market.rpc.staging import Staging
from tallynode.node.market.store import MarketStore
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.node.support.errors import Refused
from tallynode.wire import market as wire
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import node_id_of
from tallynode.wire.market import Done, MarketAnswer, MarketRefusal, More, RequestPart, SignedHeader
from tallynode.wire.msgpack_codec import load
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.rpc.frames import INTERNAL, OK, Response

WRITES_PER_SEC = 50
WRITE_BURST = 1000
REMEMBERED_REFUSALS = 4096

# This is an error and not a refusal, because a write whose commit failed may still be on disk.
_UNAVAILABLE = Response(INTERNAL, b"its journal is unavailable")


def _refusal(code: str, why: Exception, *, not_attempted: bool = False) -> MarketRefusal:
    return MarketRefusal(code, str(why)[: wire.MAX_MESSAGE_LENGTH], not_attempted)


class MarketServer:
    """Checks and reassembles the signed requests of peers, and passes them to the store."""

    def __init__(
        self,
        store: MarketStore,
        node_id: int,
        access: Access,
        now_ns: Callable[[], int],
        counters: Counter[str],
    ) -> None:
        self._store = store
        self._node_id = node_id
        self._access = access
        self._now = now_ns
        self._counters = counters
        # Both limits apply to the link's node id, since a peer can make any number of signing keys.
        self._staging = Staging()
        self._rate = RateLimiter(WRITES_PER_SEC, WRITE_BURST)
        # Refused writes, by signature. A refusal does not use up the idempotency key, so a delayed
        # copy of the request could otherwise take effect after its caller was told that it failed.
        self._refused: dict[bytes, MarketRefusal] = {}

    def handlers(self) -> dict[str, Handler]:
        return {
            wire.service(operation.name): partial(self._handle, operation)
            for operation in OPERATIONS
        }

    async def _handle(self, operation: Operation[Any, Any], request: Request) -> Response:
        answer: MarketAnswer
        try:
            part = wire.read_part(request.body)
            self._check_session(request, node_id_of(part.header.entity))
            body = self._receive_part(operation, request.peer, part)
            answer = More() if body is None else await self._perform(operation, part.header, body)
        except Malformed as error:
            self._counters["refused_malformed"] += 1
            answer = _refusal("bad_request", error, not_attempted=True)
        except Refused as error:
            self._counters[f"refused_market_{error.code}"] += 1
            answer = _refusal(error.code, error, not_attempted=True)
        except JournalUnavailable:
            return _UNAVAILABLE
        return Response(OK, wire.encode(answer))

    def _check_session(self, request: Request, signer: int) -> None:
        """Check that this session may carry the signer's request, before any limit is charged."""
        if why := rules.signed_request_refusal(
            self._access.caller(request), signer, self._access.proven(signer)
        ):
            raise Refused("forbidden", why)

    def _receive_part(
        self, operation: Operation[Any, Any], peer: int, part: RequestPart
    ) -> bytes | None:
        """Check a part, and return the whole body of the request if this part completes it."""
        header, now = part.header, trio.current_time()
        if not header.is_for(self._node_id, wire.service(operation.name)):
            raise Refused("bad_signature", "the request is not signed for this market and service")
        if not header.is_current(self._now()):
            life = wire.MAX_LIFE_NS // SECOND
            why = f"the request has expired, or is valid for over {life} s; check both clocks"
            raise Refused("bad_expiry", why)
        if operation.writes and header.key is None:
            raise Malformed("a write needs an idempotency key")
        if (body := self._staging.add(peer, part, now)) is None:
            return None
        if not header.covers(body):
            raise Refused("bad_signature", "the request's body is not the one that was signed")
        if operation.writes and not self._rate.allows(now, peer):
            limit = f"{WRITES_PER_SEC} writes a second from one peer, after {WRITE_BURST} at once"
            raise Refused("rate_limited", f"the market takes {limit}; slow down")
        return body

    async def _perform(
        self, operation: Operation[Any, Any], header: SignedHeader, body: bytes
    ) -> MarketAnswer:
        if earlier := self._refused.get(header.signature):
            return earlier
        params = load(body, operation.params)
        caller = Owner.peer(node_id_of(header.entity))
        try:
            reply = await self._store.perform(operation, params, caller, header.key, caller)
            return Done.of(reply)
        except Refused as error:
            refusal = _refusal(error.code, error)
        if operation.writes:
            self._refused[header.signature] = refusal
            if len(self._refused) > REMEMBERED_REFUSALS:
                del self._refused[next(iter(self._refused))]
        return refusal

"""One `tally.market.*` service for each operation. The caller is whoever signed the request."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND, Owner
from tallynode.node.access import rules
from tallynode.node.access.guard import Access
from tallynode.node.market.market import Market
from tallynode.node.market.operations import OPERATIONS, Operation
from tallynode.node.market.rpc import limits
from tallynode.node.market.rpc.limits import Staging
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.node.support.errors import Refused
from tallynode.wire import market as wire
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import node_id_of
from tallynode.wire.market import Answer, Done, More, Part, Refusal, Seal
from tallynode.wire.msgpack_codec import load
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.rpc.frames import INTERNAL, OK, Response

REMEMBERED_REFUSALS = 4096

# No refusal: a write whose commit failed may yet be on disk.
_UNAVAILABLE = Response(INTERNAL, b"its journal is unavailable")


def _refusal(code: str, why: Exception, *, at_door: bool = False) -> Refusal:
    return Refusal(code, str(why)[: wire.MAX_MESSAGE_LENGTH], at_door)


class MarketServices:
    def __init__(
        self,
        market: Market,
        node_id: int,
        access: Access,
        now_ns: Callable[[], int],
        counters: Counter[str],
    ) -> None:
        self._market = market
        self._node_id = node_id
        self._access = access
        self._now = now_ns
        self._counters = counters
        # Both count by link, since a peer can make any number of signing keys.
        self._staging = Staging()
        self._rate = RateLimiter(limits.WRITES_PER_SEC, limits.WRITE_BURST)
        # A refusal uses up no key, so a late copy of a write might act after its caller heard no.
        self._refused: dict[bytes, Refusal] = {}

    def handlers(self) -> dict[str, Handler]:
        return {wire.service(it.name): partial(self._handle, it) for it in OPERATIONS}

    async def _handle(self, operation: Operation[Any, Any], request: Request) -> Response:
        answer: Answer
        try:
            part = wire.read_part(request.body)
            self._require_bearer(request, node_id_of(part.seal.entity))
            body = self._admit(operation, request.peer, part)
            answer = More() if body is None else await self._perform(operation, part.seal, body)
        except Malformed as error:
            self._counters["refused_malformed"] += 1
            answer = _refusal("bad_request", error, at_door=True)
        except Refused as error:
            self._counters[f"refused_market_{error.code}"] += 1
            answer = _refusal(error.code, error, at_door=True)
        except JournalUnavailable:
            return _UNAVAILABLE
        return Response(OK, wire.encode(answer))

    def _require_bearer(self, request: Request, signer: int) -> None:
        """Before the link's node id is charged for anything."""
        if why := rules.signed_request_refusal(
            self._access.caller(request), signer, self._access.proven(signer)
        ):
            raise Refused("forbidden", why)

    def _admit(self, operation: Operation[Any, Any], peer: int, part: Part) -> bytes | None:
        seal, now = part.seal, trio.current_time()
        if not seal.is_for(self._node_id, wire.service(operation.name)):
            raise Refused("bad_signature", "the request is not signed for this market and service")
        if not seal.is_current(self._now()):
            life = wire.MAX_LIFE_NS // SECOND
            why = f"the request has expired, or lives over {life} s; are both clocks right?"
            raise Refused("bad_expiry", why)
        if operation.writes and seal.key is None:
            raise Malformed("a write needs an idempotency key")
        if (body := self._staging.add(peer, part, now)) is None:
            return None
        if not seal.covers(body):
            raise Refused("bad_signature", "the request's body is not the one that was signed")
        if operation.writes and not self._rate.allows(now, peer):
            rate, burst = limits.WRITES_PER_SEC, limits.WRITE_BURST
            limit = f"{rate} writes a second from one peer, after {burst} at once"
            raise Refused("rate_limited", f"the market takes {limit}; slow down")
        return body

    async def _perform(self, operation: Operation[Any, Any], seal: Seal, body: bytes) -> Answer:
        if earlier := self._refused.get(seal.signature):
            return earlier
        params = load(body, operation.params)
        caller = Owner.peer(node_id_of(seal.entity))
        try:
            return Done.of(await self._market.perform(operation, params, caller, seal.key))
        except Refused as error:
            refusal = _refusal(error.code, error)
        if operation.writes:
            self._refused[seal.signature] = refusal
            if len(self._refused) > REMEMBERED_REFUSALS:
                del self._refused[next(iter(self._refused))]
        return refusal

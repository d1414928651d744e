"""The gateway's ASGI application: authentication, limits, JSON-RPC envelopes and event streams."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from email.utils import formatdate
from functools import partial
from typing import Any

import trio
from blake3 import blake3
from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tallynode.client import purchases
from tallynode.client.failure import Failure
from tallynode.node.gateway import legacy, methods, protocol
from tallynode.node.gateway.card import FRESH_SECS, AgentCards
from tallynode.node.gateway.market_documents import SKILL_ID as MARKET_SKILL
from tallynode.node.gateway.market_methods import MarketMethods, is_for_market
from tallynode.node.gateway.methods import A2aMethods, Events
from tallynode.node.gateway.protocol import Code, Json, JsonRpcRequest, RpcError
from tallynode.node.gateway.skills import Skill
from tallynode.node.gateway.tasks import GatewayTasks
from tallynode.node.gateway.token import BearerToken
from tallynode.node.support.web import REQUEST_SECS, read_body, renew_deadline
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.rate_limit import RateLimiter

log = logging.getLogger(__name__)

# A message of this size still fits a request to the daemon after it is escaped as a JSON string.
MAX_BODY_BYTES = 500 << 10
# This limits streams and blocking sends, so that some connections are left for other requests.
MAX_WAITING = 96
REQUESTS_PER_SEC = 100
REQUEST_BURST = 1000
KEEP_ALIVE_SECS = 2.0  # This is below httpx's default read timeout of 5 s.
LONGEST_WAIT_SECS = 86_400.0

_PATH = re.compile(r"(?:/skills/([^/]+))?(/\.well-known/agent(?:-card)?\.json|/?)")
_FILE_PATH = re.compile(r"/files/([^/]+)/([0-9]{1,9})")  # The file of a market task's entry.
_JSON = ("application/json", "application/a2a+json")
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_HEADERS_OF = {
    401: {"www-authenticate": "Bearer"},
    405: {"allow": "POST"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}

_Translate = Callable[[Json], Json]


def _envelope(call_id: Any, answer: Json | RpcError) -> bytes:
    body = {"error": answer.body()} if isinstance(answer, RpcError) else {"result": answer}
    return json_codec.encode({"jsonrpc": "2.0", "id": call_id, **body})


def _response(call_id: Any, answer: Json | RpcError) -> Response:
    status = answer.http_status if isinstance(answer, RpcError) else 200
    headers = _HEADERS | _HEADERS_OF.get(status, {})
    return Response(_envelope(call_id, answer), status, headers, _JSON[0])


def _rpc_error_for(error: Exception) -> RpcError:
    """Choose the client's error. The daemon's messages name files and peers, so are only logged."""
    if isinstance(error, RpcError):
        return error
    if not isinstance(error, Failure):
        log.error("a request failed", exc_info=error)
        return RpcError(Code.INTERNAL_ERROR, "the gateway has a fault; its log has the cause", 500)
    log.warning("the daemon did not serve a request: %r", error.detail)
    if purchases.is_retryable(error):
        why = "the node is not available; send the same request again, which never buys twice"
        return RpcError(Code.INTERNAL_ERROR, why, 503)
    return RpcError(Code.INTERNAL_ERROR, f"the node refused ({error.code}); see the gateway's log")


def _decode_call(body: bytes, headers: Headers) -> JsonRpcRequest:
    if headers.get("content-type", "").partition(";")[0].strip().lower() not in _JSON:
        raise RpcError(Code.CONTENT_TYPE_NOT_SUPPORTED, "send Content-Type: application/json")
    if len(body) > MAX_BODY_BYTES:
        raise RpcError(Code.INVALID_REQUEST, f"a request holds at most {MAX_BODY_BYTES} bytes", 413)
    try:
        value = json_codec.parse(body.removeprefix(b"\xef\xbb\xbf"))
    except Malformed as error:
        raise RpcError(Code.PARSE_ERROR, str(error)) from None
    try:
        return json_codec.convert(value, JsonRpcRequest)
    except Malformed as error:
        raise RpcError(Code.INVALID_REQUEST, str(error)) from None


def _version(scope: Scope, headers: Headers) -> str:
    """Return the version that a request names, without its patch number. No version means 0.3."""
    asked = headers.get("a2a-version") or QueryParams(scope["query_string"]).get("A2A-Version", "")
    return ".".join(asked.strip().split(".")[:2]) or legacy.VERSION


def _in_current_version(call: JsonRpcRequest, version: str) -> tuple[JsonRpcRequest, _Translate]:
    """Return the request in A2A 1.0, and a function that gives its results the client's version."""
    if version == protocol.VERSION:
        return call, lambda result: result
    if version == legacy.VERSION:
        call = legacy.request(call)
        return call, partial(legacy.result, call.method)
    why = f"this agent speaks A2A {protocol.VERSION} and {legacy.VERSION}, not {version[:16]}"
    raise RpcError(Code.VERSION_NOT_SUPPORTED, why)


class Gateway:
    """Serves the agent cards to anybody, and A2A's methods to clients that have the token."""

    def __init__(
        self,
        url: str,
        token: BearerToken,
        skills: Mapping[str, Skill],
        tasks: GatewayTasks,
        cards: AgentCards,
        market: MarketMethods | None = None,
    ) -> None:
        self._url = url
        self._token = token
        self._skills = skills
        self._tasks = tasks
        self._cards = cards
        self._market = market
        self._waiting = 0
        self._rate = RateLimiter(REQUESTS_PER_SEC, REQUEST_BURST)
        # For each form of each card, this holds the ETag and the time at which that last changed.
        self._published: dict[tuple[str, bool], tuple[str, str]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        renew_deadline(scope)
        headers = Headers(scope=scope)
        has_token = self._token.accepts(headers.get("authorization", ""))
        if (body := await read_body(receive, MAX_BODY_BYTES if has_token else 0)) is None:
            return
        call_id, response = None, None
        try:
            file = _FILE_PATH.fullmatch(scope["path"])
            if file and self._market and scope["method"] == "GET":
                self._admit(has_token)
                await self._market.download(file[1], int(file[2]), scope, send)
                return
            name, wants_card = self._route(scope)
            url = f"{self._url}/" if name is None else f"{self._url}/skills/{name}/"
            skills = {key: skill for key, skill in self._skills.items() if name in (None, key)}
            market = self._market if name in (None, MARKET_SKILL) else None
            if wants_card:
                response = self._card(
                    url, skills, market is not None, headers, _version(scope, headers)
                )
            else:
                self._admit(has_token)
                call_id = (call := _decode_call(body, headers)).id
                call, translate = _in_current_version(call, _version(scope, headers))
                handlers: A2aMethods | MarketMethods = A2aMethods(self._tasks, skills, name)
                if market and (not skills or is_for_market(call.method, call.params)):
                    handlers = market
                response = await self._perform(handlers, call, translate, scope, send)
        except Exception as error:  # noqa: BLE001 - A bug must fail only this request.
            response = _response(call_id, _rpc_error_for(error))
        if response is not None:
            renew_deadline(scope)
            await response(scope, receive, send)

    def _route(self, scope: Scope) -> tuple[str | None, bool]:
        """Return the skill that the path names, and whether the path asks for an agent card."""
        if not scope["http_version"].startswith("1."):
            raise RpcError(Code.INVALID_REQUEST, "the gateway speaks HTTP/1.1", 505)
        match = _PATH.fullmatch(scope["path"])
        wants_card = match is not None and match[2].endswith(".json")
        known = None, *self._skills, *[MARKET_SKILL] * (self._market is not None)
        unknown = match is None or match[1] not in known
        if match is None or unknown or (wants_card and scope["method"] not in ("GET", "HEAD")):
            raise RpcError(Code.INVALID_REQUEST, "see GET /.well-known/agent-card.json", 404)
        if not wants_card and scope["method"] != "POST":
            raise RpcError(Code.INVALID_REQUEST, "POST a JSON-RPC request here", 405)
        return match[1], wants_card

    def _card(
        self, url: str, skills: Mapping[str, Skill], with_market: bool, asked: Headers, version: str
    ) -> Response:
        current, is_current = (
            self._cards.card(url, list(skills.values()), with_market),
            version == protocol.VERSION,
        )
        card = json_codec.encode(current if is_current else legacy.card(current, url))
        tag = f'"{blake3(card).hexdigest(16)}"'
        if self._published.get((url, is_current), ("", ""))[0] != tag:
            self._published[url, is_current] = tag, formatdate(usegmt=True)
        headers = _HEADERS | {
            "cache-control": f"max-age={FRESH_SECS}",
            "etag": tag,
            "vary": "A2A-Version",
            "last-modified": self._published[url, is_current][1],
        }
        if tag in asked.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(card, 200, headers, _JSON[0])

    def _admit(self, has_token: bool) -> None:
        """Check the token first, so that requests without it do not use up the rate limit."""
        if not has_token:
            raise RpcError(Code.INVALID_REQUEST, "send Authorization: Bearer and the token", 401)
        if not self._rate.allows(trio.current_time()):
            why = f"at most {REQUESTS_PER_SEC} requests a second, after {REQUEST_BURST} at once"
            raise RpcError(Code.INTERNAL_ERROR, why, 429)

    @asynccontextmanager
    async def _waiting_slot(self, needed: bool) -> AsyncIterator[None]:
        if needed and self._waiting >= MAX_WAITING:
            why = f"{MAX_WAITING} streams and sends wait already; try again, or returnImmediately"
            raise RpcError(Code.INTERNAL_ERROR, why, 503)
        self._waiting += needed
        try:
            with trio.move_on_after(LONGEST_WAIT_SECS):
                yield
                return
            raise RpcError(Code.INTERNAL_ERROR, "the task is still in progress; ask for it again")
        finally:
            self._waiting -= needed

    async def _perform(
        self,
        handlers: A2aMethods | MarketMethods,
        call: JsonRpcRequest,
        translate: _Translate,
        scope: Scope,
        send: Send,
    ) -> Response | None:
        # The wait has its own deadline. The connection's deadline is later, and applies only to a
        # client that does not read its reply.
        renew_deadline(scope, LONGEST_WAIT_SECS + REQUEST_SECS)
        async with self._waiting_slot(methods.may_wait(call.method, call.params)):
            if call.method not in methods.STREAMING:
                return _response(call.id, translate(await handlers.call(call.method, call.params)))
            async with aclosing(handlers.stream(call.method, call.params)) as events:
                await _stream(call.id, events, translate, scope, send)
        return None


async def _stream(
    call_id: Any, events: Events, translate: _Translate, scope: Scope, send: Send
) -> None:
    written_at = trio.current_time()

    async def write(data: bytes, more: bool = True) -> None:
        nonlocal written_at
        renew_deadline(scope)
        await send({"type": "http.response.body", "body": data, "more_body": more})
        renew_deadline(scope, LONGEST_WAIT_SECS)
        written_at = trio.current_time()

    event: Json | RpcError | None = await anext(events)
    headers = _HEADERS | {"content-type": "text/event-stream", "x-accel-buffering": "no"}
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": pairs})
    while True:
        if event is not None:
            answer = event if isinstance(event, RpcError) else translate(event)
            await write(b"data: " + _one_line(_envelope(call_id, answer)) + b"\n\n")
        elif trio.current_time() - written_at >= KEEP_ALIVE_SECS:
            await write(b":\n\n")
        try:
            event = await anext(events)
        except StopAsyncIteration:
            break
        except Exception as error:  # noqa: BLE001 - The error is the stream's last event.
            event = _rpc_error_for(error)
    await write(b"", more=False)


def _one_line(data: bytes) -> bytes:
    """Escape what httpx also treats as line ends, so that a peer's text cannot start an event."""
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data

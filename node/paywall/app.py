"""Answers the paywall's requests.

POST /SERVICE, GET /SERVICE?prompt=   Buys a task, or answers 402 with the price.
GET /SERVICE/TOKEN                    Gives the task's state.
GET /SERVICE/TOKEN/events             Follows the task, as server-sent events.
GET /SERVICE/TOKEN/result             Answers as the purchase would now.
"""

import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tallynode.config.model import MAX_PAYWALL_WAIT_SECS, Config, PaywallSettings
from tallynode.journal.admissions import Admission, Payment
from tallynode.journal.errors import JournalUnavailable
from tallynode.node.artifacts.store import Content
from tallynode.node.paywall import replies
from tallynode.node.provider.provider import Provider
from tallynode.node.provider.web_sales import BUSY, PAYMENT_REFUSED, WebOffer, WebPayment
from tallynode.node.support.errors import Refused
from tallynode.node.support.web import MAX_DROPPED_BYTES, REQUEST_SECS, read_body, renew_deadline
from tallynode.wire import json_codec
from tallynode.wire.artifacts import digest_of
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import http

PIECE_BYTES = 256 << 10  # A client must read this much of a result in every REQUEST_SECS.
KEEP_ALIVE_SECS = 15
# Before the wait for the task, this covers the facilitator's checks and the preflight program.
ADMISSION_SECS = 90

_HOST = re.compile(r"[A-Za-z0-9.:\[\]_-]{1,261}")
_PREFERRED_WAIT = re.compile(r"\bwait=([0-9]{1,9})\b")
_KEEP_ALIVE = b": waiting\n\n"  # This is a comment in a stream of events.
_RETIRED = "this task has ended, and its result is no longer kept"
_NOT_FOUND = "nothing is sold at this address, and no task has this address"
_DECLINED = "the payment could not be settled, and no money has moved"


class _Stream(Response):
    """A response whose parts are sent as they come. Each part renews the connection's deadline."""

    def __init__(self, parts: AsyncIterator[bytes], headers: dict[str, str]) -> None:
        self.status_code, self._parts = HTTPStatus.OK, parts
        self.init_headers(replies.HEADERS | headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while (part := await anext(self._parts, None)) is not None:
            renew_deadline(scope)
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})


class PaywallApp:
    """Turns HTTP requests into calls of the provider."""

    def __init__(
        self, config: Callable[[], Config], provider: Provider, counters: Counter[str]
    ) -> None:
        self._config = config
        self._provider = provider
        self._sales = provider.web_sales
        self._counters = counters

    @property
    def settings(self) -> PaywallSettings:
        if (settings := self._config().paywall) is None:
            raise LookupError("a reload cannot remove [paywall]")
        return settings

    async def answer(self, request: Request) -> Response:
        renew_deadline(request.scope)
        try:
            return await self._route(request)
        except JournalUnavailable:
            refusal = Refused(BUSY, "the provider's journal is unavailable; repeat the request")
        except Refused as error:
            refusal = error
        self._counters[f"refused_paywall_{refusal.code}"] += 1
        return replies.problem(refusal.code, str(refusal))

    async def _route(self, request: Request) -> Response:
        path = request.scope["raw_path"].decode("latin-1").removeprefix("/")
        match request.method, [unquote(segment) for segment in path.split("/")]:
            case "GET" | "POST", [service]:
                return await self._sell(request, service)
            case "GET", [service, token, *view] if view in ([], ["events"], ["result"]):
                admission = self._sales.find(token)
                if admission is not None and admission.service == service:
                    return await self._show(request, admission, "".join(view))
            case method, _ if method not in ("GET", "POST"):
                raise Refused("bad_method", "the paywall takes only GET and POST")
        raise Refused("not_found", _NOT_FOUND)

    # Buying.

    async def _sell(self, request: Request, service: str) -> Response:
        began = trio.current_time()
        prompt, signature = await self._read_input(request), request.headers.get(http.SIGNATURE)
        if signature is None:
            offer = await self._offer(service, prompt)
            if prompt:  # A request with no input only asks for the price and the schema.
                await self._sales.require_valid_input(offer)
            return self._challenge(request, offer, "this service needs a PAYMENT-SIGNATURE header")
        try:
            signed = http.read_header(signature, http.PaymentSignature)
            payment = self._sales.read_payment(signed)
        except Malformed as error:
            raise Refused("bad_payment", f"PAYMENT-SIGNATURE is not valid: {error}") from None
        renew_deadline(request.scope, ADMISSION_SECS)
        try:
            admission = await self._sales.repeated(payment, service, prompt)
            if admission is None:
                is_listed = http.BAZAAR in (signed.extensions or {})
                admission = await self._admit(request, payment, service, prompt, is_listed)
            secs = self._wait_secs(request, self.settings.wait_secs) - (trio.current_time() - began)
            if admission is None or not (admission := await self._wait(request, admission, secs)):
                raise Refused(PAYMENT_REFUSED, _DECLINED)
        except Refused as error:
            if error.code != PAYMENT_REFUSED:
                raise
            self._counters["refused_payment"] += 1
            return self._challenge(request, await self._offer(service, prompt), str(error))
        return self._result(request, admission)

    async def _admit(
        self, request: Request, payment: WebPayment, service: str, prompt: str, is_listed: bool
    ) -> Admission | None:
        """Return the admission of a new payment, or None if the payment is already declined."""
        offer, listing = await self._offer(service, prompt), dict[str, object]()
        if is_listed:  # A facilitator lists the service in its Bazaar from these members.
            resource, bazaar = self._description(request, offer)
            listing = {"resource": resource, "extensions": {http.BAZAAR: bazaar}}
        try:
            await self._sales.buy(payment, offer, listing)
        except Refused:
            # The cause may be only that a request which ran at the same time has made the sale.
            if (admission := await self._sales.repeated(payment, service, prompt)) is None:
                raise
            return admission
        return await self._sales.repeated(payment, service, prompt)

    async def _read_input(self, request: Request) -> str:
        limit = self.settings.max_input_bytes
        too_large = Refused("too_large", f"the paywall takes an input of at most {limit} bytes")
        if int(request.headers.get("content-length", 0)) > MAX_DROPPED_BYTES:
            raise too_large
        try:
            if request.method == "GET":
                data = _prompt_in(request.scope["query_string"].decode()).encode()
            elif (body := await read_body(request.receive, limit)) is None:
                raise Refused("bad_input", "the request ended before its body")
            else:
                data = body
            if len(data) > limit:
                raise too_large
            return data.decode()
        except UnicodeError:
            raise Refused("bad_input", "the input must be text in UTF-8") from None

    async def _offer(self, service: str, prompt: str) -> WebOffer:
        if service not in self.settings.services:
            raise Refused("not_found", _NOT_FOUND)
        return await self._sales.offer(service, prompt)

    def _challenge(self, request: Request, offer: WebOffer, error: str) -> Response:
        return replies.payment_required(offer, *self._description(request, offer), error)

    def _description(
        self, request: Request, offer: WebOffer
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return x402's `resource` and the Bazaar extension. Neither holds the buyer's input."""
        terms = offer.terms.offer
        resource = {"url": self._service_url(request, terms.service_id)}
        if terms.description:
            resource["description"] = terms.description
        schema = None if offer.schema is None else json.loads(offer.schema)
        return resource, http.bazaar_extension(request.method, schema)

    def _service_url(self, request: Request, service: str) -> str:
        if (base := self.settings.public_url) is None:
            host = request.headers.get("host", "")
            scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else "http"
            base = f"{scheme}://{host if _HOST.fullmatch(host) else self.settings.listen}"
        return f"{base}/{quote(service, safe='')}"

    # Reporting a task.

    def _wait_secs(self, request: Request, default: int) -> int:
        """Return how long the answer may wait for the task. A client can ask, as in RFC 7240."""
        preferred = _PREFERRED_WAIT.search(request.headers.get("prefer", ""))
        return min(int(preferred[1]), MAX_PAYWALL_WAIT_SECS) if preferred else default

    async def _wait(self, request: Request, admission: Admission, secs: float) -> Admission | None:
        renew_deadline(request.scope, max(secs, 0) + REQUEST_SECS)
        return await self._sales.wait_until(admission, replies.has_ended, secs)

    async def _show(self, request: Request, admission: Admission, view: str) -> Response:
        current = await self._wait(request, admission, self._wait_secs(request, 0))
        if current is None:
            raise Refused("not_found", _DECLINED)
        if view == "result":
            return self._result(request, current)
        _, status = self._status(request, current)
        if view == "events":
            headers = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
            return _Stream(self._events(request, current), headers)
        return replies.json_reply(status, HTTPStatus.OK, {})

    def _status(self, request: Request, admission: Admission) -> tuple[Payment, http.TaskStatus]:
        if admission.brief is None or (payment := admission.payment) is None:
            raise Refused("retired", _RETIRED)
        url = f"{self._service_url(request, admission.service)}/{self._sales.token_of(admission)}"
        return payment, replies.task_status(admission, payment, url)

    def _result(self, request: Request, admission: Admission) -> Response:
        payment, status = self._status(request, admission)
        headers = replies.task_headers(admission, payment, status)
        if not replies.has_ended(admission):
            headers |= {"location": status.result_url, **replies.RETRY_SOON}
            return replies.json_reply(status, HTTPStatus.ACCEPTED, headers)
        if admission.outcome is None or status.state != "completed":
            return replies.json_reply(status, HTTPStatus.INTERNAL_SERVER_ERROR, headers)
        ref = admission.outcome.result_ref or ""
        content, media_type = Content.of(ref.encode()), "text/plain; charset=utf-8"
        if digest_of(ref):
            if (output := self._provider.files.output(admission)) is None:
                raise Refused("retired", _RETIRED)
            content, media_type = output, "application/octet-stream"
        headers |= {"content-type": media_type, "content-length": str(content.size)}
        return _Stream(self._pieces(admission, content), headers)

    async def _pieces(self, admission: Admission, content: Content) -> AsyncIterator[bytes]:
        for offset in range(0, content.size, PIECE_BYTES):
            yield await content.read(offset, PIECE_BYTES)
        self._provider.results.note_read(admission)

    async def _events(self, request: Request, admission: Admission) -> AsyncIterator[bytes]:
        """Yield the task's events from its start, and last its state."""
        current: Admission | None = admission
        yield _KEEP_ALIVE
        while current and not replies.has_begun(current):
            current = await self._sales.wait_until(current, replies.has_begun, KEEP_ALIVE_SECS)
            yield _KEEP_ALIVE
        follower = self._provider.follow(admission.key, as_buyer=True)
        while current is not None:
            part = _KEEP_ALIVE
            with trio.move_on_after(KEEP_ALIVE_SECS):
                updates = await follower.next()
                part = b"".join(_event(str(u.__struct_config__.tag), u) for u in updates)
            if not part:
                break
            yield part
        while current and not replies.has_ended(current):
            current = await self._sales.wait_until(current, replies.has_ended, KEEP_ALIVE_SECS)
            yield _KEEP_ALIVE
        if current is None:
            yield _event("declined", {"error": _DECLINED})
        else:
            yield _event("ended", self._status(request, current)[1])


def _event(name: str, document: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), json_codec.encode(document))


def _prompt_in(query: str) -> str:
    pairs = parse_qsl(query, keep_blank_values=True, errors="strict")
    prompts = [value for name, value in pairs if name == "prompt"]
    if len(prompts) > 1:
        raise Refused("bad_input", "the query has more than one prompt")
    return "".join(prompts)

"""The checks and the security headers that apply to every request, whatever its page."""

import re

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tallynode.config.model import HostPort
from tallynode.node.support.web import read_body, renew_deadline

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    # This keeps paths out of referrers. `no-referrer` would also remove the Origin of our forms.
    (b"referrer-policy", b"strict-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class SecurityMiddleware:
    """Checks the Host and Origin headers, and adds security headers."""

    def __init__(self, app: ASGIApp, host: str) -> None:
        self._app = app
        names = {"localhost", "127.0.0.1", "[::1]", str(HostPort(host, 0)).removesuffix(":0")}
        # Checking the host name stops DNS rebinding. Any port is accepted, since a
        # tunnel may change the port.
        self._hosts = re.compile(f"({'|'.join(map(re.escape, names))})(:[0-9]{{1,5}})?", re.I)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        if not scope["http_version"].startswith("1."):
            return PlainTextResponse("The console speaks HTTP/1.1.\n", 505)
        if not self._hosts.fullmatch(host := headers.get("host", "")):
            return PlainTextResponse("The console answers only to a loopback host name.\n", 421)
        if scope["method"] not in ("GET", "HEAD") and headers.get("origin") != f"http://{host}":
            return PlainTextResponse("The console takes forms only from its own origin.\n", 403)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        renew_deadline(scope)
        if refusal := self._refusal(scope):
            await read_body(receive, 0)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        await (refusal or self._app)(scope, receive, send_with_headers)

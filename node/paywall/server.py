"""Starts the paywall on its TCP port, and limits what each client may ask of it."""

import logging
from collections import Counter
from collections.abc import Callable
from ipaddress import IPv6Address, ip_address, ip_network

import trio
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tallynode.config.model import Config, HostPort, PaywallSettings
from tallynode.node.paywall import replies
from tallynode.node.paywall.app import PaywallApp
from tallynode.node.provider.provider import Provider
from tallynode.node.support.tcp import listen
from tallynode.node.support.web import serve_http
from tallynode.wire.rate_limit import RateLimiter

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
BURST_SECS = 4  # A client that was idle may send this many seconds' worth of requests at once.


def client_of(request: Request, settings: PaywallSettings) -> str:
    """Return the client's address. A whole IPv6 /64 counts as one client.

    Each proxy appends the address of its own client to X-Forwarded-For. The entries before the
    last one that a trusted proxy wrote are the client's own claims.
    """
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")).split(",")
    client = "unknown"
    for hop in (request.client.host if request.client else "", *reversed(forwarded)):
        try:
            address = ip_address(hop.strip())
        except ValueError:
            break
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        client = str(ip_network((int(address), 64), False) if address.version == 6 else address)
        if not any(address in network for network in settings.proxies):
            break
    return client


class _ClientLimits:
    """An ASGI middleware that limits each client's rate and its requests in progress."""

    def __init__(self, app: PaywallApp, counters: Counter[str]) -> None:
        self._app = app
        self._counters = counters
        self._limiters: dict[int, RateLimiter] = {}
        self._in_progress: Counter[str] = Counter()

    def _limiter(self, per_sec: int) -> RateLimiter:
        if per_sec not in self._limiters:  # The config was reloaded with another rate.
            self._limiters = {per_sec: RateLimiter(per_sec, per_sec * BURST_SECS)}
        return self._limiters[per_sec]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        request, settings = Request(scope, receive), self._app.settings
        client = client_of(request, settings)
        is_over = self._in_progress[client] >= settings.max_requests_per_client
        if is_over or not self._limiter(settings.requests_per_sec).allows(
            trio.current_time(), client
        ):
            self._counters["refused_paywall_too_many_requests"] += 1
            refusal = replies.problem("too_many_requests", "this client sends too many requests")
            await refusal(scope, receive, send)
            return
        self._in_progress[client] += 1
        try:
            response = await self._app.answer(request)
            await response(scope, receive, send)
        finally:
            self._in_progress[client] -= 1
            if not self._in_progress[client]:
                del self._in_progress[client]


async def serve_paywall(
    config: Callable[[], Config],
    address: HostPort,
    provider: Provider,
    counters: Counter[str],
    *,
    task_status: trio.TaskStatus[HostPort] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until cancelled. `nursery.start` returns the address that was bound."""
    listeners, bound = await listen(address, "paywall.listen")
    app = _ClientLimits(PaywallApp(config, provider, counters), counters)
    log.info("the paywall is at http://%s", bound)
    task_status.started(bound)
    await serve_http(listeners, app, "paywall", MAX_CONNECTIONS)

"""Starts the paywall on its TCP port, and limits what each client may ask of it."""

import logging
from collections import Counter
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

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
# A client may open this many more connections than it may have requests, so that it can get a 429.
SPARE_CONNECTIONS = 8
BURST_SECS = 4  # A client that was idle may send this many seconds' worth of requests at once.


def _address(text: str) -> IPv4Address | IPv6Address:
    address = ip_address(text.strip())
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _client_at(address: IPv4Address | IPv6Address) -> str:
    """Name the client at an address. A whole IPv6 /64 counts as one client."""
    return str(ip_network((int(address), 64), False) if address.version == 6 else address)


def _is_proxy(address: IPv4Address | IPv6Address, settings: PaywallSettings) -> bool:
    return any(address in network for network in settings.proxies)


def client_of(request: Request, settings: PaywallSettings) -> str:
    """Return the name of the request's client.

    Each proxy appends the address of its own client to X-Forwarded-For. The entries before the
    last one that a trusted proxy wrote are the client's own claims.
    """
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")).split(",")
    client = "unknown"
    for hop in (request.client.host if request.client else "", *reversed(forwarded)):
        try:
            address = _address(hop)
        except ValueError:
            break
        client = _client_at(address)
        if not _is_proxy(address, settings):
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

    def share_of(self, host: str) -> tuple[str, int]:
        """Limit a client's connections. A proxy's clients are limited by their requests instead."""
        address, settings = _address(host), self._app.settings
        share = settings.max_requests_per_client + SPARE_CONNECTIONS
        return _client_at(address), MAX_CONNECTIONS if _is_proxy(address, settings) else share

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
    await serve_http(listeners, app, "paywall", MAX_CONNECTIONS, app.share_of)

"""Runs the gateway as a process: it listens, builds the parts, and stops on a signal."""

import ipaddress
import logging
import signal
from collections.abc import Sequence
from pathlib import Path

import trio
from attrs import frozen

from tallynode.client.asynchronous import AsyncClient
from tallynode.client.failure import Exit, Failure
from tallynode.config.model import HostPort
from tallynode.node.gateway.app import Gateway
from tallynode.node.gateway.card import AgentCards
from tallynode.node.gateway.market_methods import MarketMethods
from tallynode.node.gateway.market_tasks import MarketTasks
from tallynode.node.gateway.skills import Skill
from tallynode.node.gateway.tasks import GatewayTasks, adopt_earlier_tasks
from tallynode.node.gateway.token import BearerToken
from tallynode.node.support import logs
from tallynode.node.support.tcp import listen
from tallynode.node.support.web import serve_http

log = logging.getLogger(__name__)

FIRST_OFFERS_SECS = 2.0  # How long the start waits for the prices that go on the agent card.


@frozen(kw_only=True)
class GatewaySettings:
    """The options of `tallynode gateway`. `url` is the address at which clients reach it."""

    skills: Sequence[Skill]
    name: str
    address: HostPort
    url: str | None
    token: BearerToken
    token_path: Path
    max_price: str | None
    profile: str | None = None  # The market profile that clients act as.
    at: str | None = None  # The peer that hosts that profile's market.


async def serve_gateway(admin: AsyncClient, settings: GatewaySettings) -> None:
    """Serve until SIGTERM or SIGINT. The daemon continues the purchases that have begun."""
    listeners, bound = await listen(settings.address, "--listen")
    host = ipaddress.ip_address(bound.host)
    if host.is_unspecified and settings.url is None:
        why = f"with --listen {settings.address}, give --url: the card must say where it is reached"
        raise Failure("usage", why, Exit.USAGE)
    if not host.is_loopback:
        log.warning("%s is plain HTTP: put TLS before it, or the token can be overheard", bound)
    url = settings.url or f"http://{HostPort(settings.address.host, bound.port)}"
    skills = {skill.id: skill for skill in settings.skills}
    cards = AgentCards(admin, settings.name, settings.skills)
    client = settings.token.fingerprint
    await adopt_earlier_tasks(admin, client)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        with trio.move_on_after(FIRST_OFFERS_SECS):
            await cards.refresh()
        async with trio.open_nursery() as nursery:
            tasks = GatewayTasks(nursery, admin, skills, settings.max_price, client)
            market = None
            if settings.profile is not None:
                market = MarketMethods(
                    MarketTasks(admin, settings.profile, settings.at, settings.max_price, url)
                )
            app = Gateway(url, settings.token, skills, tasks, cards, market)
            nursery.start_soon(cards.keep_fresh)
            nursery.start_soon(logs.keep_reporting_dropped)
            nursery.start_soon(serve_http, listeners, app, "gateway")
            log.info("the gateway is at %s; its token is in %s", url, settings.token_path)
            await anext(signals)
            nursery.cancel_scope.cancel()

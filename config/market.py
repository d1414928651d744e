"""Reads [market], [[market.agents]] and [[remote_agents]]."""

import re
from collections.abc import Collection, Sequence

from tallynode.config import values
from tallynode.config.assets import amount_of
from tallynode.config.facilitator import smallest_transfer
from tallynode.config.model import Agent, MarketSettings, Peer, RemoteAgent, Service
from tallynode.config.money import Payments, read_market_asset
from tallynode.config.table import Table
from tallynode.wire.admin.market_requests import MAX_QUERY_LENGTH

MAX_SEARCHES = 16  # For one agent's `apply_to`.
MAX_NAME_LENGTH = 64
# A profile's name is lower-case ASCII, so that no name can be mistaken for another.
NAME = re.compile(rf"(?![0-9]+\Z)[a-z0-9][a-z0-9._-]{{0,{MAX_NAME_LENGTH - 1}}}")
NAME_RULE = (
    f"1 to {MAX_NAME_LENGTH} letters, digits, dots, dashes or underscores, "
    "beginning with a letter or digit, and not all digits"
)


def read_market(
    root: Table, payments: Payments, services: Sequence[Service]
) -> MarketSettings | None:
    if "market" not in root:
        return None
    table = root.table("market")
    table.check_keys("[market]")
    network = asset = min_payout = None
    if "network" in table or "asset" in table:
        unit = read_market_asset(table, payments)
        network, asset = unit.network, unit.asset
        if payments.facilitator is not None:
            min_payout = table.optional("min_payout", amount_of(unit))
            if min_payout is None:
                min_payout = smallest_transfer(payments.facilitator, unit)
    if "min_payout" in table and min_payout is None:
        raise table.error("min_payout", "is only for a market in a real token")
    return MarketSettings(
        network=network,
        asset=asset,
        min_payout=min_payout or 1,
        **table.settings(MarketSettings),
        agents=_read_agents(table, services, (network, asset)),
    )


def _profile_and_service(
    table: Table, services: Sequence[Service], taken: Collection[str]
) -> tuple[str, str]:
    profile = table.required("profile", values.word).lower()
    service = table.required("service", values.word)
    if not NAME.fullmatch(profile):
        raise table.error("profile", f"must have {NAME_RULE}")
    if profile in taken:
        raise table.error("profile", f"{profile!r} is already bound to a service")
    if all(sold.id != service for sold in services):
        raise table.error("service", f"no [[services]] entry has the id {service!r}")
    return profile, service


def _read_agents(
    market: Table, services: Sequence[Service], unit: tuple[str | None, str | None]
) -> tuple[Agent, ...]:
    agents: dict[str, Agent] = {}
    for table in market.tables("agents"):
        table.check_keys("[[market.agents]]")
        profile, service = _profile_and_service(table, services, agents)
        prices = (sold.price for sold in services if sold.id == service and sold.price)
        if any(unit not in ((None, None), (price.network, price.asset)) for price in prices):
            raise table.error("service", "its first price must be in the market's asset")
        agents[profile] = Agent(profile, service)
    return tuple(agents.values())


def _searches(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or len(value) > MAX_SEARCHES:
        raise ValueError(f'must be a list of up to {MAX_SEARCHES} searches, such as ["translate"]')
    searches = tuple(map(values.text(MAX_QUERY_LENGTH), value))
    if not all(search.strip() for search in searches):
        raise ValueError("must have no blank search, which would match every listing")
    return searches


def read_remote_agents(
    root: Table, peers: Sequence[Peer], services: Sequence[Service]
) -> tuple[RemoteAgent, ...]:
    node_ids = {peer.name: peer.node_id for peer in peers}

    def host(value: object) -> int:
        if isinstance(value, str) and not value.isdigit():
            if value not in node_ids:
                raise ValueError(f"no [[peers]] entry has the name {values.show(value)}")
            return node_ids[value]
        return values.node_id(value)

    agents: list[RemoteAgent] = []
    for table in root.tables("remote_agents"):
        table.check_keys("[[remote_agents]]")
        at = table.required("at", host, "name the peer that hosts the market")
        taken = [agent.profile for agent in agents if agent.at == at]
        profile, service = _profile_and_service(table, services, taken)
        agents.append(
            RemoteAgent(at, profile, service, table.optional("apply_to", _searches) or ())
        )
    return tuple(agents)

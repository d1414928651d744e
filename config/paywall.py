"""Reads the [paywall] table of node.toml."""

from collections.abc import Sequence
from functools import partial

from tallynode.config import addresses, sections, values
from tallynode.config.model import LOOPBACK, OrganisationSettings, PaywallSettings, Service
from tallynode.config.table import Table
from tallynode.config.tokens import EVM
from tallynode.wire.payments import mock
from tallynode.wire.trust import Trust


def read_paywall(
    root: Table, services: Sequence[Service], organisation: OrganisationSettings | None
) -> PaywallSettings | None:
    if "paywall" not in root:
        return None
    table = root.table("paywall")
    table.check_keys("[paywall]")
    proxies = table.optional("proxies", sections.networks)
    settings = PaywallSettings(
        listen=table.required(
            "listen", addresses.listen_address, 'write an address such as "127.0.0.1:7470"'
        ),
        services=table.required(
            "services", partial(_service_ids, services), 'list ids, such as ["summarize"]'
        ),
        public_url=table.optional("public_url", _public_url),
        proxies=LOOPBACK if proxies is None else proxies,
        **table.settings(PaywallSettings),
    )
    if settings.services and organisation and organisation.sells_only_to_members:
        raise table.error(
            "services",
            "would be sold to anyone who pays, but this node sells only to the members of its "
            'organisation; empty this list, or set sell_to = "anyone" in [organisation]',
        )
    return settings


def is_sold_over_http(network: str) -> bool:
    """Whether a payment on this network names its payer, to whom a refund can be sent."""
    return network == mock.NETWORK or network.startswith(EVM)


def _public_url(value: object) -> str:
    url = addresses.service_url(value)
    if "?" in url or "@" in url:
        raise ValueError("must have no query, user or password")
    return url.rstrip("/")


def _service_ids(services: Sequence[Service], value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError('must be a list of service ids, such as ["summarize"]')
    names = tuple(map(values.string, value))
    for name in names:
        if cause := _why_unsellable([service for service in services if service.id == name]):
            raise ValueError(f"{values.show(name)} {cause}")
    return names


def _why_unsellable(revisions: Sequence[Service]) -> str | None:
    if not revisions:
        return "is not the id of any [[services]] entry"
    service = revisions[-1]
    if service.price is None:
        return "is free, and the paywall runs nothing that is not paid for"
    if not any(is_sold_over_http(price.network) for price in service.prices):
        return "has no price in mock money or in an EVM token, and the paywall takes no other"
    if service.audience.allow is not None or service.audience.min_trust > Trust.CLAIMED:
        return "is limited to certain nodes, but the paywall sells to anyone who pays"
    return None

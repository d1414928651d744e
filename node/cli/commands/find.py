"""The commands `find` and `describe`, which show what other nodes sell."""

import click

from tallynode.node.cli.support.arguments import peer_argument, text
from tallynode.node.cli.support.format import count, named_node, price
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import table
from tallynode.wire.admin.offers import (
    DESCRIBE,
    FIND,
    DescribeRequest,
    FindRequest,
    OfferView,
    ProviderView,
    RecordView,
)


def _record(record: RecordView) -> str | None:
    parts = []
    if record.tasks or record.refunds:
        parts += [count(record.tasks, "task"), f"{record.failures} failed"]
        parts.append(f"{record.refunds} refunded")
    if record.mean_secs is not None:
        parts.append(f"{record.mean_secs:.1f} s each")
    if record.denied or record.passed_over:
        parts.append("denied" if record.denied else "passed over")
    return ", ".join(parts) or None


def _provider_row(provider: ProviderView) -> tuple[object, ...]:
    dialable = "yes" if provider.dialable else "no"
    node = named_node(provider.node_id, provider.name)
    if provider.revision is None:
        return node, provider.peer_name, "?", "?", dialable, _record(provider.record)
    prices = price(*provider.prices) if provider.prices else "free"
    return node, provider.peer_name, provider.revision, prices, dialable, _record(provider.record)


def _provider_lines(providers: list[ProviderView]) -> list[str]:
    if not providers:
        return ["No node on the mesh offers this service."]
    headings = ("NODE ID", "PEER", "REVISION", "PRICE", "DIALABLE", "RECORD")
    lines = table(map(_provider_row, providers), headings)
    if any(provider.revision is None for provider in providers):
        lines += [
            "",
            "? This node sells something, but could not be asked for its services.",
            "  A Net node does not announce its key. To reach one, add it to [[peers]].",
        ]
    return lines


@command("find")
@click.argument("service", type=text)
def find(invocation: Invocation, service: str) -> None:
    """List the nodes on the mesh that sell a service, cheapest first."""
    invocation.answer(invocation.daemon.call(FIND, FindRequest(service)).items, _provider_lines)


def _offer_row(offer: OfferView) -> tuple[object, ...]:
    prices = price(offer, *offer.other_prices)
    refunds = {True: "yes", False: "no", None: "?"}[offer.refund_on_failure]
    terms = prices, refunds if offer.amount else None, offer.max_prompt_bytes
    return offer.service_id, offer.revision, *terms, offer.description


def _offer_lines(offers: list[OfferView]) -> list[str]:
    if not offers:
        return ["The peer offers no services."]
    headings = (
        "SERVICE",
        "REVISION",
        "PRICE",
        "REFUND ON FAILURE",
        "MAX PROMPT BYTES",
        "DESCRIPTION",
    )
    return table(map(_offer_row, offers), headings)


@command("describe")
@peer_argument
def describe(invocation: Invocation, peer: str) -> None:
    """List what a peer sells.

    PEER is a name or a node id.
    """
    invocation.answer(invocation.daemon.call(DESCRIBE, DescribeRequest(peer)).items, _offer_lines)

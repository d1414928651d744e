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

MAX_DESCRIPTION_SHOWN = 60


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
    node = named_node(provider.node_id, provider.name)
    terms = provider.revision, price(*provider.prices) if provider.prices else "free"
    about = " ".join((provider.description or "").split())
    return (
        *(node, provider.peer_name, provider.service_id or "?"),
        *(("?", "?") if provider.revision is None else terms),
        "yes" if provider.dialable else "no",
        _record(provider.record),
        about if len(about) <= MAX_DESCRIPTION_SHOWN else f"{about[:MAX_DESCRIPTION_SHOWN]}...",
    )


def _provider_lines(providers: list[ProviderView], words: tuple[str, ...]) -> list[str]:
    if not providers:
        return [f"No node on the mesh offers {'this' if words else 'any'} service."]
    headings = ("NODE ID", "PEER", "SERVICE", "REVISION", "PRICE", "DIALABLE", "RECORD")
    lines = table(map(_provider_row, providers), (*headings, "DESCRIPTION"))
    if any(provider.revision is None for provider in providers):
        lines += [
            "",
            "? This node sells something, but could not be asked for its services.",
            "  A Net node does not announce its key. To reach one, add it to [[peers]].",
        ]
    return lines


@command("find")
@click.argument("words", type=text, nargs=-1)
def find(invocation: Invocation, words: tuple[str, ...]) -> None:
    """List the services on the mesh and their sellers, cheapest first.

    A service is listed if its id or description has all of the WORDS. A word that is a service's id
    lists only that service.
    """
    found = invocation.daemon.call(FIND, FindRequest(words=" ".join(words))).items
    invocation.answer(found, lambda providers: _provider_lines(providers, words))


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

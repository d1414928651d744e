"""`find`: who on the mesh sells a service."""

import click

from tallynode.node.cli.format import Record, price
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.node.cli.terminal import table


def _row(it: Record) -> tuple[object, ...]:
    link = "yes" if it["dialable"] else "no"
    if it["revision"] is None:
        return it["node_id"], it["peer_name"], "?", "?", link
    prices = " or ".join(map(price, it["prices"])) or "free"
    return it["node_id"], it["peer_name"], it["revision"], prices, link


def _providers(found: list[Record]) -> list[str]:
    if not found:
        return ["No node on the mesh offers this service."]
    lines = table(map(_row, found), ("NODE ID", "PEER", "REVISION", "PRICE", "DIALABLE"))
    if any(it["revision"] is None for it in found):
        lines += [
            "",
            "? This node sells something, and could not be asked what.",
            "  A Net node announces no key: to reach one, add it to [[peers]].",
        ]
    return lines


@command("find")
@click.argument("service", type=text)
def find(invocation: Invocation, service: str) -> None:
    """List who on the mesh sells a service, cheapest first."""
    invocation.answer(invocation.daemon.get("/v1/find", service=service)["items"], _providers)


COMMANDS = [find]

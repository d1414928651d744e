"""Profiles, their money, and signing in to the console."""

import click

from tallynode.node.cli import terminal
from tallynode.node.cli.buy import amount
from tallynode.node.cli.format import Record
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.node.cli.market import format
from tallynode.node.cli.market.client import Door, market_command
from tallynode.node.cli.orders import order_failure
from tallynode.node.cli.terminal import table

_amount = click.argument("units", metavar="AMOUNT", type=amount)


@market_command("add", profile=None, writes=True)
@click.argument("name", type=text)
@click.option("--owner", type=text, metavar="OWNER", help="A node id or a local name.")
def add_profile(door: Door, name: str, owner: str | None) -> None:
    """Make a profile. With --at, it belongs to this node."""
    door.answer(door.write("add_profile", name=name, owner=owner), format.profile)


def _profiles(items: list[Record]) -> list[str]:
    rows = ((it["name"], it["owner"], it["available"], it["held"]) for it in items)
    return table(rows, ("PROFILE", "OWNER", "AVAILABLE", "HELD")) if items else ["No profiles."]


@market_command("list", profile=None)
def list_profiles(door: Door) -> None:
    """List the profiles that you can act as."""
    door.answer(door.items("profiles"), _profiles)


@market_command("deposit", profile=None, writes=True)
@click.argument("name", type=text)
@_amount
def deposit(door: Door, name: str, units: str) -> None:
    """Credit a profile, as the operator."""
    door.answer(door.write("deposit", name=name, amount=units), format.profile)


@market_command("balance")
def balance(door: Door) -> None:
    """Show what a profile has available, and on hold."""
    door.answer(door.read("balance"), format.profile)


@market_command("withdraw", writes=True)
@_amount
@click.option("--to", type=text, metavar="ADDRESS", help="Where a real token is to be sent.")
def withdraw(door: Door, units: str, to: str | None) -> None:
    """Take a payout from a profile's available balance."""
    door.answer(door.write("withdraw", amount=units, to=to), format.profile)


def _statement(items: list[Record]) -> list[str]:
    columns = ("kind", "available", "held", "counterparty", "reference")
    rows = ((format.when(it["at"]), *(it[name] for name in columns)) for it in items)
    return table(rows, ("TIME", *map(str.upper, columns))) if items else ["No bookings."]


@market_command("statement")
def statement(door: Door) -> None:
    """List a profile's bookings, newest first."""
    door.answer(door.items("statement"), _statement)


def _payouts(items: list[Record]) -> list[str]:
    columns: tuple[str, ...] = ("profile", "owner", "amount", "id")
    if any(it["to"] for it in items):
        columns += ("to", "transaction")
    rows = ((format.when(it["at"]), *(it[name] for name in columns)) for it in items)
    return table(rows, ("TIME", *map(str.upper, columns))) if items else ["No payouts."]


@market_command("payouts", profile=None)
def payouts(door: Door) -> None:
    """List the withdrawals, and where a real token was sent."""
    door.answer(door.items("payouts"), _payouts)


@market_command("reopen", profile=None, writes=True)
def reopen(door: Door) -> None:
    """Let members withdraw a real token again, after a restore."""
    door.answer(door.write("reopen"), lambda _: ["Members may withdraw."])


@market_command("fund", writes=True)
@_amount
def fund(door: Door, units: str) -> None:
    """Pay into a profile's balance on a peer's market."""
    if door.at is None:
        raise click.UsageError("Give --at PEER. On your own market, use `market deposit`.")
    if door.key_is_new:
        terminal.print_note(f"key: {door.key}")
    order = door.write("fund", amount=units)
    door.answer(order, _funded if order["state"] == "completed" else None)
    if order["state"] != "completed":
        raise order_failure(door.invocation, order)


def _funded(order: Record) -> list[str]:
    return [f"Paid {order['price']} on {order['network']} into the balance."]


@command("login")
@click.option("--owner", type=text, metavar="OWNER", help="Sign in as this owner, not as operator.")
def login(invocation: Invocation, owner: str | None) -> None:
    """Print a link that signs in to the web console, once."""
    invocation.answer(
        invocation.daemon.post("/v1/market/login", owner=owner), lambda link: [link["url"]]
    )


COMMANDS = [
    click.Group("profile", [add_profile, list_profiles], help="Make and list profiles."),
    *(deposit, balance, withdraw, statement, payouts, reopen, fund, login),
]

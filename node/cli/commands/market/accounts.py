"""The market commands for profiles and their money."""

from functools import partial

import click
from msgspec.structs import replace

from tallynode.node.cli.commands.console import login
from tallynode.node.cli.commands.market import directory, format
from tallynode.node.cli.commands.market.client import MarketClient, market_command
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import amount, complete_peer, text
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.orders import order_failure
from tallynode.node.cli.support.terminal import table
from tallynode.wire.admin import market as operations
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_views import Line, PayoutView, ProfileView
from tallynode.wire.admin.orders import BuyReply

_amount_argument = click.argument("written", metavar="AMOUNT", type=amount)


@market_command("add", profile=None, writes=True)
@click.argument("name", type=text)
@click.option("--owner", type=text, metavar="OWNER", help="A node id or a local name.")
def add_profile(market: MarketClient, name: str, owner: str | None) -> None:
    """Make a profile. With --at, this node owns the profile."""
    params = requests.AddProfile(name=name, owner=owner)
    market.answer(
        market.write(operations.ADD_PROFILE, params), partial(format.profile_lines, market)
    )


def _profile_table(market: MarketClient, profiles: list[ProfileView]) -> list[str]:
    rows = [
        (profile.name, profile.owner, market.money(profile.available), market.money(profile.held))
        for profile in profiles
    ]
    return table(rows, ("PROFILE", "OWNER", "AVAILABLE", "HELD")) if rows else ["No profiles."]


@market_command("list", profile=None)
def list_profiles(market: MarketClient) -> None:
    """List the profiles that you can act as."""
    pages = market.pages(operations.PROFILES, requests.ListProfiles())
    market.answer(
        [profile for page in pages for profile in page.items], partial(_profile_table, market)
    )


@market_command("deposit", profile=None, writes=True, for_operator=True)
@click.argument("name", type=text)
@_amount_argument
def deposit(market: MarketClient, name: str, written: str) -> None:
    """Credit a profile, as the operator."""
    params = requests.Deposit(name=name, amount=market.atomic(written))
    market.answer(market.write(operations.DEPOSIT, params), partial(format.profile_lines, market))


@market_command("balance")
def balance(market: MarketClient) -> None:
    """Show a profile's available and held balances."""
    params = requests.AsProfile(actor=market.profile)
    market.answer(market.read(operations.BALANCE, params), partial(format.profile_lines, market))


@market_command("withdraw", writes=True)
@_amount_argument
@click.option("--to", type=text, metavar="ADDRESS", help="The address to send a real token to.")
def withdraw(market: MarketClient, written: str, to: str | None) -> None:
    """Take a payout from a profile's available balance."""
    params = requests.Withdraw(actor=market.profile, amount=market.atomic(written), to=to)
    market.answer(market.write(operations.WITHDRAW, params), partial(format.profile_lines, market))


def _statement_table(market: MarketClient, entries: list[Line]) -> list[str]:
    rows = [
        (
            format.safe_timestamp(entry.at),
            entry.kind,
            market.money(entry.available),
            market.money(entry.held),
            entry.available_after and market.money(entry.available_after),
            entry.counterparty,
            entry.reference,
            entry.title and format.summary(entry.title),
        )
        for entry in entries
    ]
    headings = ("TIME", "KIND", "AVAILABLE", "HELD", "BALANCE", "COUNTERPARTY", "REFERENCE", "TASK")
    return table(rows, headings) if rows else ["No ledger entries."]


@market_command("statement")
def statement(market: MarketClient) -> None:
    """List a profile's ledger entries, newest first."""
    pages = market.pages(operations.STATEMENT, requests.Statement(actor=market.profile))
    market.answer(
        [entry for page in pages for entry in page.items], partial(_statement_table, market)
    )


def _payout_table(market: MarketClient, payouts: list[PayoutView]) -> list[str]:
    columns: tuple[str, ...] = ("profile", "owner", "amount", "id")
    if any(payout.to for payout in payouts):
        columns += ("to", "state", "transaction")
    rows = [
        (format.safe_timestamp(payout.at), *(getattr(shown, name) for name in columns))
        for payout in payouts
        for shown in [replace(payout, amount=market.money(payout.amount))]
    ]
    return table(rows, ("TIME", *map(str.upper, columns))) if rows else ["No payouts."]


@market_command("payouts", profile=None, for_operator=True)
def list_payouts(market: MarketClient) -> None:
    """List the withdrawals, and where a real token was sent."""
    pages = market.pages(operations.PAYOUTS, requests.ListPayouts())
    market.answer(
        [payout for page in pages for payout in page.items], partial(_payout_table, market)
    )


_payout_argument = click.argument("payout", metavar="ID", type=text)


@market_command("cancel", profile=None, writes=True, for_operator=True)
@_payout_argument
def cancel_payout(market: MarketClient, payout: str) -> None:
    """Return a payout that is still owed to its balance."""
    reply = market.write(operations.CANCEL_PAYOUT, requests.CancelPayout(payout=payout))
    lines = [
        "The payout will not be signed again. The amount returns to the balance once the chain",
        "shows that the last signature has expired unused, which usually takes two minutes.",
    ]
    market.answer(reply, lambda _: lines)


@market_command("sent", profile=None, writes=True, for_operator=True)
@_payout_argument
@click.argument("transaction", type=text)
def record_payout(market: MarketClient, payout: str, transaction: str) -> None:
    """Record that a payout was sent. This moves no money."""
    params = requests.RecordPayout(payout=payout, transaction=transaction)
    reply = market.write(operations.RECORD_PAYOUT, params)
    market.answer(reply, lambda _: ["The payout is recorded as sent."])


@market_command("reopen", profile=None, writes=True, for_operator=True)
def reopen(market: MarketClient) -> None:
    """Let members withdraw a real token again, after a restore."""
    info = market.write(operations.REOPEN, requests.Request())
    market.answer(info, lambda _: ["Members may withdraw."])


def _funded_lines(order: BuyReply) -> list[str]:
    return [f"Paid {order.price} on {order.network} into the balance."]


@market_command("fund", writes=True)
@_amount_argument
def fund(market: MarketClient, written: str) -> None:
    """Pay into a profile's balance on a peer's market."""
    if market.at is None:
        raise click.UsageError("Give --at PEER. On your own market, use `market deposit`.")
    if market.key_is_new:
        terminal.print_note(f"key: {market.key}")
    request = operations.FundRequest(
        actor=market.profile, amount=market.atomic(written), at=market.at, key=market.key
    )
    order = market.send_write(operations.FUND, request)
    market.answer(order, _funded_lines if order.state == "completed" else None)
    if order.state != "completed":
        raise order_failure(market.invocation, order)


def _in_use_lines(in_use: operations.MarketInUse) -> list[str]:
    market = "this node's own market" if in_use.at is None else f"the market of {in_use.at}"
    profile = "with no default profile" if in_use.actor is None else f"as {in_use.actor}"
    return [f"Market commands use {market}, {profile}."]


@command("use")
@click.argument("at", metavar="[PEER]", type=text, required=False, shell_complete=complete_peer)
@click.option("--as", "actor", type=text, metavar="NAME", help="A profile that exists there.")
@click.option("--clear", is_flag=True, help="Forget the market and the profile.")
def use(invocation: Invocation, at: str | None, actor: str | None, clear: bool) -> None:
    """Remember a market and a profile, as the defaults of --at and --as.

    The web console then shows that market too. With no argument, this prints what is remembered.
    """
    is_given = at is not None or actor is not None
    if clear and is_given:
        raise click.UsageError("--clear takes no PEER and no --as.")
    if clear or is_given:
        market = MarketClient(invocation, actor, at, None)
        in_use = market.call(operations.USE, operations.UseRequest(at=at, actor=actor))
    else:
        in_use = invocation.daemon.call(operations.IN_USE)
    invocation.answer(in_use, _in_use_lines)


COMMANDS = [
    click.Group(
        "profile",
        [add_profile, list_profiles, directory.set_profile, directory.show_profile],
        help="Make, list and describe profiles.",
    ),
    click.Group("payout", [cancel_payout, record_payout], help="End a payout that is owed."),
    *(deposit, balance, withdraw, statement, list_payouts, reopen, fund, use, login),
]

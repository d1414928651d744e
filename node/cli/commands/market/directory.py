"""The market commands that find providers, describe a profile and rate a task."""

from functools import partial

import click

from tallynode.node.cli.commands.market import format
from tallynode.node.cli.commands.market.client import MarketClient, market_command
from tallynode.node.cli.support.arguments import read_prompt, text
from tallynode.node.cli.support.format import section
from tallynode.node.cli.support.terminal import fields, table
from tallynode.wire.admin import market as operations
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_views import DirectoryView


def _rating(entry: DirectoryView) -> str | None:
    return None if entry.rating is None else f"{entry.rating:.1f} from {entry.ratings}"


def _agent(market: MarketClient, entry: DirectoryView) -> str | None:
    return entry.service and f"{entry.service} for {market.money(entry.price or '0')}"


def _directory_table(market: MarketClient, entries: list[DirectoryView]) -> list[str]:
    rows = [
        (
            *(entry.name, entry.completed, entry.disputes, _rating(entry)),
            *(_agent(market, entry), format.summary(entry.about)),
        )
        for entry in entries
    ]
    headings = ("PROFILE", "COMPLETED", "DISPUTES", "RATING", "AGENT", "ABOUT")
    return table(rows, headings) if rows else ["No providers found."]


def _entry_lines(market: MarketClient, entry: DirectoryView) -> list[str]:
    head = fields(
        ("profile", entry.name),
        ("completed", entry.completed),
        ("disputes", entry.disputes),
        ("rating", _rating(entry)),
        ("agent", _agent(market, entry)),
    )
    return head + section(format.quoted(entry.about))


@market_command("providers", profile="optional")
@click.argument("query", metavar="[WORDS]...", type=text, nargs=-1)
def providers(market: MarketClient, query: tuple[str, ...]) -> None:
    """List the profiles that have all of WORDS, by the amount of work that they have completed."""
    pages = market.pages(operations.PROVIDERS, requests.ListProviders(query=" ".join(query)))
    entries = [entry for page in pages for entry in page.items]
    market.answer(entries, partial(_directory_table, market))


@market_command("show", profile=None)
@click.argument("name", type=text)
def show_profile(market: MarketClient, name: str) -> None:
    """Show a profile's description and record."""
    entry = market.read(operations.PROVIDER, requests.ShowProvider(name=name))
    market.answer(entry, partial(_entry_lines, market))


@market_command("set", profile=None, writes=True)
@click.argument("name", type=text)
@click.option("--about", type=text, metavar="TEXT", help="The description in the directory.")
@click.option("--no-agent", is_flag=True, help="Stop showing the service of a former agent.")
def set_profile(market: MarketClient, name: str, about: str | None, no_agent: bool) -> None:
    """Change what the directory says about a profile."""
    if about is None and not no_agent:
        raise click.UsageError("Give --about TEXT.")
    params = requests.SetProfile(
        name=name, about=about and read_prompt(about), service="" if no_agent else None
    )
    market.answer(market.write(operations.SET_PROFILE, params), partial(_entry_lines, market))


@market_command("rate", writes=True)
@click.argument("task", type=text)
@click.argument("rating", metavar="1-5", type=click.IntRange(1, 5))
@click.argument("body", metavar="[TEXT]", type=text, default="")
def rate(market: MarketClient, task: str, rating: int, body: str) -> None:
    """Rate the provider of a settled task, once. Only the provider sees TEXT."""
    params = requests.Rate(actor=market.profile, task=task, rating=rating, text=read_prompt(body))
    market.answer(market.write(operations.RATE, params), partial(format.task_lines, market))


COMMANDS = [providers, rate]

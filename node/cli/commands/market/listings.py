"""The market commands that post, find and apply to listings."""

from functools import partial

import click

from tallynode.node.cli.commands.market import format
from tallynode.node.cli.commands.market.client import MarketClient, deadline_option, market_command
from tallynode.node.cli.support.arguments import amount, read_prompt, text
from tallynode.node.cli.support.terminal import table
from tallynode.wire.admin import market as operations
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_views import ListingView

_listing_argument = click.argument("listing", type=text)
_text_argument = click.argument("body", metavar="TEXT", type=text)


@market_command("post", writes=True)
@_text_argument
@click.option(
    "--price", type=amount, metavar="N", required=True, help="The price, or 0 for unpaid work."
)
@deadline_option
def post(market: MarketClient, body: str, price: str, work_secs: int | None) -> None:
    """Post a listing that any profile can apply to."""
    params = requests.Post(
        actor=market.profile,
        text=read_prompt(body),
        price=market.atomic(price),
        work_secs=work_secs,
    )
    market.answer(market.write(operations.POST, params), partial(format.listing_lines, market))


def _listing_table(market: MarketClient, listings: list[ListingView]) -> list[str]:
    rows = [
        (
            listing.id,
            listing.client,
            market.money(listing.price),
            listing.state,
            format.summary(listing.text),
        )
        for listing in listings
    ]
    headings = ("LISTING", "CLIENT", "PRICE", "STATE", "TEXT")
    return table(rows, headings) if rows else ["No listings found."]


@market_command("search", profile="optional")
@click.argument("query", metavar="[WORDS]...", type=text, nargs=-1)
@click.option("--mine", is_flag=True, help="List the profile's own listings, in every state.")
def search(market: MarketClient, query: tuple[str, ...], mine: bool) -> None:
    """List the open listings that have all of WORDS, newest first."""
    params = requests.Search(
        actor=market.profile if mine else market.actor, query=" ".join(query), mine=mine
    )
    pages = market.pages(operations.SEARCH, params)
    market.answer(
        [listing for page in pages for listing in page.items], partial(_listing_table, market)
    )


@market_command("listing", profile="optional")
@_listing_argument
def show(market: MarketClient, listing: str) -> None:
    """Show one listing."""
    params = requests.ShowListing(actor=market.actor, listing=listing)
    market.answer(market.read(operations.LISTING, params), partial(format.listing_lines, market))


@market_command("apply", writes=True)
@_listing_argument
@_text_argument
@click.option("--price", type=amount, metavar="N", help="Ask for another price than the listing's.")
@deadline_option
def apply(
    market: MarketClient, listing: str, body: str, price: str | None, work_secs: int | None
) -> None:
    """Apply to a listing."""
    params = requests.Apply(
        actor=market.profile,
        listing=listing,
        text=read_prompt(body),
        price=price and market.atomic(price),
        work_secs=work_secs,
    )
    market.answer(market.write(operations.APPLY, params), partial(format.task_lines, market))


@market_command("unlist", writes=True)
@_listing_argument
def unlist(market: MarketClient, listing: str) -> None:
    """Withdraw a listing, and reject its applications."""
    params = requests.Unlist(actor=market.profile, listing=listing)
    market.answer(market.write(operations.UNLIST, params), partial(format.listing_lines, market))


COMMANDS = [post, search, show, apply, unlist]

"""Posting, finding and applying to listings."""

from functools import partial

import click

from tallynode.node.cli.buy import amount
from tallynode.node.cli.format import Record
from tallynode.node.cli.invocation import read_prompt, text
from tallynode.node.cli.market import format
from tallynode.node.cli.market.client import Door, market_command
from tallynode.node.cli.terminal import table

_listing = click.argument("listing", type=text)
_text = click.argument("body", metavar="TEXT", type=text)


@market_command("post", writes=True)
@_text
@click.option("--price", type=amount, metavar="N", required=True, help="0 for unpaid work.")
def post(door: Door, body: str, price: str) -> None:
    """Post a listing that any profile can apply to."""
    listing = door.write("post", text=read_prompt(body), price=price)
    door.answer(listing, partial(format.listing, door))


def _listings(items: list[Record]) -> list[str]:
    rows = (
        (it["id"], it["client"], it["price"], it["state"], format.summary(it["text"]))
        for it in items
    )
    headings = ("LISTING", "CLIENT", "PRICE", "STATE", "TEXT")
    return table(rows, headings) if items else ["No listings found."]


@market_command("search", profile="optional")
@click.argument("query", metavar="[WORDS]...", type=text, nargs=-1)
@click.option("--mine", is_flag=True, help="The profile's own listings, in every state.")
def search(door: Door, query: tuple[str, ...], mine: bool) -> None:
    """List the open listings that have all of WORDS, newest first."""
    door.answer(door.items("search", query=" ".join(query), mine=mine), _listings)


@market_command("listing", profile="optional")
@_listing
def show(door: Door, listing: str) -> None:
    """Show one listing."""
    door.answer(door.read("listing", listing=listing), partial(format.listing, door))


@market_command("apply", writes=True)
@_listing
@_text
@click.option("--price", type=amount, metavar="N", help="Ask for another price than the listing's.")
def apply(door: Door, listing: str, body: str, price: str | None) -> None:
    """Apply to a listing."""
    task = door.write("apply", listing=listing, text=read_prompt(body), price=price)
    door.answer(task, partial(format.task, door))


@market_command("unlist", writes=True)
@_listing
def unlist(door: Door, listing: str) -> None:
    """Withdraw a listing, and reject its applications."""
    door.answer(door.write("unlist", listing=listing), partial(format.listing, door))


COMMANDS = [post, search, show, apply, unlist]

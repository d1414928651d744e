"""`market …`: reviewed work, on this node's market or a peer's. These commands hold no rule."""

import click

from tallynode.node.cli.market import accounts, listings, tasks

COMMANDS = [
    click.Group(
        "market",
        [*accounts.COMMANDS, *listings.COMMANDS, *tasks.COMMANDS],
        help="Hire, post listings and review work.\n\n"
        "--as NAME acts as a profile; without it you are the operator. --at PEER uses that "
        "peer's market. A TEXT of - is read from standard input.",
    )
]

"""The `market` commands, for this node's market or a peer's. The daemon enforces every rule."""

import click

from tallynode.node.cli.commands.market import accounts, directory, inbox, listings, tasks

market = click.Group(
    "market",
    [*accounts.COMMANDS, *directory.COMMANDS, *listings.COMMANDS, *inbox.COMMANDS, *tasks.COMMANDS],
    help="Hire, post listings and review work.\n\n"
    "With --as NAME you act as that profile, and without it you act as the operator. With --at "
    "PEER you use that peer's market. `use` remembers both. "
    "A TEXT of - is read from standard input.",
)

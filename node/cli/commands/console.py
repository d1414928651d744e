"""The `console` commands, which sign in to the web console."""

import click

from tallynode.node.cli.support.arguments import text
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.wire.admin.console import LOGIN, LoginRequest


@command("login")
@click.option("--owner", type=text, metavar="OWNER", help="Sign in as this owner, not as operator.")
def login(invocation: Invocation, owner: str | None) -> None:
    """Print a one-time link that signs in to the web console."""
    link = invocation.daemon.call(LOGIN, LoginRequest(owner))
    invocation.answer(link, lambda _: [link.url])


console_group = click.Group("console", [login], help="Sign in to the web console.")

"""The kinds of argument that several commands take, and their completion in a shell."""

import re
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support.invocation import Invocation

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# This is the most that the admin socket takes in one request. A service's own limit is far lower.
MAX_REQUEST_BYTES = 1 << 20


def text(value: str) -> str:
    """The type of an argument that is sent to the daemon, which must be valid Unicode."""
    try:
        value.encode()
    except UnicodeError:
        raise click.BadParameter("the value is not UTF-8") from None
    return value


def amount(value: str) -> str:
    """The type of an amount: atomic units such as 2500, or whole tokens such as "0.25 USDC"."""
    from tallynode.wire.payments.units import SYMBOL

    if written := re.fullmatch(rf"([0-9]{{1,39}}(?:\.[0-9]{{1,38}})?)\s+({SYMBOL.pattern})", value):
        return f"{written[1]} {written[2]}"
    if not re.fullmatch("[0-9]{1,39}", value) or int(value) >= 2**128:
        raise click.BadParameter('write atomic units, such as 2500, or tokens, such as "0.25 USDC"')
    return str(int(value))


def peer_name(value: str) -> str:
    """The type of the name that an invitation gives to a node."""
    from tallynode.config.invitation import plain_name

    return plain_name(value)


def read_prompt(argument: str, limit: int = MAX_REQUEST_BYTES) -> str:
    """Return the argument, or the text on standard input if the argument is `-`."""
    if argument != "-":
        return argument
    try:
        with open(0, "rb", closefd=False) as stdin:
            data = stdin.read(limit + 1)
    except OSError as error:
        raise Failure("bad_prompt", f"standard input cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise Failure("bad_prompt", f"standard input holds more than {limit} bytes")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise Failure("bad_prompt", f"standard input is not UTF-8 at byte {error.start}") from None


def complete_file(_: click.Context, __: click.Parameter, prefix: str) -> "list[CompletionItem]":
    from click.shell_completion import CompletionItem

    return [CompletionItem(prefix, type="file")]


def complete_peer(context: click.Context, _: click.Parameter, prefix: str) -> list[str]:
    from tallynode.wire.admin.status import STATUS

    invocation = Invocation(as_json=False)
    invocation.config_option = context.find_root().params["config"] or invocation.config_option
    try:
        names = [peer.name or "" for peer in invocation.daemon.call(STATUS).peers]
    except Failure:
        return []
    # bash puts a completion on the command line without quotes, so only plain names are offered.
    return [name for name in names if name.startswith(prefix) and re.fullmatch(r"[\w.-]+", name)]


peer_argument = click.argument("peer", type=text, shell_complete=complete_peer)
task_id_argument = click.argument("task_id", type=text)
at_option = click.option(
    "--at", type=text, metavar="PEER", shell_complete=complete_peer, help="Use a peer's market."
)
max_price_option = click.option(
    "--max-price",
    type=amount,
    metavar="N",
    help='Pay at most N for a task: 2500, or "0.25 USDC". The [[spend]] limits also apply.',
)

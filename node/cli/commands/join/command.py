"""The `join` command, which accepts an invitation and says what to do next."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import peer_name
from tallynode.node.cli.support.invocation import Invocation, command, local_failures
from tallynode.wire.admin.maintenance import RELOAD

if TYPE_CHECKING:
    from tallynode.node.cli.commands.join.apply import JoinResult


_EXAMPLE_PAYMENTS = ("[payments]", 'settlement = "mock"', "")
_EXAMPLE_SPEND = (
    "[[spend]]",
    'network = "mock:net"',
    'asset = "musd"',
    'max_per_task = "5000"',
    'max_per_day = "1000000"',
)


def _read_invitation(max_characters: int) -> str:
    if os.isatty(0):
        from getpass import getpass

        return getpass("Paste the invitation (it is not shown), then press Enter: ")
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
        return stdin.read(max_characters + 1)


def _reload(invocation: Invocation) -> bool:
    """Reload the daemon, and return False if no daemon is running."""
    from tallynode.client.connection import NoDaemon

    try:
        invocation.daemon.call(RELOAD)
    except NoDaemon:
        return False
    except Failure as failure:
        failure.detail += f"\nThe peer is in {invocation.config_path}, but is not loaded."
        raise
    return True


def _report_lines(invocation: Invocation, joined: "JoinResult", is_running: bool) -> Iterator[str]:
    from tallynode.config.hosting import Hosting
    from tallynode.node.cli.support.reachability import cannot_dial

    config = joined.config
    hosting = Hosting.of(config.directory)
    start = f"sudo systemctl start {hosting.unit}" if hosting else invocation.command_line("run")
    address = next(peer.address for peer in config.peers if peer.name == joined.name)
    when = "now" if joined.changed else "already"
    yield f"{joined.name} at {address} is {when} a peer in {config.path}."
    if joined.old_mesh_key:
        yield f"This node has the peer's mesh key. Its old key is in {joined.old_mesh_key.name}."
    if joined.is_member:
        yield "This node is a member of the mesh, so it gets every later mesh key by itself."
    elif joined.is_member is not None:
        yield "This node gets no later mesh key until the mesh's owner runs `member confirm`."
    if joined.new_listen:
        yield f"To reach the peer, this node now listens on {joined.new_listen} (any free port)."
    if address and (why := cannot_dial(config.listen, address)):
        yield f"But {why}"
    if is_running:
        yield "The daemon has reloaded."
    if not config.spend:
        yield from ("", "To pay for tasks, add limits such as these to that file:", "")
        lines = _EXAMPLE_SPEND if config.settlement else _EXAMPLE_PAYMENTS + _EXAMPLE_SPEND
        yield from (f"  {line}".rstrip() for line in lines)
    yield ""
    yield from terminal.fields(
        (
            "Apply the limits",
            invocation.command_line("reload") if is_running and not config.spend else None,
        ),
        ("Start the node", None if is_running else start),
        ("See what the peer sells", invocation.command_line("describe", joined.name)),
    )


@command("join")
@click.argument("word", metavar="INVITATION")
@click.option(
    "--name",
    type=peer_name,
    metavar="NAME",
    help="The peer's name. Default: the name in the invitation.",
)
@click.option(
    "--replace-key",
    is_flag=True,
    help="Take the inviter's mesh key, even if this node is in use and does not know the inviter.",
)
def join(invocation: Invocation, word: str, name: str | None, replace_key: bool) -> None:
    """Add the node that made an invitation as a peer.

    An INVITATION of - is read from standard input, which keeps it out of the process list.
    A new node also takes the inviter's mesh key. So does any node that knows the inviter already,
    because the key has then been rotated.
    """
    from tallynode.config import invitation
    from tallynode.node.cli.commands.join.apply import apply_invitation

    try:
        invited = invitation.read(
            _read_invitation(invitation.MAX_CHARACTERS) if word == "-" else word
        )
    except ValueError as error:
        raise Failure("bad_invitation", f"{error}\nNothing was changed.") from None
    with local_failures():
        joined = apply_invitation(invocation.config_path, invited, name, replace_key=replace_key)
    reloaded = _reload(invocation)
    invocation.answer(
        {"name": joined.name, "node_id": str(invited.node_id), "address": str(invited.address)}
        | {"changed": joined.changed, "reloaded": reloaded, "member": joined.is_member}
        | {"old_mesh_key": joined.old_mesh_key and str(joined.old_mesh_key)},
        lambda _: _report_lines(invocation, joined, reloaded),
    )

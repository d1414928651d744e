"""`invite` and `join`: from one node to another in one word."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli import terminal
from tallynode.node.cli.invocation import Invocation, command, local_failures, text

if TYPE_CHECKING:
    from tallynode.config.model import Config, HostPort
    from tallynode.node.cli.join import Joined

_SETTLEMENT = ("[payments]", 'settlement = "mock"', "")
_SPEND = (
    "[[spend]]",
    'network = "mock:net"',
    'asset = "musd"',
    'max_per_task = "5000"',
    'max_per_day = "1000000"',
)


def peer_name(value: str) -> str:
    from tallynode.config.invitation import plain_name

    return plain_name(value)


def address(value: str) -> "HostPort":
    from tallynode.config.addresses import remote_address

    return remote_address(text(value))


def _own_address(config: "Config") -> "HostPort":
    try:
        return config.advertise or address(str(config.listen))
    except ValueError:
        detail = (
            f"this node listens on {config.listen}, which does not say where others reach it\n"
            f"Give --address HOST:{config.listen.port or 'PORT'}, "
            f"or set `advertise` under [node] in {config.path}."
        )
        raise Failure("no_address", detail) from None


@command("invite")
@click.option(
    "--address",
    "given",
    type=address,
    metavar="HOST:PORT",
    help="Where others reach this node. Default: `advertise`, else `listen`.",
)
@click.option(
    "--name", type=peer_name, metavar="NAME", help="What they call it. Default: its directory."
)
def invite(invocation: Invocation, given: "HostPort | None", name: str | None) -> None:
    """Print the secret word with which another node joins."""
    from tallynode.config import invitation
    from tallynode.config.load import load
    from tallynode.node.cli.doctor.links import is_loopback

    with local_failures():
        config = load(invocation.config_path)
    identity, reached_at = config.identity, given or _own_address(config)
    name = name or invitation.default_name(config.directory, identity.node_id)
    word = invitation.write(
        invitation.Invitation(config.psk, identity.node_id, identity.noise_public, reached_at, name)
    )
    invocation.answer({"invitation": word}, lambda _: [word])
    terminal.print_note(
        f"This invitation to {name} at {reached_at} is a secret: it holds the mesh key.",
        "Send it privately. The other node takes it with `tallynode join -`.",
    )
    if is_loopback(reached_at.host):
        terminal.print_note("It works only on this host. For others, set `listen` and `advertise`.")
    elif is_loopback(config.listen.host):
        terminal.print_note(
            f"Other hosts cannot reach this node while `listen` is {config.listen}."
        )


def _pasted(max_characters: int) -> str:
    if os.isatty(0):
        from getpass import getpass

        return getpass("Paste the invitation (it is not shown), then press Enter: ")
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
        return stdin.read(max_characters + 1)


def _reload(invocation: Invocation) -> bool:
    from tallynode.client.connection import NoDaemon

    try:
        invocation.daemon.post("/v1/reload")
    except NoDaemon:
        return False
    except Failure as failure:
        failure.detail += f"\nThe peer is in {invocation.config_path}, but the daemon lacks it."
        raise
    return True


def _report(invocation: Invocation, it: "Joined", is_running: bool) -> Iterator[str]:
    from tallynode.config.hosting import Hosting
    from tallynode.node.cli.doctor.links import cannot_dial

    config = it.config
    hosting = Hosting.of(config.directory)
    start = f"sudo systemctl start {hosting.unit}" if hosting else invocation.spell("run")
    at = next(peer.address for peer in config.peers if peer.name == it.name)
    yield f"{it.name} at {at} is {'now' if it.changed else 'already'} a peer in {config.path}."
    if it.old_mesh_key:
        yield f"This node has taken its mesh key. The old one is kept as {it.old_mesh_key.name}."
    if it.new_listen:
        yield f"To reach it, this node now listens on {it.new_listen} (any free port)."
    if at and (why := cannot_dial(config.listen, at)):
        yield f"But {why}"
    if is_running:
        yield "The daemon has reloaded."
    if not config.spend:
        yield from ("", "To pay for tasks, add limits such as these to that file:", "")
        lines = _SPEND if config.settlement else _SETTLEMENT + _SPEND
        yield from (f"  {line}".rstrip() for line in lines)
    yield ""
    yield from terminal.fields(
        ("Apply them", invocation.spell("reload") if is_running and not config.spend else None),
        ("Start the node", None if is_running else start),
        ("See what it sells", invocation.spell("describe", it.name)),
    )


@command("join")
@click.argument("word", metavar="INVITATION")
@click.option(
    "--name", type=peer_name, metavar="NAME", help="What to call the peer. Default: as it says."
)
def join(invocation: Invocation, word: str, name: str | None) -> None:
    """Add the node that made an invitation as a peer.

    An INVITATION of - is read from standard input, which keeps it out of the process list.
    A new node also takes the invitation's mesh key.
    """
    from tallynode.config import invitation
    from tallynode.node.cli import join as membership

    try:
        invited = invitation.read(_pasted(invitation.MAX_CHARACTERS) if word == "-" else word)
    except ValueError as error:
        raise Failure("bad_invitation", f"{error}\nNothing was changed.") from None
    with local_failures():
        joined = membership.join(invocation.config_path, invited, name)
    reloaded = _reload(invocation)
    invocation.answer(
        {"name": joined.name, "node_id": str(invited.node_id), "address": str(invited.address)}
        | {"changed": joined.changed, "reloaded": reloaded}
        | {"old_mesh_key": joined.old_mesh_key and str(joined.old_mesh_key)},
        lambda _: _report(invocation, joined, reloaded),
    )


COMMANDS = [invite, join]

"""The `invite` command, which prints an invitation for another node's `join`."""

from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import peer_name, text
from tallynode.node.cli.support.invocation import Invocation, command, local_failures

if TYPE_CHECKING:
    from tallynode.config.model import Config, HostPort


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
    "--name",
    type=peer_name,
    metavar="NAME",
    help="The name that the other node gives this one. Default: the name of this node's directory.",
)
def invite(invocation: Invocation, given: "HostPort | None", name: str | None) -> None:
    """Print a secret invitation with which another node can join."""
    from tallynode.config import invitation
    from tallynode.config.load import load
    from tallynode.node.cli.support.reachability import is_loopback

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
        "Send it privately. The other node accepts it with `tallynode join -`.",
    )
    if is_loopback(reached_at.host):
        terminal.print_note(
            "The invitation works only on this host. For other hosts, set `listen` and `advertise`."
        )
    elif is_loopback(config.listen.host):
        terminal.print_note(
            f"Other hosts cannot reach this node while `listen` is {config.listen}."
        )

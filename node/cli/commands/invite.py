"""The `invite` command, which prints an invitation for another node's `join`."""

import math
import os
import time
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import peer_name, text
from tallynode.node.cli.support.format import duration
from tallynode.node.cli.support.invocation import Invocation, command, local_failures

if TYPE_CHECKING:
    from tallynode.config.model import Config, HostPort
    from tallynode.wire.members.state import MemberState

DEFAULT_EXPIRY_SECS = 86400
MAX_EXPIRY_SECS = 90 * 86400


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


def _single_use_notes(config: "Config", state: "MemberState", expires: int) -> list[str]:
    notes = [
        f"It serves one `join` within {duration(expires)}, and this node must be running then."
    ]
    if state.roster_owned_by(config.identity) is None:
        notes.append(
            "This node does not own the mesh, so the new node gets no later key until the owner "
            "runs `member confirm`."
        )
    return notes


@command("invite")
@click.option(
    "--once",
    is_flag=True,
    help="Make an invitation that serves one `join`, expires, and does not hold the mesh key.",
)
@click.option(
    "--expires",
    type=click.IntRange(1, MAX_EXPIRY_SECS),
    metavar="SECONDS",
    help=f"How long a --once invitation is valid. Default: {DEFAULT_EXPIRY_SECS}.",
)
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
def invite(
    invocation: Invocation,
    once: bool,
    expires: int | None,
    given: "HostPort | None",
    name: str | None,
) -> None:
    """Print a secret invitation with which another node can join."""
    if expires is not None and not once:
        raise click.UsageError("Only an invitation that is made with --once can expire.")
    from tallynode.config import invitation
    from tallynode.config.load import load
    from tallynode.config.roster_file import read_state
    from tallynode.node.cli.support.reachability import is_loopback
    from tallynode.wire.members.joining import TICKET_ID_BYTES, Ticket

    with local_failures():
        config = load(invocation.config_path)
        state = read_state(config.directory, config.psk)
    identity, reached_at = config.identity, given or _own_address(config)
    name = name or invitation.default_name(config.directory, identity.node_id)
    secret: bytes | Ticket = state.key
    expires_at = None
    notes = ["It holds the mesh key and never expires. `invite --once` makes a safer invitation."]
    if once:
        expires = expires or DEFAULT_EXPIRY_SECS
        expires_at = math.ceil(time.time()) + expires
        secret = Ticket.issue(identity, state.key, os.urandom(TICKET_ID_BYTES), expires_at)
        notes = _single_use_notes(config, state, expires)
    word = invitation.write(
        invitation.Invitation(secret, identity.node_id, identity.noise_public, reached_at, name)
    )
    invocation.answer({"invitation": word, "expires_at": expires_at}, lambda _: [word])
    terminal.print_note(
        f"This invitation to {name} at {reached_at} is a secret.",
        *notes,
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

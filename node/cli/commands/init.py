"""The commands `init`, `check` and `id`, which work on a node's directory and need no daemon."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Exit, Failure
from tallynode.config import layout
from tallynode.config.template import DEFAULT_LISTEN
from tallynode.node.cli.support.arguments import complete_file, text
from tallynode.node.cli.support.format import count
from tallynode.node.cli.support.invocation import Invocation, command, local_failures
from tallynode.node.cli.support.terminal import fields

if TYPE_CHECKING:
    from tallynode.wire.identity import Identity


def _public_identity(identity: "Identity") -> dict[str, str]:
    return {
        "node_id": str(identity.node_id),
        "entity_id": identity.entity_id.hex(),
        "noise_public_key": identity.noise_public.hex(),
    }


def _read_key(file: str | None) -> bytes | None:
    from tallynode.config import keys, values

    if file != "-":
        return None if file is None else keys.read_key(Path(file))
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
        digits = stdin.read(keys.MAX_KEY_FILE_BYTES)
    try:
        return values.parse_key(digits)
    except ValueError as error:
        raise Failure("bad_config", f"standard input: {error}", Exit.BAD_CONFIG) from None


def _next_steps(directory: str, node_id: int) -> list[str]:
    start = f"tallynode --config {shlex.quote(directory)}"
    return [
        f"Made node {node_id} in {directory}.",
        "",
        *fields(
            ("To sell, add [[services]] to", os.path.join(directory, layout.CONFIG)),
            ("To invite a buyer", f"{start} invite --once"),
            ("To buy, take an invitation", f"{start} join -"),
            ("To start the node", f"{start} run"),
        ),
    ]


@command("init")
@click.argument("directory", metavar="DIR", shell_complete=complete_file)
@click.option(
    "--listen",
    type=text,
    metavar="HOST:PORT",
    default=DEFAULT_LISTEN,
    help=f"The node's UDP address. Default: {DEFAULT_LISTEN}.",
)
@click.option(
    "--identity-key",
    metavar="FILE",
    shell_complete=complete_file,
    help="Use the identity key in FILE, and do not make a new one.",
)
@click.option(
    "--mesh-key",
    metavar="FILE",
    shell_complete=complete_file,
    help="Join the mesh whose key is in FILE.",
)
def init(
    invocation: Invocation,
    directory: str,
    listen: str,
    identity_key: str | None,
    mesh_key: str | None,
) -> None:
    """Make a node's directory, keys, journal and config.

    No existing file is overwritten. A key FILE holds 64 hex digits, and - means standard input.
    """
    if identity_key == mesh_key == "-":
        raise click.UsageError("Only one key can come from standard input.")
    from tallynode.node.recovery import offline

    with local_failures():
        identity = offline.init(
            Path(directory), listen, _read_key(identity_key), _read_key(mesh_key)
        )
    invocation.answer(
        _public_identity(identity), lambda _: _next_steps(directory, identity.node_id)
    )


@command("check")
def check(invocation: Invocation) -> None:
    """Validate the config."""
    from tallynode.node.recovery import offline

    with local_failures():
        config = offline.check(invocation.config_path)
    services, peers = len(config.services), len(config.peers)
    invocation.answer(
        {"services": services, "peers": peers},
        lambda _: [
            f"{config.path} is valid: {count(services, 'service')}, {count(peers, 'peer')}."
        ],
    )


def _address_line(config_path: Path) -> str:
    from tallynode.config.errors import ConfigError
    from tallynode.config.load import load

    port = "PORT"
    with suppress(ConfigError):
        config = load(config_path)
        address = config.advertise or config.listen
        if address.port and address.host not in ("0.0.0.0", "::"):
            return f'address = "{address}"'
        port = str(address.port or port)
    return f'address = "HOST:{port}"  # fill in where this node is reached'


def _peer_block(identity: "Identity", config_path: Path) -> list[str]:
    """Describe the node in valid TOML, so that the output can be appended to a peer's config."""
    from tallynode.config.invitation import default_name

    public = _public_identity(identity)
    name = default_name(config_path.parent, identity.node_id)
    return [
        "",
        f"# Entity id {public['entity_id']}",
        f"# A node with the same {layout.MESH_KEY} can add this block to its config:",
        "[[peers]]",
        f'name = "{name}"',
        f'node_id = "{public["node_id"]}"',
        _address_line(config_path),
        f'noise_public_key = "{public["noise_public_key"]}"',
        "sealed = true",
    ]


@command("id")
def show_id(invocation: Invocation) -> None:
    """Print the node's identity, as a block for a peer's config."""
    from tallynode.config.keys import load_identity

    with local_failures():
        identity = load_identity(invocation.directory)
    invocation.answer(
        _public_identity(identity), lambda _: _peer_block(identity, invocation.config_path)
    )

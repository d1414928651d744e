"""Commands that work on a node's directory: init, check, id, run."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Exit, Failure
from tallynode.config import layout
from tallynode.node.cli import completion
from tallynode.node.cli.format import Record, count
from tallynode.node.cli.invocation import Invocation, command, local_failures, text
from tallynode.node.cli.terminal import fields

if TYPE_CHECKING:
    from tallynode.wire.identity import Identity

DEFAULT_LISTEN = "127.0.0.1:7450"


def _public(identity: "Identity") -> Record:
    return {
        "node_id": str(identity.node_id),
        "entity_id": identity.entity_id.hex(),
        "noise_public_key": identity.noise_public.hex(),
    }


def _key(file: str | None) -> bytes | None:
    from tallynode.config import keys, values

    if file != "-":
        return None if file is None else keys.read_key(Path(file))
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
        digits = stdin.read(keys.MAX_KEY_FILE_BYTES)
    try:
        return values.parse_key(digits)
    except ValueError as error:
        raise Failure("bad_config", f"standard input: {error}", Exit.BAD_CONFIG) from None


def _next_steps(directory: str, node_id: str) -> list[str]:
    start = f"tallynode --config {shlex.quote(directory)}"
    return [
        f"Made node {node_id} in {directory}.",
        "",
        *fields(
            ("To sell, add [[services]] to", os.path.join(directory, layout.CONFIG)),
            ("To invite a buyer", f"{start} invite"),
            ("To buy, take an invitation", f"{start} join -"),
            ("To start the node", f"{start} run"),
        ),
    ]


@command("init")
@click.argument("directory", metavar="DIR", shell_complete=completion.files)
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
    shell_complete=completion.files,
    help="Use this identity seed, not a new one.",
)
@click.option(
    "--mesh-key",
    metavar="FILE",
    shell_complete=completion.files,
    help="Join the mesh that has this key.",
)
def init(
    invocation: Invocation,
    directory: str,
    listen: str,
    identity_key: str | None,
    mesh_key: str | None,
) -> None:
    """Make a node's directory, keys, journal and config.

    It overwrites nothing. A key FILE holds 64 hex digits; - is standard input.
    """
    if identity_key == mesh_key == "-":
        raise click.UsageError("Only one key can come from standard input.")
    from tallynode.node.recovery import offline

    with local_failures():
        identity = offline.init(Path(directory), listen, _key(identity_key), _key(mesh_key))
    invocation.answer(_public(identity), lambda i: _next_steps(directory, i["node_id"]))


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


def _introduction(public: Record, config_path: Path) -> list[str]:
    """All of it is TOML, so that it can be appended to a peer's config as it is."""
    from tallynode.config.invitation import default_name

    name = default_name(config_path.parent, int(public["node_id"]))
    return [
        "",
        f"# Entity id {public['entity_id']}",
        f"# A node with the same {layout.MESH_KEY} dials this one with this in its config:",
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
    invocation.answer(_public(identity), lambda i: _introduction(i, invocation.config_path))


@command("run")
def run(invocation: Invocation) -> None:
    """Run the daemon in the foreground."""
    import logging

    from tallynode.node import process
    from tallynode.node.admin.http.listener import AdminSocketError

    try:
        with local_failures():
            process.run(invocation.config_path)
    except AdminSocketError as error:
        raise Failure("admin_socket", str(error)) from None
    except Failure:
        raise
    except Exception:  # The boundary: a daemon's log is the one place for a traceback.
        logging.getLogger(__name__).exception("the daemon stopped on a fault")
        raise
    invocation.answer({})


COMMANDS = [init, check, show_id, run]

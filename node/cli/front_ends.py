"""The commands that let other tools buy: an A2A agent, and an MCP server."""

import re
from pathlib import Path

import click

from tallynode.client.failure import Failure
from tallynode.config import layout
from tallynode.node.cli import completion
from tallynode.node.cli.buy import amount
from tallynode.node.cli.invocation import Invocation, local_failures, text

GATEWAY_ADDRESS = "127.0.0.1:7460"

_max_price = click.option(
    "--max-price",
    type=amount,
    metavar="N",
    help="Pay at most N a task, within [[spend]]: atomic units, or such as '0.25 USDC'.",
)


def _url(value: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", text(value)):
        raise click.BadParameter("write http://HOST or https://HOST, with at most a port and path")
    return value.rstrip("/")


@click.command("gateway")
@click.argument("plain", metavar="[ID=]PEER/SERVICE...", type=text, nargs=-1)
@click.option(
    "--structured",
    type=text,
    multiple=True,
    metavar="[ID=]PEER/SERVICE",
    help="A skill whose service reads and writes A2A's objects as JSON.",
)
@click.option(
    "--listen", default=GATEWAY_ADDRESS, metavar="HOST:PORT", help=f"Default: {GATEWAY_ADDRESS}."
)
@click.option("--url", type=_url, metavar="URL", help="Where clients reach it, if not at --listen.")
@click.option("--name", type=text, default="tallynode", metavar="NAME", help="The agent's name.")
@click.option(
    "--token-file",
    metavar="FILE",
    shell_complete=completion.files,
    help="Made if absent. Default: gateway.key, a systemd credential or in the node's directory.",
)
@_max_price
@click.pass_obj
def gateway(
    invocation: Invocation,
    plain: tuple[str, ...],
    structured: tuple[str, ...],
    listen: str,
    url: str | None,
    name: str,
    token_file: str | None,
    max_price: str | None,
) -> None:
    """Serve mesh services as the skills of a standard A2A agent.

    PEER is a name, a node id or `any`. A skill's ID is its service's, unless you give one.
    """
    import trio

    from tallynode.client.async_connection import AsyncAdminClient
    from tallynode.config.addresses import listen_address
    from tallynode.node.gateway.server import Settings, serve_gateway
    from tallynode.node.gateway.skills import parse_skill
    from tallynode.node.gateway.tasks import ROUTES
    from tallynode.node.gateway.token import load_token
    from tallynode.node.support import logs

    try:
        skills = [parse_skill(it, False) for it in plain]
        skills += [parse_skill(it, True) for it in structured]
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        address = listen_address(listen)
    except ValueError as error:
        raise click.UsageError(f"--listen {error}") from None
    if not skills:
        raise click.UsageError("Name at least one service to offer, as PEER/SERVICE.")
    ids = [it.id for it in skills]
    if twice := next((it for it in ids if ids.count(it) > 1), None):
        raise click.UsageError(f"Two skills are named {twice}; write one as ID=PEER/SERVICE.")
    peers = [it["name"] for it in invocation.daemon.get("/v1/status")["peers"] if it["name"]]
    invocation.daemon.close()
    for it in skills:
        if it.peer not in (*peers, "any") and not re.fullmatch("[0-9]{1,20}", it.peer):
            known = ", ".join(peers[:20]) or "none"
            why = f"{it.peer!r} is no node id and no peer's name (peers: {known})"
            raise Failure("unknown_peer", why)
    logs.configure()
    with local_failures():
        token, path = load_token(invocation.directory, Path(token_file) if token_file else None)
        settings = Settings(
            skills=skills,
            name=name,
            address=address,
            url=url,
            token=token,
            token_path=path,
            max_price=max_price,
        )
        admin = AsyncAdminClient(
            invocation.directory / layout.ADMIN_SOCKET, ROUTES, invocation.spell("run")
        )
        trio.run(serve_gateway, admin, settings)


@click.command("mcp")
@click.option(
    "--as",
    "profiles",
    type=text,
    multiple=True,
    metavar="NAME",
    help="A market profile that the model may act as. Without one it only reads listings.",
)
@click.option(
    "--at", type=text, metavar="PEER", shell_complete=completion.peers, help="Use a peer's market."
)
@_max_price
@click.pass_obj
def mcp(
    invocation: Invocation, profiles: tuple[str, ...], at: str | None, max_price: str | None
) -> None:
    """Serve tools for buying and for the market over MCP, on standard input and output."""
    from importlib.util import find_spec

    if find_spec("mcp") is None:
        how = "Install tallynode[mcp], from its checkout:  pipx install --force '.[mcp]'"
        raise Failure("missing_extra", f"`tallynode mcp` needs the package `mcp`\n{how}")
    import trio

    from tallynode.client.async_connection import AsyncAdminClient
    from tallynode.node.mcp.server import ROUTES, serve_mcp
    from tallynode.node.support import logs

    logs.configure()
    admin = AsyncAdminClient(
        invocation.directory / layout.ADMIN_SOCKET, ROUTES, invocation.spell("run")
    )
    # Never closed: a thread may still be reading it, and closing would wait for that.
    stdin = open(0, "rb", closefd=False)  # noqa: SIM115
    try:
        trio.run(serve_mcp, admin, stdin, max_price, profiles, at)
    except* KeyboardInterrupt:
        raise KeyboardInterrupt from None


COMMANDS = [gateway, mcp]

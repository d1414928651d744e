"""The `mcp` command, which serves the MCP front end."""

import click

from tallynode.client.failure import Failure
from tallynode.config.errors import how_to_install
from tallynode.node.cli.support.arguments import at_option, max_price_option, text
from tallynode.node.cli.support.invocation import Invocation


@click.command("mcp")
@click.option(
    "--as",
    "profiles",
    type=text,
    multiple=True,
    metavar="NAME",
    help="A market profile that the model may act as. Without one, it only reads listings.",
)
@at_option
@click.option(
    "--client",
    type=text,
    metavar="NAME",
    help="The name under which task ids are kept. Default: the name that the MCP client gives.",
)
@max_price_option
@click.pass_obj
def mcp(
    invocation: Invocation,
    profiles: tuple[str, ...],
    at: str | None,
    client: str | None,
    max_price: str | None,
) -> None:
    """Serve tools for buying and for the market over MCP, on standard input and output."""
    from importlib.util import find_spec

    if find_spec("mcp") is None:
        how = f"To install tallynode[mcp], {how_to_install('mcp')}"
        raise Failure("missing_extra", f"`tallynode mcp` needs the package `mcp`\n{how}")
    import trio

    from tallynode.client.asynchronous import AsyncClient
    from tallynode.node.mcp.server import ENDPOINTS, serve_mcp
    from tallynode.node.support import logs

    logs.configure()
    admin = AsyncClient(
        invocation.directory,
        allowed=ENDPOINTS,
        reconnect_secs=0,
        start_command=invocation.command_line("run"),
    )
    # The file is never closed, because closing would wait for a thread that may still be reading.
    stdin = open(0, "rb", closefd=False)  # noqa: SIM115
    try:
        trio.run(serve_mcp, admin, stdin, max_price, profiles, at, client)
    except* KeyboardInterrupt:
        raise KeyboardInterrupt from None

"""The `gateway` command, which serves the A2A front end."""

import re
from pathlib import Path

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support.arguments import (
    at_option,
    complete_file,
    max_price_option,
    text,
)
from tallynode.node.cli.support.invocation import Invocation, local_failures
from tallynode.wire.admin.status import STATUS

GATEWAY_ADDRESS = "127.0.0.1:7460"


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
@click.option(
    "--url", type=_url, metavar="URL", help="The gateway's public URL, if it differs from --listen."
)
@click.option("--name", type=text, default="tallynode", metavar="NAME", help="The agent's name.")
@click.option(
    "--token-file",
    metavar="FILE",
    shell_complete=complete_file,
    help="The file with the clients' token, which is made if it is missing. Default: the systemd "
    "credential gateway.key, or else gateway.key in the node's directory.",
)
@click.option(
    "--as",
    "profile",
    type=text,
    metavar="NAME",
    help="Add the skill `hire`, with which clients act as this market profile.",
)
@at_option
@max_price_option
@click.pass_obj
def gateway(
    invocation: Invocation,
    plain: tuple[str, ...],
    structured: tuple[str, ...],
    listen: str,
    url: str | None,
    name: str,
    token_file: str | None,
    profile: str | None,
    at: str | None,
    max_price: str | None,
) -> None:
    """Serve mesh services as the skills of a standard A2A agent.

    PEER is a name, a node id or `any`. A skill's ID defaults to the id of its service.
    """
    import trio

    from tallynode.client.asynchronous import AsyncClient
    from tallynode.config.addresses import listen_address
    from tallynode.node.gateway import market_tasks
    from tallynode.node.gateway.market_documents import SKILL_ID
    from tallynode.node.gateway.server import GatewaySettings, serve_gateway
    from tallynode.node.gateway.skills import parse_skill
    from tallynode.node.gateway.tasks import ENDPOINTS
    from tallynode.node.gateway.token import load_token
    from tallynode.node.support import logs
    from tallynode.wire.admin.market import BALANCE
    from tallynode.wire.admin.market_requests import AsProfile

    try:
        skills = [parse_skill(spec, False) for spec in plain]
        skills += [parse_skill(spec, True) for spec in structured]
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        address = listen_address(listen)
    except ValueError as error:
        raise click.UsageError(f"--listen {error}") from None
    if at is not None and profile is None:
        raise click.UsageError("With --at, give --as NAME.")
    if not skills and profile is None:
        raise click.UsageError("Name at least one service to offer, as PEER/SERVICE, or give --as.")
    ids = [*(skill.id for skill in skills), *[SKILL_ID] * (profile is not None)]
    if twice := next((skill_id for skill_id in ids if ids.count(skill_id) > 1), None):
        raise click.UsageError(f"Two skills are named {twice}; write one as ID=PEER/SERVICE.")
    peers = [peer.name for peer in invocation.daemon.call(STATUS).peers if peer.name]
    if profile is not None:  # A wrong profile or market stops the start, and not each request.
        invocation.daemon.call(BALANCE.endpoint, BALANCE.request(AsProfile(actor=profile), at))
    invocation.daemon.close()
    for skill in skills:
        if skill.peer not in (*peers, "any") and not re.fullmatch("[0-9]{1,20}", skill.peer):
            known = ", ".join(peers[:20]) or "none"
            why = f"{skill.peer!r} is neither a node id nor a peer's name (peers: {known})"
            raise Failure("unknown_peer", why)
    logs.configure()
    with local_failures():
        token, path = load_token(invocation.directory, Path(token_file) if token_file else None)
        settings = GatewaySettings(
            skills=skills,
            name=name,
            address=address,
            url=url,
            token=token,
            token_path=path,
            max_price=max_price,
            profile=profile,
            at=at,
        )
        admin = AsyncClient(
            invocation.directory,
            allowed=(*ENDPOINTS, *(market_tasks.ENDPOINTS if profile else ())),
            reconnect_secs=0,
            start_command=invocation.command_line("run"),
        )
        trio.run(serve_gateway, admin, settings)

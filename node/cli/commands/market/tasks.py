"""The market commands that hire a provider, show a task, and act on a task."""

import os
from base64 import b64encode
from functools import partial

import click
from msgspec import to_builtins
from msgspec.structs import replace

from tallynode.client.failure import Failure
from tallynode.node.cli.commands.market import files, format
from tallynode.node.cli.commands.market.client import MarketClient, deadline_option, market_command
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.approval import approve_or_ask
from tallynode.node.cli.support.arguments import amount, read_prompt, text
from tallynode.node.cli.support.results import output_option, require_writable, save
from tallynode.wire.admin import market as operations
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_views import MarketTaskView

_task_argument = click.argument("task", type=text)
_number = click.IntRange(0, requests.MAX_NUMBER)
_if_version_option = click.option(
    "--if-version", "version", type=_number, metavar="N", help="Act only if the task has version N."
)


@market_command("hire", writes=True)
@click.argument("provider", type=text)
@click.argument("body", metavar="TEXT", type=text)
@click.option(
    "--price", type=amount, metavar="N", required=True, help="The price, or 0 for unpaid work."
)
@deadline_option
@files.files_option
def hire(
    market: MarketClient,
    provider: str,
    body: str,
    price: str,
    work_secs: int | None,
    paths: tuple[str, ...],
) -> None:
    """Ask a provider for work."""
    params = requests.Hire(
        actor=market.profile,
        provider=provider,
        price=market.atomic(price),
        work_secs=work_secs,
        files=files.uploaded(market, paths, body),
        text=read_prompt(body),
    )
    market.answer(market.write(operations.HIRE, params), partial(format.task_lines, market))


@market_command("show", profile="optional")
@_task_argument
def show(market: MarketClient, task: str) -> None:
    """Show a task, its thread and what you can do. This marks the thread as read."""
    pages = list(market.pages(operations.SHOW, requests.Show(actor=market.viewer, task=task)))
    # The task may change between pages. The last page has the state that matches the whole thread.
    whole = pages[-1]
    whole.unread = pages[0].unread and pages[0].unread + whole.version - pages[0].version
    whole.thread = [entry for page in pages for entry in page.thread]
    printed = to_builtins(whole)
    del printed["next"]
    market.answer(printed, lambda _: format.task_lines(market, whole))


@market_command("do", profile="optional", writes=True)
@_task_argument
@click.argument("action", type=text)
@click.argument("body", metavar="[TEXT]", type=text, default="")
@click.option("--price", type=amount, metavar="N", help="The price to negotiate, or to approve.")
@deadline_option
@files.files_option
@click.option("--name", type=text, metavar="NAME", help="A file's name. Default: its own.")
@_if_version_option
def do(
    market: MarketClient,
    task: str,
    action: str,
    body: str,
    price: str | None,
    work_secs: int | None,
    paths: tuple[str, ...],
    name: str | None,
    version: int | None,
) -> None:
    """Act on a task. `show` lists the actions that you can take.

    ACTION is approve, reject, negotiate, message, artifact, deliver, accept, continue, dispute,
    cancel, pause or resume. The files of `artifact` and `deliver` count as work. Without a file,
    an artifact's contents are TEXT.
    """
    params = requests.Do(
        actor=market.viewer,
        task=task,
        action=action,
        name=name,
        version=version,
        work_secs=work_secs,
    )
    params = replace(files.with_files(market, params, paths, body), text=read_prompt(body))

    def act(at_price: str | None) -> MarketTaskView:
        return market.write(operations.DO, replace(params, price=at_price))

    def current_price() -> tuple[str, str]:
        latest = _without_thread(market, task)
        return latest.price, market.money(latest.price)

    try:
        stated = price and market.atomic(price)
        acted = approve_or_ask(market.invocation, act, stated, current_price)
    except Failure as failure:
        if failure.code == requests.DEADLINE_CHANGED:
            deadline = format.duration(_without_thread(market, task).work_secs)
            failure.detail += f"\nTo agree, add --deadline {deadline}"
        elif failure.code == "not_allowed" and not (market.actor or market.invocation.as_json):
            failure.detail += "\nTo act as the client or the provider, add --as NAME"
        raise
    market.answer(acted, partial(format.task_lines, market))


def _without_thread(market: MarketClient, task: str) -> MarketTaskView:
    """Read a task's current terms. No entry is returned, so none is marked as read."""
    params = requests.Show(actor=market.viewer, task=task, after=requests.MAX_NUMBER)
    return market.read(operations.SHOW, params)


@market_command("rule", profile=None, writes=True, for_operator=True)
@_task_argument
@click.argument("reason", type=text)
@click.option("--client", is_flag=True, help="The client gets the price back.")
@click.option("--provider", is_flag=True, help="The provider is paid in full.")
@click.option("--split", type=amount, metavar="N", help="The provider gets N, the client the rest.")
@_if_version_option
def rule(
    market: MarketClient,
    task: str,
    reason: str,
    client: bool,
    provider: bool,
    split: str | None,
    version: int | None,
) -> None:
    """End a dispute, as the operator."""
    if client + provider + (split is not None) != 1:
        raise click.UsageError("Give exactly one of --client, --provider and --split N.")
    params = requests.Do(
        task=task,
        action="rule",
        text=read_prompt(reason),
        ruling="client" if client else "provider" if provider else "split",
        price=split and market.atomic(split),
        version=version,
    )
    market.answer(market.write(operations.DO, params), partial(format.task_lines, market))


@market_command("artifact", profile="optional")
@_task_argument
@click.argument("entry", type=_number)
@output_option
def print_artifact(market: MarketClient, task: str, entry: int, output: str | None) -> None:
    """Print a file of a task. ENTRY is the file's number in the thread.

    A pipe or a file gets the exact bytes. On a terminal, control characters are escaped.
    """
    require_writable(output)
    params = requests.Fetch(actor=market.viewer, task=task, entry=entry)
    first = files.first_piece(market, params)
    data, size = files.pieces(market, params, first), first.size or len(first.data)
    if output is not None:
        save(output, data, size)
        market.answer({"name": first.name, "size": size, "file": os.path.abspath(output)})
    elif market.invocation.as_json:
        encoded = b64encode(b"".join(data)).decode()
        market.answer({"name": first.name, "size": size, "base64": encoded})
    else:
        terminal.print_pieces(data)


COMMANDS = [hire, show, do, rule, print_artifact]

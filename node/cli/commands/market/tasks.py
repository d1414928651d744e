"""The market commands that hire a provider, show a task, and act on a task."""

import os
from base64 import b64encode
from functools import partial

import click
from msgspec import to_builtins
from msgspec.structs import replace

from tallynode.client.failure import Failure
from tallynode.node.cli.commands.market import format
from tallynode.node.cli.commands.market.client import MarketClient, market_command
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.approval import approve_or_ask
from tallynode.node.cli.support.arguments import amount, complete_file, read_prompt, text
from tallynode.wire.admin import market as operations
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_views import MarketTaskView

# A file of this size fits in one request to the daemon as base64. The market's limit is lower.
MAX_FILE_BYTES = 640 << 10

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
def hire(market: MarketClient, provider: str, body: str, price: str) -> None:
    """Ask a provider for work."""
    params = requests.Hire(
        actor=market.profile, provider=provider, text=read_prompt(body), price=market.atomic(price)
    )
    market.answer(market.write(operations.HIRE, params), partial(format.task_lines, market))


@market_command("inbox", profile="optional")
def inbox(market: MarketClient) -> None:
    """List the tasks that wait for you. The operator sees the disputes."""
    pages = market.pages(operations.INBOX, requests.Inbox(actor=market.actor))
    tasks = [task for page in pages for task in page.items]
    market.answer(tasks, partial(format.task_table, if_empty="Nothing waits for you."))


@market_command("tasks", profile="optional")
@click.option(
    "--listing", type=text, metavar="ID", help="List only the applications to this listing."
)
def list_tasks(market: MarketClient, listing: str | None) -> None:
    """List your tasks, newest first."""
    pages = market.pages(operations.TASKS, requests.ListTasks(actor=market.actor, listing=listing))
    tasks = [task for page in pages for task in page.items]
    market.answer(tasks, partial(format.task_table, if_empty="No tasks."))


@market_command("show", profile="optional")
@_task_argument
def show(market: MarketClient, task: str) -> None:
    """Show a task, its thread and what you can do."""
    pages = list(market.pages(operations.SHOW, requests.Show(actor=market.actor, task=task)))
    # The task may change between pages. The last page has the state that matches the whole thread.
    whole = pages[-1]
    whole.thread = [entry for page in pages for entry in page.thread]
    printed = to_builtins(whole)
    del printed["next"]
    market.answer(printed, lambda _: format.task_lines(market, whole))


def _read_artifact(file: str) -> bytes:
    with open(0 if file == "-" else file, "rb", closefd=file != "-") as source:
        data = source.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        limit = f"{requests.MAX_ARTIFACT_BYTES >> 10} KiB"
        raise Failure("too_long", f"{file} is larger than an artifact can be, which is {limit}")
    return data


@market_command("do", profile="optional", writes=True)
@_task_argument
@click.argument("action", type=text)
@click.argument("body", metavar="[TEXT]", type=text, default="")
@click.option("--price", type=amount, metavar="N", help="The price to negotiate, or to approve.")
@click.option(
    "--file",
    metavar="FILE",
    shell_complete=complete_file,
    help="The contents of an artifact. - means standard input.",
)
@click.option("--name", type=text, metavar="NAME", help="An artifact's name. Default: the file's.")
@_if_version_option
def do(
    market: MarketClient,
    task: str,
    action: str,
    body: str,
    price: str | None,
    file: str | None,
    name: str | None,
    version: int | None,
) -> None:
    """Act on a task. `show` lists the actions that you can take.

    ACTION is approve, reject, negotiate, message, artifact, deliver, accept, continue, dispute,
    cancel, pause or resume. An artifact's contents come from --file, or else from TEXT.
    """
    if file == body == "-":
        raise click.UsageError("Standard input can be TEXT or --file, not both.")
    if name is None and file is not None and file != "-":
        name = os.fsencode(os.path.basename(file)).decode(errors="replace")
    params = requests.Do(
        actor=market.actor,
        task=task,
        action=action,
        data=None if file is None else _read_artifact(file),
        name=name,
        text=read_prompt(body),
        version=version,
    )

    def act(at_price: str | None) -> MarketTaskView:
        return market.write(operations.DO, replace(params, price=at_price))

    def current_price() -> tuple[str, str]:
        latest = market.read(operations.SHOW, requests.Show(actor=market.actor, task=task))
        return latest.price, latest.price

    acted = approve_or_ask(market.invocation, act, price and market.atomic(price), current_price)
    market.answer(acted, partial(format.task_lines, market))


@market_command("rule", profile=None, writes=True)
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
def print_artifact(market: MarketClient, task: str, entry: int) -> None:
    """Print an artifact. ENTRY is its number in the thread.

    A pipe or a file gets the exact bytes. On a terminal, control characters are escaped.
    """
    artifact = market.read(
        operations.FETCH, requests.Fetch(actor=market.actor, task=task, entry=entry)
    )
    if market.invocation.as_json:
        encoded = b64encode(artifact.data).decode()
        market.answer({"name": artifact.name, "size": len(artifact.data), "base64": encoded})
    else:
        terminal.print_pieces([artifact.data])


COMMANDS = [hire, inbox, list_tasks, show, do, rule, print_artifact]

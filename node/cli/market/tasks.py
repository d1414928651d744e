"""Hiring, reading a market task, and acting on it."""

import os
from base64 import b64decode, b64encode
from functools import partial

import click

from tallynode.client.failure import Failure
from tallynode.node.cli import completion
from tallynode.node.cli.buy import amount
from tallynode.node.cli.invocation import read_prompt, text
from tallynode.node.cli.market import format
from tallynode.node.cli.market.client import Door, market_command
from tallynode.node.cli.terminal import print_result

# What fits one request to the daemon, in base64. The market's own limit is lower.
MAX_FILE_BYTES = 640 << 10

_task = click.argument("task", type=text)
_number = click.IntRange(0, 2**63 - 1)
_if_version = click.option(
    "--if-version", "version", type=_number, metavar="N", help="Act only on this version."
)


@market_command("hire", writes=True)
@click.argument("provider", type=text)
@click.argument("body", metavar="TEXT", type=text)
@click.option("--price", type=amount, metavar="N", required=True, help="0 for unpaid work.")
def hire(door: Door, provider: str, body: str, price: str) -> None:
    """Ask a provider for work."""
    task = door.write("hire", provider=provider, text=read_prompt(body), price=price)
    door.answer(task, partial(format.task, door))


@market_command("inbox", profile="optional")
def inbox(door: Door) -> None:
    """List what waits for you; for the operator, the disputes."""
    door.answer(door.items("inbox"), partial(format.tasks, none="Nothing waits for you."))


@market_command("tasks", profile="optional")
@click.option("--listing", type=text, metavar="ID", help="Only the applications to this listing.")
def list_tasks(door: Door, listing: str | None) -> None:
    """List your tasks, newest first."""
    door.answer(door.items("tasks", listing=listing), partial(format.tasks, none="No tasks."))


@market_command("show", profile="optional")
@_task
def show(door: Door, task: str) -> None:
    """Show a task, its thread and what you can do."""
    pages = list(door.pages("show", task=task))
    # The last page has the state that goes with the whole thread.
    whole = pages[-1] | {"thread": [entry for page in pages for entry in page["thread"]]}
    del whole["next"]
    door.answer(whole, partial(format.task, door))


def _contents(file: str) -> str:
    with open(0 if file == "-" else file, "rb", closefd=file != "-") as source:
        data = source.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise Failure("too_long", f"{file} is larger than an artifact can be, which is 512 KiB")
    return b64encode(data).decode()


@market_command("do", profile="optional", writes=True)
@_task
@click.argument("action", type=text)
@click.argument("body", metavar="[TEXT]", type=text, default="")
@click.option("--price", type=amount, metavar="N", help="The price to negotiate, or to approve.")
@click.option(
    "--file",
    metavar="FILE",
    shell_complete=completion.files,
    help="An artifact's contents; - is standard input.",
)
@click.option("--name", type=text, metavar="NAME", help="An artifact's name. Default: the file's.")
@_if_version
def do(
    door: Door, task: str, action: str, body: str, file: str | None, **fields: str | int | None
) -> None:
    """Act on a task. `show` lists the actions that are open to you.

    ACTION is approve, reject, negotiate, message, artifact, deliver, accept, continue, dispute,
    cancel, pause or resume. An artifact is FILE, or else TEXT.
    """
    if file == body == "-":
        raise click.UsageError("Standard input can be TEXT or --file, not both.")
    if file is not None:
        fields["data"] = _contents(file)
        if fields["name"] is None and file != "-":
            fields["name"] = os.fsencode(os.path.basename(file)).decode(errors="replace")
    changed = door.write("do", task=task, action=action, text=read_prompt(body), **fields)
    door.answer(changed, partial(format.task, door))


@market_command("rule", profile=None, writes=True)
@_task
@click.argument("reason", type=text)
@click.option("--client", is_flag=True, help="The client gets the price back.")
@click.option("--provider", is_flag=True, help="The provider is paid in full.")
@click.option("--split", type=amount, metavar="N", help="The provider gets N, the client the rest.")
@_if_version
def rule(
    door: Door,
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
    ruling = "client" if client else "provider" if provider else "split"
    terms = {"ruling": ruling, "price": split, "version": version}
    changed = door.write("do", task=task, action="rule", text=read_prompt(reason), **terms)
    door.answer(changed, partial(format.task, door))


@market_command("artifact", profile="optional")
@_task
@click.argument("entry", type=_number)
def artifact(door: Door, task: str, entry: int) -> None:
    """Print an artifact, exact to a pipe or file. ENTRY is its number in the thread."""
    found = door.read("fetch", task=task, entry=entry)
    data = b64decode(found["data"])
    if door.invocation.as_json:
        door.answer({"name": found["name"], "size": len(data), "base64": found["data"]})
    else:
        print_result(data)


COMMANDS = [hire, inbox, list_tasks, show, do, rule, artifact]

"""The whole purchase in one command."""

import re
import shlex
import time
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli import artifacts, completion, results, terminal
from tallynode.node.cli.format import Record, duration, peer_of
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.node.cli.orders import order_failure
from tallynode.node.cli.purchase import (
    ANY,
    TICK_SECS,
    interrupted,
    new_task_id,
    succeeded,
    without_order,
)
from tallynode.node.cli.transfers import TransferWatch
from tallynode.wire.payments.units import SYMBOL

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient

DEFAULT_JOBS = 4
MAX_JOBS = 32  # As many reservations as a provider lets one peer hold, by default.


def amount(value: str) -> str:
    if written := re.fullmatch(rf"([0-9]{{1,39}}(?:\.[0-9]{{1,38}})?)\s+({SYMBOL.pattern})", value):
        return f"{written[1]} {written[2]}"
    if not re.fullmatch("[0-9]{1,39}", value) or int(value) >= 2**128:
        raise click.BadParameter('write atomic units, such as 2500, or a token\'s: "0.25 USDC"')
    return str(int(value))


def _how_to_resume(task_id: str) -> str:
    return (
        f"To resume, never paying twice, repeat the command with --task-id {shlex.quote(task_id)}"
    )


def _watched(daemon: "AdminClient", request: Record) -> Record:
    progress = terminal.ProgressLine()
    if not progress.is_visible:
        return dict(daemon.post("/v1/buy", **request))
    # If the daemon refuses the stream, the line only counts the time.
    events = daemon.begin_get("/v1/events", task_id=request["task_id"])
    purchase = daemon.begin_post("/v1/buy", **request)
    began, peer, news = time.monotonic(), request["peer"], "waiting for an answer"
    transfer = TransferWatch(daemon, request["task_id"])
    try:
        while not purchase.ended:
            for event in events.take_lines():
                order = event.get("order")
                if order and peer in (order["peer"], order["peer_name"], ANY):
                    news = event["event"]
            progress.show(
                transfer.line() or f"[{duration(time.monotonic() - began)}] {peer}: {news}"
            )
            daemon.advance(TICK_SECS)
    finally:
        progress.clear()
    return dict(purchase.value())


def _buy_one(
    invocation: Invocation, request: Record, attach: tuple[str, ...], output: str | None
) -> None:
    is_new = request["task_id"] is None
    if is_new:
        request["task_id"] = new_task_id()
    task_id, sent = request["task_id"], False
    try:
        results.require_writable(output)
        request |= artifacts.inputs(invocation, request["prompt"], attach)
        daemon = invocation.daemon
        if is_new:
            terminal.print_note(f"task id: {task_id}")
        sent = True
        order = _watched(daemon, request)
    except KeyboardInterrupt:
        if sent:
            terminal.print_note("", "The purchase goes on in the daemon.", _how_to_resume(task_id))
        invocation.answer(without_order(task_id, interrupted()))
        raise
    except Failure as failure:
        if sent and without_order(task_id, failure)["state"] == "unknown":
            failure.detail += f"\n{_how_to_resume(task_id)}"
        invocation.answer(without_order(task_id, failure))
        raise

    if order["state"] == "completed" and order["result_bytes"] is not None:
        results.deliver(invocation, order["peer"], order, output)
        return
    invocation.answer(order)
    if not succeeded(order, request["wait"]):
        raise order_failure(invocation, order)
    if request["wait"]:
        again = invocation.spell("order fetch", order["peer"], task_id)
        cause = f"task {task_id} completed, but its result has not come: {order['result_error']}"
        raise Failure(
            "not_fetched", "\n".join(map(terminal.escape, (cause, f"Try again:  {again}")))
        )
    if not invocation.as_json:
        follow = invocation.spell("order status", request["peer"], task_id)
        accepted = f"{peer_of(order)} accepted task {task_id}."
        terminal.print_lines([accepted, f"For its state and result:  {follow}"])


@command("buy")
@click.argument("peer", type=text, required=False, shell_complete=completion.peers)
@click.argument("service", type=text, required=False)
@click.argument("prompt", type=text, required=False)
@click.option("--task-id", type=text, metavar="ID", help="Name the task. The same id resumes it.")
@click.option(
    "--max-price", type=amount, metavar="N", help='Most for a task: 2500, or "0.25 USDC".'
)
@click.option("--no-wait", is_flag=True, help="Return once the provider has accepted the task.")
@artifacts.attach_option
@results.output_option
@click.option(
    "--batch",
    metavar="FILE",
    shell_complete=completion.files,
    help="Buy a task for each line of FILE; - is standard input.",
)
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["text", "jsonl"], case_sensitive=False),
    help="What a batch holds, unless its name ends in .txt or .jsonl.",
)
@click.option(
    "--jobs",
    type=click.IntRange(1, MAX_JOBS),
    metavar="N",
    help=f"Tasks of a batch at once. Default: {DEFAULT_JOBS}.",
)
@click.option("--batch-id", type=text, metavar="ID", help="A new id buys a batch's tasks anew.")
def buy(
    invocation: Invocation,
    peer: str | None,
    service: str | None,
    prompt: str | None,
    task_id: str | None,
    max_price: str | None,
    no_wait: bool,
    attach: tuple[str, ...],
    output: str | None,
    batch: str | None,
    file_format: str | None,
    jobs: int | None,
    batch_id: str | None,
) -> None:
    """Buy a task, or a file of them, and print the result.

    \b
      tallynode buy PEER SERVICE PROMPT
      tallynode buy [PEER SERVICE] --batch FILE

    PEER is a name, a node id, or `any` for the cheapest provider that answers. A PROMPT of - is
    read from standard input.

    A batch has a prompt on each line (.txt), or a JSON object with prompt and perhaps peer,
    service and task_id (.jsonl). The same command again resumes it, and buys nothing twice.
    """
    terms = {"wait": not no_wait, "max_price": max_price}
    if batch is None:
        if (file_format, jobs, batch_id) != (None, None, None):
            raise click.UsageError("--format, --jobs and --batch-id go with --batch FILE.")
        if prompt is None:
            raise click.UsageError("Give PEER, SERVICE and PROMPT, or --batch FILE.")
        work = {"peer": peer, "service": service, "prompt": prompt, "task_id": task_id}
        if no_wait and output is not None:
            raise click.UsageError("With --no-wait there is no result yet; use `order fetch`.")
        _buy_one(invocation, work | terms, attach, output)
        return
    if attach or output is not None:
        raise click.UsageError("--attach and --output go with one task, not with --batch.")
    if (prompt, task_id) != (None, None):
        raise click.UsageError("With --batch, prompts and task ids come from the file.")
    from tallynode.node.cli import batch_file, batch_plan
    from tallynode.node.cli.batch import buy_batch

    lines = batch_file.read(batch, file_format, peer, service)
    buy_batch(
        invocation,
        batch_plan.plan(invocation.daemon, batch, lines, batch_id or ""),
        jobs or DEFAULT_JOBS,
        terms,
    )


COMMANDS = [buy]

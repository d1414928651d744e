"""The `buy` command: its options, and the purchase of a single task."""

import time
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from tallynode.client.failure import Failure
from tallynode.client.purchases import new_task_id
from tallynode.node.cli.support import attachments, inputs, results, terminal
from tallynode.node.cli.support.arguments import (
    amount,
    complete_file,
    complete_peer,
    max_price_option,
    text,
)
from tallynode.node.cli.support.format import duration, peer_of
from tallynode.node.cli.support.invocation import Invocation, command, interrupted
from tallynode.node.cli.support.orders import NoOrder, how_to_resume, order_failure, succeeded
from tallynode.node.cli.support.progress import REDRAW_SECS, PlacePoller, TransferPoller
from tallynode.wire.a2a.queue import MAX_WAIT_SECS
from tallynode.wire.admin.orders import ANY_PEER, BUY, BuyReply, BuyRequest

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient
    from tallynode.node.cli.support.following import LivePrinter

DEFAULT_JOBS = 4
MAX_JOBS = 32  # By default, a provider lets one peer hold this many reservations.


def _buy_with_progress(daemon: "AdminClient", request: BuyRequest, task_id: str) -> BuyReply:
    progress = terminal.ProgressLine()
    if not progress.is_visible:
        return daemon.call(BUY, request)
    from tallynode.wire.admin.events import EVENTS, EventFilter, OrderEvent

    # If the daemon refuses the stream of events, the progress line only shows the time.
    events = daemon.begin(EVENTS, EventFilter(task_id))
    purchase = daemon.begin(BUY, request)
    began, peer, latest = time.monotonic(), request.peer, "waiting for an answer"
    transfers, places = TransferPoller(daemon, task_id), PlacePoller(daemon, peer, task_id)
    try:
        while not purchase.ended:
            for event in events.take_events():
                if isinstance(event, OrderEvent) and peer in (
                    event.order.peer,
                    event.order.peer_name,
                    ANY_PEER,
                ):
                    latest = event.event
            elapsed = duration(time.monotonic() - began)
            progress.show(transfers.line() or f"[{elapsed}] {peer}: {places.line() or latest}")
            daemon.advance(REDRAW_SECS)
    finally:
        progress.clear()
    return purchase.result()


def _buy_and_follow(
    invocation: Invocation, request: BuyRequest, task_id: str, printer: "LivePrinter | None"
) -> BuyReply:
    """Buy a task. Without a printer, the task is followed only if it asks a question."""
    first = replace(request, wait=request.wait and printer is None, until_question=True)
    order = _buy_with_progress(invocation.daemon, first, task_id)
    is_under_way = succeeded(order, wait=False) if printer else order.question is not None
    if not (request.wait and is_under_way):
        return order
    from tallynode.node.cli.support.following import follow_order, printer_for
    from tallynode.wire.admin.follow import FollowOrder

    wanted = FollowOrder(request.peer, task_id, output=printer is not None)
    return follow_order(invocation, wanted, printer or printer_for(invocation))


def _buy_one(
    invocation: Invocation,
    request: BuyRequest,
    prompt: str | None,
    pairs: inputs.Pairs,
    attach: tuple[str, ...],
    output: str | None,
    *,
    follow: bool,
) -> None:
    printer = None
    if follow:
        from tallynode.node.cli.support.following import printer_for

        printer = printer_for(invocation)
    is_new = request.task_id is None
    task_id = request.task_id = new_task_id() if request.task_id is None else request.task_id
    sent = False
    try:
        results.require_writable(output)
        request = attachments.with_inputs(invocation, request, attach, prompt, pairs)
        _ = invocation.daemon  # If there is no daemon, that is said before a task id is shown.
        if is_new:
            terminal.print_note(f"task id: {task_id}")
        sent = True
        order = _buy_and_follow(invocation, request, task_id, printer)
    except KeyboardInterrupt:
        if sent:
            terminal.print_note("", "The purchase goes on in the daemon.", how_to_resume(task_id))
        invocation.answer(NoOrder.after(task_id, interrupted()))
        raise
    except Failure as failure:
        if sent and NoOrder.after(task_id, failure).state == "unknown":
            failure.detail += f"\n{how_to_resume(task_id)}"
        invocation.answer(NoOrder.after(task_id, failure))
        raise

    if order.state == "completed" and order.result_bytes is not None:
        results.deliver(invocation, order.peer, order, output, printer)
        return
    invocation.answer(order)
    if request.wait and order.state == "completed":
        retry = invocation.command_line("order fetch", order.peer, task_id)
        cause = f"task {task_id} completed, but its result has not come: {order.result_error}"
        raise Failure(
            "not_fetched", "\n".join(map(terminal.escape, (cause, f"Try again:  {retry}")))
        )
    if not succeeded(order, request.wait):
        raise order_failure(invocation, order)
    if not invocation.as_json:
        status = invocation.command_line("order status", request.peer, task_id)
        accepted = f"{peer_of(order)} accepted task {task_id}."
        if not order.accepted:
            accepted = f"{peer_of(order)} is busy. Task {task_id} waits at place {order.place}."
        terminal.print_lines([accepted, f"For its state and result:  {status}"])


@command("buy")
@click.argument("peer", type=text, required=False, shell_complete=complete_peer)
@click.argument("service", type=text, required=False)
@click.argument("prompt", type=text, required=False)
@inputs.input_option
@click.option(
    "--task-id",
    type=text,
    metavar="ID",
    help="Name the task. Repeating an id resumes its purchase.",
)
@max_price_option
@click.option("--follow", is_flag=True, help="Print progress and output while the task runs.")
@click.option("--no-wait", is_flag=True, help="Return once the task is accepted, or is in a queue.")
@click.option(
    "--max-wait",
    type=click.IntRange(0, MAX_WAIT_SECS),
    metavar="SECONDS",
    help="Give up, unpaid, if the seller has no free slot for this long.",
)
@attachments.attach_option
@results.output_option
@click.option(
    "--batch",
    metavar="FILE",
    shell_complete=complete_file,
    help="Buy a task for each row of FILE. - means standard input.",
)
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["csv", "tsv", "jsonl", "text"], case_sensitive=False),
    help="The format of a batch file whose name does not end in .csv, .tsv, .jsonl or .txt.",
)
@click.option("--encoding", metavar="NAME", help="The batch file's encoding. Default: UTF-8.")
@click.option(
    "--column",
    "columns",
    type=text,
    multiple=True,
    metavar="[FIELD=]NAME",
    help="The column, or JSON key, that holds the prompt or a field of a typed service.",
)
@click.option(
    "--attach-column",
    "attachment_columns",
    type=text,
    multiple=True,
    metavar="NAME",
    help="A column of paths of files to send with each task.",
)
@click.option("--max-total", type=amount, metavar="N", help="Pay at most N in this run of a batch.")
@click.option("--retry-failed", is_flag=True, help="Buy a batch's failed tasks again.")
@click.option(
    "--jobs",
    type=click.IntRange(1, MAX_JOBS),
    metavar="N",
    help=f"How many tasks of a batch to buy at once. Default: {DEFAULT_JOBS}.",
)
@click.option(
    "--batch-id", type=text, metavar="ID", help="Name the batch. A new id buys its tasks again."
)
def buy(
    invocation: Invocation,
    peer: str | None,
    service: str | None,
    prompt: str | None,
    pairs: inputs.Pairs,
    task_id: str | None,
    max_price: str | None,
    follow: bool,
    no_wait: bool,
    max_wait: int | None,
    attach: tuple[str, ...],
    output: str | None,
    batch: str | None,
    file_format: str | None,
    encoding: str | None,
    columns: tuple[str, ...],
    attachment_columns: tuple[str, ...],
    max_total: str | None,
    retry_failed: bool,
    jobs: int | None,
    batch_id: str | None,
) -> None:
    """Buy a task, or a file of tasks, and print the result.

    \b
      tallynode buy PEER SERVICE PROMPT
      tallynode buy PEER SERVICE -i KEY=VALUE...
      tallynode buy PEER SERVICE --batch FILE.csv [--column NAME] --output OUT.csv

    PEER is a name, a node id, or `any` for the cheapest seller that answers. A PROMPT of - is
    read from standard input.

    A batch file is CSV or TSV with a header, JSON Lines, or text with a prompt on each line. The
    columns fill the fields of a typed service. OUT gets the same columns, and then `result`,
    `state` and `charged`. Repeating the command resumes the batch, and buys nothing twice.
    """
    if no_wait and output is not None:
        raise click.UsageError("With --no-wait there is no result yet; use `order fetch`.")
    if follow and (no_wait or batch is not None):
        raise click.UsageError("--follow goes with one task, and not with --no-wait or --batch.")
    if batch is None:
        of_batch = file_format, encoding, columns, attachment_columns, max_total, retry_failed, jobs
        if any(of_batch) or batch_id is not None:
            raise click.UsageError(
                "--format, --encoding, --column, --attach-column, --max-total, --retry-failed, "
                "--jobs and --batch-id go with --batch FILE."
            )
        if peer is None or service is None:
            raise click.UsageError("Give PEER, SERVICE and PROMPT, or --batch FILE.")
        request = BuyRequest(peer, service, "", task_id, wait=not no_wait, max_price=max_price)
        request.max_wait_secs = max_wait
        _buy_one(invocation, request, prompt, pairs, attach, output, follow=follow)
        return
    if (prompt, task_id) != (None, None):
        raise click.UsageError("With --batch, prompts and task ids come from the file.")
    from tallynode.node.cli.commands.buy.batch import RunOptions, buy_batch
    from tallynode.node.cli.commands.buy.batch_file import require_format
    from tallynode.node.cli.commands.buy.batch_input import InputOptions
    from tallynode.node.cli.commands.buy.batch_plan import BatchSource

    source = BatchSource(
        file=batch,
        file_format=file_format or require_format(batch),
        encoding=encoding,
        peer=peer,
        service=service,
        inputs=InputOptions(columns, tuple(pairs), attach, attachment_columns),
        batch_id=batch_id or "",
        retry_failed=retry_failed,
    )
    if source.file_format != "jsonl" and (peer is None or service is None):
        raise click.UsageError("Only a batch in JSON Lines can do without PEER and SERVICE.")
    options = RunOptions(
        jobs=jobs or DEFAULT_JOBS,
        wait=not no_wait,
        max_price=max_price,
        max_total=max_total,
        max_wait=max_wait,
        output=output,
    )
    buy_batch(invocation, source, options)

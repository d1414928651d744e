"""The `task` commands, which show and resolve the tasks that this node sold."""

from collections.abc import Iterable, Iterator
from typing import Any, get_args

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import task_id_argument, text
from tallynode.node.cli.support.format import (
    charged,
    count,
    history,
    peer_of,
    price,
    section,
    timestamp,
)
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.pages import (
    DEFAULT_SHOWN,
    JsonArray,
    Pages,
    after_option,
    limit_option,
    shown,
)
from tallynode.node.cli.support.terminal import fields, table
from tallynode.wire.admin import tasks
from tallynode.wire.admin.orders import OrderView
from tallynode.wire.admin.tasks import (
    ManyTasks,
    OutputRange,
    PaymentFinding,
    PaymentState,
    RefundReport,
    TaskDetail,
    TaskFilter,
    TaskKey,
    TaskPage,
    TaskResolution,
    TaskState,
    TaskView,
    UnresolvedTasks,
)
from tallynode.wire.artifacts import digest_of

_HEADINGS = (
    *("OWNER", "TASK ID", "SERVICE", "STATE", "OUTCOME"),
    *("PRICE", "CHARGED", "PAYMENT", "SOLD", "UPDATED"),
)
_owner_argument = click.argument("owner", type=text)
_LONG_RESULT = "too long to show here; `tallynode task output` prints the result"


def _task_lines(task: TaskView) -> list[str]:
    return fields(
        ("task id", task.task_id),
        ("owner", task.owner),
        ("service", task.service),
        ("revision", task.revision),
        ("state", task.state),
        ("outcome", task.outcome if task.outcome != task.state else None),
        ("detail", task.detail),
        ("price", price(task)),
        ("charged", charged(task)),
        ("quote", task.quote_id),
        ("payment", task.payment),
        ("waiting", task.doubt),
        ("transaction", task.transaction),
        ("error", task.error),
        ("sold", timestamp(task.sold_at)),
        ("updated", timestamp(task.updated_at)),
        ("result", _LONG_RESULT if digest_of(task.result_ref) else task.result_ref),
    )


def _row(task: TaskView) -> tuple[object, ...]:
    what = task.owner, task.task_id, task.service, task.state, task.outcome
    money = price(task), charged(task), task.payment
    return *what, *money, timestamp(task.sold_at), timestamp(task.updated_at)


def _print_tasks(invocation: Invocation, pages: Iterable[TaskPage]) -> int:
    """Print the tasks of each page as the page arrives, and return how many there were."""
    array, total = JsonArray(invocation), 0
    rows: list[tuple[object, ...]] = []

    def print_rows() -> None:
        terminal.print_lines(table(rows, _HEADINGS) if rows else [])
        rows.clear()

    for page in pages:
        total += len(page.items)
        if invocation.as_json:
            array.extend(page.items)
        else:
            rows += map(_row, page.items)
        if len(rows) >= DEFAULT_SHOWN:
            print_rows()
    if invocation.as_json:
        array.close()
    print_rows()
    return total


@command("list")
@click.option("--service", type=text, metavar="ID", help="Only the tasks of this service.")
@click.option("--owner", "--peer", type=text, metavar="OWNER", help="Only the tasks of this buyer.")
@click.option("--state", type=click.Choice(get_args(TaskState)), help="Only tasks in this state.")
@click.option(
    "--payment", type=click.Choice(get_args(PaymentState)), help="Only tasks with such a payment."
)
@limit_option
@after_option
def list_tasks(invocation: Invocation, limit: int | None, **filters: Any) -> None:
    """List the tasks that this node sold, oldest first."""
    wanted = TaskFilter(**filters)
    pages = Pages(invocation, tasks.LIST, wanted, _size, shown(invocation, limit))
    if not _print_tasks(invocation, pages) and not invocation.as_json:
        is_filtered = wanted != TaskFilter()
        terminal.print_lines(["No task matches." if is_filtered else "This node has sold nothing."])
    pages.print_hint()


def _size(page: TaskPage) -> int:
    return len(page.items)


def _detail_lines(task: TaskDetail) -> list[str]:
    log = [f"  {line.expandtabs()}" for line in task.log.splitlines()]
    prompt = [f"  {line.expandtabs()}" for line in (task.prompt or "").splitlines()]
    cut = ["  (The prompt goes on.)"] * task.prompt_is_cut
    given = ["prompt:", *prompt, *cut] if prompt else []
    given += (
        ["attachments:", *(f"  {name}" for name in task.attachments)] if task.attachments else []
    )
    return (
        _task_lines(task)
        + section(given)
        + section(_purchase_lines(task.purchases))
        + history(task.history)
        + section(["log:", *log] if log else [])
    )


def _purchase_lines(purchases: list[OrderView]) -> list[str]:
    rows = [
        (peer_of(order), order.task_id, order.service, order.state, price(order), order.charged)
        for order in purchases
    ]
    if not rows:
        return []
    total = sum(int(order.charged or 0) for order in purchases)
    lines = table(rows, ("PEER", "TASK ID", "SERVICE", "STATE", "PRICE", "CHARGED"))
    return [f"purchases, which cost {total} in all:", *(f"  {line}" for line in lines)]


@command("show")
@_owner_argument
@task_id_argument
def show(invocation: Invocation, owner: str, task_id: str) -> None:
    """Show a task, its input, its history and its log.

    TASK_ID may be any beginning of the id that no other task of the owner has.
    """
    """Show a task, its purchases, its history and its log."""
    invocation.answer(invocation.daemon.call(tasks.SHOW, TaskKey(owner, task_id)), _detail_lines)


@command("follow")
@_owner_argument
@task_id_argument
def follow(invocation: Invocation, owner: str, task_id: str) -> None:
    """Print a running task's log, progress and output until the task ends.

    The output goes to standard output, and the rest to standard error.
    """
    from tallynode.node.cli.support.following import follow_task, printer_for

    printer = printer_for(invocation)
    task = follow_task(invocation, TaskKey(owner, task_id), printer)
    printer.note(": ".join(filter(None, (f"The task's state is {task.state}", task.error))))
    invocation.answer(task)


@command("output")
@_owner_argument
@task_id_argument
def output(invocation: Invocation, owner: str, task_id: str) -> None:
    """Print a task's whole output.

    A pipe or a file gets the exact bytes. On a terminal, control characters are escaped.
    """
    from base64 import b64encode

    pieces = invocation.client.pieces(tasks.OUTPUT, OutputRange(owner=owner, task_id=task_id))
    if invocation.as_json:
        data = b"".join(pieces)
        invocation.answer({"size": len(data), "base64": b64encode(data).decode()})
    else:
        terminal.print_pieces(pieces)


@command("resolve")
@_owner_argument
@task_id_argument
@click.option("--completed", type=text, metavar="REF", help="The work was done, with this result.")
@click.option("--failed", type=text, metavar="TEXT", help="The work failed, for this reason.")
def resolve(
    invocation: Invocation, owner: str, task_id: str, completed: str | None, failed: str | None
) -> None:
    """Record how an unresolved task ended, and keep its payment.

    This node keeps the money, even with --failed, and no deadline refunds the task afterwards. To
    return the money, use `task refund`. The task never runs again.
    """
    if (completed is None) == (failed is None):
        raise click.UsageError("Give exactly one of --completed REF and --failed TEXT.")
    resolution = TaskResolution(owner, task_id, completed=completed, failed=failed)
    invocation.answer(invocation.daemon.call(tasks.RESOLVE, resolution), _resolved_lines)


def _resolved_lines(task: TaskView) -> list[str]:
    kept = f"This node keeps the payment of {price(task)}. To return it, run `task refund`."
    return _task_lines(task) + section([kept] if task.payment == "settled" else [])


@command("refund")
@click.argument("owner", type=text, required=False)
@click.argument("task_ids", metavar="[TASK_ID]...", type=text, nargs=-1)
@click.option("--unresolved", is_flag=True, help="Refund every queued task that can be refunded.")
@click.option("--service", type=text, metavar="ID", help="With --unresolved, only this service's.")
def refund(
    invocation: Invocation,
    owner: str | None,
    task_ids: tuple[str, ...],
    unresolved: bool,
    service: str | None,
) -> None:
    """Return the payment of one or more tasks to their buyers.

    A payment is refunded at most once, and not while its task runs.
    """
    if unresolved and owner is None:
        _refund_unresolved(invocation, service)
    elif unresolved or service is not None or owner is None or not task_ids:
        raise click.UsageError("Give either OWNER and TASK_ID, or --unresolved [--service ID].")
    elif len(task_ids) == 1:
        task = invocation.daemon.call(tasks.REFUND, TaskKey(owner, task_ids[0]))
        invocation.answer(task, _task_lines)
    else:
        _refund_named(invocation, [TaskKey(owner, task_id) for task_id in dict.fromkeys(task_ids)])


def _print_refunds(invocation: Invocation, reports: Iterable[RefundReport]) -> int:
    """Print the refunded tasks and the refusals, and return the number of refusals."""
    refused = owed = 0

    def noting_refusals() -> Iterator[RefundReport]:
        nonlocal refused, owed
        for report in reports:
            refused += len(report.refused)
            owed += sum(task.payment != "refunded" for task in report.items)
            terminal.print_note(
                *(f"Task {task.task_id} of {task.owner}: {task.detail}" for task in report.refused)
            )
            yield report

    total = _print_tasks(invocation, noting_refusals())
    if not invocation.as_json:
        summary = f"Refunded {count(total - owed, 'task')}."
        if owed:
            summary += f" The daemon keeps sending {count(owed, 'more refund')}; see `unresolved`."
        terminal.print_lines([summary])
    return refused


def _refund_unresolved(invocation: Invocation, service: str | None) -> None:
    wanted = UnresolvedTasks(service=service)
    _print_refunds(invocation, Pages(invocation, tasks.REFUND_UNRESOLVED, wanted, _size, None))


def _refund_named(invocation: Invocation, keys: list[TaskKey]) -> None:
    step = tasks.MAX_REFUNDS_AT_ONCE
    reports = (
        invocation.daemon.call(tasks.REFUND_MANY, ManyTasks(keys[start : start + step]))
        for start in range(0, len(keys), step)
    )
    if refused := _print_refunds(invocation, reports):
        raise Failure("not_refunded", f"{count(refused, 'task')} could not be refunded")


@command("payment")
@_owner_argument
@task_id_argument
@click.option("--paid", type=text, metavar="TRANSACTION", help="The payment arrived.")
@click.option("--not-paid", is_flag=True, help="The payment did not arrive, and never can.")
@click.option("--refunded", type=text, metavar="TRANSACTION", help="The refund was sent.")
@click.option("--kept", is_flag=True, help="The refund cannot be sent, so this node keeps it.")
def payment(
    invocation: Invocation,
    owner: str,
    task_id: str,
    paid: str | None,
    not_paid: bool,
    refunded: str | None,
    kept: bool,
) -> None:
    """Record what the chain shows of a payment or refund.

    Use this for a payment or refund that is unresolved. This command moves no money.
    """
    if (paid is not None) + not_paid + (refunded is not None) + kept != 1:
        raise click.UsageError("Give exactly one of --paid, --not-paid, --refunded and --kept.")
    if paid is not None:
        finding = PaymentFinding(owner, task_id, "paid", paid)
    elif kept:
        finding = PaymentFinding(owner, task_id, "kept")
    else:
        finding = PaymentFinding(owner, task_id, "not_paid" if not_paid else "refunded", refunded)
    invocation.answer(invocation.daemon.call(tasks.PAYMENT, finding), _task_lines)


@command("cancel")
@_owner_argument
@task_id_argument
def cancel(invocation: Invocation, owner: str, task_id: str) -> None:
    """Stop a running task, and return its payment."""
    invocation.answer(invocation.daemon.call(tasks.CANCEL, TaskKey(owner, task_id)), _task_lines)


@command("forget")
@_owner_argument
@task_id_argument
def forget(invocation: Invocation, owner: str, task_id: str) -> None:
    """Delete a finished task's result.

    The node still remembers the task, so the task never runs again.
    """
    invocation.answer(invocation.daemon.call(tasks.FORGET, TaskKey(owner, task_id)), _task_lines)


task_group = click.Group(
    "task",
    [list_tasks, show, follow, output, resolve, refund, payment, cancel, forget],
    help="Manage the tasks that this node sold.\n\nOWNER is the buyer, as `task list` prints it.",
)

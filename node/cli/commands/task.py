"""The `task` commands, which show and resolve the tasks that this node sold."""

import click

from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import task_id_argument, text
from tallynode.node.cli.support.format import history, price, section, timestamp
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import fields, table
from tallynode.wire.admin import tasks
from tallynode.wire.admin.tasks import (
    OutputRange,
    PaymentFinding,
    TaskDetail,
    TaskKey,
    TaskResolution,
    TaskView,
)

_owner_argument = click.argument("owner", type=text)


def _task_lines(task: TaskView) -> list[str]:
    return fields(
        ("task id", task.task_id),
        ("owner", task.owner),
        ("service", task.service),
        ("revision", task.revision),
        ("state", task.state),
        ("detail", task.detail),
        ("price", price(task)),
        ("quote", task.quote_id),
        ("payment", task.payment),
        ("waiting", task.doubt),
        ("transaction", task.transaction),
        ("error", task.error),
        ("updated", timestamp(task.updated_at)),
        ("result", task.result_ref),
    )


def _row(task: TaskView) -> tuple[object, ...]:
    updated = timestamp(task.updated_at)
    return task.owner, task.task_id, task.service, task.state, price(task), task.payment, updated


def _list_lines(sold: list[TaskView]) -> list[str]:
    if not sold:
        return ["This node has sold nothing."]
    headings = ("OWNER", "TASK ID", "SERVICE", "STATE", "PRICE", "PAYMENT", "UPDATED")
    return table(map(_row, sold), headings)


@command("list")
def list_tasks(invocation: Invocation) -> None:
    """List the tasks that this node sold."""
    invocation.answer(invocation.daemon.all_items(tasks.LIST), _list_lines)


def _detail_lines(task: TaskDetail) -> list[str]:
    log = [f"  {line.expandtabs()}" for line in task.log.splitlines()]
    return _task_lines(task) + history(task.history) + section(["log:", *log] if log else [])


@command("show")
@_owner_argument
@task_id_argument
def show(invocation: Invocation, owner: str, task_id: str) -> None:
    """Show a task, its history and its log."""
    invocation.answer(invocation.daemon.call(tasks.SHOW, TaskKey(owner, task_id)), _detail_lines)


@command("output")
@_owner_argument
@task_id_argument
def output(invocation: Invocation, owner: str, task_id: str) -> None:
    """Print a task's whole output.

    A pipe or a file gets the exact bytes. On a terminal, control characters are escaped.
    """
    from base64 import b64encode

    from tallynode.node.cli.support.results import read_pieces

    pieces = read_pieces(invocation.daemon, tasks.OUTPUT, OutputRange(owner=owner, task_id=task_id))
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
    """Record how an interrupted task ended.

    This command never runs the task again, and never refunds its payment.
    """
    if (completed is None) == (failed is None):
        raise click.UsageError("Give exactly one of --completed REF and --failed TEXT.")
    resolution = TaskResolution(owner, task_id, completed=completed, failed=failed)
    invocation.answer(invocation.daemon.call(tasks.RESOLVE, resolution), _task_lines)


@command("refund")
@_owner_argument
@task_id_argument
def refund(invocation: Invocation, owner: str, task_id: str) -> None:
    """Return a task's payment to the buyer.

    A payment is refunded at most once, and not while its task runs.
    """
    invocation.answer(invocation.daemon.call(tasks.REFUND, TaskKey(owner, task_id)), _task_lines)


@command("payment")
@_owner_argument
@task_id_argument
@click.option("--paid", type=text, metavar="TRANSACTION", help="The payment arrived.")
@click.option("--not-paid", is_flag=True, help="The payment did not arrive, and never can.")
@click.option("--refunded", type=text, metavar="TRANSACTION", help="The refund was sent.")
def payment(
    invocation: Invocation,
    owner: str,
    task_id: str,
    paid: str | None,
    not_paid: bool,
    refunded: str | None,
) -> None:
    """Record what the chain shows of a payment or refund.

    Use this for a payment or refund that is unresolved. This command moves no money.
    """
    if (paid is not None) + not_paid + (refunded is not None) != 1:
        raise click.UsageError("Give exactly one of --paid, --not-paid and --refunded.")
    if paid is not None:
        finding = PaymentFinding(owner, task_id, "paid", paid)
    else:
        finding = PaymentFinding(owner, task_id, "not_paid" if not_paid else "refunded", refunded)
    invocation.answer(invocation.daemon.call(tasks.PAYMENT, finding), _task_lines)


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
    [list_tasks, show, output, resolve, refund, payment, forget],
    help="Manage the tasks that this node sold.\n\nOWNER is the buyer, as `task list` prints it.",
)

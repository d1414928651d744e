"""`task …`: what this node sells."""

import click

from tallynode.node.cli.format import Record, history, moment, price, section
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.node.cli.results import pieces
from tallynode.node.cli.terminal import fields, print_pieces, table

_owner = click.argument("owner", type=text)
_task_id = click.argument("task_id", type=text)


def _task(task: Record) -> list[str]:
    return fields(
        ("task id", task["task_id"]),
        ("owner", task["owner"]),
        ("service", task["service"]),
        ("revision", task["revision"]),
        ("state", task["state"]),
        ("detail", task["detail"]),
        ("price", price(task)),
        ("quote", task["quote_id"]),
        ("payment", task["payment"]),
        ("waiting", task.get("doubt")),
        ("transaction", task.get("transaction")),
        ("error", task["error"]),
        ("updated", moment(task["updated_at"])),
        ("result", task["result_ref"]),
    )


def _row(task: Record) -> tuple[object, ...]:
    names = task["owner"], task["task_id"], task["service"]
    return *names, task["state"], price(task), task["payment"], moment(task["updated_at"])


def _tasks(tasks: list[Record]) -> list[str]:
    if not tasks:
        return ["This node has sold nothing."]
    headings = ("OWNER", "TASK ID", "SERVICE", "STATE", "PRICE", "PAYMENT", "UPDATED")
    return table(map(_row, tasks), headings)


@command("list")
def list_tasks(invocation: Invocation) -> None:
    """List what this node sold."""
    invocation.answer(invocation.daemon.get_all("/v1/tasks"), _tasks)


def _log(task: Record) -> list[str]:
    lines = (task["log"] or "").splitlines()
    return section(["log:", *(f"  {line.expandtabs()}" for line in lines)]) if lines else []


@command("show")
@_owner
@_task_id
def show(invocation: Invocation, owner: str, task_id: str) -> None:
    """Show a task, its history and its log."""
    task = invocation.daemon.get("/v1/tasks/show", owner=owner, task_id=task_id)
    invocation.answer(task, lambda task: _task(task) + history(task) + _log(task))


@command("output")
@_owner
@_task_id
def output(invocation: Invocation, owner: str, task_id: str) -> None:
    """Print a task's whole output, exact to a pipe or file."""
    from base64 import b64encode

    output = pieces(invocation.daemon, "/v1/tasks/output", owner=owner, task_id=task_id)
    if invocation.as_json:
        data = b"".join(output)
        invocation.answer({"size": len(data), "base64": b64encode(data).decode()})
    else:
        print_pieces(output)


@command("resolve")
@_owner
@_task_id
@click.option("--completed", type=text, metavar="REF", help="The work was done, with this result.")
@click.option("--failed", type=text, metavar="TEXT", help="The work failed, for this reason.")
def resolve(
    invocation: Invocation, owner: str, task_id: str, completed: str | None, failed: str | None
) -> None:
    """Record how an interrupted task ended.

    It never runs the task again, and never refunds.
    """
    if (completed is None) == (failed is None):
        raise click.UsageError("Give exactly one of --completed REF and --failed TEXT.")
    task = invocation.daemon.post(
        "/v1/tasks/resolve", owner=owner, task_id=task_id, completed=completed, failed=failed
    )
    invocation.answer(task, _task)


@command("refund")
@_owner
@_task_id
def refund(invocation: Invocation, owner: str, task_id: str) -> None:
    """Return a task's payment, once; refused while it runs."""
    task = invocation.daemon.post("/v1/tasks/refund", owner=owner, task_id=task_id)
    invocation.answer(task, _task)


@command("payment")
@_owner
@_task_id
@click.option("--paid", type=text, metavar="TRANSACTION", help="The payment arrived.")
@click.option("--not-paid", is_flag=True, help="It did not arrive, and no longer can.")
@click.option("--refunded", type=text, metavar="TRANSACTION", help="The refund was sent.")
def payment(
    invocation: Invocation, owner: str, task_id: str, **findings: str | bool | None
) -> None:
    """Record what the chain shows of a payment or refund.

    For one that is unresolved. It moves no money.
    """
    given = [(name, value) for name, value in findings.items() if value not in (None, False)]
    if len(given) != 1:
        raise click.UsageError("Give exactly one of --paid, --not-paid and --refunded.")
    [(finding, value)] = given
    fields = {"finding": finding, "transaction": None if value is True else value}
    task = invocation.daemon.post("/v1/tasks/payment", owner=owner, task_id=task_id, **fields)
    invocation.answer(task, _task)


@command("forget")
@_owner
@_task_id
def forget(invocation: Invocation, owner: str, task_id: str) -> None:
    """Drop a finished task's result; it still never runs again."""
    task = invocation.daemon.post("/v1/tasks/forget", owner=owner, task_id=task_id)
    invocation.answer(task, _task)


COMMANDS = [
    click.Group(
        "task",
        [list_tasks, show, output, resolve, refund, payment, forget],
        help="Look after what this node sold.\n\nOWNER is as `task list` prints it.",
    )
]

"""The `unresolved` command, which lists the tasks, orders and payouts that need the operator."""

from collections.abc import Iterator

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support.format import count, duration, price
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.wire.admin.unresolved import UNRESOLVED, UnresolvedEntry, UnresolvedQueues


def _entry_lines(heading: str, entry: UnresolvedEntry, program: str) -> Iterator[str]:
    """`program` is "tallynode" with the user's --config, so that the commands can be pasted."""
    yield f"{heading}: {entry.reason}"
    yield f"  {entry.known}"
    yield f"  Service {entry.service or '-'}, {price(entry)}, {duration(entry.age_secs)} old."
    yield from (f"    {line.replace('tallynode', program, 1)}" for line in entry.commands)
    yield ""


def _is_empty(queues: UnresolvedQueues) -> bool:
    return not (queues.tasks or queues.orders or queues.payouts)


def _summary(queues: UnresolvedQueues) -> str:
    both = f"{count(len(queues.tasks), 'task')} and {count(len(queues.orders), 'order')}"
    return f"{both}, and {count(len(queues.payouts), 'payout')}" if queues.payouts else both


def _queue_lines(queues: UnresolvedQueues, program: str) -> Iterator[str]:
    for task in queues.tasks:
        yield from _entry_lines(f"Task {task.task_id}, sold to {task.owner}", task, program)
    for order in queues.orders:
        yield from _entry_lines(f"Order {order.task_id}, bought from {order.peer}", order, program)
    for payout in queues.payouts:
        yield f"Payout {payout.id}, of {payout.profile} to {payout.to}"
        yield f"  {payout.known}"
        yield f"  {price(payout)}, {duration(payout.age_secs)} old."
        yield ""
    yield "Nothing is unresolved." if _is_empty(queues) else f"Unresolved: {_summary(queues)}."


@command("unresolved")
@click.option("--check", is_flag=True, help="Exit with status 1 if anything is unresolved.")
def unresolved(invocation: Invocation, check: bool) -> None:
    """List the payments and tasks that need a decision, with the commands that resolve them."""
    queues = invocation.daemon.call(UNRESOLVED)
    invocation.answer(queues, lambda _: _queue_lines(queues, invocation.command_line("")))
    if check and not _is_empty(queues):
        raise Failure("unresolved", f"an operator is needed for {_summary(queues)}")

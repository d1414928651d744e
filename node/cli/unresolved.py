"""The queues of what needs an operator."""

from collections.abc import Iterator

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.format import Record, count, duration, price
from tallynode.node.cli.invocation import Invocation, command


def _entry(heading: str, entry: Record, program: str) -> Iterator[str]:
    yield f"{heading}: {entry['reason']}"
    yield f"  {entry['known']}"
    yield f"  Service {entry['service'] or '-'}, {price(entry)}, {duration(entry['age_secs'])} old."
    yield from (f"    {line.replace('tallynode', program, 1)}" for line in entry["commands"])
    yield ""


def _summary(queues: Record) -> str:
    both = f"{count(len(queues['tasks']), 'task')} and {count(len(queues['orders']), 'order')}"
    return f"{both}, and {count(len(queues['payouts']), 'payout')}" if "payouts" in queues else both


def _queues(queues: Record, program: str) -> Iterator[str]:
    for task in queues["tasks"]:
        yield from _entry(f"Task {task['task_id']}, sold to {task['owner']}", task, program)
    for order in queues["orders"]:
        heading = f"Order {order['task_id']}, bought from {order['peer']}"
        yield from _entry(heading, order, program)
    for it in queues.get("payouts", ()):
        yield f"Payout {it['id']}, of {it['profile']} to {it['to']}"
        yield from (f"  {it['known']}", f"  {price(it)}, {duration(it['age_secs'])} old.", "")
    waiting = any(queues.values())
    yield f"Unresolved: {_summary(queues)}." if waiting else "Nothing is unresolved."


@command("unresolved")
@click.option("--check", is_flag=True, help="Exit 1 if anything is unresolved.")
def unresolved(invocation: Invocation, check: bool) -> None:
    """List what needs you, with the commands that settle it."""
    queues = invocation.daemon.get("/v1/unresolved")
    invocation.answer(queues, lambda _: _queues(queues, invocation.spell("")))
    if check and any(queues.values()):
        raise Failure("unresolved", f"an operator is needed for {_summary(queues)}")


COMMANDS = [unresolved]

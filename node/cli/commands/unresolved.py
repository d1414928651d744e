"""The `unresolved` command, which lists everything that needs a decision by the operator."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import text
from tallynode.node.cli.support.format import count, duration, price, timestamp
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.pages import JsonArray, Pages, limit_option, shown
from tallynode.wire.admin.unresolved import (
    UNRESOLVED,
    BalanceEntry,
    PayoutEntry,
    TaskEntry,
    UnresolvedEntry,
    UnresolvedFilter,
    UnresolvedQueues,
)


def _entry_lines(heading: str, entry: UnresolvedEntry, program: str) -> Iterator[str]:
    """`program` is "tallynode" with the user's --config, so that the commands can be pasted."""
    yield f"{heading}: {entry.reason}"
    yield f"  {entry.known}"
    yield f"  Service {entry.service or '-'}, {price(entry)}, {duration(entry.age_secs)} old."
    if isinstance(entry, TaskEntry) and entry.refund_at is not None:
        ending = "closed" if entry.amount is None else "refunded"
        yield f"  Unless you decide first, the task is {ending} at {timestamp(entry.refund_at)}."
    yield from (f"    {line.replace('tallynode', program, 1)}" for line in entry.commands)
    yield ""


def _summary(totals: Counter[str]) -> str:
    both = f"{count(totals['task'], 'task')} and {count(totals['order'], 'order')}"
    others = [count(totals[kind], kind) for kind in ("payout", "balance") if totals[kind]]
    return ", and ".join([both, *others])


def _queue_lines(queues: UnresolvedQueues, program: str) -> Iterator[str]:
    for task in queues.tasks:
        yield from _entry_lines(f"Task {task.task_id}, sold to {task.owner}", task, program)
    for order in queues.orders:
        yield from _entry_lines(f"Order {order.task_id}, bought from {order.peer}", order, program)
    for payout in queues.payouts:
        yield f"Payout {payout.id}, of {payout.profile} to {payout.to}"
        yield from _money_lines(payout, program)
    for balance in queues.balances:
        where = "held for" if balance.side == "seller" else "at"
        yield f"Prepaid balance {where} {balance.peer}: {balance.reason}"
        yield from _money_lines(balance, program)


def _money_lines(entry: PayoutEntry | BalanceEntry, program: str) -> Iterator[str]:
    yield f"  {entry.known}"
    yield f"  {price(entry)}, {duration(entry.age_secs)} old."
    yield from (f"    {line.replace('tallynode', program, 1)}" for line in entry.commands)
    yield ""


def _print_json(invocation: Invocation, pages: Iterable[UnresolvedQueues]) -> None:
    """Print the pages as one object. All tasks come before any order, and the rest comes last."""
    tasks: JsonArray | None = JsonArray(invocation, '{"tasks": ')
    orders, ending = JsonArray(invocation, '"orders": '), "}\n"
    for page in pages:
        if tasks is not None:
            tasks.extend(page.tasks)
            if page.orders:
                tasks.close(", ")
                tasks = None
        orders.extend(page.orders)
        for name, entries in (("balances", page.balances), ("payouts", page.payouts)):
            if entries:
                ending = f', "{name}": {terminal.json_text(entries)}{ending}'
    if tasks is not None:
        tasks.close(", ")
    orders.close(ending)


@command("unresolved")
@click.option("--check", is_flag=True, help="Exit with status 1 if anything is unresolved.")
@click.option("--service", type=text, metavar="ID", help="Only the entries of this service.")
@click.option("--peer", type=text, metavar="PEER", help="Only the entries of this buyer or seller.")
@click.option("--reason", type=text, help="Only entries with this reason, as in outcome_unknown.")
@limit_option
@click.option(
    "--after",
    type=text,
    default=UnresolvedFilter().after,
    metavar="CURSOR",
    help="Continue a list that was cut short.",
)
def unresolved(invocation: Invocation, check: bool, limit: int | None, **filters: Any) -> None:
    """List the payments and tasks that need a decision, with the commands that resolve them."""
    wanted = UnresolvedFilter(**filters)
    pages = Pages(invocation, UNRESOLVED, wanted, _size, shown(invocation, limit))
    totals: Counter[str] = Counter()

    def counted() -> Iterator[UnresolvedQueues]:
        for page in pages:
            totals.update(task=len(page.tasks), order=len(page.orders), payout=len(page.payouts))
            totals.update(balance=len(page.balances))
            yield page

    if invocation.as_json:
        _print_json(invocation, counted())
    else:
        for page in counted():
            terminal.print_lines(_queue_lines(page, invocation.command_line("")))
        nothing = "Nothing is unresolved." if wanted == UnresolvedFilter() else "No entry matches."
        terminal.print_lines([f"Unresolved: {_summary(totals)}." if totals.total() else nothing])
    pages.print_hint()
    if check and totals.total():
        raise Failure("unresolved", f"an operator is needed for {_summary(totals)}")


def _size(page: UnresolvedQueues) -> int:
    return len(page.tasks) + len(page.orders)

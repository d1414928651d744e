"""The market commands that list tasks, and that follow an inbox."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import click
from msgspec import to_builtins

from tallynode.client.failure import Failure
from tallynode.node.cli.commands.market import format
from tallynode.node.cli.commands.market.client import MarketClient, market_command
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import text
from tallynode.wire.admin import market as operations
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market import MarketOperation
from tallynode.wire.admin.market_views import EntryView, MarketTaskPage, MarketTaskView

WATCH_INTERVAL_SECS = 0.5

TaskList = MarketOperation[Any, MarketTaskPage]


def _changed(
    market: MarketClient,
    operation: TaskList,
    params: requests.Inbox,
    known: dict[str, MarketTaskView],
) -> Iterator[MarketTaskView]:
    """Yield the tasks that differ from `known`. A list has its latest changes at the top."""

    def differs(task: MarketTaskView) -> bool:
        old = known.get(task.id)
        return not old or (old.version, old.pending_action) != (task.version, task.pending_action)

    for page in market.pages(operation, params):
        if not (changed := list(filter(differs, page.items))):
            return
        yield from changed


def _whole_list(
    market: MarketClient, operation: TaskList, params: requests.Inbox
) -> list[MarketTaskView]:
    tasks = {task.id: task for task in _changed(market, operation, params, {})}
    if len(tasks) < requests.MAX_PAGE:
        return list(tasks.values())
    # A task that changed while the pages were read has moved to the top, so the top is read again.
    moved = {task.id: task for task in _changed(market, operation, params, tasks)}
    return [*moved.values(), *(task for task in tasks.values() if task.id not in moved)]


@market_command("inbox", profile="optional")
def inbox(market: MarketClient) -> None:
    """List the tasks that wait for you, or are unread. The operator sees the disputes."""
    tasks = _whole_list(market, operations.INBOX, requests.Inbox(actor=market.viewer))
    market.answer(tasks, partial(format.task_table, market, if_empty="Nothing waits for you."))


@market_command("tasks", profile="optional")
@click.option(
    "--listing", type=text, metavar="ID", help="List only the applications to this listing."
)
def list_tasks(market: MarketClient, listing: str | None) -> None:
    """List your tasks, beginning with the one that changed last."""
    params = requests.ListTasks(actor=market.viewer, listing=listing)
    tasks = _whole_list(market, operations.TASKS, params)
    market.answer(tasks, partial(format.task_table, market, if_empty="No tasks."))


def _print_change(market: MarketClient, task: MarketTaskView, printed_version: int) -> None:
    entries: list[EntryView] = []
    if (after := max(printed_version, task.version - task.unread, 0)) < task.version:
        params = requests.Show(actor=market.viewer, task=task.id, after=after, peek=True)
        pages = market.pages(operations.SHOW, params)
        entries = [entry for page in pages for entry in page.thread if entry.number <= task.version]
    if market.invocation.as_json:
        terminal.print_json(to_builtins(task) | {"thread": to_builtins(entries)}, one_line=True)
    else:
        terminal.print_lines(format.change_lines(market, task, entries))


@market_command("watch", profile="optional")
def watch(market: MarketClient) -> None:
    """Print your inbox, and then each change to it, with the unread entries.

    This marks nothing as read; `show` does. With --json, each change is one line of JSON.
    """
    market.invocation.json_lines = True
    params, last_error = requests.Inbox(actor=market.viewer), None
    known: dict[str, MarketTaskView] = {}
    market.read(operations.INBOX, params)  # A wrong profile or peer fails here, and at once.
    terminal.print_note("Watching. Ctrl-C stops.")
    try:
        while True:
            try:
                for task in reversed(list(_changed(market, operations.INBOX, params, known))):
                    _print_change(market, task, known[task.id].version if task.id in known else 0)
                    known[task.id] = task
                last_error = None
            except Failure as failure:
                if failure.code != "unreachable":
                    raise
                if last_error is None:
                    terminal.print_note(f"The market does not answer: {failure.detail}")
                last_error = failure
            time.sleep(WATCH_INTERVAL_SECS)
    except KeyboardInterrupt:
        market.invocation.answer_nothing()  # Ctrl-C is the normal way to stop watching.
        raise


COMMANDS = [inbox, list_tasks, watch]

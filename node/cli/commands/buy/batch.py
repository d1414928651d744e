"""Buys the tasks of a batch, several at a time.

The command keeps no record of its own. A second run resumes from the orders in the journal.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator

from msgspec import to_builtins

from tallynode.client.connection import PendingCall
from tallynode.client.failure import Failure
from tallynode.client.purchases import cause_of
from tallynode.node.cli.commands.buy.batch_plan import PlannedTask
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.format import count, duration, in_tokens
from tallynode.node.cli.support.invocation import Invocation, interrupted
from tallynode.node.cli.support.orders import NoOrder, succeeded
from tallynode.node.cli.support.progress import REDRAW_SECS
from tallynode.wire.admin.common import TokenView
from tallynode.wire.admin.orders import ANY_PEER, BUY, BuyReply, BuyRequest
from tallynode.wire.admin.status import STATUS

_HOW_TO_RESUME = "The same command resumes the batch, and buys nothing twice."

_Result = BuyReply | NoOrder


class _BatchRun:
    """Keeps up to `jobs` purchases open at the daemon, and prints their results in order."""

    def __init__(
        self,
        invocation: Invocation,
        tasks: list[PlannedTask],
        jobs: int,
        wait: bool,
        max_price: str | None,
        max_wait: int | None,
    ) -> None:
        self._invocation, self._tasks, self._jobs = invocation, tasks, jobs
        self._wait, self._max_price, self._max_wait = wait, max_price, max_wait
        self._waiting = deque(tasks)
        self._open: dict[PendingCall[BuyReply], PlannedTask] = {}
        self._unreachable: dict[str, Failure] = {}  # The key is the provider's node id.
        self._results: dict[int, _Result] = {}  # The key is the line number.
        self._printed = 0
        self._progress = terminal.ProgressLine()

    def run(self) -> None:
        began = time.monotonic()
        try:
            while self._waiting or self._open:
                while self._waiting and self._has_room(self._waiting[0]):
                    self._begin(self._waiting.popleft())
                if self._open:
                    self._progress.show(
                        f"[{duration(time.monotonic() - began)}] {len(self._results)} of "
                        f"{len(self._tasks)} done, {len(self._open)} under way"
                    )
                    self._invocation.daemon.advance(REDRAW_SECS)
                for ended in [call for call in self._open if call.ended]:
                    self._end(self._open.pop(ended), ended)
                self._print_in_order()
        finally:
            self._progress.clear()

    def answer(self, stopped_by: Failure) -> list[_Result]:
        """Print and return every task's result. A task that has none yet reports `stopped_by`."""
        results = [
            self._results.get(task.line.number) or NoOrder.after(task.task_id, stopped_by)
            for task in self._tasks
        ]
        rows = zip(self._tasks, results, strict=True)
        self._invocation.answer(
            [{"line": task.line.number} | to_builtins(result) for task, result in rows]
        )
        return results

    def _has_room(self, task: PlannedTask) -> bool:
        # Beyond the provider's own limit, the batch's tasks would only wait for each other, which
        # would use up the time that --max-wait allows them.
        same_service = sum(
            (other.node_id, other.line.service) == (task.node_id, task.line.service)
            for other in self._open.values()
        )
        return len(self._open) < self._jobs and same_service < (task.max_in_flight or self._jobs)

    def _begin(self, task: PlannedTask) -> None:
        line, obstacle = task.line, task.obstacle or self._unreachable.get(task.node_id)
        if obstacle and not task.is_resumed:
            self._results[line.number] = NoOrder.after(task.task_id, obstacle)
            return
        request = BuyRequest(
            task.node_id,
            line.service,
            line.prompt,
            task.task_id,
            wait=self._wait,
            max_price=self._max_price,
            max_wait_secs=self._max_wait,
        )
        self._open[self._invocation.daemon.begin(BUY, request)] = task

    def _end(self, task: PlannedTask, call: PendingCall[BuyReply]) -> None:
        try:
            order = self._results[task.line.number] = call.result()
        except Failure as failure:
            self._results[task.line.number] = NoOrder.after(task.task_id, failure)
            return
        # The provider's other tasks are skipped. Each would take most of a minute to fail too.
        if order.refusal and order.refusal.reason == "unreachable" and task.node_id != ANY_PEER:
            cause = f"not tried, because {task.line.peer} has stopped answering"
            self._unreachable[task.node_id] = Failure("unreachable", cause)

    def _print_in_order(self) -> None:
        while not self._invocation.as_json and self._printed < len(self._tasks):
            number = self._tasks[self._printed].line.number
            if (result := self._results.get(number)) is None:
                return
            self._progress.clear()
            terminal.print_lines(_result_lines(number, result))
            self._printed += 1


def _result_lines(number: int, result: _Result) -> Iterator[str]:
    yield f"line {number}, task {result.task_id}: {result.state}"
    if isinstance(result, NoOrder):
        body = result.error
    elif result.result is not None:
        body = result.result
    elif result.result_file is not None:
        body = f"The result is too long to print, or is not text. It is in {result.result_file}"
    elif result.result_error is not None:
        body = f"The result has not come: {result.result_error}"
    else:
        body = cause_of(result) or ""
    # The text is indented, so that a result cannot be mistaken for the heading of another task.
    for line in body.splitlines():
        yield f"  {line.expandtabs()}"


def _summary(
    tasks: list[PlannedTask], results: list[_Result], tokens: list[TokenView]
) -> list[str]:
    states = Counter(result.state for result in results)
    outcome = ", ".join(f"{number} {state}" for state, number in states.most_common())
    lines = [f"{count(len(tasks), 'task')}: {outcome}."]
    spent: Counter[tuple[str, str]] = Counter()
    for task, order in zip(tasks, results, strict=True):
        if task.is_resumed or isinstance(order, NoOrder) or order.phase == "refunded":
            continue
        if order.transaction and order.network and order.asset and order.amount:
            spent[order.network, order.asset] += int(order.amount)
    for (network, asset), total in spent.items():
        shown = in_tokens(total, network, asset, tokens) or f"{total} {asset}"
        lines.append(f"Paid {shown} on {network}.")
    if resumed := sum(task.is_resumed for task in tasks):
        lines.append(f"{resumed} had been ordered before. A new --batch-id would buy them again.")
    return lines


def buy_batch(
    invocation: Invocation,
    tasks: list[PlannedTask],
    jobs: int,
    *,
    wait: bool,
    max_price: str | None,
    max_wait: int | None,
) -> None:
    tokens = invocation.daemon.call(STATUS).tokens
    batch = _BatchRun(invocation, tasks, jobs, wait, max_price, max_wait)
    try:
        batch.run()
    except KeyboardInterrupt:
        note = "The tasks that are under way go on in the daemon. No more tasks are started."
        terminal.print_note("", note, _HOW_TO_RESUME)
        batch.answer(interrupted())
        raise
    except Failure as failure:
        batch.answer(failure)
        failure.detail += f"\n{_HOW_TO_RESUME}"
        raise
    results = batch.answer(interrupted())
    terminal.print_note(" ".join(_summary(tasks, results, tokens)))
    if failed := sum(
        isinstance(result, NoOrder) or not succeeded(result, wait) for result in results
    ):
        goal = "completed" if wait else "accepted"
        detail = (
            f"{failed} of {count(len(tasks), 'task')} not {goal}\n"
            "The same command tries the refused tasks again. A task that ran is never run again."
        )
        raise Failure("batch_incomplete", detail)

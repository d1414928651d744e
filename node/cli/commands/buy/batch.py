"""Buys the tasks of a batch, several at a time.

The command keeps no record of its own. A second run resumes from the orders in the journal.

`batch_file.py` and `batch_table.py` read the rows, and `batch_input.py` makes a prompt of each.
`batch_plan.py` checks them all, `batch_money.py` adds up their prices, and `batch_output.py` writes
the results.
"""

import tempfile
import time
from collections import Counter, deque

from msgspec import Struct, to_builtins

from tallynode.client.connection import PendingCall
from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.commands.buy import batch_output
from tallynode.node.cli.commands.buy.batch_file import MAX_FAULTS_SHOWN
from tallynode.node.cli.commands.buy.batch_money import Budget
from tallynode.node.cli.commands.buy.batch_output import OutputFile, Result
from tallynode.node.cli.commands.buy.batch_plan import BatchSource, Plan, PlannedTask, make_plan
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.format import count, duration
from tallynode.node.cli.support.invocation import Invocation, interrupted
from tallynode.node.cli.support.orders import NoOrder, succeeded
from tallynode.node.cli.support.pages import JsonArray
from tallynode.node.cli.support.progress import REDRAW_SECS, filled_bar
from tallynode.wire.admin.orders import ANY_PEER, BUY, BuyReply, BuyRequest
from tallynode.wire.admin.status import STATUS

# Results are written in the file's order. While one task is slow, later tasks are bought until this
# many rows, or this many characters of prompts and results, wait in memory.
MAX_WAITING_ROWS = 1000
MAX_WAITING_CHARACTERS = 32 << 20

_HOW_TO_RESUME = "The same command resumes the batch, and buys nothing twice."
_SKIPPED = NoOrder(task_id="", state="skipped", error="The row has no input.", code="empty_row")


class RunOptions(Struct, frozen=True, kw_only=True):
    """The options of `buy` that say how a batch is bought, and where its results go."""

    jobs: int
    wait: bool
    max_price: str | None
    max_total: str | None
    max_wait: int | None
    output: str | None


class _Begun:
    """A task that has been begun and has not been reported yet."""

    def __init__(self, task: PlannedTask) -> None:
        self.task = task
        self.result: Result | None = None
        self.characters = len(task.prompt)


class _BatchRun:
    """Keeps up to `jobs` purchases open at the daemon, and reports their results in order."""

    def __init__(
        self,
        invocation: Invocation,
        plan: Plan,
        options: RunOptions,
        budget: Budget,
        output: OutputFile | None,
    ) -> None:
        self._invocation, self._plan, self._options = invocation, plan, options
        self._budget, self._output = budget, output
        self._tasks = iter(plan)
        self._next = next(self._tasks, None)
        self._unreported: deque[_Begun] = deque()
        self._waiting_characters = 0
        self._open: dict[PendingCall[BuyReply], _Begun] = {}
        self._unreachable: dict[str, Failure] = {}  # The key is the provider's node id.
        self._json = JsonArray(invocation) if invocation.as_json else None
        self._progress = terminal.ProgressLine()
        self._began, self._newly_done = time.monotonic(), 0
        self.states: Counter[str] = Counter()
        self.failed = 0

    def run(self) -> None:
        try:
            while self._next or self._unreported:
                while self._next and self._has_room(self._next):
                    self._unreported.append(begun := _Begun(self._next))
                    self._waiting_characters += begun.characters
                    self._next = next(self._tasks, None)
                    self._begin(begun)
                if self._open:
                    self._show_progress()
                    self._invocation.daemon.advance(REDRAW_SECS)
                for ended in [call for call in self._open if call.ended]:
                    self._end(self._open.pop(ended), ended)
                while self._unreported and (result := self._unreported[0].result):
                    self._report(self._unreported[0].task, result)
                    self._waiting_characters -= self._unreported.popleft().characters
        finally:
            self._progress.clear()

    def close_json(self, stopped_by: Failure) -> None:
        """Complete the list that --json prints. A task with no result reports `stopped_by`."""
        if self._json is None:
            return
        for begun in self._unreported:
            self._print_json(begun.task, begun.result or _stopped(begun.task, stopped_by))
        while self._next:
            self._print_json(self._next, _stopped(self._next, stopped_by))
            self._next = next(self._tasks, None)
        self._json.close()

    def _has_room(self, task: PlannedTask) -> bool:
        # Beyond the provider's own limit, the batch's tasks would only wait for each other, which
        # would use up the time that --max-wait allows them.
        same_service = sum(
            (other.task.node_id, other.task.service) == (task.node_id, task.service)
            for other in self._open.values()
        )
        return (
            len(self._open) < self._options.jobs
            and same_service < (task.max_in_flight or self._options.jobs)
            and len(self._unreported) < MAX_WAITING_ROWS
            and self._waiting_characters < MAX_WAITING_CHARACTERS
        )

    def _begin(self, begun: _Begun) -> None:
        task = begun.task
        obstacle = Failure(*task.obstacle) if task.obstacle else self._unreachable.get(task.node_id)
        if task.task_id is None or (obstacle and not task.is_resumed):
            self._set_result(begun, _stopped(task, obstacle))
            return
        request = BuyRequest(task.node_id, task.service, "", task.task_id, wait=self._options.wait)
        request.max_price, request.max_wait_secs = self._budget.cap(task), self._options.max_wait
        try:
            request = self._invocation.client.with_inputs(request, task.prompt, task.files)
        except Failure as failure:
            if failure.exit_status is Exit.NO_DAEMON:
                raise
            self._set_result(begun, _stopped(task, failure))
            return
        self._open[self._invocation.daemon.begin(BUY, request)] = begun

    def _end(self, begun: _Begun, call: PendingCall[BuyReply]) -> None:
        task = begun.task
        try:
            order = call.result()
        except Failure as failure:
            self._set_result(begun, _stopped(task, failure))
            return
        self._set_result(begun, order)
        self._budget.record(task, order)
        # The provider's other tasks are skipped. Each would take most of a minute to fail too.
        if order.refusal and order.refusal.reason == "unreachable" and task.node_id != ANY_PEER:
            cause = f"not tried, because {task.peer} has stopped answering"
            self._unreachable[task.node_id] = Failure("unreachable", cause)

    def _set_result(self, begun: _Begun, result: Result) -> None:
        characters = len(result.result or "") if isinstance(result, BuyReply) else 0
        begun.result = result
        begun.characters += characters
        self._waiting_characters += characters
        self._newly_done += result is not _SKIPPED and not begun.task.is_resumed
        self.states[result.state] += 1

    def _show_progress(self) -> None:
        if not self._progress.is_visible:
            return
        plan, done, elapsed = self._plan, self.states.total(), time.monotonic() - self._began
        line = f"{filled_bar(done, plan.rows)} {done} of {plan.rows} done"
        line += f", {len(self._open)} under way"
        if self._newly_done:
            new_left = plan.rows - plan.resumed - plan.skipped - self._newly_done
            line += f", {duration(elapsed * new_left / self._newly_done)} left"
        self._progress.show(line)

    def _report(self, task: PlannedTask, result: Result) -> None:
        has_failed = result is not _SKIPPED and (
            isinstance(result, NoOrder) or not succeeded(result, self._options.wait)
        )
        self.failed += has_failed
        lines = batch_output.result_lines(task.row.number, result)
        if self._output is not None:
            self._output.write(task, result)
            if has_failed and self.failed <= MAX_FAULTS_SHOWN:
                self._progress.clear()
                terminal.print_note(*lines)
        elif self._json is None:
            self._progress.clear()
            terminal.print_lines(lines)
        self._print_json(task, result)

    def _print_json(self, task: PlannedTask, result: Result) -> None:
        if self._json is not None:
            self._json.extend([{"line": task.row.number} | to_builtins(result)])


def _stopped(task: PlannedTask, failure: Failure | None) -> NoOrder:
    if task.task_id is None or failure is None:
        return _SKIPPED
    return NoOrder.after(task.task_id, failure)


def _summary(plan: Plan, states: Counter[str], budget: Budget) -> str:
    outcome = ", ".join(f"{number} {state}" for state, number in states.most_common())
    sentences = [f"{count(plan.rows, 'task')}: {outcome}.", *budget.paid_sentences()]
    if plan.resumed:
        sentences.append(f"{plan.resumed} came from an earlier run.")
        sentences.append("A new --batch-id would buy those again.")
    return " ".join(sentences)


def _incomplete(plan: Plan, run: _BatchRun, wait: bool) -> Failure:
    lines = [
        f"{run.failed} of {count(plan.rows, 'task')} not {'completed' if wait else 'accepted'}",
        "The same command tries the refused tasks again. With --retry-failed, it also buys the "
        "failed, cancelled and refunded tasks again.",
    ]
    if run.states["interrupted"]:
        lines.append(
            "An interrupted task is paid for, so it is bought again only once its provider has "
            "refunded it, or you have closed it with `order resolve`."
        )
    return Failure("batch_incomplete", "\n".join(lines))


def buy_batch(invocation: Invocation, source: BatchSource, options: RunOptions) -> None:
    batch_output.require_other_file(options.output, source.file)
    status = invocation.daemon.call(STATUS)
    with tempfile.TemporaryFile() as spool:
        plan = make_plan(invocation.daemon, source, status.peers, spool)
        budget = Budget(plan, status.tokens, options.max_price, options.max_total)
        terminal.print_note(budget.total_sentence())
        with batch_output.open_output(invocation, options.output, plan) as output:
            run = _BatchRun(invocation, plan, options, budget, output)
            try:
                run.run()
            except KeyboardInterrupt:
                note = (
                    "The tasks that are under way go on in the daemon. No more tasks are started."
                )
                terminal.print_note("", note, _HOW_TO_RESUME)
                run.close_json(interrupted())
                raise
            except Failure as failure:
                # Whatever stopped the command, a task that it has begun may have been paid for.
                run.close_json(failure if failure.exit_status is Exit.NO_DAEMON else interrupted())
                failure.detail += f"\n{_HOW_TO_RESUME}"
                raise
            run.close_json(interrupted())
    terminal.print_note(_summary(plan, run.states, budget))
    if run.failed:
        raise _incomplete(plan, run, options.wait)

"""Buying the tasks of a batch, several at once. Only the journal records how far it got."""

import time
from collections import Counter, deque
from collections.abc import Iterator

from tallynode.client.connection import Exchange
from tallynode.client.failure import Failure
from tallynode.node.cli import terminal
from tallynode.node.cli.batch_plan import Task
from tallynode.node.cli.format import Record, count, duration, in_units, price
from tallynode.node.cli.invocation import Invocation
from tallynode.node.cli.orders import cause_of
from tallynode.node.cli.purchase import ANY, TICK_SECS, interrupted, succeeded, without_order

_RESUME = "The same command resumes the batch, and buys nothing twice."


class _Run:
    def __init__(self, invocation: Invocation, tasks: list[Task], jobs: int, terms: Record) -> None:
        self._invocation, self._tasks, self._jobs, self._terms = invocation, tasks, jobs, terms
        self._waiting = deque(tasks)
        self._open: dict[Exchange, Task] = {}
        self._absent: dict[str, Failure] = {}
        self._results: dict[int, Record] = {}
        self._printed = 0
        self._progress = terminal.ProgressLine()

    def finish(self) -> None:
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
                    self._invocation.daemon.advance(TICK_SECS)
                for exchange in [it for it in self._open if it.ended]:
                    self._end(self._open.pop(exchange), exchange)
                self._print_in_order()
        finally:
            self._progress.clear()

    def results(self, otherwise: Failure) -> list[Record]:
        return [
            {"line": task.line.number}
            | (self._results.get(task.line.number) or without_order(task.task_id, otherwise))
            for task in self._tasks
        ]

    def _has_room(self, task: Task) -> bool:
        """Past the provider's own limit, our tasks would wait on each other until they gave up."""
        rivals = sum(
            (it.node_id, it.line.service) == (task.node_id, task.line.service)
            for it in self._open.values()
        )
        return len(self._open) < self._jobs and rivals < (task.max_in_flight or self._jobs)

    def _begin(self, task: Task) -> None:
        line = task.line
        if not task.is_resumed and (why := task.obstacle or self._absent.get(task.node_id)):
            self._results[line.number] = without_order(task.task_id, why)
            return
        work = {"service": line.service, "prompt": line.prompt, "task_id": task.task_id}
        daemon = self._invocation.daemon
        self._open[daemon.begin_post("/v1/buy", peer=task.node_id, **work, **self._terms)] = task

    def _end(self, task: Task, exchange: Exchange) -> None:
        try:
            result = exchange.value()
        except Failure as failure:
            result = without_order(task.task_id, failure)
        self._results[task.line.number] = result
        # Otherwise each remaining task would take most of a minute to learn the same.
        if (result.get("refusal") or {}).get("reason") == "unreachable" and task.node_id != ANY:
            why = f"not tried, because {task.line.peer} has stopped answering"
            self._absent[task.node_id] = Failure("unreachable", why)

    def _print_in_order(self) -> None:
        while not self._invocation.as_json and self._printed < len(self._tasks):
            number = self._tasks[self._printed].line.number
            if (result := self._results.get(number)) is None:
                return
            self._progress.clear()
            terminal.print_lines(_readable(number, result))
            self._printed += 1


def _readable(number: int, result: Record) -> Iterator[str]:
    cause = result["error"] if "code" in result else cause_of(result)
    yield f"line {number}, task {result['task_id']}: {result['state']}"
    # Indented, so that no result can pass for the heading of another.
    for line in (result.get("result") or result["result_ref"] or cause or "").splitlines():
        yield f"  {line.expandtabs()}"


def _summary(tasks: list[Task], results: list[Record], tokens: list[Record]) -> list[str]:
    states = Counter(result["state"] for result in results)
    outcome = ", ".join(f"{number} {state}" for state, number in states.most_common())
    lines = [f"{count(len(tasks), 'task')}: {outcome}."]
    spent: Counter[tuple[str, str]] = Counter()
    for task, it in zip(tasks, results, strict=True):
        if not task.is_resumed and it.get("transaction") and it["phase"] != "refunded":
            spent[it["asset"], it["network"]] += int(it["amount"])
    for (asset, network), amount in spent.items():
        total: Record = {"amount": amount, "asset": asset, "network": network}
        lines.append(f"Paid {price(total | {'price': in_units(total, 'amount', tokens)})}.")
    if resumed := sum(task.is_resumed for task in tasks):
        lines.append(f"{resumed} had been ordered before. A new --batch-id would buy them anew.")
    return lines


def buy_batch(invocation: Invocation, tasks: list[Task], jobs: int, terms: Record) -> None:
    tokens = invocation.daemon.get("/v1/status").get("tokens", [])
    run = _Run(invocation, tasks, jobs, terms)
    try:
        run.finish()
    except KeyboardInterrupt:
        terminal.print_note("", "Tasks under way go on in the daemon; no more are begun.", _RESUME)
        invocation.answer(run.results(interrupted()))
        raise
    except Failure as failure:
        invocation.answer(run.results(failure))
        failure.detail += f"\n{_RESUME}"
        raise
    results = run.results(interrupted())
    invocation.answer(results)
    terminal.print_note(" ".join(_summary(tasks, results, tokens)))
    if failed := sum(not succeeded(result, terms["wait"]) for result in results):
        goal = "completed" if terms["wait"] else "accepted"
        detail = (
            f"{failed} of {count(len(tasks), 'task')} not {goal}\n"
            "The same command tries again what was refused. A task that ran is never run again."
        )
        raise Failure("batch_incomplete", detail)

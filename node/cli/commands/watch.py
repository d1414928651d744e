"""The `watch` command, which prints each change to a task or an order as it happens."""

import time

import click

from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import text
from tallynode.node.cli.support.following import progress_text
from tallynode.node.cli.support.format import count, peer_of, timestamp
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.wire.admin.events import (
    EVENTS,
    EventFilter,
    EventLine,
    HelloEvent,
    LaggedEvent,
    OrderEvent,
    TaskEvent,
)
from tallynode.wire.admin.follow import OutputEvent, ProgressEvent


def _print_event(event: EventLine) -> None:
    # A task or an order is named by the arguments that `task show` or `order show` takes.
    match event:
        case HelloEvent():
            terminal.print_note("Watching. Ctrl-C stops.")
        case LaggedEvent():
            terminal.print_lines([f"Missed {count(event.missed, 'event')}: they came too fast."])
        case TaskEvent(task=task):
            _print_change(event, f"task  {task.owner} {task.task_id}", task.service)
        case OrderEvent(order=order):
            _print_change(event, f"order {peer_of(order)} {order.task_id}", order.service)
        case ProgressEvent():
            _print_report(event, f"progress: {progress_text(event)}")
        case OutputEvent():
            _print_report(event, f"output: {event.text or f'{len(event.data)} bytes'}")


def _print_report(event: ProgressEvent | OutputEvent, report: str) -> None:
    name = f"task  {event.owner}" if event.peer is None else f"order {event.peer}"
    terminal.print_lines([f"{timestamp(int(time.time()))}  {name} {event.task_id}  {report}"])


def _print_change(event: TaskEvent | OrderEvent, name: str, service: str | None) -> None:
    terminal.print_lines([f"{timestamp(event.at)}  {name}  {service or '-'}  {event.event}"])


@command("watch")
@click.option("--task-id", type=text, metavar="ID", help="Follow only this task.")
@click.option("--changes-only", is_flag=True, help="Leave out progress and output.")
def watch(invocation: Invocation, task_id: str | None, changes_only: bool) -> None:
    """Follow sales and purchases as they happen, with the progress and output of each task.

    With --json, each event is printed as one line of JSON.
    """
    from tallynode.client.connection import DaemonLost

    invocation.json_lines = True
    daemon = invocation.daemon
    stream = daemon.begin(EVENTS, EventFilter(task_id, live=not changes_only))
    try:
        while not stream.ended:
            daemon.advance()
            for event in stream.take_events():
                if invocation.as_json:
                    terminal.print_json(event, one_line=True)
                else:
                    _print_event(event)
        stream.body()  # This raises the failure if the daemon refused the request.
    except DaemonLost:
        pass
    except KeyboardInterrupt:
        invocation.answer_nothing()  # Ctrl-C is the normal way to stop watching.
        raise
    raise Failure("daemon_lost", "the daemon has stopped, or no longer answers", Exit.NO_DAEMON)

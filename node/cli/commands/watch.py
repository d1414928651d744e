"""The `watch` command, which prints each change to a task or an order as it happens."""

import click

from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import text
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


def _print_change(event: TaskEvent | OrderEvent, name: str, service: str | None) -> None:
    terminal.print_lines([f"{timestamp(event.at)}  {name}  {service or '-'}  {event.event}"])


@command("watch")
@click.option("--task-id", type=text, metavar="ID", help="Follow only this task.")
def watch(invocation: Invocation, task_id: str | None) -> None:
    """Follow sales and purchases as they happen.

    With --json, each event is printed as one line of JSON.
    """
    from tallynode.client.connection import DaemonLost

    invocation.json_lines = True
    daemon = invocation.daemon
    stream = daemon.begin(EVENTS, EventFilter(task_id))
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

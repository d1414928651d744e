"""Following what happens to tasks and orders."""

import click

from tallynode.client.failure import Exit, Failure
from tallynode.node.cli import terminal
from tallynode.node.cli.format import Record, count, moment, peer_of
from tallynode.node.cli.invocation import Invocation, command, text


def _show(event: Record) -> None:
    if event["type"] == "hello":
        terminal.print_note("Watching. Ctrl-C stops.")
    elif event["type"] == "lagged":
        terminal.print_lines([f"Missed {count(event['missed'], 'event')}: they came too fast."])
    elif event["type"] in ("task", "order"):
        kind, it = event["type"], event[event["type"]]
        # In the words and the order that `task show` and `order show` take.
        name = f"{kind:5} {it['owner'] if kind == 'task' else peer_of(it)} {it['task_id']}"
        service = it["service"] or "-"
        terminal.print_lines([f"{moment(event['at'])}  {name}  {service}  {event['event']}"])


@command("watch")
@click.option("--task-id", type=text, metavar="ID", help="Follow only this task.")
def watch(invocation: Invocation, task_id: str | None) -> None:
    """Follow sales and purchases as they happen.

    With --json it prints one event a line, and not one value.
    """
    from tallynode.client.connection import DaemonLost

    invocation.json_lines = True
    daemon = invocation.daemon
    stream = daemon.begin_get("/v1/events", **({} if task_id is None else {"task_id": task_id}))
    try:
        while not stream.ended:
            daemon.advance()
            for event in stream.take_lines():
                if invocation.as_json:
                    terminal.print_json(event, one_line=True)
                else:
                    _show(event)
        stream.body()
    except DaemonLost:
        pass
    except KeyboardInterrupt:
        invocation.answer_nothing()  # This is how a watch is meant to end.
        raise
    raise Failure("daemon_lost", "the daemon has stopped, or no longer answers", Exit.NO_DAEMON)


COMMANDS = [watch]

"""Printing what a running task reports, and asking the user the task's questions."""

import os
import select
from collections.abc import Iterable
from itertools import chain

from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.format import timestamp
from tallynode.node.cli.support.invocation import Invocation
from tallynode.node.cli.support.terminal import STDERR, STDIN, STDOUT
from tallynode.wire.admin import follow, orders
from tallynode.wire.admin.follow import (
    FollowOrder,
    LogEvent,
    OrderEndedEvent,
    OutputEvent,
    ProgressEvent,
    QuestionEvent,
    TaskEndedEvent,
    Update,
)
from tallynode.wire.admin.orders import BuyReply, OrderReply
from tallynode.wire.admin.tasks import TaskKey, TaskView

_KEYBOARD_POLL_SECS = 0.05
_MAX_TYPED_BYTES = 4096  # The longest line that a Linux terminal delivers.


def progress_text(event: ProgressEvent) -> str:
    percent = "" if event.fraction is None else f"[{event.fraction:4.0%}]"
    return f"{percent} {event.text}".strip()


class LivePrinter:
    """Prints partial output on one stream, and progress and the log on standard error.

    A pipe or a file gets the exact bytes of the output. A terminal gets escaped text.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._shares_screen = descriptor == STDERR or os.isatty(descriptor)
        self._progress = terminal.ProgressLine()
        self._printed = bytearray()
        self._is_mid_line = False

    def print(self, event: Update | LogEvent) -> None:
        match event:
            case OutputEvent():
                self._progress.clear()
                self._printed += (data := event.data)
                if self._shares_screen:
                    text = terminal.escape(data.decode(errors="backslashreplace"), keep="\n\t")
                    data, self._is_mid_line = text.encode(), not text.endswith("\n")
                terminal.write(self._descriptor, data)
            case ProgressEvent() if not self._progress.is_visible:
                self.note(progress_text(event))
            case ProgressEvent() if not self._is_mid_line:  # It would overwrite the output.
                self._progress.show(progress_text(event))
            case LogEvent():
                self.note(*(line.expandtabs() for line in event.text.splitlines()))
            case QuestionEvent():
                until = timestamp(event.expires_at)
                self.note(f"The task asks, and waits until {until}:", *event.text.splitlines())

    def note(self, *lines: str) -> None:
        self.end_line()
        terminal.print_note(*lines)

    def end_line(self) -> None:
        self._progress.clear()
        if self._is_mid_line:
            terminal.write(self._descriptor, b"\n")
            self._is_mid_line = False

    def print_rest(self, result: Iterable[bytes]) -> None:
        """Print the rest of a result, or all of a result that does not begin with the output."""
        pieces, start, printed = iter(result), bytearray(), self._printed
        while len(start) <= len(printed) and (piece := next(pieces, None)) is not None:
            start += piece
        # A command's result lacks the final newline of its output.
        if printed and printed in (start, start + b"\n"):
            return
        if start.startswith(printed):
            del start[: len(printed)]
        elif not (self._shares_screen or printed.endswith(b"\n")):
            start[:0] = b"\n"
        terminal.print_pieces(chain([bytes(start)], pieces))


def printer_for(invocation: Invocation) -> LivePrinter:
    """With --json, standard output is kept for the one JSON value."""
    return LivePrinter(STDERR if invocation.as_json else STDOUT)


def _stream_ended() -> Failure:
    return Failure("daemon_lost", "the daemon ended the stream before the task", Exit.NO_DAEMON)


def follow_order(invocation: Invocation, wanted: FollowOrder, printer: LivePrinter) -> BuyReply:
    """Print an order's events until the order ends, and return the order."""
    daemon = invocation.daemon
    stream = daemon.begin(follow.ORDER, wanted)
    question: QuestionEvent | None = None  # The question that the user is being asked.
    try:
        while not stream.ended:
            daemon.advance(_KEYBOARD_POLL_SECS if question else None)
            for event in stream.take_events():
                if isinstance(event, OrderEndedEvent):
                    return event.order
                printer.print(event)
                if isinstance(event, QuestionEvent) and terminal.can_ask():
                    printer.note("Type your reply, and press Enter.")
                    question = event
                elif isinstance(event, QuestionEvent):
                    reply = invocation.command_line("order reply", wanted.peer, wanted.task_id)
                    printer.note(f"To reply:  {reply} TEXT")
            if question and select.select([STDIN], [], [], 0)[0]:
                _send_typed_reply(invocation, wanted, question, printer)
                question = None
    finally:
        printer.end_line()
    stream.body()  # This raises the failure if the daemon refused the request.
    raise _stream_ended()


def _send_typed_reply(
    invocation: Invocation, order: FollowOrder, question: QuestionEvent, printer: LivePrinter
) -> None:
    if not (line := os.read(STDIN, _MAX_TYPED_BYTES)):
        return
    text = line.decode(errors="replace").removesuffix("\n")
    try:
        reply = OrderReply(order.peer, order.task_id, text, question.number)
        invocation.daemon.call(orders.REPLY, reply)
    except Failure as failure:
        retry = invocation.command_line("order reply", order.peer, order.task_id)
        printer.note(f"The reply was not taken: {failure.detail}", f"To try again:  {retry} TEXT")


def follow_task(invocation: Invocation, key: TaskKey, printer: LivePrinter) -> TaskView:
    """Print a sold task's events until the task ends, and return the task."""
    stream = invocation.daemon.begin(follow.TASK, key)
    try:
        while not stream.ended:
            invocation.daemon.advance()
            for event in stream.take_events():
                if isinstance(event, TaskEndedEvent):
                    return event.task
                printer.print(event)
    finally:
        printer.end_line()
    stream.body()
    raise _stream_ended()

"""One worker process, and the jobs that were sent to it."""

import logging
import os
from collections.abc import Callable
from contextlib import closing, suppress

import trio
from attrs import define, field

from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import Job, Outcome, Program
from tallynode.node.executors.process import (
    LINGER_SECS,
    Child,
    describe_exit,
    remainder,
    wait_for_exit,
)
from tallynode.node.executors.throttle import BURST_LINES, ThrottledLog
from tallynode.node.executors.worker import protocol
from tallynode.node.executors.worker.protocol import LineSplitter, Overlong

log = logging.getLogger(__name__)

MAX_STDERR_LINE_BYTES = 2048
_LINES_PER_TURN = 256


@define(eq=False)
class Ticket:
    job: Job
    line: bytes
    waiting: trio.CancelScope = field(factory=trio.CancelScope)  # Cancelled to wake the caller.
    worker: "Worker | None" = None  # Set for good with the first byte that is written.
    ending: Outcome | None = None

    def settle(self, ending: Outcome) -> None:
        self.ending = ending
        self.waiting.cancel()


class Worker:
    """Calls `on_ready` whenever it begins to take jobs, until it is retired."""

    def __init__(self, child: Child, program: Program, on_ready: Callable[[], None]) -> None:
        self.retired = trio.Event()
        self.gone = trio.Event()
        self.died = False  # Rather than being stopped by us.
        self.answered = False
        self._child = child
        self._name = f"{program.argv[0]!r} (process {child.process.pid})"
        self._on_ready = on_ready
        self._sent: dict[str, Ticket] = {}
        # The secrets, or the rest of one job; and at most one cancel for each.
        self._backlog = bytearray(protocol.secrets_line(program))
        self._blocked = trio.Event()
        self._blocked.set()
        self._last_error = ""
        self._saw_work = False
        self._running = trio.CancelScope()
        self._output_closed = trio.Event()
        self._replies = LineSplitter(protocol.line_limit(0))
        self._errors = LineSplitter(MAX_STDERR_LINE_BYTES)
        self._protocol_log = ThrottledLog(log, logging.WARNING)
        self._stderr_log = ThrottledLog(log, logging.DEBUG)  # It may quote a prompt.

    @property
    def idle(self) -> bool:
        return not self._sent

    @property
    def ending(self) -> bool:
        """Whether `gone` will be set within a few seconds."""
        return self._running.cancel_called

    @property
    def ready(self) -> bool:
        return not (self._blocked.is_set() or self.retired.is_set())

    @property
    def load(self) -> int:
        return len(self._sent)

    def take(self, ticket: Ticket) -> bool:
        """Only while it is `ready`. If it says no, the job is unsent and it is ready no more."""
        written = self._write_some(ticket.line)
        if written < len(ticket.line):
            self._blocked.set()
            if not written:
                return False
            self._backlog += ticket.line[written:]
        self._sent[ticket.job.id] = ticket
        self._saw_work |= ticket.job.verb != "health"
        ticket.worker, ticket.line = self, b""
        limit = protocol.line_limit(ticket.job.max_output_bytes)
        self._replies.limit = max(self._replies.limit, limit)
        return True

    def cancel(self, ticket: Ticket) -> None:
        self._backlog += protocol.cancel_line(ticket.job)
        self._blocked.set()

    def forget(self, ticket: Ticket) -> None:
        del self._sent[ticket.job.id]
        if self.retired.is_set():
            self.retire()

    def abandon(self, ticket: Ticket) -> None:
        """It ignored a cancel, and may still be at work: only ending it can stop that."""
        self._protocol_log.write("worker %s did not answer a cancel; replacing it", self._name)
        del self._sent[ticket.job.id]
        self.retire()

    def retire(self) -> None:
        """Take no more jobs, and end once those already sent are over."""
        self.retired.set()
        if self.idle:
            self._running.cancel()

    def stop(self) -> None:
        self.retired.set()
        self._running.cancel()

    async def serve(self) -> None:
        """When this returns or is cancelled, the group has ended and every job has an ending."""
        try:
            with closing(self._child):
                await self._converse()
        finally:
            self.stop()
            ending = outcomes.STOPPED
            if self.died:
                how = describe_exit(self._child.process.returncode)
                report = f"worker {self._name} ended with {len(self._sent)} task(s) running: {how}"
                if self._last_error:
                    report += f"; it last wrote {self._last_error!r}"
                log.warning("%s", report)
                ending = Outcome("lost", error=f"the worker ended ({how})", log=report)
            while self._sent:
                self._sent.popitem()[1].settle(ending)
            self.gone.set()

    async def _converse(self) -> None:
        async with trio.open_nursery() as nursery:
            for task in (self._write, self._read_replies, self._read_errors):
                nursery.start_soon(task)
            try:
                with self._running:
                    await wait_for_exit(self._child.process)
                    self._note_death()
                self._child.stdin.close()
                with trio.move_on_after(LINGER_SECS):
                    await wait_for_exit(self._child.process)
                    await self._output_closed.wait()
            finally:
                await self._child.end()
            nursery.cancel_scope.cancel()
        for line in (*self._replies.feed(remainder(self._child.stdout)), self._replies.finish()):
            self._take_reply(line)
        self._log_errors(remainder(self._child.stderr) + b"\n")

    def _note_death(self) -> None:
        self.died = self.died or not self.ending
        self.stop()

    async def _write(self) -> None:
        """Only for what a full pipe has held back."""
        with suppress(trio.ClosedResourceError):
            while not self.ending:
                await trio.lowlevel.wait_writable(self._child.stdin.fileno())
                if self._backlog:
                    del self._backlog[: self._write_some(self._backlog)]
                if not self._backlog:
                    self._blocked = trio.Event()
                    self._on_ready()
                    await self._blocked.wait()

    def _write_some(self, data: bytes | bytearray) -> int:
        if self.ending:
            return 0
        try:
            return os.write(self._child.stdin.fileno(), data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            self._backlog.clear()
            if self.idle:
                self._note_death()
            else:
                self.died = True
                self.retire()  # It may yet answer for the jobs that it has.
            return 0

    async def _read_replies(self) -> None:
        async for chunk in self._child.stdout:
            for count, line in enumerate(self._replies.feed(bytes(chunk)), 1):
                self._take_reply(line)
                if count % _LINES_PER_TURN == 0:  # Shielded: the rest may hold answers.
                    await trio.lowlevel.cancel_shielded_checkpoint()
        self._output_closed.set()
        self._note_death()

    def _take_reply(self, line: bytes | Overlong) -> None:
        if isinstance(line, Overlong):
            if ticket := self._sent.get(line.id or ""):
                self._settle(ticket, protocol.too_long(ticket.job))
            else:
                self._skip(f'is over {self._replies.limit} bytes, with no known "id" at either end')
        elif line and not line.isspace():
            reply = protocol.parse_reply(line)
            if isinstance(reply, str):
                self._skip(reply)
            elif ticket := self._sent.get(reply.id):
                self._settle(ticket, reply.ending(ticket.job))
            else:
                self._skip("names no running task")

    def _settle(self, ticket: Ticket, ending: Outcome) -> None:
        self.answered = True
        self._sent.pop(ticket.job.id).settle(ending)
        if self.retired.is_set():
            self.retire()

    def _skip(self, fault: str) -> None:
        self._protocol_log.write("worker %s: skipped a line that %s", self._name, fault)

    async def _read_errors(self) -> None:
        async for chunk in self._child.stderr:
            self._log_errors(bytes(chunk))

    def _log_errors(self, chunk: bytes) -> None:
        lines = list(self._errors.feed(chunk))
        self._stderr_log.drop(max(0, len(lines) - BURST_LINES))
        for line in lines[-BURST_LINES:]:
            text = line.head + b"..." if isinstance(line, Overlong) else line.rstrip()
            if text:
                said = text.decode(errors="replace")
                self._stderr_log.write("worker %s: %r", self._name, said)
                # Only before it has seen a prompt: this says why it cannot start.
                self._last_error = "" if self._saw_work else said

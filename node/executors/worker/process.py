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
    ChildProcess,
    describe_exit,
    read_remaining,
    wait_for_exit,
)
from tallynode.node.executors.worker import protocol
from tallynode.node.executors.worker.protocol import LineSplitter, OverlongLine

log = logging.getLogger(__name__)

MAX_STDERR_LINE_BYTES = 2048
_MAX_STDERR_LINES_PER_READ = 100
_LINES_PER_TURN = 256


@define(eq=False)
class PendingJob:
    """A job that is queued or has been sent to a worker, and whose caller is waiting."""

    job: Job
    line: bytes  # The request. It is emptied once a worker has it, to free the memory.
    # The caller waits inside this scope, and `finish` cancels the scope to wake the caller.
    wait_scope: trio.CancelScope = field(factory=trio.CancelScope)
    # This is set when the first byte is written. After that, no other worker gets the job.
    worker: "WorkerProcess | None" = None
    outcome: Outcome | None = None

    def finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.wait_scope.cancel()


class WorkerProcess:
    """Writes jobs to one worker's standard input, and matches the worker's replies to those jobs.

    `on_ready` is called whenever the worker becomes able to take another job. `retired` is set when
    the worker will take no more jobs, and `exited` when its whole process group has ended.
    """

    def __init__(self, child: ChildProcess, program: Program, on_ready: Callable[[], None]) -> None:
        self.retired = trio.Event()
        self.exited = trio.Event()
        self.died = False  # The worker ended of its own accord, and was not stopped by the daemon.
        self.has_answered = False
        self._child = child
        self._name = f"{program.argv[0]!r} (process {child.process.pid})"
        self._on_ready = on_ready
        self._sent: dict[str, PendingJob] = {}
        # Bytes that wait for room in the pipe. They are the secrets or the rest of one request,
        # and at most one cancel for each job. No job is sent while `_blocked` is set.
        self._unwritten = bytearray(protocol.secrets_line(program))
        self._blocked = trio.Event()
        self._blocked.set()
        self._last_error = ""
        self._has_seen_a_prompt = False
        self._run_scope = trio.CancelScope()
        self._output_closed = trio.Event()
        self._replies = LineSplitter(protocol.line_limit(0))
        self._errors = LineSplitter(MAX_STDERR_LINE_BYTES)

    @property
    def idle(self) -> bool:
        return not self._sent

    @property
    def is_stopping(self) -> bool:
        """Whether the process is being ended, so that `exited` will be set within seconds."""
        return self._run_scope.cancel_called

    @property
    def ready(self) -> bool:
        return not (self._blocked.is_set() or self.retired.is_set())

    @property
    def job_count(self) -> int:
        return len(self._sent)

    def send(self, pending: PendingJob) -> bool:
        """Write a job to a worker that is `ready`, and return whether any of the job was written.

        If the pipe is full, the worker stops being `ready` until the pipe has room again.
        """
        written = self._write_some(pending.line)
        if written < len(pending.line):
            self._blocked.set()
            if not written:
                return False
            self._unwritten += pending.line[written:]
        self._sent[pending.job.id] = pending
        self._has_seen_a_prompt |= pending.job.verb != "health"
        pending.worker, pending.line = self, b""
        limit = protocol.line_limit(pending.job.max_output_bytes)
        self._replies.limit = max(self._replies.limit, limit)
        return True

    def cancel(self, pending: PendingJob) -> None:
        self._unwritten += protocol.cancel_line(pending.job)
        self._blocked.set()

    def forget(self, pending: PendingJob) -> None:
        """Stop waiting for a job's reply, and leave the worker running."""
        del self._sent[pending.job.id]
        if self.retired.is_set():
            self.retire()

    def abandon(self, pending: PendingJob) -> None:
        """Retire a worker that ignored a cancel, since only ending the process stops the job."""
        log.warning("worker %s did not answer a cancel; replacing it", self._name)
        del self._sent[pending.job.id]
        self.retire()

    def retire(self) -> None:
        """Send no more jobs, and end the process once the jobs that it has are over."""
        self.retired.set()
        if self.idle:
            self._run_scope.cancel()

    def stop(self) -> None:
        self.retired.set()
        self._run_scope.cancel()

    async def serve(self) -> None:
        """Read the worker's output until the worker ends.

        When this returns or is cancelled, the process group has ended and every job has an outcome.
        """
        try:
            with closing(self._child):
                await self._exchange_lines()
        finally:
            self.stop()
            outcome = outcomes.STOPPED
            if self.died:
                how = describe_exit(self._child.process.returncode)
                report = f"worker {self._name} ended with {len(self._sent)} task(s) running: {how}"
                if self._last_error:
                    report += f"; it last wrote {self._last_error!r}"
                log.warning("%s", report)
                outcome = Outcome("lost", error=f"the worker ended ({how})", log=report)
            while self._sent:
                self._sent.popitem()[1].finish(outcome)
            self.exited.set()

    async def _exchange_lines(self) -> None:
        async with trio.open_nursery() as nursery:
            for task in (self._write_when_blocked, self._read_replies, self._read_errors):
                nursery.start_soon(task)
            try:
                with self._run_scope:
                    await wait_for_exit(self._child.process)
                    self._note_death()
                self._child.stdin.close()
                with trio.move_on_after(LINGER_SECS):
                    await wait_for_exit(self._child.process)
                    await self._output_closed.wait()
            finally:
                await self._child.end()
            nursery.cancel_scope.cancel()
        for line in (
            *self._replies.feed(read_remaining(self._child.stdout)),
            self._replies.finish(),
        ):
            self._handle_reply(line)
        self._log_errors(read_remaining(self._child.stderr) + b"\n")

    def _note_death(self) -> None:
        self.died = self.died or not self.is_stopping
        self.stop()

    async def _write_when_blocked(self) -> None:
        """Write the bytes that `send` and `cancel` left, whenever the pipe has room."""
        with suppress(trio.ClosedResourceError):
            while not self.is_stopping:
                await trio.lowlevel.wait_writable(self._child.stdin.fileno())
                if self._unwritten:
                    del self._unwritten[: self._write_some(self._unwritten)]
                if not self._unwritten:
                    self._blocked = trio.Event()
                    self._on_ready()
                    await self._blocked.wait()

    def _write_some(self, data: bytes | bytearray) -> int:
        if self.is_stopping:
            return 0
        try:
            return os.write(self._child.stdin.fileno(), data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            self._unwritten.clear()
            if self.idle:
                self._note_death()
            else:
                self.died = True
                self.retire()  # The worker closed its input, but may still answer its jobs.
            return 0

    async def _read_replies(self) -> None:
        async for chunk in self._child.stdout:
            for count, line in enumerate(self._replies.feed(bytes(chunk)), 1):
                self._handle_reply(line)
                if count % _LINES_PER_TURN == 0:
                    # Let other tasks run. A cancel must not drop the replies in the other lines.
                    await trio.lowlevel.cancel_shielded_checkpoint()
        self._output_closed.set()
        self._note_death()

    def _handle_reply(self, line: bytes | OverlongLine) -> None:
        if isinstance(line, OverlongLine):
            if pending := self._sent.get(line.id or ""):
                self._finish_job(pending, protocol.too_long(pending.job))
            else:
                self._skip(f'is over {self._replies.limit} bytes, with no known "id" at either end')
        elif line and not line.isspace():
            reply = protocol.parse_reply(line)
            if isinstance(reply, str):
                self._skip(reply)
            elif pending := self._sent.get(reply.id):
                self._finish_job(pending, reply.outcome(pending.job))
            else:
                self._skip("names no running task")

    def _finish_job(self, pending: PendingJob, outcome: Outcome) -> None:
        self.has_answered = True
        self._sent.pop(pending.job.id).finish(outcome)
        if self.retired.is_set():
            self.retire()

    def _skip(self, problem: str) -> None:
        log.warning("worker %s: skipped a line that %s", self._name, problem)

    async def _read_errors(self) -> None:
        async for chunk in self._child.stderr:
            self._log_errors(bytes(chunk))

    def _log_errors(self, chunk: bytes) -> None:
        lines = list(self._errors.feed(chunk))
        # The log would drop most of a flood anyway, so no time is spent on offering every line.
        if (skipped := len(lines) - _MAX_STDERR_LINES_PER_READ) > 0:
            log.debug("worker %s: %d lines of standard error were not logged", self._name, skipped)
        for line in lines[-_MAX_STDERR_LINES_PER_READ:]:
            text = line.head + b"..." if isinstance(line, OverlongLine) else line.rstrip()
            if text:
                decoded = text.decode(errors="replace")
                # Standard error may quote a prompt, so it is logged only at the level debug.
                log.debug("worker %s: %r", self._name, decoded)
                # The last line often says why a worker cannot start, so it goes into the warning
                # about the worker's death. Once the line could quote a prompt, it is not kept.
                self._last_error = "" if self._has_seen_a_prompt else decoded

"""One worker process, and the jobs that were sent to it.

A worker has loaded when it first reads its input, and begins a job when it reads the job's line.
The pipe holds at most one unread job, so a worker that reads a line at a time never has more jobs
in its own buffer than it can begin. An unread job can be taken back and given to another process.

A worker that reads ahead may read while it loads, and then looks like one whose first task hangs.
So a young worker that has read a cancel, and has never written a line, is not replaced. Its job is
*overdue*, and the worker counts as loading until it has answered every overdue job.
"""

import logging
import math
import os
import signal
from collections.abc import Callable
from contextlib import closing, suppress

import trio
from attrs import define, field, frozen
from msgspec.structs import replace

from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import (
    MAX_HELD_OUTPUT_BYTES,
    MAX_LIVE_OUTPUT_BYTES,
    Ask,
    Began,
    Buy,
    CallResult,
    Job,
    JobEvent,
    Log,
    Outcome,
    Output,
    Program,
    Report,
)
from tallynode.node.executors.process import (
    LINGER_SECS,
    ChildProcess,
    describe_exit,
    read_remaining,
    wait_for_exit,
)
from tallynode.node.executors.worker import protocol
from tallynode.node.executors.worker.errors import ErrorLog
from tallynode.node.executors.worker.pipe import RequestPipe
from tallynode.node.executors.worker.protocol import LineSplitter, OverlongLine, WorkerLine

log = logging.getLogger(__name__)

HEALTHY_SECS = 10.0  # A worker that has lived this long counts as having started.
MAX_OPEN_CALLS = 64  # The questions and purchases of one task that have no result yet.
# The daemon lets a question expire after the task's timeout. The job waits this much longer.
QUESTION_MARGIN_SECS = 60.0
_READ_BYTES = 1 << 16
_MAX_WARNINGS_PER_READ = 100


@define(eq=False)
class PendingJob:
    """A job that is queued or has been sent to a worker, and whose caller is waiting."""

    job: Job
    report: Report
    line: bytes  # The request. It is emptied once a worker has read it, to free the memory.
    deadline: float
    # The caller waits inside this scope, and `finish` cancels the scope to wake the caller.
    wait_scope: trio.CancelScope = field(factory=trio.CancelScope)
    worker: "WorkerProcess | None" = None
    has_begun: bool = False  # A worker has read the job, so no other worker may get the job.
    outcome: Outcome | None = None
    is_cancelled: bool = False  # The worker was asked to end the job.
    cancel_position: float = math.inf  # Where that request begins in the worker's input.
    output_bytes: int = 0
    overflow: Outcome | None = None  # The job's outcome, once its partial output is over the limit.
    # For each call that has no result yet: the job's remaining seconds, if the call stops its time.
    open_calls: dict[int, float | None] = field(factory=dict)

    @property
    def is_task(self) -> bool:
        """Whether the job starts work. Only such a job counts towards a worker's concurrency."""
        return self.job.verb == "run"

    def begin(self) -> None:
        self.has_begun, self.line = True, b""
        if self.is_task:
            self._allow(self.job.timeout_secs)
            self.report(Began())

    def _allow(self, secs: float) -> None:
        self.deadline = self.wait_scope.deadline = trio.current_time() + secs

    def add_output(self, data: bytes) -> None:
        room = min(self.job.max_output_bytes, MAX_HELD_OUTPUT_BYTES) - self.output_bytes
        if shown := data[: max(0, min(room, MAX_LIVE_OUTPUT_BYTES - self.output_bytes))]:
            self.report(Output(shown))
        self.output_bytes += len(data)
        # Cancelling a job does not end external work, so the limit is then left to the result.
        if len(data) > room and not self.job.program.reattach:
            self.overflow = protocol.too_long(self.job)
            self.wait_scope.cancel()

    def open_call(self, call: Ask | Buy) -> None:
        is_stopped = any(secs is not None for secs in self.open_calls.values())
        self.open_calls[call.call] = None
        if isinstance(call, Ask) and not is_stopped:
            self.open_calls[call.call] = self.deadline - trio.current_time()
            self._allow(self.job.timeout_secs + QUESTION_MARGIN_SECS)
        self.report(call)

    def close_call(self, number: int) -> None:
        if (remaining_secs := self.open_calls.pop(number)) is not None:
            self._allow(remaining_secs)

    def finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.wait_scope.cancel()


@frozen
class _UnreadJob:
    """The job that lies in the pipe, with the positions of its line."""

    pending: PendingJob
    start: int
    end: int
    sent_at: float


class WorkerProcess:
    """Writes jobs to one worker's standard input, and matches the worker's replies to those jobs.

    `on_change` is called when the worker may have become able to take a job, or has ceased to be.
    `requeue` is called with a job that was taken back unread. `retired` is set when the worker will
    take no more jobs, and `exited` when its whole process group has ended.
    """

    def __init__(
        self,
        child: ChildProcess,
        program: Program,
        on_change: Callable[[], None],
        requeue: Callable[[PendingJob], None],
    ) -> None:
        self.retired = trio.Event()
        self.exited = trio.Event()
        self.died = False  # The worker ended of its own accord, and was not stopped by the daemon.
        self.has_answered = False
        self.first_line_secs: float | None = None  # The worker's age when it first wrote a line.
        self.lifetime_secs = 0.0  # This is set when the worker stops.
        self._child = child
        self._program = program
        self._name = f"{program.argv[0]!r} (process {child.process.pid})"
        self._on_change = on_change
        self._requeue = requeue
        self._started_at = trio.current_time()
        self._input = RequestPipe(child.stdin)
        self._has_input = trio.Event()
        self._first_byte_end: int | None = None  # The position after `protocol.FIRST_BYTE`.
        self._reads_input = False
        self._stated_concurrency: int | None = None
        self._unread: _UnreadJob | None = None
        self._running: dict[str, PendingJob] = {}
        self._overdue: dict[str, float] = {}  # The timeout of each overdue job, by the job's id.
        self._overdue_scope = trio.CancelScope()  # The worker is replaced at this deadline.
        self._task_count = 0
        self._has_begun_a_job = False
        self._run_scope = trio.CancelScope()
        self._output_closed = trio.Event()
        self._replies = LineSplitter(protocol.line_limit(0))
        self._warnings_left = 0
        self._errors = ErrorLog(self._name, (secret for _, secret in program.secrets))

    @property
    def is_stopping(self) -> bool:
        """Whether the process is being ended, so that `exited` will be set within seconds."""
        return self._run_scope.cancel_called

    @property
    def is_ready(self) -> bool:
        """Whether the worker has loaded and is not retired. A ready worker may be busy."""
        return self._has_loaded and not self._overdue and not self.retired.is_set()

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self._running and self._unread is None

    @property
    def _has_loaded(self) -> bool:
        return self._reads_input and self._stated_concurrency != 0

    @property
    def job_count(self) -> int:
        """The number of jobs that the worker has begun and not answered."""
        return len(self._running)

    @property
    def stalled_secs(self) -> float:
        """For how long a job has lain in the pipe, if the worker has nothing else to do."""
        if self._unread is None or self._running:
            return 0
        return trio.current_time() - self._unread.sent_at

    @property
    def start_error(self) -> str | None:
        """Why a worker that has exited could not start, or None if the worker did start."""
        returncode = self._child.process.returncode
        if not self.died or self._has_begun_a_job:
            return None
        # Some workers read their input while they load, so an early exit is a failure too.
        was_killed = returncode in (-signal.SIGKILL, -signal.SIGTERM)
        if self._has_loaded and (was_killed or self.lifetime_secs >= HEALTHY_SECS):
            return None
        error = f"{self._program.argv[0]!r} ended as it started ({describe_exit(returncode)})"
        return f"{error}: {self._errors.cause}" if self._errors.cause else error

    def can_take(self, pending: PendingJob) -> bool:
        if not self.is_ready or self._unread is not None:
            return False
        limits = self._program.concurrency, self._stated_concurrency
        return not pending.is_task or all(self._task_count < limit for limit in limits if limit)

    def send(self, pending: PendingJob) -> None:
        """Put a job in the pipe of a worker that `can_take` the job."""
        start = self._put(pending.line)
        self._unread = _UnreadJob(pending, start, self._input.end, trio.current_time())
        pending.worker = self
        limit = protocol.line_limit(pending.job.max_output_bytes)
        self._replies.limit = max(self._replies.limit, limit)

    def note_progress(self) -> None:
        """Begin the job that was in the pipe, if the worker has read the job."""
        # A streaming parser does not wait for the newline.
        if self._unread and self._input.position() >= self._unread.end - 1:
            self._begin_unread()

    def return_unread(self) -> bool:
        """Requeue the job that lies in the pipe, and return whether there was such a job."""
        self.note_progress()
        if (unread := self._unread) is None:
            return False
        if not self._input.take_back(unread.start, unread.end):
            self.note_progress()
            return False
        self._unread = unread.pending.worker = None
        self._requeue(unread.pending)
        return True

    def catch_up(self) -> None:
        """Take note of what the worker has read and written, without waiting for the event loop."""
        if not self.is_stopping:
            self.note_progress()
            self._handle_output(read_remaining(self._child.stdout))

    def cancel(self, pending: PendingJob) -> None:
        """Ask the worker to end a job that can no longer be taken back."""
        pending.is_cancelled = True
        pending.cancel_position = self._put_between_jobs(protocol.cancel_line(pending.job))

    def respond(self, pending: PendingJob, result: CallResult) -> None:
        """Give the worker the result of a job's call, unless the job is over."""
        is_running = pending.outcome is None and not pending.is_cancelled
        if is_running and result.call in pending.open_calls:
            pending.close_call(result.call)
            self._put_between_jobs(protocol.result_line(pending.job, result))

    def _put_between_jobs(self, line: bytes) -> float:
        """Return the line's position, which is infinite if the line will never be written."""
        if self.is_stopping:
            return math.inf
        # An unread job must be the last line in the pipe, or else reading it would not empty the
        # pipe. A job that the worker has read in part cannot be moved, and counts as begun.
        self.return_unread()
        self._begin_unread()
        position = self._put(line)
        self._on_change()
        return position

    def forget(self, pending: PendingJob) -> None:
        """Stop waiting for a job's reply, and leave the worker running."""
        if not pending.has_begun:
            self._begin_unread()
        del self._running[pending.job.id]
        self._task_count -= pending.is_task
        if self.retired.is_set() and not self._running:
            self._stop()

    def abandon(self, pending: PendingJob, load_secs: float) -> None:
        """Retire a worker that ignored a cancel, since only ending the process stops the job.

        A worker that may still be loading is kept until it is `load_secs` old.
        """
        loaded_by = self._started_at + load_secs
        may_be_loading = (
            self.first_line_secs is None
            and not self.retired.is_set()
            and trio.current_time() < loaded_by
            and self._input.position() > pending.cancel_position
        )
        self.forget(pending)
        if not (may_be_loading or self._overdue):
            self._replace()
            return
        if not self._overdue:
            self._overdue_scope.deadline = loaded_by
            log.warning(
                "worker %s has written nothing yet, so it counts as loading; a worker that reads "
                'its input while it loads should first write {"concurrency": 0}',
                self._name,
            )
        self._overdue[pending.job.id] = pending.job.timeout_secs
        self.return_unread()
        self._on_change()

    def _replace(self) -> None:
        log.warning("worker %s did not answer a cancel; replacing it", self._name)
        self.retire()

    async def _replace_at_overdue_deadline(self) -> None:
        with self._overdue_scope:
            await trio.sleep_forever()
        self._replace()

    def _note_line(self, job_id: str | None, *, is_answer: bool) -> bool:
        """Note that the worker has written a line, and return whether its job is overdue.

        A worker that has loaded gets the time of one task for each answer that is overdue.
        """
        is_first, is_overdue = self.first_line_secs is None, job_id in self._overdue
        if is_first:
            self.first_line_secs = trio.current_time() - self._started_at
        if is_overdue and is_answer:
            self.has_answered = True
            del self._overdue[job_id or ""]
        if is_first or (is_overdue and is_answer):
            secs = max(self._overdue.values(), default=math.inf)
            self._overdue_scope.deadline = trio.current_time() + secs
        return is_overdue

    def retire(self) -> None:
        """Send no more jobs, and end the process once the jobs that it has begun are over."""
        self.retired.set()
        self.return_unread()
        if self._running:
            self._on_change()
        else:
            self._stop()

    def _stop(self) -> None:
        if self.is_stopping:
            return
        self.retired.set()
        self._run_scope.cancel()
        self.lifetime_secs = trio.current_time() - self._started_at
        self.return_unread()
        self._begin_unread()  # The worker has read a part of this job, and may read the rest.
        self._on_change()

    def _put(self, line: bytes) -> int:
        """Write a line, and return the position of the first byte that this call writes."""
        start = self._input.end
        is_first = start == self._first_byte_end
        self._input.put(line.removeprefix(protocol.FIRST_BYTE) if is_first else line)
        self._has_input.set()
        return start

    def _begin_unread(self) -> None:
        if self._unread is None:
            return
        pending, self._unread = self._unread.pending, None
        self._running[pending.job.id] = pending
        self._task_count += pending.is_task
        self._has_begun_a_job = True
        if pending.job.verb not in ("health", "schema"):
            self._errors.note_prompt()
        pending.begin()

    async def serve(self, trial_secs: float) -> None:
        """Exchange lines with the worker until the worker ends.

        The worker counts as loading for at least `trial_secs`. When this returns or is cancelled,
        the process group has ended and every job has an outcome or is requeued.
        """
        with closing(self._child):
            try:
                await self._exchange_lines(trial_secs)
            finally:
                self._finish_remaining_jobs()
                self.exited.set()

    def _finish_remaining_jobs(self) -> None:
        outcome = outcomes.STOPPED
        if self.died:
            how = describe_exit(self._child.process.returncode)
            report = f"worker {self._name} ended with {len(self._running)} task(s) running: {how}"
            if self._errors.cause:
                report += f"; it wrote {self._errors.cause!r}"
            log.warning("%s", report)
            outcome = Outcome("lost", error=f"the worker ended ({how})", log=report)
        while self._running:
            self._running.popitem()[1].finish(outcome)

    async def _exchange_lines(self, trial_secs: float) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read_replies)
            nursery.start_soon(self._read_errors)
            try:
                with self._run_scope:
                    async with trio.open_nursery() as writing:
                        writing.start_soon(self._write_requests, trial_secs)
                        writing.start_soon(self._replace_at_overdue_deadline)
                        await wait_for_exit(self._child.process)
                        self._note_death()
                self._close_input()
                with trio.move_on_after(LINGER_SECS):
                    await wait_for_exit(self._child.process)
                    await self._output_closed.wait()
            finally:
                self._stop()
                await self._child.end()
            nursery.cancel_scope.cancel()
        self._handle_output(read_remaining(self._child.stdout) + b"\n")
        self._errors.feed(read_remaining(self._child.stderr) + b"\n")

    def _note_death(self) -> None:
        self.died = self.died or not self.is_stopping
        self._stop()

    async def _write_requests(self, trial_secs: float) -> None:
        """Wait for the worker to load, and then note each time that the worker empties the pipe."""
        try:
            # A worker may load after it has read its secrets, so they prove nothing.
            self._input.put(protocol.secrets_line(self._program))
            await self._input.wait_until_read()
            await trio.sleep(trial_secs)
            self._input.put(protocol.FIRST_BYTE)
            self._first_byte_end = self._input.end
            await self._input.wait_until_read()
            self._reads_input = True
            self.catch_up()  # The worker may have stated its concurrency before it read.
            while True:
                self._on_change()
                await self._has_input.wait()
                self._has_input = trio.Event()
                await self._input.wait_until_read()
                self.note_progress()
        except BrokenPipeError:
            self.died = self.died or not self.is_stopping
            self.retire()  # The worker closed its input, but may still answer its jobs.

    def _close_input(self) -> None:
        if self._input.end == self._first_byte_end:
            self._put(protocol.END_LINE)  # The worker must not be left with a part of a line.
        self._child.stdin.close()

    async def _read_replies(self) -> None:
        """Read and handle each chunk in one step, so that `catch_up` cannot overtake a chunk."""
        while True:
            await trio.lowlevel.wait_readable(self._child.stdout.fileno())
            with suppress(BlockingIOError):
                if not (chunk := os.read(self._child.stdout.fileno(), _READ_BYTES)):
                    break
                self._handle_output(chunk)
        self._output_closed.set()
        self._note_death()

    def _handle_output(self, chunk: bytes) -> None:
        self._warnings_left = _MAX_WARNINGS_PER_READ
        for line in self._replies.feed(chunk):
            if isinstance(line, OverlongLine):
                self._handle_overlong(line)
            elif line and not line.isspace():
                parsed = protocol.parse_line(line)
                if isinstance(parsed, str):
                    self._skip(parsed)
                else:
                    self._handle_line(parsed)
        self._on_change()

    def _handle_overlong(self, line: OverlongLine) -> None:
        if self._note_line(line.id, is_answer=True):
            return
        if pending := self._job_named(line.id):
            self._finish_job(pending, protocol.too_long(pending.job))
        else:
            self._skip(f'is over {self._replies.limit} bytes, with no known "id" at either end')

    def _handle_line(self, line: WorkerLine) -> None:
        """Act on one line. Each kind of line that a worker may write has one branch here."""
        # A program's own log may be JSON too, and does not show that the program has loaded.
        is_protocol = line.id is not None or line.stated_concurrency is not None
        if is_protocol and self._note_line(line.id, is_answer=line.is_answer):
            return
        if line.id is None:
            if line.stated_concurrency is None:
                self._skip('has neither an "id" nor a whole number as "concurrency"')
            else:
                self._stated_concurrency = line.stated_concurrency
        elif (pending := self._job_named(line.id)) is None:
            self._skip("names no running task")
        elif line.is_answer:
            self._finish_job(pending, line.outcome(pending.job))
        elif isinstance(events := line.events(), str):
            self._skip(events)
        elif not (pending.is_cancelled or pending.overflow):
            for event in events:
                self._handle_event(pending, event)

    def _handle_event(self, pending: PendingJob, event: JobEvent | CallResult) -> None:
        match event:
            case Output():
                pending.add_output(event.data)
            case Ask() | Buy() if event.call in pending.open_calls:
                self._skip('repeats the number of a "call" that has no result yet')
            case Ask() | Buy() if len(pending.open_calls) >= MAX_OPEN_CALLS:
                why = f"a task may wait for at most {MAX_OPEN_CALLS} calls at once"
                self._handle_event(pending, CallResult(event.call, error=why))
            case Ask() | Buy():
                pending.open_call(event)
            case CallResult() if self._input.backlog < _READ_BYTES:
                self._put_between_jobs(protocol.result_line(pending.job, event))
            case CallResult():
                self._skip("makes a bad call, while earlier results are unread")
            case _:
                pending.report(event)

    def _job_named(self, job_id: str | None) -> PendingJob | None:
        if self._unread and self._unread.pending.job.id == job_id:
            self._begin_unread()
        return self._running.get(job_id or "")

    def _finish_job(self, pending: PendingJob, outcome: Outcome) -> None:
        self.has_answered = True
        pending.finish(
            replace(pending.overflow, charge=outcome.charge) if pending.overflow else outcome
        )
        self.forget(pending)

    def _skip(self, problem: str) -> None:
        # The log would drop most of a flood anyway, so no time is spent on offering every line.
        self._warnings_left -= 1
        if self._warnings_left >= 0:
            log.warning("worker %s: skipped a line that %s", self._name, problem)

    async def _read_errors(self) -> None:
        async for chunk in self._child.stderr:
            self.note_progress()  # The chunk may quote a prompt that the worker has just read.
            if text := self._errors.feed(bytes(chunk)):
                for pending in self._running.values():
                    pending.report(Log(text))

"""The pool of one worker program: its queue of jobs, and the restarting of its processes."""

import logging
from collections import OrderedDict
from collections.abc import Callable

import trio
from msgspec.structs import replace

from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import (
    LOADING,
    READY,
    CallResult,
    Job,
    Outcome,
    Program,
    ProgramState,
    Report,
)
from tallynode.node.executors.process import Spawner, SpawnFailed
from tallynode.node.executors.sandbox.support import with_advice
from tallynode.node.executors.worker import protocol
from tallynode.node.executors.worker.process import HEALTHY_SECS, PendingJob, WorkerProcess
from tallynode.node.support.aio import backoff

log = logging.getLogger(__name__)

CANCEL_GRACE_SECS = 2.0  # A worker that takes longer to answer a cancel is replaced.
# A worker that reads ahead and has written nothing is taken to be loading for at most this long.
MAX_LOAD_SECS = 600.0
FIRST_RESTART_SECS = 0.1
MAX_RESTART_SECS = 5.0
# While no worker makes progress, a task waits for its own timeout, but for at least this long.
START_TIMEOUT_SECS = 60.0
STALL_SECS = 10.0  # An idle worker that leaves a job unread for this long has stopped reading.
BUSY_SECS = 1.0  # A health check passes if busy workers leave the check unread for this long.
# If the daemon notices a deadline this much too late, the daemon itself was not running. An answer
# may then be waiting for room in the pipe, so the job gets this much more time.
LATE_SECS = 1.0
_TRIAL_MARGIN_SECS = 1.0


def _start_timeout(job: Job) -> float:
    """Return the time after which a job that has not begun is first looked at again."""
    if job.verb == "run":
        return max(job.timeout_secs, START_TIMEOUT_SECS)
    return min(job.timeout_secs, BUSY_SECS) if job.verb == "health" else job.timeout_secs


class WorkerPool:
    """Sends a program's jobs to at most `program.processes` workers, and replaces those that end.

    A retired worker gets no more jobs. It runs beside its replacement until its jobs are over.
    A pool that is `kept` has workers at all times, and any other pool only while it has jobs.
    `on_state` is told the state of a pool that is kept.
    """

    def __init__(
        self, program: Program, spawner: Spawner, on_state: Callable[[ProgramState], None]
    ) -> None:
        self._program = program
        self._spawner = spawner
        self._on_state = on_state
        self._kept = False
        # Each queued job has a caller waiting in `run`, so admission control bounds the queue.
        # Tasks wait in the order of their arrival, behind all jobs that start no work.
        self._queue = OrderedDict[str, PendingJob]()
        self._open_jobs: dict[str, PendingJob] = {}
        self._workers: list[WorkerProcess] = []
        self._load_secs = MAX_LOAD_SECS  # This falls once a process has shown how fast it loads.
        self._state = LOADING
        self._start_error: str | None = None
        self._last_progress_at = trio.current_time()

    def keep(self, kept: bool) -> None:
        self._kept = kept
        self._on_state(self._state if kept else READY)
        self._retire_if_unwanted()

    async def run(self, job: Job, cancel: trio.Event, report: Report) -> Outcome:
        if job.id in self._open_jobs:
            raise RuntimeError(f"job {job.id} is running already")
        deadline = trio.current_time() + _start_timeout(job)
        pending = PendingJob(job, report, protocol.request_line(job), deadline)
        self._open_jobs[job.id] = pending
        self._queue[job.id] = pending
        self._queue.move_to_end(job.id, last=pending.is_task)
        self._update()
        try:
            return await self._wait(pending, cancel)
        finally:
            del self._open_jobs[job.id]
            if pending.has_begun and pending.is_task:
                self._last_progress_at = trio.current_time()
            self._retire_if_unwanted()

    def respond(self, job_id: str, result: CallResult) -> None:
        if (pending := self._open_jobs.get(job_id)) and pending.worker:
            pending.worker.respond(pending, result)

    def _update(self) -> None:
        """Work out the pool's state, and then send or refuse the queued jobs."""
        if self._spawner.closed:
            self._refuse_queued("the node is stopping")
        if any(worker.is_ready for worker in self._workers):
            state, self._start_error = READY, None
            self._dispatch()
        elif self._start_error is None:
            state = LOADING
        else:
            state = ProgramState("failing", self._start_error)
            self._refuse_queued(self._start_error)
        if state != self._state:
            self._state = state
            if self._kept:
                self._on_state(state)

    def _dispatch(self) -> None:
        """Send each queued job to the least busy of the workers that can take the job."""
        for worker in self._workers:
            worker.note_progress()
        while self._queue or self._recall_for_idle_worker():
            pending = next(iter(self._queue.values()))
            if not (able := [worker for worker in self._workers if worker.can_take(pending)]):
                return
            del self._queue[pending.job.id]
            min(able, key=lambda worker: worker.job_count).send(pending)

    def _recall_for_idle_worker(self) -> bool:
        """Requeue a job that lies in a busy worker's pipe, if another worker has nothing to do."""
        return any(worker.is_idle for worker in self._workers) and any(
            worker.job_count and worker.return_unread() for worker in self._workers
        )

    def _requeue(self, pending: PendingJob) -> None:
        self._queue[pending.job.id] = pending
        self._queue.move_to_end(pending.job.id, last=False)

    async def _wait(self, pending: PendingJob, cancel: trio.Event) -> Outcome:
        try:
            await self._wait_for_end(pending, cancel)
        except trio.Cancelled:
            await self._cancel(pending)
            if (worker := pending.worker) and worker.is_stopping:
                with trio.CancelScope(shield=True):
                    await worker.exited.wait()  # Ending a process group takes a bounded time.
            raise
        outcome = pending.outcome
        if outcome is None:
            await self._cancel(pending)
            outcome = pending.overflow or (
                outcomes.timed_out(pending.job) if pending.has_begun else self._unread(pending)
            )
            if pending.outcome is not None:
                outcome = replace(outcome, charge=pending.outcome.charge)
        reported = pending.outcome
        if (
            reported
            and self._program.reattach
            and (reported.handle or reported.kind == "completed")
        ):
            # Even after a cancel or a timeout, this reply must not be dropped. It may be the only
            # record of work that another system has started or finished.
            return reported
        if cancel.is_set():
            cancelled = replace(outcomes.CANCELLED, charge=reported.charge if reported else None)
            return cancelled if pending.has_begun else outcomes.WITHDRAWN
        return outcome

    async def _wait_for_end(self, pending: PendingJob, cancel: trio.Event) -> None:
        """Return when the job has an outcome, is cancelled, or has reached a limit."""
        expires_at = trio.current_time() + pending.job.timeout_secs
        was_late = False
        while pending.outcome is None and pending.overflow is None:
            with trio.CancelScope(deadline=pending.deadline) as pending.wait_scope:
                await cancel.wait()
                return
            if pending.outcome is None and pending.worker is not None:
                pending.worker.catch_up()  # An answer that is already written counts.
            if pending.outcome is not None or pending.overflow is not None:
                return
            now = trio.current_time()
            if now - pending.deadline > LATE_SECS and not was_late:
                pending.deadline, was_late = now + LATE_SECS, True
            elif now >= pending.deadline and pending.is_task and not pending.has_begun:
                pending.deadline = self._start_deadline(pending)
            elif pending.job.verb == "health" and (pending.has_begun or not self._is_busy):
                pending.deadline = min(now + BUSY_SECS, expires_at)
            if now >= pending.deadline:
                return

    @property
    def _is_busy(self) -> bool:
        return any(worker.job_count for worker in self._workers)

    def _start_deadline(self, pending: PendingJob) -> float:
        """Return until when a task may wait. Waiting behind other tasks does not count."""
        if pending.worker is not None and pending.worker.stalled_secs >= STALL_SECS:
            log.warning("worker %r has stopped reading; replacing it", self._program.argv[0])
            pending.worker.retire()
        since = trio.current_time() if self._is_busy else self._last_progress_at
        return since + _start_timeout(pending.job)

    def _unread(self, pending: PendingJob) -> Outcome:
        """Return the outcome of a job that no worker read in time."""
        if pending.job.verb == "health" and self._is_busy:
            return Outcome("completed")  # A worker that reads between its tasks is not down.
        if self._state == LOADING:
            return outcomes.not_started("the worker was still loading")
        return outcomes.not_started("no worker read the job in time")

    async def _cancel(self, pending: PendingJob) -> None:
        """Withdraw a job that is unread, or else ask its worker to cancel it and wait briefly."""
        if pending.outcome is not None:
            return
        if pending.worker is not None and not pending.has_begun:
            pending.worker.return_unread()
        if pending.worker is None:
            del self._queue[pending.job.id]
            self._update()
            return
        if pending.job.verb == "health" and not pending.worker.has_answered:
            # The worker may still be loading. If every unanswered health check replaced the
            # worker, a slow one would never finish loading.
            pending.worker.forget(pending)
            return
        pending.worker.cancel(pending)
        with trio.move_on_after(CANCEL_GRACE_SECS, shield=True) as pending.wait_scope:
            await trio.sleep_forever()
        if pending.outcome is None:
            pending.worker.catch_up()
        if pending.outcome is None:
            pending.worker.abandon(pending, self._load_secs)

    def _retire_if_unwanted(self) -> None:
        if not self._kept and not self._open_jobs:
            for worker in self._workers:
                worker.retire()

    async def supervise(self, nursery: trio.Nursery) -> None:
        """Keep the workers running, and return once the pool is neither kept nor has jobs.

        There is no checkpoint between the last test of the queue and the return, so the caller can
        drop the pool before another job is queued.
        """
        try:
            while self._kept or self._queue:
                async with trio.open_nursery() as slots:
                    for _ in range(self._program.processes):
                        slots.start_soon(self._keep_one_running, nursery)
        finally:
            self._refuse_queued("the node is stopping")

    async def _keep_one_running(self, nursery: trio.Nursery) -> None:
        pauses = backoff(FIRST_RESTART_SECS, MAX_RESTART_SECS)
        trial_secs = 0.0
        while self._kept or self._open_jobs:
            started_at = trio.current_time()
            if (worker := self._start()) is not None:
                nursery.start_soon(worker.serve, trial_secs)
                trial_secs = 0.0
                self._workers.append(worker)
                await worker.retired.wait()
                self._workers.remove(worker)
                if worker.first_line_secs is None:
                    self._load_secs = min(2 * self._load_secs, MAX_LOAD_SECS)
                else:
                    self._load_secs = min(2 * worker.first_line_secs, self._load_secs)
                if worker.has_answered or trio.current_time() - started_at >= HEALTHY_SECS:
                    pauses = backoff(FIRST_RESTART_SECS, MAX_RESTART_SECS)
                if not worker.died:
                    continue
                if worker.is_stopping:
                    # The next worker may need a port or a lock that this one still holds.
                    await worker.exited.wait()
                if error := worker.start_error:
                    self._note_start_error(with_advice(self._program, error))
                    # The next worker is not trusted before it has outlived this one.
                    trial_secs = min(worker.lifetime_secs + _TRIAL_MARGIN_SECS, HEALTHY_SECS)
            await trio.sleep(next(pauses))

    def _start(self) -> WorkerProcess | None:
        program = self._program
        try:
            child = self._spawner.spawn(program, {})
        except SpawnFailed as error:
            log.warning("worker: %s", error)
            self._note_start_error(str(error))
            return None
        return WorkerProcess(child, program, self._update, self._requeue)

    def _note_start_error(self, error: str) -> None:
        self._start_error = error
        self._update()

    def _refuse_queued(self, reason: str) -> None:
        while self._queue:
            self._queue.popitem()[1].finish(outcomes.not_started(reason))

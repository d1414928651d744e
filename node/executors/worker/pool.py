"""The pool of one worker program: its queue of jobs, and the restarting of its processes."""

import logging
from collections import OrderedDict

import trio

from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import Job, Outcome, Program
from tallynode.node.executors.process import Spawner, SpawnFailed
from tallynode.node.executors.worker import protocol
from tallynode.node.executors.worker.process import PendingJob, WorkerProcess
from tallynode.node.support.aio import backoff

log = logging.getLogger(__name__)

CANCEL_GRACE_SECS = 2.0  # A worker that takes longer to answer a cancel is replaced.
FIRST_RESTART_SECS = 0.1
MAX_RESTART_SECS = 5.0
HEALTHY_SECS = 10.0  # After a worker has lived this long, the pause before a restart is reset.


class WorkerPool:
    """Sends a program's jobs to at most `program.processes` workers, and replaces those that end.

    A retired worker gets no more jobs. It runs beside its replacement until its jobs are over.
    A pool that is `kept` has workers at all times, and any other pool only while it has jobs.
    """

    def __init__(self, program: Program, spawner: Spawner, *, kept: bool) -> None:
        self._program = program
        self._spawner = spawner
        self._kept = kept
        # Each queued job has a caller waiting in `run`, so admission control bounds the queue.
        self._queue = OrderedDict[str, PendingJob]()
        self._open_job_ids: set[str] = set()
        self._workers: list[WorkerProcess] = []

    def keep(self, kept: bool) -> None:
        self._kept = kept
        self._retire_if_unwanted()

    async def run(self, job: Job, cancel: trio.Event) -> Outcome:
        if job.id in self._open_job_ids:
            raise RuntimeError(f"job {job.id} is running already")
        pending = PendingJob(job, protocol.request_line(job))
        self._open_job_ids.add(job.id)
        self._queue[job.id] = pending
        self._dispatch()
        try:
            return await self._wait(pending, cancel)
        finally:
            self._open_job_ids.remove(job.id)
            self._retire_if_unwanted()

    def _dispatch(self) -> None:
        """Send each queued job to the least busy of the workers that are reading their input."""
        while self._queue and (ready := [worker for worker in self._workers if worker.ready]):
            worker = ready[0] if len(ready) == 1 else min(ready, key=lambda each: each.job_count)
            if worker.send(next(iter(self._queue.values()))):
                self._queue.popitem(last=False)

    async def _wait(self, pending: PendingJob, cancel: trio.Event) -> Outcome:
        pending.wait_scope.relative_deadline = pending.job.timeout_secs
        try:
            with pending.wait_scope:
                await cancel.wait()
        except trio.Cancelled:
            await self._cancel(pending)
            if (worker := pending.worker) and worker.is_stopping:
                with trio.CancelScope(shield=True):
                    await worker.exited.wait()  # Ending a process group takes a bounded time.
            raise
        outcome = pending.outcome
        if outcome is None:
            await self._cancel(pending)
            outcome = outcomes.timed_out(pending.job)
            if pending.worker is None:
                outcome = outcomes.not_started("no worker read the job before its timeout")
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
            return outcomes.WITHDRAWN if pending.worker is None else outcomes.CANCELLED
        return outcome

    async def _cancel(self, pending: PendingJob) -> None:
        """Take a job out of the queue, or else ask its worker to cancel it and wait briefly."""
        if pending.outcome is not None:
            return
        if pending.worker is None:
            del self._queue[pending.job.id]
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
            pending.worker.abandon(pending)

    def _retire_if_unwanted(self) -> None:
        if not self._kept and not self._open_job_ids:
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
        while self._kept or self._open_job_ids:
            started_at = trio.current_time()
            if (worker := self._start(nursery)) is not None:
                self._workers.append(worker)
                await worker.retired.wait()
                self._workers.remove(worker)
                if worker.has_answered or trio.current_time() - started_at >= HEALTHY_SECS:
                    pauses = backoff(FIRST_RESTART_SECS, MAX_RESTART_SECS)
                if not worker.died:
                    continue
                if worker.is_stopping:
                    # The next worker may need a port or a lock that this one still holds.
                    await worker.exited.wait()
            await trio.sleep(next(pauses))

    def _start(self, nursery: trio.Nursery) -> WorkerProcess | None:
        program = self._program
        try:
            child = self._spawner.spawn(program, {})
        except SpawnFailed as error:
            log.warning("worker: %s", error)
            if not self._workers:
                self._refuse_queued(str(error))
            return None
        worker = WorkerProcess(child, program, self._dispatch)
        nursery.start_soon(worker.serve)
        return worker

    def _refuse_queued(self, reason: str) -> None:
        while self._queue:
            self._queue.popitem()[1].finish(outcomes.not_started(reason))

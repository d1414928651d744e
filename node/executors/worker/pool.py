"""The `worker` executor: the queue of one program, and the succession of its processes."""

import logging
from collections import OrderedDict

import trio

from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import Job, Outcome, Program
from tallynode.node.executors.process import Spawner, SpawnFailed
from tallynode.node.executors.worker import protocol
from tallynode.node.executors.worker.process import Ticket, Worker

log = logging.getLogger(__name__)

CANCEL_GRACE_SECS = 2.0
FIRST_RESTART_SECS = 0.1
MAX_RESTART_SECS = 5.0
HEALTHY_SECS = 10.0


class Pool:
    """Up to `processes` workers take jobs. Others are there only while they drain."""

    def __init__(self, program: Program, spawner: Spawner, *, kept: bool) -> None:
        self._program = program
        self._spawner = spawner
        self._kept = kept
        self._queue = OrderedDict[str, Ticket]()  # Bounded by the callers, who wait in `run`.
        self._open: set[str] = set()
        self._workers: list[Worker] = []

    def keep(self, kept: bool) -> None:
        self._kept = kept
        self._retire_if_unwanted()

    async def run(self, job: Job, cancel: trio.Event) -> Outcome:
        if job.id in self._open:
            raise RuntimeError(f"job {job.id} is running already")
        ticket = Ticket(job, protocol.request_line(job))
        self._open.add(job.id)
        self._queue[job.id] = ticket
        self._deal()
        try:
            return await self._wait(ticket, cancel)
        finally:
            self._open.remove(job.id)
            self._retire_if_unwanted()

    def _deal(self) -> None:
        """Each waiting job goes to the worker that has the fewest, among those that read."""
        while self._queue and (ready := [it for it in self._workers if it.ready]):
            worker = ready[0] if len(ready) == 1 else min(ready, key=lambda it: it.load)
            if worker.take(next(iter(self._queue.values()))):
                self._queue.popitem(last=False)

    async def _wait(self, ticket: Ticket, cancel: trio.Event) -> Outcome:
        ticket.waiting.relative_deadline = ticket.job.timeout_secs
        try:
            with ticket.waiting:
                await cancel.wait()
        except trio.Cancelled:
            await self._recall(ticket)
            if (worker := ticket.worker) and worker.ending:
                with trio.CancelScope(shield=True):
                    await worker.gone.wait()  # Bounded, as ending a group is.
            raise
        ending = ticket.ending
        if ending is None:
            await self._recall(ticket)
            ending = outcomes.timed_out(ticket.job)
            if ticket.worker is None:
                ending = outcomes.not_started("no worker read the job before its timeout")
        said = ticket.ending
        if said and self._program.reattach and (said.handle or said.kind == "completed"):
            return said  # It may be the only trace of the work.
        if cancel.is_set():
            return outcomes.WITHDRAWN if ticket.worker is None else outcomes.CANCELLED
        return ending

    async def _recall(self, ticket: Ticket) -> None:
        if ticket.ending is not None:
            return
        if ticket.worker is None:
            del self._queue[ticket.job.id]
            return
        if ticket.job.verb == "health" and not ticket.worker.answered:
            # It may still be loading. If it were replaced, it would never get to the end.
            ticket.worker.forget(ticket)
            return
        ticket.worker.cancel(ticket)
        with trio.move_on_after(CANCEL_GRACE_SECS, shield=True) as ticket.waiting:
            await trio.sleep_forever()
        if ticket.ending is None:
            ticket.worker.abandon(ticket)

    def _retire_if_unwanted(self) -> None:
        if not self._kept and not self._open:
            for worker in self._workers:
                worker.retire()

    async def supervise(self, nursery: trio.Nursery) -> None:
        """Returns, with no checkpoint after its last look, once no process is wanted."""
        try:
            while self._kept or self._queue:
                async with trio.open_nursery() as seats:
                    for _ in range(self._program.processes):
                        seats.start_soon(self._keep_one, nursery)
        finally:
            self._refuse_queued("the node is stopping")

    async def _keep_one(self, nursery: trio.Nursery) -> None:
        delay = FIRST_RESTART_SECS
        while self._kept or self._open:
            started_at = trio.current_time()
            if (worker := self._start(nursery)) is not None:
                self._workers.append(worker)
                await worker.retired.wait()
                self._workers.remove(worker)
                if worker.answered or trio.current_time() - started_at >= HEALTHY_SECS:
                    delay = FIRST_RESTART_SECS
                if not worker.died:
                    continue
                if worker.ending:  # Its successor may need a port or a lock that it held.
                    await worker.gone.wait()
            await trio.sleep(delay)
            delay = min(2 * delay, MAX_RESTART_SECS)

    def _start(self, nursery: trio.Nursery) -> Worker | None:
        it = self._program
        try:
            child = self._spawner.spawn(it.argv, it.directory, {}, it.max_memory_bytes)
        except SpawnFailed as error:
            log.warning("worker: %s", error)
            if not self._workers:
                self._refuse_queued(str(error))
            return None
        worker = Worker(child, it, self._deal)
        nursery.start_soon(worker.serve)
        return worker

    def _refuse_queued(self, why: str) -> None:
        while self._queue:
            self._queue.popitem()[1].settle(outcomes.not_started(why))

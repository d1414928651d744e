"""Simulated worker processes, for the real worker pool.

Each process is a trio task at the far end of real pipes, so the pool learns what a worker has read
just as it does from a real one. The kernel handles a pipe within the call that uses the pipe, which
keeps a seed repeatable.
"""

import itertools
import json
import os
import signal
from contextlib import suppress
from functools import partial

import trio
from attrs import Factory, define, evolve

from tallynode.config.model import WorkerSettings
from tallynode.node.executors.process import SpawnFailed
from tests.sim import task_calls
from tests.sim.work import Work

SHARE_OF_SERVICES = 0.6
SHARE_METERED = 0.6
_LOAD_SECS = 0.005
_SLOW_LOAD_SECS = (0.5, 2, 2, 7, 7, 70)  # The last is longer than a task waits for a worker.


def as_worker(rng, service):
    """Return the service, perhaps changed so that workers run its tasks.

    A serial worker reads its next line only after it has answered, so it never sees a cancel in
    time. A threaded worker reads every line at once.
    """
    if rng.random() >= SHARE_OF_SERVICES:
        return service
    settings = WorkerSettings(
        processes=rng.choice((1, 1, 2)), concurrency=rng.choice((None, None, 1))
    )
    argv = ("/worker", rng.choice(("serial", "threaded")))
    slots = rng.choice((1, 2, 4, 4))  # With more slots than workers, tasks wait in the pool.
    return evolve(service, executor="worker", argv=argv, worker=settings, max_in_flight=slots)


def with_rate(rng, service):
    """Return the service, perhaps with a price that is per KiB or, for a worker, metered."""
    if service.price is None:
        return service
    is_pooled = service.executor == "worker" and not service.worker.reattach
    metered = is_pooled and rng.random() < SHARE_METERED
    price = evolve(service.price, per_kib=rng.choice((0, 0, 13)), metered=metered)
    return evolve(service, price=price)


@define(eq=False)
class Attempt:
    """What the workers really did with one job, whatever the pool says of that job."""

    job: object
    has_begun: bool = False
    answer: str | None = None
    cancelled: trio.Event = Factory(trio.Event)
    has_news: trio.Event = Factory(trio.Event)  # The job's question has a reply, or is cancelled.


class Spawner:
    """Starts simulated processes. `attempts` has the jobs that the pool holds, by their ids."""

    def __init__(self, host, nursery):
        self.host, self.attempts = host, {}
        self._nursery = nursery
        self._pids = itertools.count(1)
        self._processes = []

    @property
    def closed(self):
        return self.host.dying

    def spawn(self, program, variables):
        if self.closed or self.host.sim.injects("worker is missing"):
            raise SpawnFailed("no such file")
        process = Process(self, next(self._pids), is_serial=program.argv[1] == "serial")
        self._processes.append(process)
        self._nursery.start_soon(process.run)
        return process

    def kill_one(self):
        if alive := [process for process in self._processes if process.returncode is None]:
            self.host.sim.note(self.host, "fault", "worker killed")
            self.host.sim.rng.choice(alive).exit(-signal.SIGKILL)


async def wait_for_exit(process):
    """Replaces the function of this name in the pool, which waits for a real process."""
    await process.exited.wait()


def _pipe():
    return map(trio.lowlevel.FdStream, os.pipe())


class Process:
    """One worker. The pool uses this object both as a `ChildProcess` and as its `Popen`."""

    def __init__(self, spawner, pid, is_serial):
        self.process, self.pid, self.returncode = self, pid, None
        self.started_at, self.exited = trio.current_time(), trio.Event()
        self._input, self.stdin = _pipe()
        self.stdout, self._output = _pipe()
        self.stderr, self._errors = _pipe()
        self._host, self._sim = spawner.host, spawner.host.sim
        self._attempts, self._is_serial = spawner.attempts, is_serial
        self._life = trio.CancelScope()

    async def end(self):
        self.exit(-signal.SIGTERM)

    def close(self):
        for pipe in (self.stdin, self.stdout, self.stderr):
            pipe.close()

    def exit(self, returncode):
        if self.returncode is None:
            self.returncode = returncode
            self._life.cancel()
            for pipe in (self._input, self._output, self._errors):
                pipe.close()
            self.exited.set()

    async def run(self):
        try:
            with self._life, suppress(trio.ClosedResourceError):
                async with trio.open_nursery() as threads:
                    await self._load()
                    await self._serve(threads)
                    self.exit(0)
        finally:
            self.exit(-signal.SIGKILL)

    async def _load(self):
        sim = self._sim
        is_slow = sim.injects("worker loads slowly")
        await trio.sleep(sim.rng.choice(_SLOW_LOAD_SECS) if is_slow else _LOAD_SECS)
        if sim.injects("worker is broken"):
            self.exit(1)

    async def _serve(self, threads):
        unfinished = b""
        while chunk := await self._read():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for request in map(json.loads, lines):
                await trio.lowlevel.checkpoint_if_cancelled()
                if request["type"] == "cancel" and request["id"] in self._attempts:
                    self._attempts[request["id"]].cancelled.set()
                    self._attempts[request["id"]].has_news.set()
                elif request["type"] == "reply" and request["id"] in self._attempts:
                    task_calls.reply_received(self._host, self._attempts[request["id"]], request)
                elif request["type"] == "run" and self._is_serial:
                    await self._perform(self._begin(request))
                elif request["type"] == "run":
                    threads.start_soon(self._perform, self._begin(request))

    async def _read(self):
        """Return the next bytes. No other task runs between the read and the caller's use of it."""
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            with suppress(BlockingIOError):
                return os.read(self._input.fileno(), 1 << 16)
            with suppress(trio.ClosedResourceError):
                await trio.lowlevel.wait_readable(self._input.fileno())

    def _begin(self, request):
        if (attempt := self._attempts.get(request["id"])) is None:
            self._sim.fail("Once", f"a worker read {request['task_id']} after the job had ended")
            raise trio.ClosedResourceError
        attempt.has_begun = True
        self._sim.checker.launched(self._host, attempt.job, loaded_at=self.started_at)
        self._host.may_crash("at launch")
        return attempt

    async def _perform(self, attempt):
        job, work = attempt.job, Work.of(attempt.job.prompt)
        ending = work.ending
        if not self._is_serial:  # A serial worker here would not read the result of a call.
            await task_calls.make_calls(self._host, attempt, partial(self._write, job))
        with trio.move_on_after(work.seconds):
            await attempt.cancelled.wait()
            ending = "cancelled"
        await trio.lowlevel.checkpoint_if_cancelled()
        if ending == "lost" or self._sim.injects("worker crashes"):
            self.exit(-signal.SIGSEGV)
            return
        if ending != "completed":
            reply = {"error" if ending == "failed" else ending: "asked to"}
        elif work.write_if_large(job.result_file):
            reply = {"result_file": True}
        else:
            reply = {"result": work.result.decode()}
        attempt.answer, reply["charge"] = ending, work.charge
        self._write(job, **reply)

    def _write(self, job, **members):
        with suppress(BrokenPipeError):
            os.write(self._output.fileno(), json.dumps({"id": job.id, **members}).encode() + b"\n")

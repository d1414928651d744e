"""Work that goes on outside a node, as on an A2A agent or Temporal, and so survives its crashes."""

import random

import trio
from attrs import define, evolve, field

from tallynode.config.model import WorkerSettings
from tallynode.node.executors.launcher import Outcome
from tests.sim.work import Work

SHARE_OF_SERVICES = 0.3
_CHANCE_OF_DEATH = 0.1  # Of a worker, at each step of a request.
_CHANCE_OF_OUTAGE = 0.05


@define
class _Run:
    trade: object
    result: bytes
    done: trio.Event = field(factory=trio.Event)


class ExternalSystem:
    """A server that starts whatever it is sent, however often: only the node keeps it to once."""

    def __init__(self, sim, seed):
        self.nursery = None
        self._sim = sim
        self._rng = random.Random(f"elsewhere {seed}")
        self._works = {}

    def adopt(self, service):
        if self._rng.random() >= SHARE_OF_SERVICES:
            return service
        settings = WorkerSettings(reattach=True, health=True)
        return evolve(service, executor="worker", worker=settings, timeout_secs=600)

    async def answer(self, host, job, withdrawn):
        if job.verb == "health":
            await trio.sleep(0.002)
            down = self._injects(host, "server down", _CHANCE_OF_OUTAGE)
            return Outcome("failed" if down else "completed", final=True)
        if self._injects(host, f"worker dies before {job.verb}", _CHANCE_OF_DEATH):
            return Outcome("lost")
        if job.verb == "run":
            ending = self._start(host, job)
        else:
            ending = await self._follow(host, job, withdrawn)
        await trio.sleep(0.002)
        if self._injects(host, f"worker dies after {job.verb}", _CHANCE_OF_DEATH):
            return Outcome("lost")
        return ending

    def _injects(self, host, fault, chance):
        if injected := self._sim.faults_enabled and self._rng.random() < chance:
            self._sim.note(host, "fault", fault)
        return injected

    def _start(self, host, job):
        asked = Work.of(job.prompt)
        work = self._works[job.id] = _Run(self._sim.checker.launched(host, job), asked.result)
        work.trade.outlives = True
        self.nursery.start_soon(self._work, host, work, asked.ending, asked.seconds)
        host.may_crash("at launch")
        return Outcome("lost", handle=f"work-{job.id}")

    async def _work(self, host, work, kind, seconds):
        await trio.sleep(seconds)
        self._end(host, work, kind)

    def _end(self, host, work, kind):
        if not work.done.is_set():
            self._sim.checker.ended(host, work.trade, kind)
            work.done.set()

    async def _follow(self, host, job, withdrawn):
        if (work := self._works.get(job.id)) is None:
            return Outcome("lost", final=True)
        self._sim.note(host, "outside", f"{job.verb} {'with' if job.handle else 'with no'} handle")
        if job.verb == "abort":
            trade = work.trade
            jumped = any("clock" in event for group, event in self._sim.tallies if group == "fault")
            self._end(host, work, "failed" if jumped and not trade.cancel_asked else "cancelled")
        async with trio.open_nursery() as waiting:
            for event in (work.done, withdrawn):
                waiting.start_soon(_end_on, event, waiting.cancel_scope)
        if not work.done.is_set():
            return Outcome("cancelled")
        if (kind := work.trade.ending) == "completed":
            return Outcome(kind, work.result, final=True)
        return Outcome(kind, error="asked to", final=True)


async def _end_on(event, scope):
    await event.wait()
    scope.cancel()

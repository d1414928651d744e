"""Asking a service's worker whether it could take a task, before any money moves."""

import itertools
import logging

import trio
from attrs import define, field

from tallynode.node.executors.launcher import Job, Launcher, NoAnswer, Program
from tallynode.node.executors.throttle import ThrottledLog

log = logging.getLogger(__name__)

HEALTH_SECS = 10
MAX_ANSWER_BYTES = 4096


class Unhealthy(NoAnswer):
    """Its text is for the buyer. Why it is so, only the log says."""


@define
class _Probe:
    done: trio.Event = field(factory=trio.Event)
    trouble: str | None = "it did not answer"


class Health:
    """Nothing is remembered, so an outage is seen at once. Those who ask together share a probe."""

    def __init__(self, nursery: trio.Nursery, launcher: Launcher) -> None:
        self._nursery = nursery
        self._launcher = launcher
        self._numbers = itertools.count()
        self._probes: dict[tuple[str, Program], _Probe] = {}
        self._log = ThrottledLog(log, logging.WARNING)

    async def require(self, service: str, revision: str, program: Program) -> None:
        if (probe := self._probes.get((service, program))) is None:
            probe = self._probes[service, program] = _Probe()
            self._nursery.start_soon(self._probe, service, revision, program, probe)
        with trio.move_on_after(HEALTH_SECS + 1):
            await probe.done.wait()
        if probe.trouble is not None:
            raise Unhealthy(f"service {service!r} is unavailable now; try again later")

    async def _probe(self, service: str, revision: str, program: Program, probe: _Probe) -> None:
        job = Job(
            program=program,
            verb="health",
            id=f"health-{next(self._numbers)}",
            task_id="",
            service=service,
            revision=revision,
            prompt="",
            context_refs=(),
            tags=(),
            timeout_secs=HEALTH_SECS,
            max_output_bytes=MAX_ANSWER_BYTES,
        )
        ending = await self._launcher.run(job, trio.Event())
        if ending.kind == "completed":
            probe.trouble = None
        else:
            probe.trouble = ": ".join(filter(None, (ending.error, ending.log)))
            self._log.write("service %r is down, so it sells nothing: %r", service, probe.trouble)
        del self._probes[service, program]
        probe.done.set()

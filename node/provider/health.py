"""Asking a service's worker whether it could take a task, before any money moves."""

import itertools
import logging

import trio
from attrs import define, field

from tallynode.node.executors.launcher import Job, Launcher, NoAnswer, Program

log = logging.getLogger(__name__)

HEALTH_SECS = 10
MAX_ANSWER_BYTES = 4096


class Unhealthy(NoAnswer):
    """A service's worker is down. The message is for the requester; the log has the cause."""


@define
class _Probe:
    done: trio.Event = field(factory=trio.Event)
    error: str | None = "the worker did not answer"


class HealthCheck:
    """Probes workers. Answers are not cached, but concurrent callers share one probe."""

    def __init__(self, nursery: trio.Nursery, launcher: Launcher) -> None:
        self._nursery = nursery
        self._launcher = launcher
        self._numbers = itertools.count()
        self._probes: dict[tuple[str, Program], _Probe] = {}

    async def require(self, service: str, revision: str, program: Program) -> None:
        """Raise Unhealthy unless the worker says that it can take a task."""
        if (probe := self._probes.get((service, program))) is None:
            probe = self._probes[service, program] = _Probe()
            self._nursery.start_soon(self._probe, service, revision, program, probe)
        with trio.move_on_after(HEALTH_SECS + 1):
            await probe.done.wait()
        if probe.error is not None:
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
        outcome = await self._launcher.run(job, trio.Event())
        if outcome.kind == "completed":
            probe.error = None
        else:
            probe.error = ": ".join(filter(None, (outcome.error, outcome.log)))
            log.warning("service %r is down, so it sells nothing: %r", service, probe.error)
        del self._probes[service, program]
        probe.done.set()

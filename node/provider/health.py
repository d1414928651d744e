"""Whether each service could take a task, which is checked before any money moves.

The launcher knows whether a service's worker has loaded. A worker with `health = true` is also
asked, because it may depend on another system.
"""

import itertools
import logging
import math

import trio
from attrs import define

from tallynode.journal.admissions import Terms
from tallynode.node.executors.launcher import (
    LOADING,
    READY,
    Job,
    Launcher,
    NoAnswer,
    Program,
    ProgramState,
)
from tallynode.node.provider.catalog import Catalog

log = logging.getLogger(__name__)

HEALTH_SECS = 10
LOAD_WAIT_SECS = 5.0  # A request waits this long for a worker to load, before it is told `busy`.
FRESH_SECS = 5.0  # To report a service's state, an older answer is asked for again.
REFRESH_WAIT_SECS = 2.0
MAX_ANSWER_BYTES = 4096


class Unhealthy(NoAnswer):
    """A service's worker is down. The message is for the requester; the log has the cause."""

    def __init__(self, service: str) -> None:
        super().__init__(f"service {service!r} is unavailable now; try again later")


@define
class _Probe:
    """The latest answer of one service's worker, and the check that is under way, if any."""

    error: str | None = None
    answered_at: float = -math.inf
    done: trio.Event | None = None


def _is_probed(terms: Terms) -> bool:
    return terms.executor_spec.worker is not None and terms.executor_spec.worker.health


class ServiceHealth:
    """Knows each service's state. A sale never relies on an old answer of a health check."""

    def __init__(self, nursery: trio.Nursery, catalog: Catalog, launcher: Launcher) -> None:
        self._nursery = nursery
        self._catalog = catalog
        self._launcher = launcher
        self._numbers = itertools.count()
        self._probes: dict[tuple[str, Program], _Probe] = {}

    def state(self, terms: Terms) -> ProgramState:
        """Return what is known of a service now, and ask its worker again if that is old."""
        program = self._catalog.program(terms.executor_spec)
        if (state := self._launcher.states.get(program)) != READY or not _is_probed(terms):
            return state
        probe = self._probes.get((terms.offer.service_id, program))
        if probe is None or trio.current_time() - probe.answered_at > FRESH_SECS:
            probe = self._start_probe(terms, program)
        return READY if probe.error is None else ProgramState("failing", probe.error)

    def is_ready_unprobed(self, terms: Terms) -> bool:
        """Whether a service is ready, and has no health check that a sale must wait for."""
        program = self._catalog.program(terms.executor_spec)
        return not _is_probed(terms) and self._launcher.states.get(program) == READY

    async def refresh(self) -> None:
        """Wait briefly for the answers that `state` needs for the whole catalog."""
        for terms in self._catalog.served.values():
            self.state(terms)
        with trio.move_on_after(REFRESH_WAIT_SECS):
            for probe in list(self._probes.values()):
                if probe.done is not None:
                    await probe.done.wait()

    def forget_old_programs(self) -> None:
        current = self._catalog.programs
        self._probes = {key: probe for key, probe in self._probes.items() if key[1] in current}

    async def require(self, terms: Terms, *, is_submit: bool, is_paid: bool) -> None:
        """Raise Unhealthy if the service is failing, or NoAnswer if its worker is still loading.

        A submitted task may wait in the launcher for a worker to load. A paid task is let through
        even to a worker that cannot start, because the task then ends at once with a refund.
        """
        service, states = terms.offer.service_id, self._launcher.states
        program = self._catalog.program(terms.executor_spec)
        if states.get(program) == LOADING:
            with trio.move_on_after(LOAD_WAIT_SECS):
                while states.get(program) == LOADING:
                    await states.wait_for_change()
        state = states.get(program)
        if state.kind == "failing" and not is_paid:
            raise Unhealthy(service)
        if state == LOADING and (_is_probed(terms) or not is_submit):
            raise NoAnswer(f"service {service!r} is loading")
        if state == READY and _is_probed(terms):
            probe = self._start_probe(terms, program)
            with trio.move_on_after(HEALTH_SECS + 1) as waiting:
                if probe.done is not None:
                    await probe.done.wait()
            if waiting.cancelled_caught or probe.error is not None:
                raise Unhealthy(service)

    def _start_probe(self, terms: Terms, program: Program) -> _Probe:
        """Start a health check, unless one is under way. Concurrent callers share a check."""
        service, revision = terms.offer.service_id, terms.offer.revision
        probe = self._probes.setdefault((service, program), _Probe())
        if probe.done is None:
            probe.done = trio.Event()
            self._nursery.start_soon(self._probe, service, revision, program, probe, probe.done)
        return probe

    async def _probe(
        self, service: str, revision: str, program: Program, probe: _Probe, done: trio.Event
    ) -> None:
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
        probe.answered_at, probe.done = trio.current_time(), None
        done.set()

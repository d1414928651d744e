"""A simulated clock for trio, with timers that cost less CPU time than trio's own.

Trio implements a sleep as a cancel scope with a deadline, so each sleep raises and catches an
exception. A seed waits for more than a thousand datagrams, syncs and pauses, so here a timer wakes
its task directly. Cancel scopes and their deadlines remain trio's.
"""

import heapq
import itertools
import math
import select
from contextlib import contextmanager
from unittest import mock

import trio
from trio.lowlevel import Abort, checkpoint, checkpoint_if_cancelled

from tests.support.network import Endpoint


class Clock(trio.abc.Clock):
    """Jumps to the next deadline or timer whenever no task can run and no pipe is ready."""

    def __init__(self):
        self.now = 0.0
        self._timers = []
        self._order = itertools.count()
        self._pipes = select.poll()

    def start_clock(self):
        self._pipes.register(trio._core._run.GLOBAL_RUN_CONTEXT.runner.io_manager._epoll)

    def current_time(self):
        return self.now

    def deadline_to_sleep_time(self, deadline):
        """Trio calls this when no task can run. `deadline` is the earliest of any cancel scope."""
        if self._pipes.poll(0):
            return 0
        timers = self._timers
        while timers and timers[0][0] <= deadline:
            moment, _, timer = heapq.heappop(timers)
            if timer.fire(moment):
                deadline = moment
        if deadline == math.inf:
            raise RuntimeError("every task waits, and no timer or deadline is set")
        self.now = max(self.now, deadline)
        return 0

    def schedule(self, moment, timer):
        if moment < math.inf:
            heapq.heappush(self._timers, (moment, next(self._order), timer))

    async def sleep_until(self, moment):
        await _Timer(self).wait_until(moment)

    def sleep(self, seconds):
        if not seconds >= 0:
            raise ValueError(f"cannot sleep for {seconds} seconds")
        return self.sleep_until(self.now + seconds)


class _Timer:
    """Wakes one waiting task at a moment that may be brought forward."""

    def __init__(self, clock):
        self._clock, self._task, self._moment = clock, None, math.inf

    async def wait_until(self, moment):
        if moment <= self._clock.now:
            await checkpoint()
            return
        self._task, self._moment = trio.lowlevel.current_task(), moment
        self._clock.schedule(moment, self)
        await trio.lowlevel.wait_task_rescheduled(self._abort)
        await checkpoint_if_cancelled()  # As in trio, a cancellation at the same moment wins.

    def bring_forward(self, moment):
        if self._task is not None and moment < self._moment:
            self._moment = moment
            self._clock.schedule(moment, self)

    def fire(self, moment):
        """Wake the task if it still waits for this moment, and return whether it did."""
        if self._task is None or moment != self._moment:
            return False
        trio.lowlevel.reschedule(self._task)
        self._task = None
        return True

    def _abort(self, raise_cancel):
        self._task = None
        return Abort.SUCCEEDED


class TimerEndpoint(Endpoint):
    """An endpoint that waits for its next datagram with a timer of the simulated clock."""

    def __init__(self, network, address):
        super().__init__(network, address)
        self._timer = _Timer(trio.lowlevel.current_clock())

    async def _wait_for_arrival(self):
        await self._timer.wait_until(self._arriving[0][0] if self._arriving else math.inf)

    def _expect_by(self, arrival):
        self._timer.bring_forward(arrival)


@contextmanager
def simulated_clock():
    """Yield a clock for one `trio.run`, and make `trio.sleep` use that clock's timers."""
    clock = Clock()
    with (
        mock.patch.multiple(trio, sleep=clock.sleep, sleep_until=clock.sleep_until),
        # Trio looks for instruments five times in each step, and a set answers fastest.
        mock.patch.object(trio._core._run, "Instruments", frozenset),
    ):
        yield clock

"""The launcher of a simulated node. The worker pools are real; commands and hooks are not."""

import trio

from tallynode.node.executors.launcher import Answer, Began, NoAnswer, Outcome, ignore_event
from tallynode.node.executors.local import LocalLauncher
from tests.sim.work import Work
from tests.sim.workers import Attempt, Spawner

LONGEST_PREFLIGHT_SECS = 1.5


class Launcher(LocalLauncher):
    def __init__(self, host, nursery):
        self.spawner = Spawner(host, nursery)
        super().__init__(self.spawner, nursery)
        self._host, self._sim = host, host.sim

    async def run(self, job, cancel, report=ignore_event):
        await trio.lowlevel.checkpoint_if_cancelled()
        if job.program.reattach:
            return await self._sim.external_system.answer(self._host, job, cancel)
        checker, ending = self._sim.checker, "killed"
        trade = checker.trade_of(self._host, job)
        try:
            if job.program.kind == "command":
                outcome = await self._run_command(job, cancel, report)
            else:
                outcome = await self._run_on_worker(trade, job, cancel, report)
            await trio.lowlevel.checkpoint_if_cancelled()
            ending = "withdrawn" if outcome.unseen else outcome.kind
            if outcome.in_file and len(Work.of(job.prompt).result) > job.max_output_bytes:
                ending = "failed"
        finally:
            checker.ended(self._host, trade, ending)
        return outcome

    async def _run_command(self, job, cancel, report):
        work = Work.of(job.prompt)
        self._sim.checker.launched(self._host, job)
        report(Began())
        self._host.may_crash("at launch")
        with trio.move_on_after(min(work.seconds, job.timeout_secs)):
            await cancel.wait()
            return Outcome("cancelled")
        if work.seconds > job.timeout_secs:
            return Outcome("failed", error="timed out")
        if work.ending != "completed":
            return Outcome(work.ending, error="asked to")
        if len(work.result) > job.max_output_bytes:
            return Outcome("failed", error="too much output")
        if work.write_if_large(job.result_file):
            return Outcome("completed", in_file=True)
        return Outcome("completed", work.result)

    async def _run_on_worker(self, trade, job, cancel, report):
        attempt = self.spawner.attempts[job.id] = Attempt(job)
        try:
            outcome = await super().run(job, cancel, report)
        finally:
            del self.spawner.attempts[job.id]
        await trio.lowlevel.checkpoint_if_cancelled()
        self._sim.checker.fairness.pool_answered(self._host, trade, attempt, outcome)
        return outcome

    async def ask(self, program, document):
        sim = self._sim
        if program.argv != ("preflight",):
            sim.note(self._host, "alert", "raised")
            return Answer(True, "")
        await trio.sleep(LONGEST_PREFLIGHT_SECS if sim.injects("preflight slow") else 0.002)
        if sim.injects("preflight silent"):
            raise NoAnswer("it was killed")
        return Answer(not sim.injects("preflight refuses"), "not today")

    def keep(self, programs):
        super().keep(frozenset(program for program in programs if not program.reattach))

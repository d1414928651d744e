"""Real processes for the executors' tests."""

import itertools
import sys
from pathlib import Path

import pytest
import trio

from tallynode.node.executors.launcher import Job, Program
from tallynode.node.executors.local import open_local_launcher

WORKER = str(Path(__file__).with_name("sample_worker.py"))


class Programs:
    def __init__(self, directory):
        self.directory = directory
        self._ids = itertools.count()

    def job(self, program, prompt="", **changes):
        values = {
            "id": f"job-{next(self._ids)}",
            "task_id": "t 1",
            "service": "echo",
            "revision": "r1",
            "context_refs": (),
            "tags": (),
            "timeout_secs": 120,
            "max_output_bytes": 1 << 20,
        }
        return Job(program=program, prompt=prompt, **values | changes)

    def program(self, *argv, kind="command"):
        return Program(kind=kind, argv=argv, directory=str(self.directory))

    def shell(self, script, kind="command"):
        return self.program("sh", "-c", script, kind=kind)

    @property
    def worker(self):
        return self.program(sys.executable, "-IS", WORKER, kind="worker")

    async def until(self, condition):
        with trio.fail_after(60):
            while not (value := condition()):  # noqa: ASYNC110
                await trio.sleep(0.02)
        return value

    def lines(self, name):
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    async def pids(self, count=1):
        """The process ids that the programs under test append to the file `pids`."""
        await self.until(lambda: len(self.lines("pids")) >= count)
        return [int(line) for line in self.lines("pids")]

    def alive(self, *pids):
        found = []
        for pid in pids:
            try:
                state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
            except (FileNotFoundError, ProcessLookupError):
                continue
            if state not in "ZX":
                found.append(pid)
        return found

    def start(self, nursery, launcher, job):
        return Running(nursery, launcher, job)


class Running:
    def __init__(self, nursery, launcher, job):
        self.cancel = trio.Event()
        self.done = trio.Event()
        self.scope = trio.CancelScope()
        self.events = []
        self._outcome = None
        nursery.start_soon(self._run, launcher, job)

    async def _run(self, launcher, job):
        with self.scope:
            self._outcome = await launcher.run(job, self.cancel, self.events.append)
        self.done.set()

    async def outcome(self):
        with trio.fail_after(60):
            await self.done.wait()
        return self._outcome


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)


@pytest.fixture
async def launcher(tmp_path):
    async with open_local_launcher(tmp_path) as launcher:
        yield launcher


@pytest.fixture
def run(programs, launcher):
    async def run(program, prompt="", **changes):
        with trio.fail_after(100):
            return await launcher.run(programs.job(program, prompt, **changes), trio.Event())

    return run

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tallynode.node.executors.local import open_local_launcher
from tallynode.node.executors.reaper import end_marked, node_marks
from tests.support.external import ROOT

TASK_PROCESSES = 6


@pytest.fixture
def host(tmp_path):
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("sample_host.py"), tmp_path],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stderr=log,
            start_new_session=True,
        )
    yield process
    process.kill()
    process.wait()
    end_marked(node_marks(tmp_path), 0)


def guardian_of(host):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(stat.read_text().rpartition(")")[2].split()[1])
            if parent == host.pid and b"guardian" in stat.with_name("cmdline").read_bytes():
                return int(stat.parent.name)
        except (FileNotFoundError, ProcessLookupError):
            continue
    return None


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
async def test_tasks_end_when_the_daemon_is_killed(programs, host, kill):
    pids = [*await programs.pids(TASK_PROCESSES), guardian_of(host)]
    assert programs.alive(*pids) == pids
    kill(host.pid, signal.SIGKILL)
    await programs.until(lambda: not programs.alive(*pids))
    assert "the daemon died with tasks running; ended 6 process(es)" in programs.lines("log")[-1]


async def test_a_killed_guardian_is_replaced(programs, host):
    pids = await programs.pids(TASK_PROCESSES)
    first = guardian_of(host)
    os.kill(first, signal.SIGKILL)
    await programs.until(lambda: guardian_of(host) not in (None, first))
    assert programs.alive(*pids) == pids
    host.kill()
    await programs.until(lambda: not programs.alive(*pids))


async def test_the_next_start_ends_survivors_and_nothing_else(programs, host, nursery, caplog):
    pids = await programs.pids(TASK_PROCESSES)
    guardian = guardian_of(host)
    os.kill(guardian, signal.SIGSTOP)
    host.kill()
    host.wait()
    os.kill(guardian, signal.SIGKILL)
    (programs.directory / "other").mkdir()
    bystander = await nursery.start(trio.run_process, ["sleep", "300"])
    async with open_local_launcher(programs.directory / "other") as other:
        programs.start(
            nursery, other, programs.job(programs.shell("echo $$ >> pids; exec sleep 300"))
        )
        everyone = [*await programs.pids(TASK_PROCESSES + 1), bystander.pid]
        assert programs.alive(*everyone) == everyone
        async with open_local_launcher(programs.directory):
            assert programs.alive(*everyone) == everyone[len(pids) :]
        assert programs.alive(*everyone) == everyone[len(pids) :]
    assert "tasks outlived the last run of this node; ended 6 process(es)" in caplog.text


async def test_a_late_guardian_spares_the_next_daemons_tasks(programs, host, nursery):
    await programs.pids(TASK_PROCESSES)
    guardian = guardian_of(host)
    os.kill(guardian, signal.SIGSTOP)
    host.kill()
    host.wait()
    async with open_local_launcher(programs.directory) as launcher:
        programs.start(
            nursery, launcher, programs.job(programs.shell("echo $$ >> pids; exec sleep 300"))
        )
        *_, task = await programs.pids(TASK_PROCESSES + 1)
        os.kill(guardian, signal.SIGCONT)
        await programs.until(lambda: not programs.alive(guardian))
        assert programs.alive(task)

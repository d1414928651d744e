"""Plain line readers, which say nothing about themselves, get no more than they can begin."""

import os
import signal
import sys
import time

import pytest
import trio
from msgspec.structs import replace

from tallynode.node.executors.launcher import LOADING, READY, Began, Outcome
from tallynode.node.executors.outcomes import WITHDRAWN
from tallynode.node.executors.worker import pool

# This worker reads through a buffer. Each prompt is Python code, whose value is the result.
PYTHON = """
import json, os, sys, time
print(os.getpid(), file=open("pids", "a"))
def gate(name):
    while not os.path.exists(name): time.sleep(0.01)
%s
for line in sys.stdin:
    job = json.loads(line)
    if job["type"] == "run":
        print(job["id"], file=open("began", "a"))
        print(json.dumps({"id": job["id"], "result": str(eval(job["prompt"]))}), flush=True)
"""
# This worker reads one byte at a time, and takes every line for a task.
SHELL = r"""
while IFS= read -r line; do
    id=${line#'{"type":"run","id":"'}; id=${id%%\"*}
    echo "$id" >> began
    case $line in *gate*) until [ -e open ]; do sleep 0.01; done; exit 3;; esac
    echo "{\"id\": \"$id\", \"result\": \"1\"}"
done
"""


@pytest.fixture
def plain(programs):
    def plain(loading="", **changes):
        argv = sys.executable, "-IS", "-c", PYTHON % loading
        return replace(programs.program(*argv, kind="worker"), **changes)

    return plain


@pytest.fixture
async def start(programs, launcher, nursery):
    async def start(program, prompt, **changes):
        running = programs.start(nursery, launcher, programs.job(program, prompt, **changes))
        await trio.sleep(0.001)  # The jobs are then queued in the order of the calls.
        return running

    return start


async def test_a_tasks_time_runs_from_its_start(programs, plain, start):
    first = await start(plain(), "gate('open')")
    waiting = [await start(plain(), str(number), timeout_secs=1) for number in range(30)]
    await programs.until(lambda: first.events)
    await trio.sleep(1.5)
    assert [running.events for running in waiting] == [[]] * 30
    (programs.directory / "open").touch()
    assert [int((await running.outcome()).output) for running in waiting] == list(range(30))
    assert [running.events for running in waiting] == [[Began()]] * 30


@pytest.mark.parametrize("language", ["python", "shell"])
async def test_unread_jobs_outlive_the_worker_and_run_once(programs, plain, start, language):
    program = plain() if language == "python" else programs.shell(SHELL, "worker")
    fatal = await start(program, "gate('open') or os._exit(3)")
    others = [await start(program, "1") for _ in range(50)]
    await programs.until(lambda: programs.lines("began"))
    (programs.directory / "open").touch()
    assert (await fatal.outcome()).kind == "lost"
    assert [(await running.outcome()).output for running in others] == [b"1"] * 50
    assert programs.lines("began") == [f"job-{number}" for number in range(51)]


async def test_the_job_behind_a_hung_one_runs_on_the_next_process(plain, start):
    hung = await start(plain(), "gate('never')", timeout_secs=1)
    behind = await start(plain(), "7", timeout_secs=2)
    assert (await hung.outcome()).error == "timed out after 1 s"
    assert (await behind.outcome()).output == b"7"


@pytest.mark.parametrize("size", [1, 10_000, 3_000_000])
async def test_a_cancel_takes_an_unread_job_out_of_the_pipe(programs, plain, start, size):
    first = await start(plain(), "gate('open')")
    await programs.until(lambda: first.events)
    unread = await start(plain(), f"len('{'x' * size}')")
    kept = await start(plain(), f"len('{'y' * size}')")
    unread.cancel.set()
    assert await unread.outcome() == WITHDRAWN
    (programs.directory / "open").touch()
    assert int((await kept.outcome()).output) == size
    assert programs.lines("began") == ["job-0", "job-2"]


async def test_a_job_leaves_a_busy_process_for_an_idle_one(programs, plain, start):
    pair = plain(processes=2)
    slow = await start(pair, "gate('never')")
    quick = await start(pair, "gate('open')")
    await programs.until(lambda: slow.events and quick.events)
    others = [await start(pair, "1") for _ in range(4)]
    (programs.directory / "open").touch()
    assert [(await running.outcome()).output for running in others] == [b"1"] * 4


@pytest.mark.parametrize("who", ["config", "worker"])
async def test_a_known_limit_holds_for_a_worker_that_reads_everything(programs, start, who):
    statement = """echo '{"concurrency": 2}';""" if who == "worker" else ""
    program = programs.shell(f"{statement} cat > seen; exit", "worker")
    program = replace(program, concurrency=2 if who == "config" else None)
    jobs = [await start(program, "") for _ in range(3)]
    await programs.until(lambda: len(programs.lines("seen")) == 2)
    await trio.sleep(0.2)
    jobs[2].cancel.set()
    assert (await jobs[2].outcome(), len(programs.lines("seen"))) == (WITHDRAWN, 2)


@pytest.mark.parametrize(
    "loading",
    [
        "gate('loaded')",
        "sys.stdin.readline(); gate('loaded')",
        """print('{"concurrency": 0}', flush=True); sys.stdin.readline(); sys.stdin.buffer.peek()
gate('loaded'); print('{"concurrency": 1}', flush=True)""",
    ],
    ids=["before reading", "after reading secrets", "while reading"],
)
async def test_a_slow_worker_loads_once(programs, launcher, plain, start, loading):
    program = plain(loading, secrets=(("key", "sesame"),))
    launcher.keep(frozenset({program}))
    running = await start(program, "5", timeout_secs=1)
    await programs.pids()
    await trio.sleep(1.2)
    assert (launcher.states.get(program), running.events) == (LOADING, [])
    (programs.directory / "loaded").touch()
    assert (await running.outcome()).output == b"5"
    assert (launcher.states.get(program), len(await programs.pids())) == (READY, 1)


@pytest.mark.parametrize("loads", [True, False])
async def test_a_worker_that_reads_ahead_outlives_a_timeout_while_it_loads(
    programs, launcher, plain, run, monkeypatch, loads
):
    worker = plain("gate('loaded')")
    program = replace(worker, argv=("sh", "-c", 'cat | "$@"', "sh", *worker.argv))
    if not loads:
        monkeypatch.setattr(pool, "MAX_LOAD_SECS", 4)
    launcher.keep(frozenset({program}))
    assert (await run(program, "1", timeout_secs=1)).error == "timed out after 1 s"
    if loads:
        assert launcher.states.get(program) == LOADING
        (programs.directory / "loaded").touch()
        assert [int((await run(program, "os.getpid()")).output)] == await programs.pids()
    else:
        await programs.pids(2)


async def test_a_task_gives_up_on_a_worker_that_never_loads(programs, plain, run, monkeypatch):
    monkeypatch.setattr(pool, "START_TIMEOUT_SECS", 0.1)
    outcome = await run(plain("gate('never')"), "1", timeout_secs=1)
    assert (outcome.kind, outcome.log) == ("not_started", "the worker was still loading")
    assert programs.alive(*await programs.pids())


async def test_an_idle_worker_that_stops_reading_is_replaced(programs, plain, run, monkeypatch):
    pid = int((await run(plain(), "os.getpid()")).output)
    monkeypatch.setattr(pool, "START_TIMEOUT_SECS", 0.1)
    monkeypatch.setattr(pool, "STALL_SECS", 0.1)
    os.kill(pid, signal.SIGSTOP)
    await programs.until(lambda: "stopped" in open(f"/proc/{pid}/status").read())  # noqa: SIM115
    assert (await run(plain(), "1", timeout_secs=1)).kind in ("completed", "not_started")
    assert int((await run(plain(), "os.getpid()")).output) != pid


@pytest.mark.parametrize(
    "first", ["sys.stdin.readline()", "sys.stdin.readline(); sys.stdin.read(1)"]
)
async def test_a_worker_that_cannot_start_is_failing_until_it_can(
    programs, launcher, plain, run, first
):
    failure = "raise ImportError('no torch for sesame')"
    loading = f"if not os.path.exists('mended'): {first}; {failure}"
    program = plain(loading, secrets=(("key", "sesame"),))
    launcher.keep(frozenset({program}))
    await programs.until(lambda: launcher.states.get(program).kind == "failing")
    assert launcher.states.get(program).error.endswith(": ImportError: no torch for [secret]")
    assert (await run(program, "1")).kind == "not_started"
    (programs.directory / "mended").touch()
    await programs.until(lambda: launcher.states.get(program) == READY)
    assert (await run(program, "1")).output == b"1"


@pytest.mark.parametrize(
    "noise",
    [r"'42%\r'", "'no newline'", r"""'{"step": 1}\r' * 20""", "'{ {\"x'", r"'42%\r' * 100000"],
)
async def test_an_answer_is_found_behind_an_unfinished_line(plain, run, noise):
    outcome = await run(plain(), f"print({noise}, end='')", max_output_bytes=100)
    assert outcome == Outcome("completed", b"None")


@pytest.mark.parametrize("size", [1, 500_000])
async def test_an_answer_written_while_the_daemon_stood_still_counts(programs, plain, start, size):
    running = await start(plain(), f"gate('open') or 'x' * {size}", timeout_secs=1)
    await programs.until(lambda: running.events)
    (programs.directory / "open").touch()
    time.sleep(2.1)  # noqa: ASYNC251 - this stops the event loop, as SIGSTOP would.
    assert await running.outcome() == Outcome("completed", b"x" * size)


async def test_a_worker_that_is_too_busy_to_read_a_health_check_is_healthy(
    programs, plain, start, run
):
    busy = await start(plain(), "gate('open')")
    await programs.until(lambda: busy.events)
    assert (await run(plain(), verb="health", timeout_secs=10)).kind == "completed"
    (programs.directory / "open").touch()
    assert ((await busy.outcome()).kind, len(await programs.pids())) == ("completed", 1)

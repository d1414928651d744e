import os
import resource

import pytest
import trio

from tallynode.node.executors.launcher import Outcome
from tallynode.node.executors.local import open_local_launcher

STUBBORN = "trap '' TERM; sleep 300 & echo $! >> pids; echo $$ >> pids; wait"


async def test_the_prompt_goes_in_and_the_output_comes_back_whole(programs, run):
    assert await run(programs.program("cat"), "é\0\n") == Outcome("completed", "é\0\n".encode())


@pytest.mark.parametrize(
    ("script", "size"),
    [("true", 0), ("head -c 300000 /dev/zero; cat", 600000), ("exec <&- >&-; sleep 0.1", 0)],
)
async def test_a_program_need_not_read_first_or_at_all(programs, run, script, size):
    outcome = await run(programs.shell(script), "x" * 300000)
    assert (outcome.kind, len(outcome.output)) == ("completed", size)


async def test_a_child_inherits_next_to_nothing(programs, monkeypatch):
    monkeypatch.setenv("TALLYNODE_CONFIG", "secret")
    monkeypatch.setenv("LC_TIME", "C")
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    async with open_local_launcher(programs.directory) as launcher:
        env = await launcher.run(programs.job(programs.program("env")), trio.Event())
        fds = await launcher.run(programs.job(programs.shell("ls /proc/$$/fd; pwd")), trio.Event())
    os.close(reading)
    os.close(writing)
    lines = set(env.output.decode().splitlines())
    assert {line for line in lines if line.startswith("TALLYNODE")} == {
        "TALLYNODE_TASK_ID=t 1",
        "TALLYNODE_SERVICE=echo",
        "TALLYNODE_REVISION=r1",
    }
    assert {"LC_TIME=C", f"PATH={os.environ['PATH']}"} <= lines
    assert b"PYTEST_CURRENT_TEST" not in env.output
    assert fds.output.decode().splitlines() == ["0", "1", "2", str(programs.directory)]


@pytest.mark.parametrize(
    ("last", "error"), [("exit 3", "exit status 3"), ("kill -9 $$", "killed by SIGKILL")]
)
async def test_standard_error_is_for_the_operator_alone(programs, run, last, error):
    outcome = await run(programs.shell(f"echo partial; seq 100000 >&2; {last}"))
    assert (outcome.kind, outcome.error, outcome.output) == ("failed", error, b"")
    assert len(outcome.log) == 2048
    assert outcome.log.endswith("99999\n100000\n")


async def test_the_output_limit(programs, run):
    assert (await run(programs.program("cat"), "abc", max_output_bytes=3)).output == b"abc"
    too_much = Outcome("failed", error="output is over the limit of 3 bytes", limit="output")
    assert await run(programs.program("cat"), "abcd", max_output_bytes=3) == too_much
    assert await run(programs.shell("echo $$ >> pids; exec yes"), max_output_bytes=3) == too_much
    assert not programs.alive(*await programs.pids())


async def test_what_cannot_be_spawned_is_not_started(programs, run):
    before = len(os.listdir("/proc/self/fd"))
    outcome = await run(programs.program("./missing"))
    assert outcome.kind == "not_started"
    assert "missing" in outcome.log
    assert "missing" not in outcome.error
    assert (await run(programs.program("true"), task_id="a\0b")).kind == "not_started"
    assert (await run(programs.program("true"))).kind == "completed"
    assert len(os.listdir("/proc/self/fd")) <= before


async def test_a_timeout_fails_even_a_program_that_then_exits_0(programs, run):
    outcome = await run(programs.shell("trap 'exit 0' TERM; sleep 300 & wait"), timeout_secs=1)
    assert (outcome.kind, outcome.error) == ("failed", "timed out after 1 s")


async def test_cancel_ends_a_group_that_ignores_sigterm(programs, launcher, nursery):
    running = programs.start(nursery, launcher, programs.job(programs.shell(STUBBORN)))
    pids = await programs.pids(2)
    running.cancel.set()
    assert (await running.outcome()).kind == "cancelled"
    assert not programs.alive(*pids)


async def test_cancelling_the_call_sends_sigterm_first_and_waits(programs, launcher, nursery):
    script = "trap 'echo bye > said; exit' TERM; sleep 300 & echo $! >> pids; wait"
    running = programs.start(nursery, launcher, programs.job(programs.shell(script)))
    pids = await programs.pids()
    running.scope.cancel()
    assert await running.outcome() is None
    assert programs.lines("said") == ["bye"]
    assert not programs.alive(*pids)


async def test_a_job_cancelled_beforehand_never_starts(programs, launcher):
    cancel = trio.Event()
    cancel.set()
    for program in (programs.shell("echo $$ >> pids"), programs.worker):
        assert await launcher.run(programs.job(program), cancel) == Outcome(
            "cancelled", unseen=True
        )
    assert programs.lines("pids") == []


async def test_the_group_ends_with_its_main_process(programs, run):
    outcome = await run(programs.shell("trap '' TERM; sleep 300 & echo $! >> pids; echo done"))
    assert outcome == Outcome("completed", b"done\n")
    assert not programs.alive(*await programs.pids())


async def test_a_process_that_left_the_group_hangs_nothing_and_ends_with_the_node(programs):
    script = "setsid env -i sh -c 'echo $$ >> pids; exec sleep 300' & until [ -s pids ]; do :; done"
    async with open_local_launcher(programs.directory) as launcher:
        assert (await launcher.run(programs.job(programs.shell(script)), trio.Event())).error == ""
        pids = await programs.pids()
        assert programs.alive(*pids)
    assert not programs.alive(*pids)


async def test_leaving_the_launcher_loses_running_tasks(programs, nursery):
    polite = programs.shell("trap 'exit 0' TERM; sleep 300 & echo $! >> pids; wait")
    async with open_local_launcher(programs.directory) as launcher:
        jobs = [programs.job(programs.shell(STUBBORN)), programs.job(polite)]
        runs = [programs.start(nursery, launcher, job) for job in jobs]
        pids = await programs.pids(3)
    assert not programs.alive(*pids)
    assert [(await running.outcome()).kind for running in runs] == ["lost", "lost"]
    for program in (polite, programs.worker):
        assert (await launcher.run(programs.job(program), trio.Event())).kind == "not_started"


async def test_a_thousand_at_once_from_the_usual_descriptor_limit(programs, nursery):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 5000:
        pytest.skip("needs a hard limit of 5,000 open files")
    os.mkfifo(programs.directory / "gate")
    gate = os.open(programs.directory / "gate", os.O_RDWR)
    program = programs.shell("read n; echo $$ >> pids; read go < gate; echo $n")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        async with open_local_launcher(programs.directory) as launcher:
            runs = [
                programs.start(nursery, launcher, programs.job(program, f"{n}"))
                for n in range(1000)
            ]
            await programs.pids(1000)
            os.write(gate, b"\n" * 1000)
            assert [int((await running.outcome()).output) for running in runs] == list(range(1000))
    finally:
        os.close(gate)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_a_command_is_failing_while_its_program_is_missing(programs, launcher):
    script, program = programs.directory / "run.sh", programs.program("./run.sh")
    script.touch(0o755)
    launcher.keep(frozenset([program, on_path := programs.shell("true")]))
    assert launcher.states.not_ready == {}
    script.unlink()
    assert "run.sh" in await programs.until(lambda: launcher.states.get(program).error)
    script.touch(0o755)
    await programs.until(lambda: not launcher.states.not_ready)
    script.chmod(0o644)
    await programs.until(lambda: launcher.states.not_ready)
    launcher.keep(frozenset([on_path]))
    assert launcher.states.not_ready == {}

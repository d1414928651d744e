"""The remote launcher against real runners, started as their socket unit starts them."""

import logging
import os
import signal
import socket
import subprocess
import tempfile

import pytest
import trio
from msgspec.structs import replace

from tallynode.node.executors.launcher import LOADING, READY, Answer, Began, NoAnswer, Outcome
from tallynode.node.executors.reaper import end_marked, node_marks
from tallynode.node.executors.runner import client, connection, protocol
from tallynode.node.executors.runner.client import open_remote_launcher
from tallynode.node.support.errors import Refused
from tests.support.daemon import TALLYNODE

NAP = "echo $$ >> pids; exec sleep 300"
ACTIVATE = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'


class Runners:
    def __init__(self, listener, directory):
        self.address = listener.getsockname()
        self.listener = listener
        self.started = []
        self._argv = [TALLYNODE, "--config", directory, "service", "runner"]

    def start(self):
        argv = ["sh", "-c", ACTIVATE, "sh", *self._argv]
        self.started.append(subprocess.Popen(argv, stdin=self.listener))
        return self.started[-1]


@pytest.fixture
def runners(tmp_path):
    with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{short}/runner.sock")
        listener.listen()
        runners = Runners(listener, tmp_path)
        yield runners
    for runner in runners.started:
        runner.kill()
        runner.wait()
    end_marked(node_marks(tmp_path), 0)


@pytest.fixture
async def launcher(runners):
    runners.start()
    async with open_remote_launcher(runners.address) as launcher:
        yield launcher


async def test_commands_workers_and_preflights_run_there(programs, launcher, run, runners):
    outcome = await run(
        programs.shell("cat; echo $PPID; ls /proc/$$/fd; printf %s $LISTEN_FDS"), "é\n"
    )
    assert outcome == Outcome("completed", f"é\n{runners.started[0].pid}\n0\n1\n2\n".encode())
    most = 64 << 20
    outcome = await run(programs.shell(f"head -c {most} /dev/zero"), max_output_bytes=most)
    assert len(outcome.output) == most
    assert (await run(programs.program("./missing"))).kind == "not_started"

    assert await launcher.ask(programs.shell("cat; false"), b"no") == Answer(False, "no")
    with pytest.raises(NoAnswer, match="could not be started"):
        await launcher.ask(programs.program("./missing"), b"")

    launcher.keep(frozenset({programs.shell("echo $$ >> pids; exec cat", kind="worker")}))
    workers = await programs.pids()
    launcher.keep(frozenset())
    await programs.until(lambda: not programs.alive(*workers))


async def test_a_workers_state_and_a_jobs_start_reach_the_daemon(programs, launcher, nursery):
    script = "until [ -e loaded ]; do sleep 0.02; done; cat > /dev/null; exit"
    slow, broken = programs.shell(script, "worker"), programs.shell("echo no >&2; exit 4", "worker")
    launcher.keep(frozenset({slow, broken}))
    running = programs.start(nursery, launcher, programs.job(slow))
    await programs.until(lambda: launcher.states.get(broken).kind == "failing")
    assert launcher.states.get(broken).error == "'sh' ended as it started (exit status 4): no"
    assert (launcher.states.get(slow), running.events) == (LOADING, [])
    (programs.directory / "loaded").touch()
    await programs.until(lambda: running.events == [Began()] and launcher.states.get(slow) == READY)
    running.cancel.set()
    assert (await running.outcome()).kind == "cancelled"


async def test_either_kind_of_cancel_ends_the_program_first(programs, launcher, nursery):
    by_buyer, by_stop = (
        programs.start(nursery, launcher, programs.job(programs.shell(NAP))) for _ in "ab"
    )
    pids = await programs.pids(2)
    by_buyer.cancel.set()
    by_stop.scope.cancel()
    assert (await by_buyer.outcome()).kind == "cancelled"
    assert await by_stop.outcome() is None
    assert not programs.alive(*pids)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_a_dead_runner_loses_what_it_had_and_the_next_gets_the_rest(
    programs, launcher, nursery, runners, number
):
    launcher.keep(frozenset({programs.shell("echo $$ >> workers; exec cat", kind="worker")}))
    sent = programs.start(nursery, launcher, programs.job(programs.shell(NAP)))
    pids = await programs.pids()
    await programs.until(lambda: programs.lines("workers"))
    runners.started[0].send_signal(number)
    assert (await sent.outcome()).kind == "lost"
    await programs.until(lambda: not programs.alive(*pids))

    waiting = programs.start(nursery, launcher, programs.job(programs.program("cat"), "later"))
    dropped = programs.start(nursery, launcher, programs.job(programs.shell(NAP)))
    await trio.sleep(0.05)
    dropped.cancel.set()
    assert (await dropped.outcome()).kind == "cancelled"
    runners.start()
    assert await waiting.outcome() == Outcome("completed", b"later")
    await programs.until(lambda: len(programs.lines("workers")) == 2)
    assert await programs.pids() == pids


async def test_half_a_job_was_not_sent_and_goes_to_the_next_runner(
    programs, launcher, nursery, runners
):
    runners.started[0].send_signal(signal.SIGSTOP)
    job = programs.job(programs.shell("echo $$ >> pids; wc -c"), "x" * 8_000_000)
    running = programs.start(nursery, launcher, job)
    await trio.sleep(0.2)
    runners.started[0].kill()
    runners.start()
    assert (await running.outcome()).output == b"8000000\n"
    assert len(programs.lines("pids")) == 1


async def test_a_silent_runner_is_given_up(programs, launcher, run, runners, monkeypatch):
    for name in ("OVERDUE_SECS", "RUNNER_WAIT_SECS", "HOOK_TIMEOUT_SECS"):
        monkeypatch.setattr(client, name, 0.2)
    runners.started[0].send_signal(signal.SIGSTOP)
    assert (await run(programs.program("true"), timeout_secs=0)).kind == "lost"
    assert (await run(programs.program("true"))).kind == "not_started"
    with pytest.raises(NoAnswer):
        await launcher.ask(programs.program("true"), b"")


async def test_the_runner_ends_its_tasks_and_itself_when_the_daemon_goes(programs, runners):
    runner = runners.start()
    job = programs.job(programs.shell(f"setsid sh -c '{NAP}' & {NAP}"))
    async with await trio.open_unix_socket(runners.address) as stream:
        await stream.send_all(protocol.pack(protocol.RunJob(1, job)))
        pids = await programs.pids(2)
    await programs.until(lambda: runner.poll() is not None)
    assert (runner.returncode, programs.alive(*pids)) == (0, [])


async def test_only_the_sockets_owner_is_served(programs, runners):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    os.chown(runners.address, 12345, 12345)
    runners.start()
    async with await trio.open_unix_socket(runners.address) as stream:
        with trio.fail_after(60):
            assert await stream.receive_some() == b""


@pytest.mark.parametrize(
    ("greeting", "cause"),
    [
        (protocol.pack(protocol.RunnerHello(protocol.VERSION + 1)), "another release"),
        (b"\xff\xff\xff\xff", "over the limit"),
        (b"\0\0\0\1\xc1", "malformed"),
    ],
)
async def test_the_daemon_does_not_start_without_a_runner(
    runners, nursery, monkeypatch, greeting, cause
):
    async def greet():
        sock = trio.socket.from_stdlib_socket(runners.listener)
        async with await trio.SocketListener(sock).accept() as stream:
            await stream.send_all(greeting)

    monkeypatch.setattr(client, "RUNNER_WAIT_SECS", 1)
    monkeypatch.setattr(connection, "RECONNECT_SECS", 60)
    nursery.start_soon(greet)
    with pytest.RaisesGroup(pytest.RaisesExc(Refused, match=cause)):
        async with open_remote_launcher(runners.address):
            pass


async def test_the_runner_logs_at_the_daemons_level(programs, runners, caplog, capfd):
    runners.start()
    async with open_remote_launcher(runners.address) as launcher:
        for level, is_logged in ((logging.INFO, False), (logging.DEBUG, True)):
            caplog.set_level(level, "tallynode")
            launcher.keep(frozenset({programs.program("true")}))
            await launcher.ask(programs.shell("cat >&2; false"), b"a prompt")
            assert ("a prompt" in capfd.readouterr().err) == is_logged


async def test_the_memory_limit_reaches_the_runner(programs, run):
    program = replace(programs.shell("ulimit -d"), max_memory_bytes=64 << 20)
    assert (await run(program)).output == b"65536\n"

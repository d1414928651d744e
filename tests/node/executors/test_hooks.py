import pytest
import trio

from tallynode.node.executors import hooks
from tallynode.node.executors.launcher import Answer, NoAnswer


@pytest.fixture
def ask(programs, launcher):
    return lambda script: launcher.ask(programs.shell(script), b'{"a": 1}')


@pytest.mark.parametrize(
    ("script", "answer"),
    [
        ("cat", Answer(True, '{"a": 1}')),
        ("echo ' no \n'; echo private >&2; exit 1", Answer(False, "no")),
        ("exit 4", Answer(False, "refused with no reason (exit status 4)")),
        ("head -c 999999 /dev/zero", Answer(True, "\0" * 4096)),
    ],
)
async def test_answers(ask, script, answer):
    assert await ask(script) == answer


async def test_a_killed_or_missing_program_has_not_said_no(programs, launcher, ask):
    with pytest.raises(NoAnswer, match="killed by SIGKILL"):
        await ask("kill -9 $$")
    with pytest.raises(NoAnswer, match="could not be started"):
        await launcher.ask(programs.program("./missing"), b"")


async def test_few_run_at_once_and_waiting_counts_against_the_limit(programs, ask, monkeypatch):
    async def hang(cause):
        with pytest.raises(NoAnswer, match=cause):
            await ask("echo $$ >> pids; exec sleep 300")

    monkeypatch.setattr(hooks, "HOOK_TIMEOUT_SECS", 100)
    async with trio.open_nursery() as nursery:
        for _ in range(hooks.MAX_HOOKS_AT_ONCE):
            nursery.start_soon(hang, "never")
        await programs.pids(hooks.MAX_HOOKS_AT_ONCE)
        monkeypatch.setattr(hooks, "HOOK_TIMEOUT_SECS", 0.5)
        await hang("no free slot")
        nursery.cancel_scope.cancel()
    await hang("timed out after 0.5 s")
    assert not programs.alive(*await programs.pids())

import io
import json
import logging
import os
import signal
import tracemalloc
from itertools import pairwise

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tallynode.node.executors.launcher import Outcome
from tallynode.node.executors.local import open_local_launcher
from tallynode.node.executors.worker.protocol import LineSplitter, OverlongLine
from tallynode.node.support.logs import RateLimitedHandler


async def seen(programs, count):
    await programs.until(lambda: len(programs.lines("seen")) >= count)
    return [json.loads(line) for line in programs.lines("seen")]


async def test_what_a_worker_reads(programs, run):
    prompt = 'echo "é\u2028\n😀'
    outcome = await run(programs.worker, prompt, id="a1", context_refs=("blob://c",), tags=("x",))
    assert outcome == Outcome("completed", prompt[5:].encode())
    assert await seen(programs, 1) == [
        {
            "type": "run",
            "id": "a1",
            "task_id": "t 1",
            "service": "echo",
            "revision": "r1",
            "prompt": prompt,
            "context_refs": ["blob://c"],
            "tags": ["x"],
        }
    ]


async def test_one_process_takes_many_jobs_once_each(programs, launcher, nursery):
    texts = [f"{n:x>900}" for n in range(500)] + ["y" * 200000]
    runs = [
        programs.start(nursery, launcher, programs.job(programs.worker, f"echo {t}")) for t in texts
    ]
    assert [(await running.outcome()).output.decode() for running in runs] == texts
    assert len(programs.lines("pids")) == 1
    assert len(programs.lines("seen")) == len(texts)


@pytest.mark.parametrize(
    ("members", "kind", "text"),
    [
        ('"error": "no way"', "failed", "no way"),
        ('"error": "no", "result": "yes"', "failed", "no"),
        ('"error": null, "result": "yes"', "completed", "yes"),
        ('"error": "", "result": "yes"', "completed", "yes"),
        ('"error": ""', "failed", "the worker gave an empty error"),
        ('"error": {}', "failed", "the worker gave an error that is not a string"),
        ('"result": 5', "failed", "the worker gave a result that is not a string"),
        ('"result": null', "failed", "the worker gave a result that is not a string"),
        ('"result": "\xff"', "failed", "the worker gave a result that is not valid UTF-8"),
        ('"result": "\\ud800"', "failed", "the worker gave a result that is not valid UTF-8"),
    ],
)
async def test_replies(programs, run, members, kind, text):
    outcome = await run(programs.worker, f'raw {{"id": "ID", {members}}}\r')
    assert (outcome.kind, outcome.error or outcome.output.decode()) == (kind, text)


async def test_odd_lines_are_skipped(programs, run, caplog):
    odd = ["secret", "[]", "{secret", '{"id": []}', '{"id": "secret", "result": ""}']
    odd += ['{"a":' * 5000, '{"id": "ID", "progress": "secret"}']
    reply = '{"id": "ID", "result": "ok"}'
    assert (await run(programs.worker, "raw " + "\n".join([*odd, "", reply]))).output == b"ok"
    assert caplog.text.count("skipped a line") == len(odd)
    assert "secret" not in caplog.text


async def test_noise_is_escaped_and_rate_limited(programs, run, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    handler = RateLimitedHandler(written := io.StringIO())
    monkeypatch.setattr(logging.getLogger("tallynode"), "handlers", [handler])
    assert (await run(programs.worker, "noise")).kind == "completed"
    await programs.until(lambda: r"'\x1b[2Jnoise'" in written.getvalue())
    assert len(written.getvalue().splitlines()) < 2000
    assert not any("\x1b" in message for message in caplog.messages)


async def test_a_long_result_fails_only_its_own_task(programs, run):
    assert (await run(programs.worker, "big 50000", max_output_bytes=50000)).output == b"\1" * 50000
    too_much = Outcome("failed", error="output is over the limit of 50000 bytes", limit="output")
    tracemalloc.start()
    try:
        for prompt in ("big 50001", "big 5000000", "big-id-last 5000000"):
            assert await run(programs.worker, prompt, max_output_bytes=50000) == too_much
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert (await run(programs.worker, "echo fine")).output == b"fine"
    assert len(programs.lines("pids")) == 1


@given(st.lists(st.text("ab", max_size=12).map(str.encode)), st.sets(st.integers(0, 100)))
def test_lines_do_not_depend_on_how_they_are_chunked(lines, cuts):
    stream = b"".join(line + b"\n" for line in lines)
    splitter = LineSplitter(limit=8)
    bounds = pairwise([0, *sorted(cuts), None])
    found = [line for start, stop in bounds for line in splitter.feed(stream[start:stop])]
    assert [None if isinstance(line, OverlongLine) else line for line in found] == [
        None if len(line) > 8 else line for line in lines
    ]


async def test_a_dead_workers_jobs_are_lost_and_never_sent_again(programs, launcher, nursery, run):
    held = programs.start(nursery, launcher, programs.job(programs.worker, "hold"))
    await seen(programs, 1)
    outcome = await run(programs.worker, "die")
    assert (outcome.kind, outcome.error) == ("lost", "the worker ended (exit status 3)")
    assert (await held.outcome()).kind == "lost"
    assert (await run(programs.worker, "echo back")).output == b"back"
    assert [message["prompt"] for message in await seen(programs, 3)] == [
        "hold",
        "die",
        "echo back",
    ]


async def test_an_answer_just_before_death_counts(programs, run):
    program = programs.shell("""read job; printf '{"id":"a","result":"last"}'""", "worker")
    assert (await run(program, id="a")).output == b"last"


async def test_a_worker_that_closes_its_output_is_ended(programs, run):
    program = programs.shell("echo $$ >> pids; read job; exec sleep 300 >&-", "worker")
    assert (await run(program)).kind == "lost"
    assert not programs.alive((await programs.pids())[0])


async def test_a_missing_worker_starts_nothing(programs, run):
    for _ in range(2):
        assert (await run(programs.program("./missing", kind="worker"))).kind == "not_started"


async def test_a_worker_that_answers_cancels_goes_on(programs, launcher, nursery, run):
    held = programs.start(nursery, launcher, programs.job(programs.worker, "hold", id="a"))
    await seen(programs, 1)
    held.cancel.set()
    assert await held.outcome() == Outcome("cancelled")
    assert (await seen(programs, 2))[1] == {"type": "cancel", "id": "a"}
    timed_out = Outcome("failed", error="timed out after 1 s", limit="time")
    assert await run(programs.worker, "hold", timeout_secs=1) == timed_out
    assert (await run(programs.worker, "echo")).kind == "completed"
    assert len(programs.lines("pids")) == 1


async def test_a_deaf_worker_is_drained_then_killed(programs, launcher, nursery, run, caplog):
    other = programs.start(nursery, launcher, programs.job(programs.worker, "await"))
    deaf = programs.start(nursery, launcher, programs.job(programs.worker, "deaf"))
    await seen(programs, 2)
    await programs.until(lambda: "skipped a line" in caplog.text)
    deaf.cancel.set()
    assert (await deaf.outcome()).kind == "cancelled"
    assert (await run(programs.worker, "echo fresh")).output == b"fresh"
    old, new = await programs.pids(2)
    os.kill(old, signal.SIGUSR1)
    assert (await other.outcome()).output == b"late"
    await programs.until(lambda: programs.alive(old, new) == [new])


async def test_keep_starts_workers_and_stops_the_others_once_idle(programs, launcher, nursery, run):
    launcher.keep(frozenset({programs.worker, programs.shell("echo $$ >> pids")}))
    os.kill((await programs.pids())[0], signal.SIGKILL)
    _, pid = await programs.pids(2)
    held = programs.start(nursery, launcher, programs.job(programs.worker, "hold"))
    await seen(programs, 1)
    launcher.keep(frozenset())
    assert (await run(programs.worker, "echo draining")).output == b"draining"
    assert programs.alive(pid)
    held.cancel.set()
    await programs.until(lambda: not programs.alive(pid))
    for _ in range(2):
        assert (await run(programs.worker, "echo old revision")).output == b"old revision"
    await programs.until(lambda: not programs.alive(*map(int, programs.lines("pids"))))


async def test_restarts_back_off(programs, launcher):
    started = trio.current_time()
    launcher.keep(frozenset({programs.shell("echo $$ >> pids", "worker")}))
    await programs.pids(5)
    assert trio.current_time() - started >= 0.1 + 0.2 + 0.4 + 0.8


async def test_leaving_the_launcher_ends_its_workers(programs, nursery):
    async with open_local_launcher(programs.directory) as launcher:
        running = programs.start(nursery, launcher, programs.job(programs.worker, "deaf"))
        await seen(programs, 1)
    assert not programs.alive(*await programs.pids())
    assert (await running.outcome()).kind == "lost"


async def test_an_answer_that_the_job_did_not_allow_ends_it_safely(programs, run):
    async def answer(members, **changes):
        program = replace(programs.worker, **changes)
        outcome = await run(program, f'raw {{"id": "ID", {members}}}')
        return outcome.kind, outcome.final, outcome.handle, outcome.error or outcome.log

    assert await answer('"handle": "h"', reattach=True) == ("lost", False, "h", "")
    assert await answer('"retry": "down"', reattach=True) == ("lost", False, None, "down")
    assert await answer('"unknown": "gone"', reattach=True) == ("lost", True, None, "gone")
    for members, reattach, kind, cause in [
        ('"handle": "h"', False, "lost", "`reattach` is not set"),
        (f'"handle": "{"h" * 513}"', True, "lost", "1 to 512 bytes"),
        ('"handle": "\\ud800"', True, "lost", "printable"),
        ('"result_base64": "?"', False, "failed", "not base64"),
        ('"result_file": true', False, "failed", "was offered none"),
    ]:
        said, _, handle, why = await answer(members, reattach=reattach)
        assert (said, handle) == (kind, None) and cause in why


def test_the_text_of_a_job_hides_the_secrets_of_its_program(programs):
    job = programs.job(replace(programs.worker, secrets=(("token", "hunter2"),)))
    assert "sample_worker.py" in repr(job) and "hunter2" not in repr(job)

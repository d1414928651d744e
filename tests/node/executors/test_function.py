"""The Python helper, with the examples of its page, behind the real launcher and real daemons."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest
import trio
from msgspec.structs import replace

from tallynode.node.executors.launcher import Attachment
from tests.support.daemon import eventually, service
from tests.support.external import ROOT
from tests.support.manual import blocks, documented_service
from tests.support.netnode import get, post
from tests.support.servers import kill_workers

(FUNCTION,) = blocks("guide/selling.md#sell-a-python-function", "python")
(PROGRAM,) = blocks("reference/executors.md#a-worker-in-python", "python")
(COUNT,) = blocks("reference/executors.md#cancellation", "python")
(ELSEWHERE,) = blocks("reference/executors.md#reattaching-in-python", "python")
STEERED = """
import os, subprocess, sys
print("half a line before the import", end="", flush=True)
from tallynode import Failed, NotStarted, worker

def steered(prompt, task):
    print('{"id": "%s", "result": "a print"}' % task.id)
    os.write(1, b"from C")
    subprocess.run("echo child; cat", shell=True)
    return eval(prompt)

def throw(error):
    raise error

worker(steered)
"""
SLOW = """
import asyncio, os
from tallynode import worker

async def nap(prompt):
    print(os.getpid(), file=open("pids", "a"))
    try:
        await asyncio.sleep(float(prompt))
    except asyncio.CancelledError:
        print(prompt, file=open("cancelled", "a"))
        raise
    return str(os.getpid())

worker(nap, concurrency=%s)
"""


@pytest.fixture
def program(programs):
    """Its Python has the standard library, and a copy of the helper's one file."""
    (programs.directory / "tallynode.py").write_text((ROOT / "tallynode/__init__.py").read_text())

    def program(source, **changes):
        (programs.directory / "agent.py").write_text(source)
        return replace(
            programs.program(sys.executable, "-SE", "agent.py", kind="worker"), **changes
        )

    return program


async def test_the_documented_program(run, program):
    assert (await run(program(PROGRAM), "café\u2028")).output.decode() == "CAFÉ\u2028"


async def test_results_and_errors_pass_whatever_is_printed(run, program):
    steered = program(STEERED, secrets=(("key", "sesame"),))
    for prompt, kind, said in [
        ("'text'", "completed", b"text"),
        ("b'\\xff'", "completed", b"\xff"),
        ("None", "completed", b""),
        ("{'a': ['é']}", "completed", '{"a": ["é"]}'.encode()),
        ("task.secrets['key'] + task.task_id", "completed", b"sesamet 1"),
        ("object()", "failed", b"raised TypeError"),
        ("sys.exit(3)", "failed", b"raised SystemExit"),
        ("throw(Failed('no paper'))", "failed", b"no paper"),
        ("throw(NotStarted('closed'))", "not_started", b"closed"),
        ("throw(ValueError('private'))", "failed", b"raised ValueError"),
    ]:
        outcome = await run(steered, prompt)
        assert (outcome.kind, outcome.output or outcome.error.encode()) == (kind, said)
    assert "ValueError: private" in outcome.log


async def test_a_function_reads_attachments_and_writes_a_result_file(programs, run, program):
    given, result = programs.directory / "given", programs.directory / "result"
    given.write_text("pages")
    files = {"attachments": (Attachment("blob:0", "a", str(given), 5),), "result_file": str(result)}
    copy = "__import__('shutil').copyfile(task.attachments[0]['path'], task.result_file)"
    outcome = await run(program(STEERED), copy, **files)
    assert (outcome.kind, outcome.in_file, result.read_text()) == ("completed", True, "pages")


async def test_a_plain_function_hears_of_a_cancel_and_its_worker_goes_on(run, program, caplog):
    counter = program(f"{COUNT}\nimport tallynode\ntallynode.worker(count)")
    assert json.loads((await run(counter, "0")).output) == {"steps": 0}
    assert (await run(counter, "1000", timeout_secs=1)).error == "timed out after 1 s"
    assert "did not answer a cancel" not in caplog.text


async def test_an_async_function_is_cancelled_and_others_wait_their_turn(
    programs, launcher, program
):
    single = program(SLOW % 1)
    async with trio.open_nursery() as nursery:
        first = programs.start(nursery, launcher, programs.job(single, "300"))
        (pid,) = await programs.pids()
        second = programs.start(nursery, launcher, programs.job(single, "0"))
        await trio.sleep(0.2)
        assert not second.done.is_set()
        first.cancel.set()
        assert ((await first.outcome()).kind, programs.lines("cancelled")) == ("cancelled", ["300"])
        assert int((await second.outcome()).output) == pid


@pytest.mark.parametrize("function", ["nap", "lambda prompt: nap(prompt)"])
async def test_an_exit_fails_one_task_and_a_wrapped_function_is_awaited(
    programs, launcher, run, program, function
):
    source = (SLOW % None).replace("worker(nap", f"worker({function}")
    napper = program(source.replace("float(prompt)", "eval(prompt)"))
    async with trio.open_nursery() as nursery:
        other = programs.start(nursery, launcher, programs.job(napper, "300"))
        (pid,) = await programs.pids()
        assert (await run(napper, "os.sys.exit(2)")).error == "raised SystemExit"
        assert (int((await run(napper, "0")).output), other.done.is_set()) == (pid, False)
        other.cancel.set()
        assert ((await other.outcome()).kind, programs.lines("cancelled")) == ("cancelled", ["300"])


async def test_a_pool_shares_its_tasks_and_replaces_a_dead_process(programs, launcher, program):
    pool = program(SLOW % 2, processes=3)
    launcher.keep(frozenset({pool}))
    async with trio.open_nursery() as nursery:
        tasks = [programs.start(nursery, launcher, programs.job(pool, "300")) for _ in range(6)]
        pids = await programs.pids(6)
        assert [pids.count(pid) for pid in pids] == [2] * 6
        os.kill(pids[0], signal.SIGKILL)
        await programs.until(lambda: sum(task.done.is_set() for task in tasks) == 2)
        with trio.fail_after(60):
            answerer = pids[0]
            while answerer in pids:
                await trio.sleep(0.05)
                answerer = int((await launcher.run(programs.job(pool, "0"), trio.Event())).output)
        for task in tasks:
            task.cancel.set()
        kinds = [(await task.outcome()).kind for task in tasks]
    assert sorted(kinds) == ["cancelled"] * 4 + ["lost"] * 2
    assert programs.lines("cancelled") == ["300"] * 4  # The two that were lost were sent to nobody.


async def test_a_health_check_does_not_end_a_worker_that_is_still_loading(programs, run, program):
    loading = "import os, time\nprint(os.getpid(), file=open('pids', 'a'), flush=True)\n"
    slow = program(f"{loading}while not os.path.exists('loaded'): time.sleep(0.02)\n{PROGRAM}")
    assert (await run(slow, verb="health", timeout_secs=1)).kind == "not_started"
    (programs.directory / "loaded").touch()
    assert (await run(slow, verb="health")).kind == "completed"
    assert len(await programs.pids()) == 1


def test_it_can_be_tried_by_hand(program):
    worker = program(PROGRAM)
    line = b'{"type": "later"}\n\n{"type": "run", "id": "1", "prompt": "hi"}\n'
    done = subprocess.run(
        worker.argv, cwd=worker.directory, input=line, capture_output=True, timeout=60
    )
    assert (json.loads(done.stdout), done.stderr) == ({"id": "1", "result": "HI"}, b"")


def test_a_daemon_sells_the_documented_function_and_re_attaches_to_the_documented_worker(daemons):
    seller, buyer = daemons("seller"), daemons("buyer")
    home = seller.directory
    venv.create(home / ".venv", symlinks=True)
    (home / "agent.py").write_text(f"print('loading')\n{FUNCTION}")
    (home / "broken.py").write_text("import trio")
    (home / "elsewhere.py").write_text(ELSEWHERE)
    own = documented_service("guide/selling.md#sell-a-python-function")
    own["python"] = ".venv/bin/python"
    seller.services = [
        own,
        own | {"id": "broken", "function": "broken:run"},
        service(
            "elsewhere",
            25,
            worker=[sys.executable, "../elsewhere.py"],
            reattach=True,
            directory="marks",
        ),
    ]
    buyer.peers.append(seller.start().as_peer())
    buyer.start()

    def buy(name, task_id, **options):
        fields = {"peer": "seller", "service": name, "prompt": "hi", "task_id": task_id}
        return post(buyer, "/v1/buy", **fields, **options)

    assert buy("shout", "t")["result_ref"] == "HI"
    assert b"is unavailable now" in buyer.cli("buy", "seller", "broken", "hi").stderr
    assert "No module named 'trio'" in seller.log()
    del seller.services[1]

    buy("elsewhere", "dropped", wait=False)
    eventually(lambda: list(seller.marks.glob("*.asked")))
    post(buyer, "/v1/orders/cancel", peer="seller", task_id="dropped")
    assert (buy("elsewhere", "dropped")["state"], list(seller.marks.glob("*.asked"))) == (
        "cancelled",
        [],
    )

    buy("elsewhere", "kept", wait=False)
    (asked,) = eventually(lambda: list(seller.marks.glob("*.asked")))
    kill_workers(seller, "elsewhere.py")
    seller.kill()
    asked.with_suffix(".answer").write_text("real")
    asked.unlink()
    seller.start()
    assert (buy("elsewhere", "kept")["result_ref"], list(seller.marks.glob("*.asked"))) == (
        "real",
        [],
    )
    assert get(seller, "/v1/unresolved")["tasks"] == []

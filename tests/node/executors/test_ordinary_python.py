"""What runs by hand also runs as a `function` service."""

import json
import sys
from pathlib import Path

import pytest
import trio
from msgspec.structs import replace

import tallynode

FUNCTION_WORKER = str(Path(tallynode.__file__).with_name("_function.py"))
PROCESSES = """
import asyncio, ctypes, multiprocessing, os, subprocess, sys
from concurrent.futures import ProcessPoolExecutor
from tallynode import Failed
import sibling

def square(number):
    print("a child prints")
    return sibling.square(number)

def pool(method):
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        squares = pool.apply(square, (2,)) + executor.submit(square, 3).result()
    process = context.Process(target=square, args=(1,))
    process.start()
    process.join()
    return [squares, process.exitcode]

def fork():
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    sys.exit(7)

def noisy():
    ctypes.CDLL(None).printf(b"from C")
    ctypes.CDLL(None).fflush(None)
    sys.stdout.buffer.write(b"bytes")
    return subprocess.run("echo child; cat", shell=True).returncode, sys.stdin.read()

async def child():
    return await (await asyncio.create_subprocess_exec("true")).wait()

def answer(prompt):
    return eval(prompt)
"""
ONE_THREAD = """
import argparse, asyncio, signal, sqlite3, sys
argparse.ArgumentParser().parse_args()
db = sqlite3.connect(":memory:")

async def leave():
    sys.exit(1)

%s def answer(prompt):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    signal.raise_signal(signal.SIGUSR1)
    if prompt == "exit":
        %s
    return db.execute("select ?", heard).fetchone()
"""
VALUES = """
import collections, dataclasses, datetime, enum, pickle, uuid
from decimal import Decimal
from pathlib import Path
import attrs, numpy, pydantic

@dataclasses.dataclass
class Point:
    x: object

@attrs.define
class Size:
    width: int

class Model(pydantic.BaseModel):
    when: datetime.date
    score: float
    link: pydantic.AnyUrl

Colour = enum.Enum("Colour", {"RED": "red"})

def parts(*values):
    yield from values

def only_returns():
    return "returned"
    yield

async def async_parts(*values):
    for value in values:
        yield value

def answer(prompt):
    return eval(prompt)
"""


@pytest.fixture
def function(programs):
    def function(source, file="agent.py", **changes):
        (programs.directory / file).write_text(source)
        argv = sys.executable, FUNCTION_WORKER, f"{file}:answer"
        return replace(programs.program(*argv, kind="worker"), **changes)

    return function


async def test_a_function_starts_processes_in_every_usual_way(programs, launcher, run, function):
    (programs.directory / "sibling.py").write_text("def square(n): return n * n")
    program = function(PROCESSES)
    cases = {f"pool({method!r})": [13, 0] for method in ("fork", "spawn", "forkserver")}
    cases |= {"fork()": 7, "noisy()": [0, ""], "asyncio.run(child())": 0}
    for prompt, expected in cases.items():
        assert json.loads((await run(program, prompt)).output) == expected
    async with trio.open_nursery() as nursery:  # This time the main thread is busy.
        wait = "os.system('until [ -e open ]; do sleep 0.05; done')"
        busy = programs.start(nursery, launcher, programs.job(program, wait))
        await programs.until(lambda: busy.events)
        for prompt in ("pool('fork')", "fork()", "asyncio.run(child())"):
            assert json.loads((await run(program, prompt)).output) == cases[prompt]
        (programs.directory / "open").touch()


@pytest.mark.parametrize(
    ("keyword", "leave"), [("", "sys.exit(1)"), ("async", "await asyncio.create_task(leave())")]
)
async def test_a_function_runs_on_the_thread_that_loaded_it(
    programs, launcher, function, keyword, leave
):
    program = function((ONE_THREAD % (keyword, leave)).replace("\n def", "\ndef"), concurrency=1)
    async with trio.open_nursery() as nursery:
        prompts = ["exit", *[""] * 20]
        jobs = [programs.start(nursery, launcher, programs.job(program, text)) for text in prompts]
    assert (await jobs[0].outcome()).error == "raised SystemExit"
    assert [(await job.outcome()).output for job in jobs[1:]] == [b"[1]"] * 20


async def test_the_usual_values_become_json_and_yielded_parts_are_joined(run, function):
    program = function(VALUES)
    for prompt, expected in {
        "Point(Size(2))": '{"x": {"width": 2}}',
        "Model(when='2030-01-02', score='nan', link='a://b')": (
            '{"when": "2030-01-02", "score": null, "link": "a://b"}'
        ),
        "datetime.date(2030, 1, 2)": '"2030-01-02"',
        "{datetime.time(3): datetime.timedelta(minutes=1), 1: 2}": '{"03:00:00": 60.0, "1": 2}',
        "[Decimal('0.10'), Path('a/b'), Colour.RED, b'\\xff']": '["0.10", "a/b", "red", "/w=="]',
        "uuid.UUID(int=0)": '"00000000-0000-0000-0000-000000000000"',
        "[{'b', 'a'}, collections.deque([1]), range(2)]": '[["a", "b"], [1], [0, 1]]',
        "{'s': float('nan'), 't': (float('inf'),)}": '{"s": null, "t": [null]}',
        "numpy.array([[1, numpy.nan]], 'f')": "[[1.0, null]]",
        "[numpy.int64(1), numpy.bool_(1), numpy.longdouble(2)]": "[1, true, 2.0]",
        "pickle.loads(b'c__main__\\nPoint\\n.')(1)": '{"x": 1}',
        "parts('é', 'b')": "éb",
        "parts(b'a', 'b')": "ab",
        "parts(Point(1), 2)": '{"x": 1}\n2\n',
        "only_returns()": "returned",
        "async_parts('a', 'b')": "ab",
    }.items():
        outcome = await run(program, prompt)
        assert (outcome.output.decode(), outcome.log) == (expected, "")
    endless = "(part for part in iter(str, None))"
    assert (await run(program, endless, timeout_secs=1)).error == "timed out after 1 s"


@pytest.mark.parametrize(
    ("has_init", "statement"),
    [
        (True, "from .util import WORD"),
        (False, "from . import util; WORD = util.WORD"),
        (True, "from shop.util import WORD"),
        (True, "from util import WORD"),
    ],
)
async def test_a_file_imports_its_neighbours(programs, run, function, has_init, statement):
    (package := programs.directory / "shop").mkdir()
    (package / "util.py").write_text("WORD = 'found'")
    if has_init:
        (package / "__init__.py").touch()
    program = function(f"{statement}\ndef answer(prompt): return WORD", "shop/agent.py")
    assert (await run(program)).output == b"found"

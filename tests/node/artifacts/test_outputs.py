"""Results that are files, from programs run by the daemon and by a runner."""

import os
import sys
from pathlib import Path

import pytest
import trio

from tallynode.node.executors.launcher import Outcome
from tallynode.node.executors.local import open_local_launcher
from tallynode.node.executors.runner.client import open_remote_launcher
from tests.node.executors.conftest import programs  # noqa: F401
from tests.node.executors.test_runner import runners  # noqa: F401
from tests.support.artifacts import MIB, buy, pair
from tests.support.trading import paid, trading

WORKER = """
import json, os, sys
for job in map(json.loads, sys.stdin):
    exec(job["prompt"], {"os": os, "path": job["result_file"]})
    print(json.dumps({"id": job["id"], "result_file": True}), flush=True)
"""
LIMIT = 3 * MIB


async def outcomes(programs, launcher, program, prompts):  # noqa: F811
    found = []
    for prompt in prompts:
        path = trio.Path(programs.directory, f"{program.kind}-{len(found)}")
        job = programs.job(program, prompt, max_output_bytes=LIMIT, result_file=str(path))
        ending = await launcher.run(job, trio.Event())
        found.append(await path.read_bytes() if ending.in_file else ending.error or ending.output)
    return found


async def commands_spool_what_is_large(programs, launcher):  # noqa: F811
    counted = "".join(f"{n}\n" for n in range(1, 300_001)).encode()
    prompts = [
        "echo hi",
        "seq 300000",
        f"head -c {LIMIT} /dev/zero",
        f"head -c {LIMIT + 1} /dev/zero",
    ]
    assert await outcomes(
        programs, launcher, programs.program("sh"), [*prompts, "seq 300000; exit 3"]
    ) == [
        b"hi\n",
        counted,
        bytes(LIMIT),
        f"output is over the limit of {LIMIT} bytes",
        "exit status 3",
    ]
    job = programs.job(
        programs.program("sh"),
        "seq 300000",
        max_output_bytes=LIMIT,
        result_file=str(programs.directory / "absent/result"),
    )
    assert "could not be stored" in (await launcher.run(job, trio.Event())).error


async def test_the_daemon_spools_a_large_output(programs):  # noqa: F811
    async with open_local_launcher(programs.directory) as launcher:
        await commands_spool_what_is_large(programs, launcher)


async def test_a_runner_streams_results_and_leaves_nothing(programs, runners, monkeypatch):  # noqa: F811
    (scratch := programs.directory / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    runners.start()
    async with open_remote_launcher(runners.address) as launcher:
        await commands_spool_what_is_large(programs, launcher)
        worker = programs.program(sys.executable, "-ISc", WORKER, kind="worker")
        write = "open(path, 'wb').write(bytes({}))".format
        unfit = ["", "os.symlink('/etc/passwd', path)", "os.mkfifo(path)", "os.mkdir(path)"]
        assert await outcomes(
            programs, launcher, worker, [*map(write, (0, LIMIT, LIMIT + 1)), *unfit]
        ) == [
            b"",
            bytes(LIMIT),
            f"output is over the limit of {LIMIT} bytes",
            *["the worker named a result_file that is no regular file"] * len(unfit),
        ]
    assert os.listdir(scratch) == []


@pytest.mark.parametrize(
    ("leave", "words"),
    [
        (lambda path: None, "no regular file"),
        (lambda path: path.symlink_to(__file__), "no regular file"),
        (os.mkfifo, "no regular file"),
        (lambda path: path.write_bytes(bytes(101)), "over the limit of 100 bytes"),
    ],
    ids=["nothing", "link", "pipe", "too large"],
)
@trading
async def test_the_daemon_takes_only_a_regular_file_within_the_limit(nodes, leave, words):
    seller, buyer = await pair(nodes, paid(max_output_bytes=100))

    async def run(job, cancel, report=None):
        leave(Path(job.result_file))
        return Outcome("completed", in_file=True)

    seller.launcher.run = run
    assert words in (await buy(buyer, seller, {"a": b"1"})).state.error
    assert list(seller.directory.glob("artifacts/*/*/*")) == []

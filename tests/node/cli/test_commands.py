"""The command line against scripted routes, for replies that a real daemon seldom gives."""

import base64
import json
import os
import pty
import sys
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace

import msgspec
import pytest
import trio

from tallynode.client import connection
from tallynode.client.failure import Failure
from tallynode.node.admin.http import server
from tallynode.node.admin.http.routing import Problem, Route
from tallynode.node.cli.support.terminal import escape, table
from tallynode.wire.admin import status
from tallynode.wire.admin.endpoint import Endpoint
from tests.support.external import ROOT

PROGRAM = [sys.executable, "-c", "from tallynode.node.cli.main import main; main()"]
VERSION = version("tallynode")
NASTY = "a\x1b[2Jb\u202ec\x9b"
SHOWN = r"a\x1b[2Jb\u202ec\x9b"
MONEY = {"amount": "2500", "asset": "musd", "network": "mock:net", "price": "2500 musd"}
COMMON = {"task_id": "t1", "service": "echo", "state": "completed", "updated_at": 86400, **MONEY}
COMMON |= {"result_ref": "done", "error": None, "detail": None, "quote_id": "q1"}
COMMON |= {"charged": "2500", "charged_text": "2500 musd", "prepaid": False, "transfer": None}
TASK = COMMON | {"owner": "42", "revision": "r1", "payment": "paid"}
TASK |= {"transaction": "tx", "doubt": None, "outcome": "completed", "sold_at": 86400}
ORDER = COMMON | {"peer": "42", "peer_name": "bob", "transaction": "tx", "refusal": None}
ORDER |= {"phase": "finished", "approval": None, "accepted": True}
ORDER |= {"result": "done", "result_bytes": 4, "result_file": None}
ORDER |= {"place": None, "download": None, "question": None}
STATUS = {
    "version": VERSION,
    "node_id": "18446744073709551615",
    "entity_id": "ab" * 32,
    "noise_public_key": "cd" * 32,
    "listen": "127.0.0.1:7450",
    "settlement": "mock",
    "now": 86400,
    "uptime_secs": 7300,
    "stopping": False,
    "running": 1,
    "journal_error": None,
    "facilitator_error": None,
    "payouts_overdue": 0,
    "peers": [
        {"node_id": "42", "name": None, "address": None, "connected": False, "heard_secs_ago": None}
        | {"incompatible": None, "clock_ahead_secs": None, "duplicate": None}
    ],
    "services": [
        {
            "service_id": "echo",
            "revision": "r1",
            "in_flight": 1,
            "max_in_flight": 8,
            "waiting": 0,
            "state": "ready",
            "error": None,
            **MONEY,
        }
    ],
    "earnings": [],
    "spend": [],
    "awaiting_approval": 0,
    "unresolved": {"tasks": 1, "orders": 0, "oldest_secs": None},
    "counters": {},
    "tokens": [],
    "market": [],
    "duplicate": None,
    "organisation": None,
}
GETS = "status describe tasks tasks/output"
POSTS = "reload buy verify"
FIELDS = "peer service prompt task_id wait until_question owner after limit offset length"
Params = msgspec.defstruct(
    "Params", [(name, object, msgspec.UNSET) for name in FIELDS.split()], forbid_unknown_fields=True
)


@pytest.fixture
async def node(tmp_path, nursery):
    """Each request takes the next of `replies`; when there is none, it waits."""
    directory = tmp_path / ("too-deep-for-sockaddr_un" * 5)
    directory.mkdir()
    node = SimpleNamespace(directory=directory, replies=[], asked=[], waiting=trio.Event())

    async def handle(name, params):
        node.asked.append((name, msgspec.to_builtins(params)))
        if not node.replies:
            node.waiting.set()
            await trio.sleep_forever()
        reply = node.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return reply if isinstance(reply, bytes) else json.dumps(reply).encode()

    routes = [
        Route(Endpoint(method, f"/v1/{name}", Params, bytes, ""), partial(handle, name))
        for method, names in (("GET", GETS), ("POST", POSTS))
        for name in names.split()
    ]

    async def serve(task_status):
        with trio.CancelScope() as node.scope:
            await server.serve_admin(directory / "admin.sock", routes, task_status=task_status)

    await nursery.start(serve)
    return node


async def cli(directory, *args, stdin=b"", env=None, program=PROGRAM, **options):
    environment = {k: v for k, v in os.environ.items() if k != "TALLYNODE_CONFIG"}
    if "stdout" not in options:
        options["capture_stdout"] = True
    done = await trio.run_process(
        [*program, *args],
        cwd=directory,
        env=environment | {"PYTHONPATH": str(ROOT)} | (env or {}),
        stdin=stdin,
        capture_stderr=True,
        check=False,
        **options,
    )
    assert b"Traceback" not in done.stderr
    assert b"tallynode has a fault" not in done.stderr
    return SimpleNamespace(code=done.returncode, out=done.stdout, err=done.stderr.decode())


async def test_status_puts_trouble_first(node):
    trouble = {"version": "0.0.1", "journal_error": "disk is full", "stopping": True}
    node.replies = [STATUS | trouble | {"services": [STATUS["services"][0] | {"in_flight": None}]}]
    done = await cli(node.directory, "status")
    assert done.code == 0
    assert done.out.decode().splitlines()[:9] == [
        "! Unresolved: 1 task, 0 orders.",
        "  See:  tallynode unresolved",
        "! The journal cannot be used: disk is full",
        "  Nothing is sold or bought until it can. See:  tallynode doctor",
        "! The daemon is stopping: it finishes what is running, and takes no new task.",
        f"! The daemon is version 0.0.1, and this command is {VERSION}.",
        "  Restart the daemon from this installation.",
        "",
        "node id:     18446744073709551615",
    ]


async def test_the_socket_is_found_without_reading_the_config(node):
    config = node.directory / "node.toml"
    config.write_text("[broken")
    node.replies = [STATUS] * 3
    for done in [
        await cli("/", "--config", config, "status", "--json"),
        await cli("/", "--config", node.directory, "status", "--json"),
        await cli("/", "status", "--json", env={"TALLYNODE_CONFIG": str(config)}),
    ]:
        assert (done.code, json.loads(done.out)) == (0, STATUS)


async def test_a_mistyped_directory_does_not_reach_the_node_above(node):
    done = await cli(node.directory, "--config", "buyer", "status", "--json")
    assert (done.code, json.loads(done.out)["code"]) == (69, "no_daemon")
    assert done.err.startswith(f"error: no daemon is listening on {node.directory}/buyer/admin")


async def test_a_list_is_followed_to_its_end(node):
    tasks = [TASK | {"task_id": name} for name in "abc"]
    cursors = ["7", "12", None]
    node.replies = [
        {"items": [task], "next": cursor} for task, cursor in zip(tasks, cursors, strict=True)
    ]
    assert json.loads((await cli(node.directory, "task", "list", "--json")).out) == tasks
    assert [fields.get("after") for _, fields in node.asked] == [None, "7", "12"]


async def test_a_problem_sets_the_exit_status(node):
    node.replies = [Problem(422, "bad_config", f"{NASTY}\nkept"), Problem(404, "no_peer", "who?")]
    done = await cli(node.directory, "reload")
    assert (done.code, done.out, done.err) == (78, b"", f"error: {SHOWN} [bad_config]\n  kept\n")
    done = await cli(node.directory, "describe", "x", "--json")
    assert (done.code, json.loads(done.out)["status"]) == (1, 404)


async def test_a_failed_audit_still_prints_its_one_value(node):
    audit = {"ok": False, "tasks": 1, "orders": 0, "problems": ["ran twice"]}
    node.replies = [audit]
    done = await cli(node.directory, "verify", "--json")
    assert (done.code, json.loads(done.out)) == (1, audit)


@pytest.mark.parametrize(
    "words",
    [
        [b"buy", b"bob", b"echo", b"caf\xe9"],
        ["buy", "bob"],
        ["buy", "bob", "echo", "hi", "--max-price", "2.5"],
        ["buy", "bob", "echo", "hi", "--jobs", "2"],
        ["buy", "bob", "echo", "hi", "--batch", "a.txt"],
        ["buy", "--batch", "a.txt"],
        ["earnings", "--since", "01/02/2026"],
        ["earnings", "--csv"],
        ["order", "resolve", "bob", "t1"],
        ["order", "resolve", "bob", "t1", "--paid", "--not-paid"],
        ["task", "resolve", "42", "t1", "--completed", "a", "--failed", "b"],
        ["nonsense"],
    ],
)
async def test_wrong_usage_exits_2_and_asks_nothing(node, words):
    done = await cli(node.directory, *words, "--json")
    assert (done.code, json.loads(done.out)["code"], node.asked) == (2, "usage", [])
    assert "--help" in done.err


async def test_buy_passes_prompt_and_result_exactly(node):
    prompt = f"\ufeff{NASTY}\r\n😀\n" * 5_000
    node.replies = [ORDER | {"result_ref": prompt, "result": prompt}]
    done = await cli(
        node.directory, "buy", "bob", "echo", "-", stdin=prompt.encode(), env={"LC_ALL": "C"}
    )
    [(_, asked)] = node.asked
    assert (done.code, done.out, asked["prompt"]) == (0, prompt.encode(), prompt)
    assert done.err == f"task id: {asked['task_id']}\n"
    assert len(bytes.fromhex(asked["task_id"])) == 16


@pytest.mark.parametrize(
    ("reply", "flags", "code", "state"),
    [
        (ORDER | {"state": "paid", "accepted": False}, ["--no-wait"], 1, "paid"),
        (KeyError(), [], 1, "unknown"),
        ({"state": "completed"}, [], 1, "unknown"),  # The reply cannot be decoded.
    ],
)
async def test_buy_tells_how_it_ended(node, reply, flags, code, state):
    node.replies = [reply]
    done = await cli(node.directory, "buy", "b", "s", "hi", "--task-id", "t1", "--json", *flags)
    value = json.loads(done.out)
    assert (done.code, value["task_id"], value["state"]) == (code, "t1", state)
    assert "result_ref" in value
    assert node.asked[0][1].get("wait", True) == (not flags)


@pytest.mark.parametrize(
    ("stdin", "words"),
    [(b"caf\xe9", "not UTF-8 at byte 3"), (b"a" * (2**25 + 1), "more than")],
    ids=["latin-1", "long"],
)
async def test_buy_refuses_a_prompt_that_cannot_be_sent(node, stdin, words):
    done = await cli(node.directory, "buy", "bob", "echo", "-", "--json", stdin=stdin)
    assert (done.code, json.loads(done.out)["state"], node.asked) == (1, "refused", [])
    assert words in done.err


async def test_buy_says_how_to_resume_when_the_daemon_dies(node, nursery):
    async def stop():
        await node.waiting.wait()
        node.scope.cancel()

    nursery.start_soon(stop)
    done = await cli(node.directory, "buy", "bob", "echo", "hi", "--json")
    task_id = node.asked[0][1]["task_id"]
    value = json.loads(done.out)
    assert (done.code, value["task_id"], value["state"]) == (69, task_id, "unknown")
    assert f"--task-id {task_id}" in done.err


async def test_output_is_exact_to_a_pipe(node):
    data = bytes(range(256)) * 4000
    node.replies = [data, data]
    assert (await cli(node.directory, "task", "output", "42", "t1")).out == data
    value = json.loads((await cli(node.directory, "task", "output", "42", "t1", "--json")).out)
    assert (value["size"], base64.b64decode(value["base64"])) == (len(data), data)


async def test_output_is_escaped_on_a_terminal(node):
    node.replies = [NASTY.encode() + b"\n\t\xff"]
    screen, terminal = pty.openpty()
    await cli(node.directory, "task", "output", "42", "t1", stdout=terminal)
    os.close(terminal)
    async with trio.lowlevel.FdStream(screen) as stream:
        shown = b""
        while shown.count(b"\n") < 2:
            shown += await stream.receive_some()
    assert shown == f"{SHOWN}\r\n\t\\xff\r\n".encode()


def test_ordinary_text_is_not_escaped():
    text = "café שלום 👩\u200d💻 C:\\x"
    assert escape(text) == text


@pytest.mark.parametrize(
    ("name", "columns"), [("太郎", 4), ("e\u0301", 1), ("😀", 2), ("é\x1b", 5), ("bob", 3)]
)
def test_a_table_aligns_by_terminal_columns(name, columns):
    lines = table([(name, "x"), ("long name", "y")])
    assert lines == [escape(name) + " " * (11 - columns) + "x", "long name  y"]


async def test_a_closed_pipe_is_quiet_and_a_full_disk_is_not(node):
    node.replies = [STATUS, STATUS]
    reader, writer = os.pipe()
    os.close(reader)
    full = os.open("/dev/full", os.O_WRONLY)
    closed_pipe = await cli(node.directory, "status", stdout=writer)
    full_disk = await cli(node.directory, "status", "--json", stdout=full)
    os.close(writer)
    os.close(full)
    assert (closed_pipe.code, closed_pipe.err) == (1, "")
    assert (full_disk.code, full_disk.err) == (1, "error: No space left on device [system_error]\n")


def failure_of_status(path):
    daemon = connection.AdminClient(path)
    with pytest.raises(Failure) as caught:
        daemon.call(status.STATUS)
    daemon.close()
    return caught.value


async def test_a_slow_request_is_waited_for_but_a_frozen_daemon_is_not(node, monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECS", 0.5)
    failures = []

    async def ask():
        path = node.directory / "admin.sock"
        failures.append(await trio.to_thread.run_sync(failure_of_status, path))

    async with trio.open_nursery() as asking:
        asking.start_soon(ask)
        await trio.sleep(2)
        node.scope.cancel()
    assert "went away" in failures[0].detail

    with server.listening(node.directory / "frozen.sock", None):
        frozen = failure_of_status(node.directory / "frozen.sock")
    assert (frozen.exit_status, "stopped answering" in frozen.detail) == (69, True)


async def test_a_daemon_with_too_many_connections_says_so(node, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 0)
    done = await cli(node.directory, "buy", "bob", "echo", "hi", "--json")
    assert (done.code, json.loads(done.out)["code"], node.asked) == (1, "daemon_busy", [])

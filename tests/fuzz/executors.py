"""Fuzz targets for the worker protocol, the runner protocol, and what a running task reports."""

import json
from functools import partial

import msgspec

from tallynode.node.executors.launcher import Answer, Job, Outcome, Program
from tallynode.node.executors.runner import protocol as runner_protocol
from tallynode.node.executors.worker import protocol as worker_protocol
from tallynode.wire.a2a import live
from tallynode.wire.msgpack_codec import dump, load
from tests.fuzz.harness import Target
from tests.fuzz.mutations import as_bytes, as_json, as_msgpack

PROGRAM = Program(kind="worker", argv=("work",), directory="/", reattach=True)
JOB = Job(
    program=PROGRAM,
    id="id",
    task_id="task",
    service="work",
    revision="r1",
    prompt="prompt",
    context_refs=("ref",),
    tags=("tag",),
    timeout_secs=60,
    max_output_bytes=100,
)
ANSWERS = [
    {"result": "done é", "log": "note"},
    {"error": "why"},
    {"result_base64": "AAAA"},
    {"not_started": "why"},
    {"handle": "name"},
    {"unknown": "why"},
    {"progress": 0.5, "text": "half", "output": "é"},
    {"output_base64": "AAAA", "ask": "Which?", "call": 1},
    {"buy": {"peer": "any", "service": "embed", "input": {"text": "é"}}, "call": 2},
]


def _lines(data):
    splitter = worker_protocol.LineSplitter(8000)
    lines = [line for at in range(0, len(data), 999) for line in splitter.feed(data[at : at + 999])]
    for line in (*lines, splitter.finish()):
        if isinstance(line, worker_protocol.OverlongLine):
            assert isinstance(line.id, str | None)
        elif not isinstance(reply := worker_protocol.parse_line(line), str):
            msgspec.msgpack.encode(reply.outcome(JOB))  # The runner must be able to encode this.
            msgspec.msgpack.encode(reply.events())


class _Stream:
    def __init__(self, data):
        self._data = data

    async def receive_some(self, count):
        chunk, self._data = self._data[:count], self._data[count:]
        return chunk


def _frames(decoder, data):
    async def read():
        return [message async for message in runner_protocol.MessageReader(_Stream(data), decoder)]

    try:
        read().send(None)  # Nothing here waits, so it needs no event loop.
    except StopIteration:
        return
    raise AssertionError("the reader waited")


def _framed(rng, data):
    if rng.random() < 0.2:
        return as_bytes(rng, data)
    body = as_msgpack(rng, data[4:])
    return len(body).to_bytes(4) + body


def _runner(decoder, *messages):
    valid = [runner_protocol.pack(message) for message in messages]
    return Target(partial(_frames, decoder), valid, _framed, runner_protocol.BadMessage)


def _news(data):
    msgspec.json.encode(live.EventMaker(skip=1).events(load(data, live.News)))


NOTE = live.ProgressNote(1, 2, 0.5, "half")
TARGETS = {
    "task news": Target(_news, [dump(live.News("café".encode(), (NOTE,), True))]),
    "follow request": Target(
        partial(load, kind=live.FollowRequest),
        [dump(live.FollowRequest("t", live.Position(), True))],
    ),
    "question": Target(partial(load, kind=live.Question), [dump(live.Question(1, "Which?", 60))]),
    "reply request": Target(
        partial(load, kind=live.ReplyRequest), [dump(live.ReplyRequest("t", 1, "this"))]
    ),
    "worker line": Target(
        _lines,
        [json.dumps({"id": "id"} | answer).encode() for answer in ANSWERS],
        as_json,
        refusal=(),
    ),
    "runner request": _runner(
        runner_protocol.DAEMON_MESSAGES,
        runner_protocol.RunJob(1, JOB),
        runner_protocol.RunHook(1, PROGRAM, b"{}"),
        runner_protocol.KeepPrograms(frozenset({PROGRAM}), 20),
    ),
    "runner reply": _runner(
        runner_protocol.RUNNER_MESSAGES,
        runner_protocol.RunnerHello(1),
        runner_protocol.RunnerReply(1, Outcome("completed", b"output"), Answer(True, "text")),
    ),
}

"""The admin server over real unix sockets, with h2 and curl as clients."""

import json
import os
import socket
import stat
import tempfile
from collections import defaultdict
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace

import httpx
import msgspec
import pytest
import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes

from tallynode.client.address import socket_address
from tallynode.node.admin.http import connection, limits, server
from tallynode.node.admin.http.listener import AdminSocketError
from tallynode.node.admin.http.routing import LineStream, Problem, Route
from tallynode.node.admin.http.server import serve_admin
from tallynode.wire.admin.endpoint import JSON_LINES, OCTET_STREAM, Endpoint, NoFields
from tests.support.external import program


class Echo(msgspec.Struct, forbid_unknown_fields=True):
    text: str
    times: int = 1


class Text(msgspec.Struct):
    text: str


class Size(msgspec.Struct, forbid_unknown_fields=True):
    size: int


def pattern(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


def make_routes(state):
    async def echo(params):
        return Text(params.text * params.times)

    async def blob(params):
        return pattern(params.size)

    async def wait(_):
        state.waiting += 1
        try:
            await state.release.wait()
        finally:
            state.waiting -= 1
        return Text("released")

    async def refuse(_):
        raise Problem(409, "taken", "it is taken")

    async def crash(_):
        raise KeyError("a secret")

    async def chunks(size):
        state.waiting += 1
        try:
            while True:
                state.chunks += 1
                yield pattern(size)
        finally:
            state.waiting -= 1

    async def endless(params):
        return LineStream(chunks(params.size))

    return [
        Route(Endpoint("GET", "/endless", Size, Text, "Chunks.", JSON_LINES), endless),
        Route(Endpoint("GET", "/echo", Echo, Text, "Echo."), echo),
        Route(Endpoint("POST", "/echo", Echo, Text, "Echo."), echo),
        Route(Endpoint("GET", "/blob", Size, bytes, "Bytes.", OCTET_STREAM), blob),
        Route(Endpoint("GET", "/wait", NoFields, Text, "Wait."), wait),
        Route(Endpoint("POST", "/refuse", NoFields, Text, "Refuse."), refuse),
        Route(Endpoint("GET", "/crash", NoFields, Text, "Crash."), crash),
    ]


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory) / "admin.sock"


@pytest.fixture
async def admin(path, nursery):
    state = SimpleNamespace(path=path, waiting=0, chunks=0, release=trio.Event())
    await nursery.start(serve_admin, path, make_routes(state))
    return state


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


class Client:
    def __init__(self, stream):
        self.stream = stream
        self.h2 = H2Connection(H2Configuration(validate_outbound_headers=False))
        self.h2.initiate_connection()
        self.replies = defaultdict(lambda: SimpleNamespace(body=bytearray(), end=None))
        self.goaway = None

    @classmethod
    async def open(cls, path):
        with socket_address(path) as address:
            return cls(await trio.open_unix_socket(address))

    async def flush(self):
        if data := self.h2.data_to_send():
            await self.stream.send_all(data)

    async def pump(self):
        await self.flush()
        if not (data := await self.stream.receive_some(1 << 20)):
            raise EOFError
        for event in self.h2.receive_data(data):
            match event:
                case events.ResponseReceived():
                    reply = self.replies[event.stream_id]
                    reply.headers = {k.decode(): v.decode() for k, v in event.headers}
                    reply.status = int(reply.headers[":status"])
                case events.DataReceived():
                    self.replies[event.stream_id].body += event.data
                    self.h2.acknowledge_received_data(len(event.data), event.stream_id)
                case events.StreamEnded():
                    self.replies[event.stream_id].end = "ended"
                case events.StreamReset():
                    self.replies[event.stream_id].end = event.error_code
                case events.ConnectionTerminated():
                    self.goaway = event

    def start(self, method, target, end=True):
        stream_id = self.h2.get_next_available_stream_id()
        headers = {":method": method, ":scheme": "http", ":authority": "x", ":path": target}
        self.h2.send_headers(stream_id, list(headers.items()), end_stream=end)
        return stream_id

    async def reply(self, stream_id):
        while self.replies[stream_id].end is None:
            await self.pump()
        return self.replies.pop(stream_id)

    async def call(self, method, target, body=b""):
        stream_id = self.start(method, target, end=not body)
        while body:
            if room := min(self.h2.local_flow_control_window(stream_id), 16384):
                self.h2.send_data(stream_id, body[:room], end_stream=len(body) <= room)
                body = body[room:]
            else:
                await self.pump()
        return await self.reply(stream_id)

    async def works(self):
        return (await self.call("GET", "/echo?text=hi")).body == b'{"text":"hi"}'

    async def until_closed(self):
        with pytest.raises(EOFError), trio.fail_after(60):
            while True:
                await self.pump()


@pytest.fixture
async def client(admin):
    client = await Client.open(admin.path)
    async with client.stream:
        yield client


async def curl(path, *args, stdin=b""):
    command = [program("curl"), "-sS", "--noproxy", "*", "--unix-socket", str(path), *args]
    return (await trio.run_process(command, stdin=stdin, capture_stdout=True)).stdout


async def test_params_come_from_the_query_or_the_body(client):
    got = await client.call("GET", "/echo?text=caf%C3%A9+%26&times=2")
    assert (got.status, got.headers["content-type"]) == (200, "application/json")
    assert json.loads(got.body) == {"text": "café &café &"}
    posted = await client.call("POST", "/echo", b'{"text": "a", "times": 3}')
    assert json.loads(posted.body) == {"text": "aaa"}


@pytest.mark.parametrize(
    ("method", "target", "body", "status", "code", "words"),
    [
        ("GET", "/echo", b"", 400, "bad_request", "`text`"),
        ("GET", "/echo?text=a&times=many", b"", 400, "bad_request", "times"),
        ("GET", "/echo?text=a&colour=red", b"", 400, "bad_request", "`colour`"),
        ("GET", "/echo?text=a&text=b", b"", 400, "bad_request", "`text` is given twice"),
        ("GET", "/echo?text=%ff", b"", 400, "bad_request", "not UTF-8"),
        ("GET", "/echo?" + "a=1&" * 100, b"", 400, "bad_request", "64 fields"),
        ("GET", "/echo?text=a", b"{}", 400, "bad_request", "not in a body"),
        ("POST", "/echo?times=2", b'{"text":"a"}', 400, "bad_request", "not in the query"),
        ("POST", "/echo", b"", 400, "bad_request", "`text`"),
        ("POST", "/echo", b'{"text":"a","times":"2"}', 400, "bad_request", "times"),
        ("POST", "/echo", b'{"text":"a","text":"b"}', 400, "bad_request", "repeats a key"),
        ("POST", "/echo", b'{"text":"\\ud800"}', 400, "bad_request", "Unicode"),
        ("POST", "/echo", b"[" * 500, 400, "bad_request", ""),
        ("GET", "/café", b"", 404, "unknown_route", "/café"),
        ("GET", b"/\xff", b"", 404, "unknown_route", "xff"),
        ("DELETE", "/echo", b"", 405, "wrong_method", "GET, POST"),
        ("POST", "/refuse", b"", 409, "taken", "it is taken"),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_a_bad_request_gets_a_problem(client, method, target, body, status, code, words):
    reply = await client.call(method, target, body)
    problem = json.loads(reply.body)
    assert reply.headers["content-type"] == "application/problem+json"
    assert problem.keys() == {"title", "status", "detail", "code"}
    assert (reply.status, problem["status"], problem["code"]) == (status, status, code)
    assert words in problem["detail"]
    assert await client.works()


async def test_head_gets_no_body(client):
    reply = await client.call("HEAD", "/echo")
    assert (reply.status, reply.headers["allow"], reply.body) == (405, "GET, POST", b"")


async def test_a_crash_is_logged_and_not_told(client, caplog):
    reply = await client.call("GET", "/crash")
    assert (reply.status, json.loads(reply.body)["code"]) == (500, "internal_error")
    assert b"a secret" not in reply.body
    assert "KeyError" in caplog.text
    assert await client.works()


async def test_the_body_limit_is_exact(client):
    fits = b'{"text":"a"}'.ljust(limits.MAX_BODY_BYTES)
    assert (await client.call("POST", "/echo", fits)).status == 200
    assert (await client.call("POST", "/echo", fits + b" ")).status == 413
    assert (await client.call("POST", "/echo", fits * 2)).status == 413
    assert await client.works()


async def test_one_connection_carries_many_requests(client):
    for _ in range(6):
        ids = [client.start("GET", f"/echo?text={n}") for n in range(200)]
        texts = [json.loads((await client.reply(i)).body)["text"] for i in ids]
        assert texts == [str(n) for n in range(200)]


async def test_only_the_stream_past_the_limit_is_refused(admin, client):
    *allowed, extra = [client.start("GET", "/wait") for _ in range(257)]
    assert (await client.reply(extra)).end == ErrorCodes.REFUSED_STREAM
    assert client.h2.remote_settings.max_concurrent_streams == 256
    await until(lambda: admin.waiting == 256)
    admin.release.set()
    assert {(await client.reply(i)).status for i in allowed} == {200}


async def test_large_replies_share_the_window_with_small_ones(client):
    sizes = {client.start("GET", f"/blob?size={size}"): size for size in (3_000_000, 2_000_001, 0)}
    assert await client.works()
    assert all(client.replies[i].end is None for i, size in sizes.items() if size)
    for stream_id, size in sizes.items():
        assert (await client.reply(stream_id)).body == pattern(size)


async def test_a_reset_cancels_its_handler_alone(admin, client):
    dropped, kept = client.start("GET", "/wait"), client.start("GET", "/wait")
    await client.flush()
    await until(lambda: admin.waiting == 2)
    client.h2.reset_stream(dropped)
    await client.flush()
    await until(lambda: admin.waiting == 1)
    admin.release.set()
    assert (await client.reply(kept)).status == 200


async def test_a_reset_at_once_or_in_mid_reply_harms_nothing(client):
    client.h2.reset_stream(client.start("GET", "/echo?text=a"))
    large = client.start("GET", "/blob?size=5000000")
    while not client.replies[large].body:
        await client.pump()
    client.h2.reset_stream(large)
    assert await client.works()


async def test_an_endless_reply_is_made_as_it_is_read_and_ends_with_a_reset(admin, client):
    endless = client.start("GET", "/endless?size=50000")
    while len(client.replies[endless].body) < 500_000:
        await client.pump()
    await trio.sleep(0.05)
    assert client.replies[endless].body[:500_000] == pattern(50_000) * 10
    assert admin.chunks <= 14
    assert await client.works()
    client.h2.reset_stream(endless)
    assert await client.works()
    await until(lambda: admin.waiting == 0)


async def test_an_endless_reply_that_is_not_read_is_given_up(admin, client, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECS", 0.05)
    waiting = client.start("GET", "/wait")
    endless = client.start("GET", "/endless?size=100000")
    await client.flush()
    await until(lambda: admin.chunks and admin.waiting == 1)
    assert (await client.reply(endless)).end == ErrorCodes.CANCEL
    monkeypatch.undo()
    admin.release.set()
    assert (await client.reply(waiting)).status == 200


async def test_hanging_up_cancels_the_handlers(admin, client, caplog):
    client.start("GET", "/wait")
    await client.flush()
    await until(lambda: admin.waiting == 1)
    await client.stream.aclose()
    await until(lambda: admin.waiting == 0)
    assert not caplog.records


async def test_a_connection_idles_out_only_without_a_request(admin, client, monkeypatch):
    waiting = client.start("GET", "/wait")
    assert await client.works()
    monkeypatch.setattr(limits, "IDLE_SECS", 0.05)
    assert await client.works()
    await trio.sleep(0.3)
    admin.release.set()
    assert (await client.reply(waiting)).status == 200
    await client.until_closed()
    assert client.goaway.error_code == ErrorCodes.NO_ERROR


async def test_a_request_that_is_never_finished_is_given_up(client, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECS", 0.05)
    client.start("POST", "/echo", end=False)
    await client.until_closed()


async def test_a_protocol_error_ends_only_its_connection(admin, client):
    waiting = client.start("GET", "/wait")
    assert await client.works()
    other = await Client.open(admin.path)
    async with other.stream:
        other.start("GET", "")
        await other.until_closed()
    assert other.goaway.error_code == ErrorCodes.PROTOCOL_ERROR
    admin.release.set()
    assert (await client.reply(waiting)).status == 200


async def test_a_fault_of_ours_ends_only_its_connection(admin, client, monkeypatch, caplog):
    assert await client.works()
    other = await Client.open(admin.path)
    with monkeypatch.context() as patch:
        patch.setattr(connection, "_Request", None)
        async with other.stream:
            other.start("GET", "/wait")
            await other.until_closed()
    assert "an admin connection failed" in caplog.text
    assert await client.works()


async def test_connections_past_the_limit_are_told_so(admin, client, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    assert await client.works()
    async with await trio.open_unix_socket(admin.path) as stream:
        assert b"connections are open already" in await stream.receive_some()
    assert await client.works()


async def test_readers_cannot_use_up_the_operator_s_connections(admin, client, monkeypatch):
    assert await client.works()
    monkeypatch.setattr(server, "MAX_UNPRIVILEGED_CONNECTIONS", 1)
    with monkeypatch.context() as patch:
        patch.setattr(server, "access_of", lambda *_: server.AccessLevel.READ)
        reader = await Client.open(admin.path)
        assert (await reader.call("GET", "/echo")).status == 403
        async with await trio.open_unix_socket(admin.path) as stream:
            assert b"connections are open already" in await stream.receive_some()
    operator = await Client.open(admin.path)
    async with reader.stream, operator.stream:
        assert await operator.works()


async def test_curl_gets_posts_and_is_refused(admin):
    h2 = "--http2-prior-knowledge"
    assert await curl(admin.path, h2, "http://x/echo?text=hi") == b'{"text":"hi"}'
    post = (h2, "--data-binary", "@-", "http://x/echo")
    body = b'{"text":"%s"}' % (b"a" * 500_000)
    assert await curl(admin.path, *post, stdin=body) == body
    assert json.loads(await curl(admin.path, *post, stdin=body * 9))["code"] == "body_too_large"
    assert await curl(admin.path, h2, f"http://x/blob?size={64 << 20}") == pattern(64 << 20)


@pytest.mark.parametrize("flag", ["--http1.0", "--http1.1", "--http2"])
async def test_curl_is_served_over_http1(admin, flag):
    assert await curl(admin.path, flag, "http://x/echo?text=hi") == b'{"text":"hi"}'
    post = (flag, "--data-binary", "@-", "http://x/echo")
    body = b'{"text":"%s"}' % (b"a" * 500_000)
    assert await curl(admin.path, *post, stdin=body) == body
    assert json.loads(await curl(admin.path, *post, stdin=body * 9))["code"] == "body_too_large"


async def test_httpx_with_its_defaults_is_served(admin, monkeypatch):
    transport = httpx.AsyncHTTPTransport(uds=str(admin.path))
    async with httpx.AsyncClient(transport=transport, base_url="http://x", timeout=60) as http:
        assert (await http.post("/echo", json={"text": "a", "times": 2})).json() == {"text": "aa"}
        assert (await http.post("/refuse")).json()["code"] == "taken"
        assert (await http.head("/echo")).headers["allow"] == "GET, POST"
        endless = http.stream("GET", "/endless?size=10")
        async with endless as stream, aclosing(stream.aiter_raw()) as chunks:
            assert (await anext(chunks)).startswith(pattern(10))
        await until(lambda: not admin.waiting)
        monkeypatch.setattr(server, "MAX_CONNECTIONS", 0)
        monkeypatch.setattr(connection, "FIRST_BYTES_SECS", 60)
        assert (await http.get("/wait")).json()["code"] == "daemon_busy"


async def test_an_http1_handler_ends_when_its_client_leaves_but_not_on_a_half_close(admin):
    request = b"GET /wait HTTP/1.1\r\nHost: x\r\n\r\n"
    async with await trio.open_unix_socket(admin.path) as stream:
        await stream.send_all(request)
        await until(lambda: admin.waiting)
    await until(lambda: not admin.waiting)
    async with await trio.open_unix_socket(admin.path) as stream:
        await stream.send_all(request * 2 + b"nonsense\r\n\r\n")
        await stream.send_eof()
        await until(lambda: admin.waiting)
        admin.release.set()
        replies = b"".join([data async for data in stream])
    assert replies.count(b"released") == 2 and b"400 Bad Request" in replies


async def test_openapi_describes_every_route(admin, client):
    document = json.loads((await client.call("GET", "/v1/openapi.json")).body)
    described = {(m.upper(), path) for path, item in document["paths"].items() for m in item}
    routes = {(route.endpoint.method, route.endpoint.path) for route in make_routes(admin)}
    assert described == routes | {("GET", "/v1/openapi.json")}

    def schema(holder):
        name = holder["content"]["application/json"]["schema"]["$ref"]
        return document["components"]["schemas"][name.removeprefix("#/components/schemas/")]

    get, post = document["paths"]["/echo"].values()
    assert [(p["name"], p["required"], p["schema"]["type"]) for p in get["parameters"]] == [
        ("text", True, "string"),
        ("times", False, "integer"),
    ]
    assert schema(post["requestBody"])["additionalProperties"] is False
    assert schema(post["responses"]["200"])["required"] == ["text"]


async def test_the_socket_is_private_and_removed_on_exit(path):
    umask = os.umask(0)
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(serve_admin, path, [])
            assert stat.S_IMODE(path.stat().st_mode) == 0o600
            nursery.cancel_scope.cancel()
    finally:
        os.umask(umask)
    assert not path.exists()


async def test_a_successor_s_socket_is_not_removed(path):
    async with trio.open_nursery() as nursery:
        await nursery.start(serve_admin, path, [])
        path.rename(path.with_name("old"))
        path.write_text("new")
        nursery.cancel_scope.cancel()
    assert path.read_text() == "new"


@pytest.mark.parametrize("depth", [0, 3])
async def test_a_stale_socket_is_replaced_and_a_live_one_never(path, nursery, depth):
    path = path.parent.joinpath(*["d" * 100] * depth, path.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as dead, socket_address(path) as address:
        dead.bind(address)
    await nursery.start(serve_admin, path, make_routes(None))
    with pytest.raises(AdminSocketError, match="another process is listening"):
        await nursery.start(serve_admin, path, [])
    client = await Client.open(path)
    async with client.stream:
        assert await client.works()


async def test_what_is_not_a_socket_is_left_alone(path, nursery):
    path.write_text("precious")
    with pytest.raises(AdminSocketError, match="not a socket"):
        await nursery.start(serve_admin, path, [])
    assert path.read_text() == "precious"


async def test_a_missing_directory_is_explained(path, nursery):
    with pytest.raises(AdminSocketError, match=r"nowhere/admin\.sock: No such file"):
        await nursery.start(serve_admin, path.parent / "nowhere" / path.name, [])

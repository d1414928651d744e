"""The console of a real daemon, over plain HTTP."""

import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tallynode.node.console.live import MAX_STREAMS_PER_SIGN_IN
from tallynode.node.support.web import MAX_CONNECTIONS
from tests.support.console import Console, MarketDaemon, request
from tests.support.daemon import eventually


@pytest.fixture
def pair(host, request):
    """A client with 1,000 credits, a provider, and a task between them at 100."""
    name = f"p{abs(hash(request.node.name))}"
    client, provider = host.profile(f"{name}-c", 1000), host.profile(f"{name}-p")
    return client, provider, host.hire(client, provider)


def connect(console):
    name, port = console.host.split(":")
    return socket.create_connection((name, int(port)), 30)


def listen(stack, console, path, profile):
    connection = stack.enter_context(closing(HTTPConnection(console.host, timeout=30)))
    headers = {"Cookie": console.cookie, "Accept": "text/event-stream"}
    connection.request("GET", console.target(path, profile), headers=headers)
    return connection.getresponse()


def next_digest(stream):
    return (stream.readline() + stream.readline()).decode().removeprefix("data: ").strip()


def test_a_link_signs_in_once_and_no_token_is_logged(host):
    url = host.link()
    link = urlsplit(url)
    assert request(link.netloc, "HEAD", link.path).status == 403
    assert request(link.netloc, "GET", link.path, None, {"Sec-Purpose": "prefetch"}).status == 403
    console = Console(url)
    cookie = set(console.welcome.headers["set-cookie"].split("; "))
    assert {"HttpOnly", "SameSite=lax", "Max-Age=43200", f"Path={console.base}"} <= cookie
    assert console.welcome.headers["referrer-policy"] == "strict-origin"
    assert "has been used" in request(link.netloc, "GET", link.path).refusal
    for secret in (link.path[-48:], console.cookie[-48:], console.csrf):
        assert secret not in host.log()


def test_signing_out_ends_pages_and_streams_and_loses_no_text(host):
    console = Console(host.link())
    assert console.get("/inbox", headers={"Cookie": None}).status == 403
    assert console.get("/inbox", headers={"Cookie": host.operator.cookie}).status == 403
    with ExitStack() as stack:
        stream = listen(stack, console, "/inbox", None)
        assert next_digest(stream)
        assert console.post("/signout").status == 303
        assert stream.read() == b""
    assert console.get("/inbox").refusal == "You are not signed in."
    assert "my long text" in console.post("/hire", text="my long text").text


def test_a_form_needs_its_token_and_its_origin(host, pair):
    _, provider, task = pair
    console, path, form = host.operator, f"/tasks/{task}", {"action": "approve", "version": 1}
    for csrf in (None, "", "é", Console(host.link()).csrf):
        assert console.post(path, provider, csrf=csrf, **form).status == 403
    for origin in (None, "null", "http://127.0.0.1:1", "http://other.example"):
        assert console.post(path, provider, {"Origin": origin}, **form).status == 403
    assert console.post(path, provider, **form).status == 303


def test_only_a_loopback_name_is_answered(host):
    names = {"other.example": 421, "localhost.example": 421, "": 421, "localhost:9": 200}
    assert {
        name: host.operator.get("/inbox", headers={"Host": name}).status for name in names
    } == names


def test_an_owner_sees_only_its_own_profiles(host, pair):
    client, _, task = pair
    for name in ("olga-1", "olga-2"):
        host.profile(name, owner="olga")
    olga = Console(host.link("Olga"))
    assert olga.get("/inbox").headers["location"].endswith("/inbox?as=olga-1")
    page = olga.get("/profiles")
    assert "olga-2" in page.text and client not in page.text
    assert olga.get("/balance", client).status == 403
    assert olga.get(f"/tasks/{task}", "olga-1").status == 404
    for path in ("/overview", "/sales", "/purchases", "/unresolved", "/browse"):
        assert olga.get(path, "olga-1").status == 403
    assert olga.post("/profiles", action="deposit", name="olga-1", amount=5).status == 403
    assert olga.post(f"/tasks/{task}", action="rule", version=1).status == 403


def test_a_double_click_or_a_stale_page_acts_once(host, pair):
    client, provider, task = pair
    console, path = host.operator, f"/tasks/{task}"
    form = {"action": "message", "text": "once", "version": 1, "key": "k", "form": "reply"}
    assert [console.post(path, client, **form).status for _ in range(2)] == [303, 303]
    assert "sent once already" in console.post(path, client, **form | {"version": 2}).refusal
    stale = console.post(path, provider, **form | {"text": "keep this"})
    assert "has changed" in stale.refusal and stale.text.count("keep this") == 1
    for missing in ("key", "version"):
        refusal = console.post(path, provider, **form | {missing: None}).refusal
        assert refusal == f"“{missing.capitalize()}” must be filled in."
    assert "price is 100" in console.do(task, provider, "approve", shown_price=90)
    assert console.get(path, client).attribute("data-version") == "2"

    assert console.do(task, client, "cancel") is None
    ended = console.post(path, provider, **form | {"text": "keep this", "version": 3})
    assert "has ended" in ended.refusal and "keep this" in ended.text
    assert console.buttons(task, provider) == set()


def test_text_is_stored_as_typed_and_an_artifact_only_downloads(host, pair):
    client, provider, task = pair
    console, data = host.operator, b"<h1>a\r\nb</h1>\xff"
    assert "whole number" in console.do(task, client, "negotiate", price="1.5")
    assert console.do(task, client, "negotiate", price=" 090 ") is None
    assert console.do(task, provider, "approve") is None
    assert console.do(task, provider, "artifact", name='é "x".html', data=data) is None
    assert console.do(task, provider, "artifact", text="\na\n\nb") is None
    assert console.get(f"/tasks/{task}/artifacts/5", client).body == b"\na\n\nb"
    reply = console.get(f"/tasks/{task}/artifacts/4", client)
    assert reply.body == data
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["x-content-type-options"] == "nosniff"
    name = "filename*=UTF-8''%C3%A9%20%22x%22.html"
    assert reply.headers["content-disposition"] == f"attachment; {name}"

    large = {"form": "reply", "version": 5, "text": "my note", "data": ("f", b"x" * (2 << 20))}
    assert console.post(f"/tasks/{task}", provider, action="artifact", **large).status == 303
    assert console.get(f"/tasks/{task}/artifacts/6", provider).body == large["data"][1]
    refused = console.post("/listings/new", provider, **large)  # This page takes no files.
    assert refused.status == 413 and "1 MiB" in refused.refusal and "my note" in refused.text


def test_a_long_thread_opens_at_its_end(host, pair):
    client, _, task = pair
    for n in range(1, 56):
        assert host.operator.do(task, client, "message", text=f"note {n}.", version=n) is None
    page = host.operator.get(f"/tasks/{task}", client)
    assert "note 55." in page.text and "note 5." not in page.text and "Earlier" in page.text
    assert "note 5." in host.operator.get(f"/tasks/{task}", client, after=0).text


def test_a_stream_tells_nothing_of_others_tasks(host, pair):
    client, provider, task = pair
    console, outsider = host.operator, host.profile("outsider")
    with ExitStack() as stack:
        own = Console(host.link(outsider))  # The operator's menu counts every profile's inbox.
        theirs = listen(stack, console, "/tasks", client)
        mine = listen(stack, own, "/tasks", outsider)
        assert next_digest(mine) == own.get("/tasks", outsider).attribute("data-digest")
        seen = {next_digest(theirs)}
        for action in ("approve", "deliver"):
            assert console.do(task, provider, action, text="Done") is None
            seen.add(next_digest(theirs))
        assert len(seen) == 3
        host.hire(client, outsider)
        assert next_digest(mine) == own.get("/tasks", outsider).attribute("data-digest")


def test_streams_and_connections_are_limited_and_given_back(host):
    console = Console(host.link())
    with ExitStack() as stack:
        got = [
            listen(stack, console, "/inbox", None).status
            for _ in range(MAX_STREAMS_PER_SIGN_IN + 1)
        ]
        assert got == [200] * MAX_STREAMS_PER_SIGN_IN + [503]
        for _ in range(MAX_CONNECTIONS):
            stack.enter_context(connect(console))
        with pytest.raises(ConnectionError):
            console.get("/inbox")

    def is_served():
        try:
            with ExitStack() as stack:
                return listen(stack, console, "/inbox", None).status == 200
        except ConnectionError:
            return False

    eventually(is_served)


def test_a_client_that_has_left_holds_no_place(host):
    for _ in range(2 * MAX_CONNECTIONS):
        assert request(host.operator.host, "GET", "/icon.svg").status == 200


def test_an_odd_request_ends_only_its_own_connection(host, pair):
    console, end = host.operator, b"Host: localhost\r\n\r\n"
    path = b"\x04\x06/caf\xc3\xa9"  # Raw UTF-8, which ends Hypercorn's own accept loop.
    head = b"\x82\x86" + path + b"\x01\x09localhost"
    http2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\x04\0\0\0\0\0"
    upgrade = b"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: "
    for odd in (
        http2 + len(head).to_bytes(3) + b"\x01\x05\0\0\0\x01" + head,
        b"\x16\x03\x01 not HTTP\r\n\r\n",
        b"GET /caf\xc3\xa9 HTTP/1.1\r\n" + end,
        b"GET /%ff%00?%ff HTTP/1.1\r\n" + end,
        b"OPTIONS * HTTP/1.1\r\n" + end,
        upgrade + b"h2c\r\n" + end,
        upgrade + b"websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a\r\n" + end,
        b"POST / HTTP/1.1\r\nContent-Length: 50\r\n" + end + b"short",
        b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n" + end + b"zz\r\n",
    ):
        with connect(console) as sock:
            sock.sendall(odd)
            sock.shutdown(socket.SHUT_WR)
            while sock.recv(4096):
                pass
        assert console.get("/inbox").status == 200
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x", "text/plain"):
        assert console.post("/hire", pair[0], {"Content-Type": kind}).status in (400, 403)
    for page in ("/inbox", "/listings", "/balance", f"/tasks/{pair[2]}", "/sales", "/unresolved"):
        for after in ("x", "-1", "9" * 30):
            assert console.get(page, pair[0], after=after).status == 400
    assert console.get("/listings", query='"a* OR \0').status == 200
    assert "Traceback" not in host.log()


def test_a_port_in_use_is_a_clear_error(host, tmp_path):
    second = MarketDaemon(tmp_path / "second", host.operator.host)
    second.write_config()
    done = second.cli("run")
    assert done.returncode != 0 and b"Traceback" not in done.stderr
    assert f"cannot listen on {host.operator.host} (console.listen)".encode() in done.stderr


def test_a_node_without_a_console_says_so_and_loads_none(daemons):
    refused = daemons("plain").start().cli("market", "login")
    assert refused.returncode == 1 and b"serves no web console" in refused.stderr
    code = "import sys, tallynode.node.process; "
    code += "print({'starlette', 'hypercorn', 'jinja2'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"

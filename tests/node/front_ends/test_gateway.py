"""The gateway as a process, between a client and real daemons."""

import json
import os
import re
import shlex
import signal
import socket
import stat
import subprocess
import sys
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest

from tallynode.node.gateway import app
from tallynode.node.gateway.token import BearerToken
from tests.support.daemon import eventually, service
from tests.support.gateway import Gateway, message, parts, state, status_text
from tests.support.manual import blocks
from tests.support.netnode import get, post, spent

SKILLS = ["seller/echo", "seller/dear", "seller/ruinous", "--structured", "seller/agent"]
MORE = ["missing=seller/nothing", "cheapest=any/echo", "nobody=any/nothing", "best=any/dear"]
MORE += ["seller/dump"]
LATIN = {"raw": "/w==", "mediaType": "text/plain"}


@pytest.fixture(scope="module")
def gateway(mesh):
    with closing(Gateway(mesh.buyer, *SKILLS, *MORE).start()) as started:
        yield started


def test_the_manuals_example_buys_from_net_with_the_official_client(mesh, net):
    example = "guide/buying.md#buy-from-an-a2a-client"
    arguments = shlex.split(blocks(example, "sh")[0])[2:]
    before = spent(mesh.buyer)
    with closing(Gateway(mesh.buyer, *arguments, log="example.log").start()) as example_gateway:
        script = blocks(example, "python")[0].replace("http://127.0.0.1:7460", example_gateway.url)
        done = subprocess.run(
            [sys.executable, "-c", script],
            cwd=mesh.buyer.directory,
            env={},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.stdout, done.returncode) == ("some text\n", 0), done.stderr
        again = example_gateway.send("report-1", "some text")
        with_file = example_gateway.send("report-2", parts=[file(b"x", "a.png")])
        assert state(with_file) == "REJECTED" and "takes no attachment" in status_text(with_file)
        example_gateway.process.terminate()
        assert example_gateway.process.wait(30) == 0
    assert (state(again), again["metadata"]["order"]["amount"]) == ("COMPLETED", "7")
    assert (net.runs(again["id"]), spent(mesh.buyer) - before) == (1, 7)


def test_the_card_is_public_and_each_skill_has_its_own(gateway):
    def card(path=""):
        url = f"{gateway.url}{path}/.well-known/agent-card.json"
        return httpx.get(url, trust_env=False, verify=False).json()

    described = "Says it back. Each message costs 25 musd."
    eventually(lambda: card()["skills"][0]["description"] == described, 90)
    ids = [skill["id"] for skill in card()["skills"]]
    assert " ".join(ids) == "echo dear ruinous missing cheapest nobody best dump agent"
    own = card("/skills/echo")
    assert [skill["id"] for skill in own["skills"]] == ["echo"]
    reply = gateway.post("SendMessage", own["supportedInterfaces"][0]["url"], message=message("u"))
    assert parts(reply.json()["result"]["task"]) == [{"text": "hi"}]


@pytest.mark.parametrize("header", [None, "", "Bearer", "Bearer wrong", "Basic {}", "Bearer {}x"])
def test_nothing_is_bought_without_the_token(mesh, gateway, header):
    request = gateway.post("GetTask", id="x").request
    body = json.loads(request.content) | {"method": "SendMessage"}
    body["params"] = {"message": message("stranger", skill="echo")}
    headers = {"A2A-Version": "1.0"}
    if header is not None:
        headers["Authorization"] = header.format(gateway.token)
    reply = gateway.http.send(httpx.Request("POST", gateway.url, json=body, headers=headers))
    assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert gateway.refusal("GetTask", id=gateway.task_id("stranger")) == -32001
    assert stat.S_IMODE(os.stat(gateway.token_file).st_mode) == 0o600


def test_a_stream_carries_a_peers_text_as_text(gateway):
    text = 'a\n\ndata: {"result": 1}\r\n\u2028data: {"result": 2}\x85\x1b[31m'
    first, *rest = gateway.events("SendStreamingMessage", message=message("s", text, "echo"))
    assert state(first["task"]) == "SUBMITTED"
    assert rest[-2]["artifactUpdate"]["artifact"]["parts"] == [{"text": text}]
    assert state(rest[-1]["statusUpdate"]) == "COMPLETED"
    assert gateway.refusal("SubscribeToTask", id=first["task"]["id"]) == -32004


def test_a_skill_of_any_provider_is_bought_once(mesh, gateway):
    first, again = (gateway.send("any", skill="cheapest") for _ in range(2))
    assert first == again and first["metadata"]["order"]["peer"] == str(mesh.seller.node_id)
    assert (parts(first), mesh.seller.runs()[first["id"]]) == ([{"text": "hi"}], 1)


def test_text_data_and_text_files_make_one_prompt(gateway):
    given = [{"text": "a"}, {"data": {"b_c": None}}, {"raw": "ZA==", "media_type": "text/csv"}]
    task = gateway.send("mixed", skill="echo", parts=given)
    assert parts(task) == [{"text": 'a\n{"b_c":null}\nd'}]


def file(data, name):
    return {"raw": b64encode(data).decode(), "filename": name, "mediaType": "image/png"}


def test_other_files_are_attached(mesh, gateway):
    data, before = bytes(range(256)) * 1400, spent(mesh.buyer)
    given = [file(data, "a/b.png"), {"text": "see"}, file(b"", "empty")]
    for _ in range(2):
        (result,) = parts(gateway.send("files", skill="dump", parts=given))
        assert b64decode(result["raw"]) == b"see|a_b.png\n" + data + b"|empty\n"
    many = gateway.send("many", skill="dump", parts=[file(b"x", "é" * 300)] * 9)
    assert state(many) == "REJECTED" and spent(mesh.buyer) - before == 1, many


def test_cancel_stops_the_task_and_ends_its_streams(mesh, gateway):
    task = gateway.until(gateway.send("c", "sleep:600", "echo", wait=False), "WORKING")
    events = gateway.events("SubscribeToTask", id=task["id"])
    assert state(next(events)["task"]) == "WORKING"
    gateway.call("CancelTask", id=task["id"])
    assert state(list(events)[-1]["statusUpdate"]) == "CANCELED"
    sold = get(mesh.seller, "/v1/tasks/show", owner=str(mesh.buyer.node_id), task_id=task["id"])
    assert sold["state"] == "cancelled"
    assert gateway.refusal("CancelTask", id=gateway.send("c2", skill="echo")["id"]) == -32002


def test_a_cancel_at_another_gateway_stops_a_purchase_that_has_no_order_yet(mesh, gateway):
    before = spent(mesh.buyer)
    with closing(Gateway(mesh.buyer, "seller/echo", log="other.log").start()) as other:
        mesh.seller.process.send_signal(signal.SIGSTOP)
        try:
            task = gateway.send("elsewhere", skill="echo", wait=False)
            assert state(other.call("CancelTask", id=task["id"])) == "CANCELED"
        finally:
            mesh.seller.process.send_signal(signal.SIGCONT)
    gateway.send("afterwards", skill="echo")
    gateway.until(task, "CANCELED")
    assert (mesh.seller.runs()[task["id"]], spent(mesh.buyer) - before) == (0, 25)


def test_a_failure_and_a_refusal_say_why(mesh, gateway):
    failed = gateway.send("f", "fail", "echo")
    refunded = "The payment was refunded. asked to fail"
    assert state(failed) == "FAILED" and status_text(failed) in ("asked to fail", refunded)
    eventually(lambda: status_text(gateway.call("GetTask", id=failed["id"])) == refunded)
    before = spent(mesh.buyer)
    for skill, why in (("ruinous", "max_per_task"), ("missing", "nothing"), ("nobody", "no node")):
        task = gateway.send(skill, skill=skill)
        assert state(task) == "REJECTED" and why in status_text(task)
        assert gateway.call("GetTask", id=task["id"]) == task
    assert spent(mesh.buyer) == before


@pytest.mark.parametrize("skill", ["dear", "best"])
def test_a_purchase_waits_for_the_operator(mesh, gateway, skill):
    before = spent(mesh.buyer)
    yes, no, dropped = (gateway.send(f"{skill}-{number}", skill=skill) for number in range(3))
    assert state(yes) == "AUTH_REQUIRED" and "approve" in status_text(yes)
    assert state(gateway.send(f"{skill}-0", skill=skill)) == "AUTH_REQUIRED"
    assert gateway.refusal("SendMessage", message=message("yes", taskId=yes["id"])) == -32004
    assert state(gateway.call("CancelTask", id=dropped["id"])) == "CANCELED"
    post(mesh.buyer, "/v1/orders/deny", peer="seller", task_id=no["id"])
    assert state(gateway.send(f"{skill}-1", skill=skill)) == "REJECTED"
    events = gateway.events("SubscribeToTask", id=yes["id"])
    assert (state(next(events)["task"]), spent(mesh.buyer)) == ("AUTH_REQUIRED", before)
    post(mesh.buyer, "/v1/orders/approve", peer="seller", task_id=yes["id"])
    assert state(list(events)[-1]["statusUpdate"]) == "COMPLETED"
    assert spent(mesh.buyer) - before == 3000


def test_a_long_prompt_and_a_large_result_pass_whole(gateway):
    text = "é" * 10_000
    assert parts(gateway.send("long", text, "echo")) == [{"text": text}]
    assert parts(gateway.send("big", "big:100000", "echo")) == [{"text": "x" * 100_000}]


def test_one_message_sent_at_once_to_two_gateways_is_bought_once(mesh, gateway, tmp_path):
    (tmp_path / "gateway.key").write_text(f"{gateway.token}\r\n")
    flags = ["--max-price", "100"]
    other = Gateway(mesh.buyer, "seller/echo", "seller/costly", *flags, log="other.log")
    other.start(env={"CREDENTIALS_DIRECTORY": str(tmp_path)})
    before = spent(mesh.buyer)
    with closing(other), ThreadPoolExecutor(12) as pool:
        assert other.token_file == str(tmp_path / "gateway.key")
        tasks = list(
            pool.map(lambda target: target.send("race", skill="echo"), [gateway, other] * 6)
        )
        assert {(task["id"], state(task)) for task in tasks} == {
            (gateway.task_id("race"), "COMPLETED")
        }
        assert (mesh.seller.runs()[gateway.task_id("race")], spent(mesh.buyer) - before) == (1, 25)

        assert state(other.send("capped", skill="costly")) == "REJECTED"
        reused = {other.send("race", "other", "echo")["id"] for _ in range(2)}
        assert len(reused - {gateway.task_id("race")}) == 1 and spent(mesh.buyer) - before == 50


@pytest.mark.parametrize(
    "change",
    [{"text": "other"}, {"skill": "cheapest"}, {"contextId": "other"}],
    ids=["text", "skill", "context"],
)
def test_an_id_with_other_content_is_another_message(mesh, gateway, change):
    first, before = gateway.send("taken", skill="echo"), spent(mesh.buyer)
    other, again = (gateway.send("taken", **{"skill": "echo"} | change) for _ in range(2))
    assert other == again and other["id"] != first["id"] and state(other) == "COMPLETED"
    assert (gateway.send("taken", skill="echo"), spent(mesh.buyer) - before) == (first, 25)


def test_a_retry_may_differ_in_all_but_its_content(mesh, gateway):
    first, before = gateway.send("retried", skill="echo"), spent(mesh.buyer)
    for change in (
        {"metadata": {"skill": "echo", "trace": "2"}},
        {"skill": "echo", "parts": [{"text": "hi", "metadata": {"trace": "3"}}]},
        {"skill": "echo", "wait": False},
        {"skill": "echo", "contextId": first["contextId"]},
        {"taskId": first["id"], "contextId": first["contextId"]},
    ):
        assert gateway.send("retried", **change) == first, change
    by_url = gateway.post("SendMessage", "/skills/echo", message=message("retried"))
    assert (by_url.json()["result"]["task"], spent(mesh.buyer)) == (first, before)


def test_a_conversation_whose_messages_share_an_id_buys_each_once(mesh, gateway):
    before = spent(mesh.buyer)
    task = gateway.send("input-required-always", "first", "agent")
    for more in ({}, {"contextId": task["contextId"]}, {}):
        gateway.send("input-required-always", "second", taskId=task["id"], **more)
    gateway.send("used-elsewhere", skill="agent")
    for _ in range(2):
        done = gateway.send("used-elsewhere", taskId=task["id"])
        assert (done["id"], state(done), len(done["history"])) == (task["id"], "COMPLETED", 5)
    assert spent(mesh.buyer) - before == 20


def test_a_retry_buys_nothing_after_both_are_killed_and_the_skill_has_changed(mesh, daemons):
    buyer = daemons("buyer")
    second = daemons("second", [service("other", 25)]).start()
    buyer.peers = [mesh.seller.as_peer(), second.as_peer()]
    with closing(Gateway(buyer.start(), "seller/echo").start()) as gateway:
        task = gateway.until(gateway.send("k", "until:k", contextId="ours", wait=False), "WORKING")
        # As a gateway leaves a message if it dies right after recording it.
        client = {"client": BearerToken(gateway.token).fingerprint}
        shown = get(buyer, "/v1/conversations/show", task=task["id"], messages="true", **client)
        fields = shown["items"][0]
        kept = ("number", "context", "digest", "skill", "peer", "service", "structured", "message")
        orphan = {name: fields[name] for name in kept} | {"key": "a2a-0", "task": "a2a-0"}
        post(buyer, "/v1/conversations/add", **orphan, **client)
        buyer.kill()
        (mesh.seller.marks / "k").touch()
        assert gateway.post("SendMessage", message=message("k2")).status_code == 503
    with closing(Gateway(buyer.start(), "echo=second/other").start()) as gateway:
        again = gateway.send("k", "until:k", contextId="ours")
        assert (again["id"], again["contextId"], state(again)) == (task["id"], "ours", "COMPLETED")
        assert (mesh.seller.runs()[task["id"]], second.runs(), spent(buyer)) == (1, {}, 25)
        gateway.until({"id": "a2a-0"}, "COMPLETED")
        assert (mesh.seller.runs()["a2a-0"], spent(buyer)) == (1, 50)
    with closing(Gateway(buyer, "renamed=second/other").start()) as gateway:
        assert (gateway.send("k", "until:k", contextId="ours"), spent(buyer)) == (again, 50)


def test_each_token_has_its_own_tasks(mesh, gateway, tmp_path):
    mine, before = gateway.send("m1", "a secret", skill="echo"), spent(mesh.buyer)
    arguments = "seller/echo", "--token-file", tmp_path / "other.key"
    with closing(Gateway(mesh.buyer, *arguments, log="other.log").start()) as other:
        for asked in ({}, {"contextId": mine["contextId"]}):
            assert other.call("ListTasks", **asked)["tasks"] == []
        for method in ("GetTask", "CancelTask", "SubscribeToTask"):
            assert other.refusal(method, id=mine["id"]) == -32001
        assert other.refusal("SendMessage", message=message("m2", taskId=mine["id"])) == -32001
        theirs = other.send("m1", "a secret")
        assert theirs["id"] != mine["id"] and spent(mesh.buyer) - before == 25
        assert [task["id"] for task in other.call("ListTasks")["tasks"]] == [theirs["id"]]
    assert gateway.refusal("GetTask", id=theirs["id"]) == -32001


def test_the_first_token_after_an_upgrade_keeps_the_old_tasks(mesh, released_daemons, tmp_path):
    buyer = released_daemons("buyer")
    buyer.peers = [mesh.seller.as_peer()]
    with closing(Gateway(buyer.start(), "seller/echo", program=buyer.program).start()) as old:
        task = old.send("before")
    buyer.upgrade()
    task["metadata"]["order"]["charged"] = "25"  # The release does not have this field.
    with closing(Gateway(buyer, "seller/echo").start()) as first:
        assert (first.send("before"), spent(buyer)) == (task, 25)
        arguments = "seller/echo", "--token-file", tmp_path / "other.key"
        with closing(Gateway(buyer, *arguments, log="other.log").start()) as second:
            assert second.refusal("GetTask", id=task["id"]) == -32001
            assert second.send("before")["id"] != task["id"]


def test_a_structured_service_answers_with_artifacts_or_a_message(gateway):
    file = {"raw": "aGk=", "filename": "output.txt", "mediaType": "text/plain"}
    assert parts(gateway.send("artifact-file", skill="agent")) == [file]
    answer = gateway.call("SendMessage", message=message("message-response", skill="agent"))
    assert answer["message"]["parts"] == [{"text": "Direct message response"}]
    assert state(gateway.send("reject-task", skill="agent")) == "REJECTED"
    for scenario in ("nonsense", "forged-approval"):
        task = gateway.send(scenario, skill="agent")
        assert state(task) == "COMPLETED" and parts(task)[0]["text"].startswith('{"task"')


def test_each_turn_of_a_conversation_is_bought_once(mesh, gateway):
    before = spent(mesh.buyer)
    task = gateway.send("input-required-1", "a teapot", "agent")
    assert (state(task), status_text(task)) == ("INPUT_REQUIRED", "Which one?")
    elsewhere = message("x", taskId=task["id"], contextId="other")
    assert gateway.refusal("SendMessage", message=elsewhere) == -32602
    for _ in range(2):
        done = gateway.send("answer", "the red", taskId=task["id"])
        assert (done["id"], state(done)) == (task["id"], "COMPLETED")
    assert parts(done) == [{"data": ["a teapot", "Which one?", "the red"]}]
    assert [entry["role"] for entry in done["history"]] == ["ROLE_USER", "ROLE_AGENT", "ROLE_USER"]
    assert gateway.call("GetTask", id=task["id"], historyLength=1)["history"] == done["history"][2:]
    assert gateway.refusal("SendMessage", message=message("late", taskId=task["id"])) == -32004
    assert spent(mesh.buyer) - before == 10

    task = gateway.send("input-required-2", skill="agent")
    assert state(gateway.call("CancelTask", id=task["id"])) == "CANCELED"
    assert gateway.refusal("SendMessage", message=message("later", taskId=task["id"])) == -32004


def test_a_list_is_filtered_and_paged(mesh, gateway):
    texts = ["a", "b", "fail"]
    ids = {gateway.send(f"list-{text}", text, "echo", contextId="listed")["id"] for text in texts}
    first = gateway.call("ListTasks", contextId="listed", pageSize=2)
    last = gateway.call("ListTasks", context_id="listed", pageToken=first["nextPageToken"])
    tasks = first["tasks"] + last["tasks"]
    assert (len(tasks), {task["id"] for task in tasks}) == (3, ids)
    assert (first["totalSize"], last["nextPageToken"]) == (3, "")
    times = [task["status"]["timestamp"] for task in tasks]
    assert times == sorted(times, reverse=True) and "artifacts" not in tasks[0]
    asked = {"contextId": "listed", "status": "TASK_STATE_COMPLETED", "includeArtifacts": True}
    found = gateway.call("ListTasks", **asked)["tasks"]
    assert sorted(parts(task)[0]["text"] for task in found) == ["a", "b"]
    assert gateway.call("ListTasks", statusTimestampAfter="2200-01-01T00:00:00Z")["tasks"] == []
    post(mesh.buyer, "/v1/buy", peer="seller", service="echo", prompt="", task_id="operators")
    assert gateway.refusal("GetTask", id="operators") == -32001


@pytest.mark.parametrize(
    "method, params, code",
    [
        ("SendMessage", {"message": message("no-skill")}, -32602),
        ("SendMessage", {"message": message("m", skill="costly")}, -32602),
        ("SendMessage", {"message": message("m", skill=["echo"])}, -32602),
        ("SendMessage", {"message": message("", skill="echo")}, -32602),
        ("SendMessage", {"message": message("m", skill="echo", parts=[])}, -32602),
        ("SendMessage", {"message": message("m", skill="echo", parts=[{}])}, -32602),
        ("SendMessage", {"message": message("m", skill="echo", parts=[{"url": "x:y"}])}, -32005),
        ("SendMessage", {"message": message("m", skill="echo", parts=[LATIN])}, -32005),
        ("SendMessage", {"message": message("m", skill="echo", parts=[{"raw": ""}] * 33)}, -32602),
        ("SendStreamingMessage", {"message": message("m", taskId="none")}, -32001),
        ("ListTasks", {"pageToken": "nonsense"}, -32602),
        ("ListTasks", {"pageSize": 101}, -32602),
        ("CreateTaskPushNotificationConfig", {}, -32003),
        ("message/send", {}, -32601),
    ],
)
def test_a_bad_request_is_named_and_records_nothing(gateway, method, params, code):
    assert gateway.refusal(method, **params) == code
    assert gateway.refusal("GetTask", id=gateway.task_id("m")) == -32001


@pytest.mark.parametrize(
    "body, headers, status, code",
    [
        (b"{", {}, 200, -32700),
        (b'"\xff"', {}, 200, -32700),
        (b"[" * 100_000, {}, 200, -32700),
        (b"[]", {}, 200, -32600),
        (b"a=b", {"Content-Type": "text/plain"}, 200, -32005),
        (b" " * (app.MAX_BODY_BYTES + 1), {}, 413, -32600),
        (b'{"jsonrpc":"2.0","id":1,"method":"ListTasks"}', {"A2A-Version": ""}, 200, -32009),
    ],
    ids=["cut", "not UTF-8", "deep", "batch", "form", "large", "version"],
)
def test_a_bad_body_is_named(gateway, body, headers, status, code):
    headers = {"Content-Type": "application/json", **headers}
    reply = gateway.http.post("/", content=body, headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)


def connect(gateway, data):
    sock = socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2])), 60)
    sock.sendall(data)
    return sock


def test_bad_http_ends_only_its_own_connection(gateway):
    path = "/café".encode()
    block = b"\x82\x86\x01\x01x\x04" + bytes([len(path)]) + path
    http2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
    http2 += len(block).to_bytes(3, "big") + b"\1\5\0\0\0\1" + block
    for data in (http2, b"GET /caf\xe9 HTTP/1.1\r\nHost: x\r\n\r\n", b"\x16\x03\x01\r\n\r\n"):
        with connect(gateway, data) as sock:
            while sock.recv(1 << 16):
                pass
    assert state(gateway.send("after", skill="echo")) == "COMPLETED"


@pytest.mark.slow
def test_past_the_limit_of_streams_nothing_is_bought_and_cancel_still_works(gateway):
    task = gateway.send("input-required-held", skill="agent")
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "SubscribeToTask", "params": task})
    head = {"Host": "x", "Content-Type": "application/json", "Content-Length": len(body)}
    lines = [f"{name}: {value}" for name, value in (head | gateway.headers).items()]
    request = "\r\n".join(["POST / HTTP/1.1", *lines, "", body]).encode()
    with ExitStack() as stack:
        streams = [stack.enter_context(connect(gateway, request)) for _ in range(app.MAX_WAITING)]
        assert {re.match(rb"\S+ (\d+)", stream.recv(64))[1] for stream in streams} == {b"200"}
        assert gateway.post("SendMessage", message=message("97", skill="echo")).status_code == 503
        assert gateway.refusal("GetTask", id=gateway.task_id("97")) == -32001
        assert state(gateway.call("CancelTask", id=task["id"])) == "CANCELED"
    eventually(lambda: gateway.post("SendMessage", message=message("97", skill="echo")).is_success)


async def test_the_rate_is_limited_and_strangers_do_not_count(autojump_clock):
    gateway = app.Gateway("", None, {}, None, None)

    def admitted(has_token):
        try:
            return gateway._admit(has_token) or 200
        except app.RpcError as error:
            return error.http_status

    assert {admitted(False) for _ in range(2000)} == {401}
    assert [admitted(True) for _ in range(1001)] == [200] * 1000 + [429]
    autojump_clock.jump(1)
    assert [admitted(True) for _ in range(101)] == [200] * 100 + [429]


@pytest.mark.parametrize(
    "arguments, exits, words",
    [
        (["echo"], 2, "PEER/SERVICE"),
        (["seller/echo", "any/echo"], 2, "Two skills are named echo"),
        (["selller/echo"], 1, "nor a peer's name"),
        (["seller/echo", "--token-file", "SHORT"], 78, "at least 32"),
    ],
)
def test_a_bad_start_says_why(mesh, tmp_path, arguments, exits, words):
    (short := tmp_path / "short").write_text("hunter2\n")
    arguments = [short if word == "SHORT" else word for word in arguments]
    done = mesh.buyer.cli("gateway", *arguments, "--listen", "127.0.0.1:0")
    assert (done.returncode, words in done.stderr.decode()) == (exits, True), done.stderr
    assert b"hunter2" not in done.stderr


def test_a_task_whose_result_is_gone_has_failed(mesh, gateway):
    task = gateway.send("gone", "big:3333", skill="echo")
    assert state(task) == "COMPLETED"
    os.unlink(mesh.buyer.json("order", "fetch", "seller", task["id"])["result_file"])
    mesh.seller.json("task", "forget", mesh.buyer.node_id, task["id"])
    task = gateway.call("GetTask", id=task["id"])
    assert state(task) == "FAILED" and "result is not available" in status_text(task)
    assert "artifacts" not in task or not task["artifacts"]

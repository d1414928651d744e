"""The gateway with clients of A2A 0.3, and with the other spellings that 1.0's JSON allows."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from tallynode.node.gateway import legacy
from tests.support.external import old_a2a_python
from tests.support.gateway import Gateway, message, parts


@pytest.fixture(scope="module")
def gateway(mesh):
    started = Gateway(mesh.buyer, "seller/echo", "seller/dump", log="versions.log").start()
    yield started
    started.close()


def test_the_official_client_of_version_03(gateway):
    script = Path(__file__).with_name("a2a_03_client.py")
    done = subprocess.run(
        [old_a2a_python(), script, gateway.url, gateway.token], capture_output=True, timeout=180
    )
    assert done.returncode == 0, done.stderr.decode()
    seen = json.loads(done.stdout)
    assert seen["card"]["securitySchemes"] == {"token": {"type": "http", "scheme": "Bearer"}}
    assert [skill["id"] for skill in seen["card"]["skills"]] == ["echo", "dump"]

    [result] = parts(seen["sent"])
    assert base64.b64decode(result["file"]["bytes"]) == b'hi\n{"n":1}|a.bin\n\xff\xfe'
    [asked] = seen["sent"]["history"]
    assert [part["kind"] for part in asked["parts"]] == ["text", "data", "file"]
    assert (asked["role"], seen["sent"]["status"]["state"]) == ("user", "completed")

    assert parts(seen["streamed"]) == [{"kind": "text", "text": "two"}]
    finals = [update["final"] for update in seen["updates"] if update["kind"] == "status-update"]
    assert finals[-1] and not any(finals[:-1])
    assert seen["cancelled"]["status"]["state"] == seen["resumed"]["status"]["state"] == "canceled"
    assert seen["missing"] == -32001

    # The same message in the other version is a retry, and is not bought again.
    assert gateway.send("old-2", "two", "echo")["id"] == seen["streamed"]["id"]


def test_a_question_ends_only_the_stream_of_its_own_message():
    update = {"statusUpdate": {"status": {"state": "TASK_STATE_INPUT_REQUIRED"}}}
    sent = legacy.result("SendStreamingMessage", update)
    assert (sent["status"]["state"], sent["final"]) == ("input-required", True)
    assert not legacy.result("SubscribeToTask", update)["final"]


@pytest.mark.parametrize(
    ("version", "method", "params", "code"),
    [
        ("0.3.0", "message/send", {"message": {"role": "user", "parts": [{}]}}, -32602),
        ("", "message/send", [], -32602),
        ("", "tasks/pushNotificationConfig/set", {}, -32003),
        ("", "tasks/unknown", {}, -32601),
        ("1.0", "tasks/get", {"id": "x"}, -32601),
        ("2.0", "GetTask", {"id": "x"}, -32009),
    ],
)
def test_a_request_in_the_wrong_form_is_refused(gateway, version, method, params, code):
    call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    reply = gateway.http.post("/", json=call, headers={"A2A-Version": version})
    assert reply.json()["error"]["code"] == code


def test_every_spelling_of_protobuf_s_json_is_served(gateway):
    data = b"\xfb\xff\xfe\xff"
    raw = base64.urlsafe_b64encode(data).decode().rstrip("=")
    sent = message("spelling", skill="dump") | {"role": 1, "parts": [{"raw": raw, "filename": "f"}]}
    task = gateway.call("SendMessage", message=sent, configuration={"history_length": "1"})["task"]
    assert base64.b64decode(parts(task)[0]["raw"]) == b"|f\n" + data
    listed = gateway.call("ListTasks", status=3, pageSize=100.0)["tasks"]
    assert task["id"] in [each["id"] for each in listed]

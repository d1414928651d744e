"""Market tasks through the gateway, at the market of a peer."""

import shlex
import subprocess
import sys
from base64 import b64encode
from contextlib import closing

import httpx
import pytest

from tests.support.daemon import eventually, service
from tests.support.gateway import Gateway, message, state
from tests.support.manual import blocks
from tests.support.netnode import Rig, get, post

EXAMPLE = "guide/market.md#hire-from-an-a2a-client"


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    """A market whose agent `summarizer` says a text back, and a member's gateway as `cafe`."""
    with Rig(tmp_path_factory.mktemp("gateway-market")) as rig:
        host, member = rig.daemon([service("echo", 25)], "seller"), rig.daemon(name="member")
        host.market = {"agents": [{"profile": "summarizer", "service": "echo"}]}
        member.peers = [host.start().as_peer()]
        post(member.start(), "/v1/market/add_profile", name="cafe", at="seller")
        post(host, "/v1/market/add_profile", name="writer")
        post(host, "/v1/market/deposit", name="cafe", amount="1000")
        arguments = shlex.split(blocks(EXAMPLE, "sh")[0])[2:]
        with closing(Gateway(member, "seller/echo", *arguments).start()) as gateway:
            yield host, member, gateway


def test_the_official_client_completes_the_manuals_hire(market):
    host, member, gateway = market
    script = blocks(EXAMPLE, "python")[0].replace("http://127.0.0.1:7460", gateway.url)
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=member.directory,
        env={},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.stdout, done.returncode) == ("Describe our teapot\nTASK_STATE_COMPLETED\n", 0), (
        done.stderr
    )
    assert get(host, "/v1/market/balance", **{"as": "summarizer"})["available"] == "25"


def test_messages_files_more_work_and_a_dispute(market, tmp_path):
    host, _, gateway = market
    terms = {"skill": "hire", "provider": "writer", "price": 100.0}
    parts = [{"text": "A poem"}, {"raw": b64encode(b"notes").decode(), "filename": "notes.txt"}]
    task = gateway.send("h", parts=parts, metadata=terms, wait=False)
    assert gateway.send("h", parts=parts, metadata=terms, wait=False)["id"] == task["id"]
    assert (state(task), task["metadata"]["price"]) == ("SUBMITTED", "100")
    assert get(host, "/v1/market/fetch", task=task["id"], entry=2)["name"] == "notes.txt"

    def writer(action, text):
        post(host, "/v1/market/do", task=task["id"], action=action, text=text, **{"as": "writer"})

    def act(message_id, action, **metadata):
        sent = message(message_id, taskId=task["id"], metadata={"action": action, **metadata})
        return {"message": sent, "configuration": {"returnImmediately": True}}

    assert gateway.refusal("SendMessage", **act("1", "accept")) == -32004
    assert gateway.refusal("SendMessage", **act("2", "negotiate", price="501")) == -32602
    writer("approve", "")
    events = gateway.events("SendStreamingMessage", **act("3", "message"))
    assert state(next(events)["task"]) == "WORKING"
    writer("message", "About what?")
    [asked] = [event["statusUpdate"] for event in events]
    assert (state(asked), asked["status"]["message"]["parts"]) == (
        "INPUT_REQUIRED",
        [{"text": "About what?"}],
    )

    (file := tmp_path / "poem.bin").write_bytes(data := bytes(range(256)) * 20_000)
    host.json("market", "do", task["id"], "deliver", "--file", file, "--as", "writer")
    delivered = gateway.call("GetTask", id=task["id"])
    allowed = get(host, "/v1/market/show", task=task["id"], **{"as": "cafe"})["allowed_actions"]
    assert (state(delivered), delivered["metadata"]["allowed_actions"]) == (
        "INPUT_REQUIRED",
        allowed,
    )
    url = delivered["artifacts"][0]["parts"][0]["url"]
    assert gateway.http.get(url).content == data
    assert httpx.get(url, trust_env=False).status_code == 401
    assert gateway.refusal("CancelTask", id=task["id"]) == -32002
    assert state(gateway.call("SendMessage", **act("4", "continue"))["task"]) == "WORKING"
    assert (
        gateway.call("SendMessage", **act("5", "dispute"))["task"]["metadata"]["display"]
        == "In dispute"
    )
    post(host, "/v1/market/do", task=task["id"], action="rule", ruling="client", text="No poem")
    assert gateway.until(task, "CANCELED")["history"][-1]["metadata"]["ruling"] == "client"
    assert (
        gateway.call("SendMessage", **act("6", "rate", rating=1))["task"]["metadata"]["rating"]
        == "1"
    )
    listed = gateway.post("ListTasks", "/skills/hire/", status="TASK_STATE_CANCELED").json()
    assert [found["id"] for found in listed["result"]["tasks"]] == [task["id"]]

    others = post(
        host, "/v1/market/hire", provider="summarizer", text="x", price="0", **{"as": "writer"}
    )
    assert gateway.refusal("GetTask", id=others["id"]) == -32001
    bought = gateway.send("p", "hello", skill="echo")
    assert eventually(lambda: state(gateway.call("GetTask", id=bought["id"])) == "COMPLETED")

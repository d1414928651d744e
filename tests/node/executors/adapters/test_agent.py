"""An agent built on a2a-sdk, sold by a real daemon to a real Net node."""

import json
import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from blake3 import blake3

from tallynode.client import Client
from tests.support.daemon import eventually
from tests.support.external import NET_VERSIONS
from tests.support.manual import documented_service
from tests.support.netnode import NetBuyer, NetError, Rig, completed, get, link
from tests.support.servers import free_tcp_port, kill_workers, running

TOKEN = "a-token-for-the-agent"


class Shop(ExitStack):
    def open(self, directory):
        self.directory, self.port = directory, free_tcp_port()
        self.away = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.start_agent()
        rig = self.rig = self.enter_context(Rig(directory))
        self.daemon = rig.daemon([self.service("research")])
        (self.daemon.directory / "agent.key").write_text(f"{TOKEN}\r\n")
        self.daemon.node["log_level"] = "debug"
        self.net = rig.net(NET_VERSIONS[-1])
        link(self.daemon, self.net, "we dial a started Net")
        self.customer = NetBuyer(self.net, self.daemon)
        eventually(lambda: self.takes("warm"), 90)

    def start_agent(self):
        argv = [sys.executable, Path(__file__).with_name("sample_agent.py"), self.port, TOKEN]
        environment = os.environ | {"AWAY_PORT": str(self.away.getsockname()[1])}
        self.agent = self.enter_context(running(argv, self.directory, self.port, env=environment))

    def service(self, name, path="", a2a=(), **keys):
        entry = documented_service("guide/selling.md#sell-an-a2a-agent")
        entry["a2a"] |= {"url": f"http://127.0.0.1:{self.port}{path}", **dict(a2a)}
        return entry | {"id": name} | keys

    def add(self, *services):
        self.daemon.services += services
        self.daemon.reload()
        eventually(lambda: not self.is_loading(), 90)

    def is_loading(self):
        services = get(self.daemon, "/v1/status")["services"]
        return any(service["state"] == "loading" for service in services)

    def takes(self, task_id, service="research"):
        try:
            reply = self.customer("prepare", service=service, prompt="hi", task_id=task_id)
        except NetError as error:
            self.refusal = error.message
            return False
        self.refusal = json.dumps(reply)
        return reply["status"] == "ok"

    def start(self, task_id, prompt, service="research"):
        self.customer.start(task_id, prompt, service)
        eventually(lambda: self.seen(f"start {task_id}"))

    def seen(self, line):
        log = self.directory / "agent.log"
        return log.read_text().splitlines().count(line) if log.exists() else 0

    def sold(self, task_id):
        return get(self.daemon, "/v1/tasks/show", owner=str(self.net.node_id), task_id=task_id)

    def ended(self, task_id):
        eventually(lambda: self.sold(task_id)["state"] != "running", 90)
        return self.sold(task_id)

    def handed_over(self, task_id):
        return eventually(lambda: "goes on as" in json.dumps(self.sold(task_id)))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop() as shop:
        shop.open(tmp_path_factory.mktemp("agent"))
        yield shop


def failed(error):
    return {"state": "failed", "error": error}


@pytest.mark.parametrize(
    "prompt, outcome, refunded",
    [
        ("café \u2028 ok", completed("CAFÉ \u2028 OK"), False),
        ("message no task", completed("no task"), False),
        ("say no artifact", completed("no artifact"), False),
        ("data", completed('{"n": "1"}'), False),
        ("url", completed("https://files.example/a"), False),
        ("raw", completed("blob:" + blake3(b"\xff\x00").hexdigest()), False),
        ("fail out of paper", failed("out of paper"), True),
        ("ask which year?", failed("the agent needs more input: which year?"), True),
        ("reject not my field", failed("not my field"), True),
        ("quit", {"state": "cancelled"}, True),
    ],
)
def test_net_buys_from_the_agent(shop, prompt, outcome, refunded):
    task_id = prompt.split()[0]
    assert shop.customer.buy(task_id, prompt, "research") == outcome
    assert (shop.seen(f"start {task_id}"), shop.sold(task_id)["amount"]) == (1, "2500")
    assert ("refund owed" in json.dumps(shop.sold(task_id))) == refunded


def test_mixed_parts_stay_whole_and_an_exception_stays_private(shop):
    (artifact,) = json.loads(shop.customer.buy("mix", "mixed", "research")["result_ref"])[
        "artifacts"
    ]
    assert artifact["parts"] == [{"text": "see"}, {"raw": "/w==", "filename": "a.bin"}]
    outcome = shop.customer.buy("raise", "raise", "research")
    assert outcome["state"] == "failed" and "private" not in outcome["error"]


def test_a_cancel_and_a_timeout_reach_the_agent(shop):
    shop.add(shop.service("hasty", timeout_secs=2))
    shop.start("cancelled", "wait never")
    shop.start("late", "wait never", "hasty")
    assert shop.customer("cancel", task_id="cancelled")
    assert shop.customer.outcome("cancelled") == {"state": "cancelled"}
    assert shop.customer.outcome("late") == failed("timed out after 2 s")
    assert (shop.seen("cancel cancelled"), shop.seen("cancel late")) == (1, 1)


def test_an_agent_that_is_down_takes_no_money_and_one_that_forgot_is_unknown(shop):
    shop.start("forgotten", "wait never")
    shop.handed_over("forgotten")
    shop.agent.kill()
    shop.agent.wait()
    assert not shop.takes("refused")
    assert "is unavailable now" in shop.refusal and str(shop.port) not in shop.refusal
    assert shop.daemon.task("refused") is None
    assert shop.sold("forgotten")["state"] == "running"

    shop.start_agent()
    assert shop.ended("forgotten")["detail"] == "outcome_unknown"
    assert shop.seen("start forgotten") == 1
    assert shop.customer.buy("again", "hi", "research") == completed("HI")


def test_the_token_goes_to_the_agent_and_nowhere_else(shop):
    shop.add(shop.service("away", "/away.json"))
    eventually(lambda: not shop.takes("away", "away") and "must not get" in shop.daemon.log(), 90)
    shop.away.setblocking(False)
    with pytest.raises(BlockingIOError):
        shop.away.accept()
    for path in shop.daemon.directory.iterdir():
        if path.is_file() and path.name != "agent.key":
            assert TOKEN.encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_other_bindings_and_headers_work_and_a_wrong_token_sells_nothing(shop):
    (shop.daemon.directory / "wrong.key").write_text("wrong")
    shop.add(
        shop.service("rest", "/rest.json", {"token_header": "X-API-Key"}),
        shop.service("old", "/old.json"),
        shop.service("wrong", a2a={"token_file": "wrong.key"}),
    )
    for name in ("rest", "old"):
        eventually(lambda name=name: shop.takes(f"warm-{name}", name), 30)
        assert shop.customer.buy(name, "hi", name) == completed("HI")
    eventually(lambda: not shop.takes("wrong", "wrong") and "401" in shop.daemon.log(), 90)


def test_tasks_outlive_the_worker_and_the_daemon(shop):
    """It comes last, since Net takes many seconds to link to a restarted node."""
    shop.start("first", "wait one")
    shop.start("second", "wait two")
    shop.start("nameless", "hesitate three")
    shop.handed_over("first")
    shop.handed_over("second")
    kill_workers(shop.daemon, "adapters.agent")
    shop.daemon.kill()
    (shop.directory / "one").touch()
    (shop.directory / "three").touch()
    shop.daemon.start()
    assert shop.ended("first")["result_ref"] == "WAIT ONE"
    assert shop.ended("nameless")["result_ref"] == "HESITATE THREE"

    assert shop.daemon.stop() == 0
    shop.daemon.start()
    kill_workers(shop.daemon, "adapters.agent")
    assert shop.sold("second")["state"] == "running"
    (shop.directory / "two").touch()
    assert shop.ended("second")["result_ref"] == "WAIT TWO"
    queued = [entry["task_id"] for entry in get(shop.daemon, "/v1/unresolved")["tasks"]]
    for task_id in ("first", "second", "nameless"):
        assert (shop.seen(f"start {task_id}"), shop.seen(f"cancel {task_id}")) == (1, 0)
        assert task_id not in queued


def test_a_tallynode_answers_the_agent_and_follows_its_output(shop):
    buyer = shop.rig.daemon(name="follower")
    buyer.peers = [shop.daemon.as_peer()]
    seen = []
    with Client(buyer.start().directory) as client:
        task = client.start(shop.daemon.name, "research", "ask which year?")
        for event in task.events():
            seen.append((event.type, event.text))
            if event.type == "question":
                task.reply("1984")
            elif event.type == "output":
                (shop.directory / "1984").touch()
    assert seen[:3] == [("question", "which year?"), ("progress", "writing"), ("output", "1984")]
    assert "".join(text for kind, text in seen if kind == "output") == "1984, the end"
    assert (event.order.result, event.order.charged) == ("1984, the end", 2500)

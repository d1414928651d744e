"""A real Temporal dev server with two worker processes, behind a real daemon."""

import asyncio
import json
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tallynode.client.failure import Failure
from tests.support.daemon import eventually
from tests.support.external import program
from tests.support.manual import blocks, documented_service
from tests.support.netnode import Rig, get, post, state_of
from tests.support.servers import free_tcp_port, kill_workers, running
from tests.support.tls import tls_front

TASKS = 200


class Shop(ExitStack):
    def open(self, directory):
        self.directory, port = directory, free_tcp_port()
        self.address = f"127.0.0.1:{port}"
        argv = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        argv += ["--port", port, "--log-level", "error"]
        argv += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        environment = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(directory)}
        self.server = self.enter_context(running(argv, directory, port, env=environment))
        eventually(lambda: "Server:" in (directory / "servers.log").read_text(), 90)
        self.workers = [self.start_worker(), self.start_worker()]
        rig = self.enter_context(Rig(directory))
        samples = {"workflow": "Sample", "task_queue": "samples"}
        self.seller = rig.daemon(
            [
                self.service("sample", samples),
                self.service("hasty", samples, timeout_secs=2),
                self.service("free", samples, price="free"),
            ]
        ).start()
        self.buyer = rig.daemon(name="buyer")
        self.buyer.peers.append(self.seller.as_peer())
        self.buyer.start()
        self.wait_until_sold("sample")

    def start_worker(self):
        argv = [sys.executable, Path(__file__).with_name("sample_flows.py"), self.address]
        return self.enter_context(running(argv, self.directory))

    def service(self, name, temporal=(), **keys):
        entry = documented_service("guide/selling.md#sell-a-temporal-workflow")
        entry["temporal"] |= {"server": self.address, **dict(temporal)}
        return entry | {"id": name, "max_reservations_per_peer": 64} | keys

    def refusal(self, service):
        order = post(self.buyer, "/v1/orders/prepare", peer="us", service=service, prompt="hi")
        return None if order["ok"] else json.dumps(order)

    def wait_until_sold(self, service):
        eventually(lambda: self.refusal(service) is None, 90)

    def buy(self, task_id, prompt, service="sample", **options):
        fields = {"peer": "us", "service": service, "prompt": prompt, "task_id": task_id}
        return post(self.buyer, "/v1/buy", **fields, **options)

    def sold(self, task_id):
        return get(self.seller, "/v1/tasks/show", owner=str(self.buyer.node_id), task_id=task_id)

    def workflow_id(self, task_id):
        def handle():
            notes = json.dumps(self.sold(task_id))
            return notes.partition("goes on as ")[2].partition('"')[0]

        return eventually(handle, 60)

    def temporal(self, act):
        from temporalio.client import Client

        async def connect_and_act():
            return await act(await Client.connect(self.address))

        return asyncio.run(connect_and_act())

    def proceed(self, workflow_ids):
        async def signal(client):
            for workflow_id in workflow_ids:
                await client.get_workflow_handle(workflow_id).signal("proceed")

        self.temporal(signal)

    def status(self, task_id):
        name = self.workflow_id(task_id)
        return self.temporal(lambda client: client.get_workflow_handle(name).describe()).status.name

    def runs(self, prefix):
        path = self.directory / "runs.jsonl"
        lines = path.read_text().splitlines() if path.exists() else ()
        return [run for run in map(json.loads, lines) if run[0].startswith(prefix)]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop() as shop:
        shop.open(tmp_path_factory.mktemp("temporal"))
        yield shop


@pytest.mark.parametrize(
    "prompt, outcome",
    [
        ("café", {"state": "completed", "result_ref": "CAFÉ"}),
        ("data", {"state": "completed", "result_ref": '{"tags": []}'}),
        ("anew", {"state": "completed", "result_ref": '{"tags": []}'}),
        ("fail", {"state": "failed", "error": "out of paper"}),
        ("raise", {"state": "failed", "error": "the workflow failed"}),
    ],
)
def test_a_workflow_gives_its_outcome(shop, prompt, outcome):
    assert state_of(shop.buy(prompt, prompt)) == outcome
    assert ("private" in json.dumps(shop.sold(prompt))) == (prompt == "raise")


def test_a_cancel_and_a_timeout_end_the_workflow(shop):
    shop.buy("cancelled", "wait", wait=False)
    shop.workflow_id("cancelled")
    post(shop.buyer, "/v1/orders/cancel", peer="us", task_id="cancelled")
    assert shop.buy("late", "wait", "hasty")["error"] == "timed out after 2 s"
    assert shop.buy("cancelled", "wait")["state"] == "cancelled"
    assert (shop.status("cancelled"), shop.status("late")) == ("CANCELED", "CANCELED")


def test_the_documented_worker_is_sold_only_once_it_polls(shop):
    shop.seller.services.append(shop.service("shout"))
    shop.seller.reload()
    eventually(lambda: shop.refusal("shout") and "no Temporal worker polls" in shop.seller.log())
    (code,) = blocks("guide/selling.md#sell-a-temporal-workflow", "python")
    (shop.directory / "flows.py").write_text(code.replace("127.0.0.1:7233", shop.address))
    with running([sys.executable, "flows.py"], shop.directory):
        shop.wait_until_sold("shout")
        assert shop.buy("documented", "hello", "shout")["result_ref"] == "HELLO"
    shop.seller.services.pop()
    shop.seller.reload()


def test_200_paid_tasks_complete_once_each_while_the_daemon_and_a_worker_are_killed(shop):
    names = [f"many-{number}" for number in range(TASKS)]
    with ThreadPoolExecutor(8) as buyers:
        list(buyers.map(lambda name: shop.buy(name, f"wait {name}", wait=False), names))
    workflow_ids = [shop.workflow_id(name) for name in names]

    shop.proceed(workflow_ids[:60])
    shop.seller.kill()
    shop.proceed(workflow_ids[60:100])
    # Its one activity is never retried, so no worker is killed with one in hand.
    eventually(lambda: shop.temporal(lambda client: all_closed(client, workflow_ids[:100])), 120)
    assert {pid for _, pid in shop.runs("many")} == {worker.pid for worker in shop.workers}
    shop.workers[0].kill()
    shop.workers[0].wait()
    shop.seller.start()
    shop.proceed(workflow_ids[100:150])
    kill_workers(shop.seller, "adapters.workflow")
    shop.proceed(workflow_ids[150:])

    results = [shop.buy(name, f"wait {name}")["result_ref"] for name in names]
    assert results == [f"WAIT {name.upper()}" for name in names]
    assert Counter(name for name, _ in shop.runs("many")) == dict.fromkeys(names, 1)
    sales = [sale for sale in shop.seller.json("task", "list") if sale["task_id"] in names]
    assert [(sale["state"], sale["amount"]) for sale in sales] == [("completed", "2500")] * TASKS
    assert get(shop.seller, "/v1/unresolved") == {"tasks": [], "orders": []}
    shop.seller.json("verify")


async def all_closed(client, workflow_ids):
    await asyncio.gather(
        *(client.get_workflow_handle(workflow_id).result() for workflow_id in workflow_ids)
    )
    return True


@pytest.mark.slow
def test_a_task_is_done_once_or_refunded_wherever_the_kill_falls(shop):
    names, rng = [f"any-{number}" for number in range(60)], random.Random(1)

    def buy(name):
        try:
            return shop.buy(name, name)
        except Failure:
            return None

    with ThreadPoolExecutor(8) as buyers:
        bought = [buyers.submit(eventually, lambda name=name: buy(name), 200) for name in names]
        for _ in range(2):
            done = len(shop.runs("any"))
            eventually(lambda done=done: len(shop.runs("any")) >= min(done + 5, 40), 90)
            time.sleep(rng.random() / 10)
            shop.seller.kill()
            shop.seller.start()
    runs = Counter(name for name, _ in shop.runs("any"))
    for name, order in zip(names, bought, strict=True):
        refunded = "refund owed" in json.dumps(shop.sold(name))
        state = shop.sold(name)["state"]
        assert (state, runs[name], refunded) in (("completed", 1, False), ("failed", 0, True))
        assert order.result()["result_ref"] == (None if refunded else name.upper())
    assert get(shop.seller, "/v1/unresolved") == {"tasks": [], "orders": []}


@pytest.mark.slow
def test_certificates_and_an_api_key_reach_the_server(shop):
    home = shop.seller.directory
    (home / "api.key").write_text("sesame\n")
    with tls_front(home, shop.address) as (port, heard):
        files = {"ca_file": "ca.pem", "cert_file": "own.pem", "key_file": "own.key"}
        plain = {"workflow": "Sample", "task_queue": "samples", "server": f"localhost:{port}"}
        shop.seller.services += [
            shop.service("secure", plain | files | {"api_key_file": "api.key"}),
            shop.service("trusting-nobody", plain | {"tls": True}),
        ]
        shop.seller.reload()
        shop.wait_until_sold("secure")
        assert shop.buy("secure", "hi", "secure")["result_ref"] == "HI"
        assert heard == {"Bearer sesame"}
        eventually(lambda: shop.refusal("trusting-nobody") and "UnknownIssuer" in shop.seller.log())
    del shop.seller.services[-2:]
    shop.seller.reload()


def test_a_server_that_is_down_is_refused_before_money_moves(shop):
    before = len(shop.seller.json("task", "list"))
    shop.server.kill()
    shop.server.wait()
    with ThreadPoolExecutor() as together:
        for refusal in together.map(shop.refusal, ("sample", "free")):
            assert "is unavailable now" in refusal
    assert len(shop.seller.json("task", "list")) == before

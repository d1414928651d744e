"""Real `kill -9`s under load. Every request is repeated with its key until it is answered."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Event

from tallynode.client.connection import DaemonLost, NoDaemon
from tests.support.admin_client import UntypedClient
from tests.support.daemon import Daemon, eventually


def test_each_task_settles_once(daemons):
    node, stop, settled = daemons("m"), Event(), []

    def write_config():
        Daemon.write_config(node)
        node.config.write_text(node.config.read_text() + "\n[market]\n")

    def post(operation, key, actor=None, **fields):
        fields |= {"as": actor} if actor else {}
        for _ in range(1200):
            with (
                suppress(NoDaemon, DaemonLost),
                closing(UntypedClient(node.directory / "admin.sock")) as c,
            ):
                return c.post(f"/v1/market/{operation}", key=key, **fields)
            time.sleep(0.05)
        raise TimeoutError(operation)

    def trade(worker):
        while not stop.is_set():
            key = f"{worker}-{len(settled)}"
            task = post("hire", key, "ann", provider="bob", text="x", price="7")["id"]
            for actor, action in (("bob", "approve"), ("bob", "deliver"), ("ann", "accept")):
                post("do", f"{key}-{action}", actor, task=task, action=action, text="done")
            settled.append(task)

    node.write_config = write_config
    node.start()
    for name in ("ann", "bob"):
        post("add_profile", name, name=name)
    post("deposit", "d", name="ann", amount="1000000")
    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(trade, worker) for worker in range(4)]
        try:
            for _ in range(3):
                enough = len(settled) + 5
                eventually(lambda enough=enough: len(settled) >= enough)
                node.kill()
                node.start()
        finally:
            stop.set()
    for worker in workers:
        worker.result()
    assert node.json("market", "balance", "--as", "bob")["available"] == str(7 * len(settled))
    assert node.json("market", "balance", "--as", "ann")["held"] == "0"
    assert node.json("verify")["ok"]


def test_the_fund_command_pays_once_across_a_kill(daemons):
    market, buyer = daemons("m"), daemons("b")

    def write_config():
        Daemon.write_config(market)
        table = '\n[market]\nnetwork = "mock:net"\nasset = "musd"\n'
        market.config.write_text(market.config.read_text() + table)

    market.write_config = write_config
    buyer.peers = [market.start().as_peer()]
    buyer.start()
    market.json("market", "profile", "add", "bea", "--owner", buyer.node_id)
    command = "market", "fund", 70, "--as", "bea", "--at", "m", "--key", "k"
    assert buyer.json(*command)["state"] == "completed"
    buyer.kill()
    assert buyer.start().json(*command)["state"] == "completed"
    assert market.json("market", "balance", "--as", "bea")["available"] == "70"
    assert market.json("verify")["ok"]

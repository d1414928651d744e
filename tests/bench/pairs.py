"""A seller and a buyer of each kind, as separate processes, and one timed run of tasks."""

import os
import time
from contextlib import closing
from datetime import datetime

from attrs import frozen

from tests.bench.client import Client
from tests.bench.cpu import cpu_seconds, process_tree, resident_mb
from tests.support.daemon import service

NET_RELEASE = "0.45.1"
PRICE, PROMPT = 25, "ping"


@frozen
class Sample:
    """The figures of one run. CPU time is for one task, and memory is the resident size."""

    per_sec: float
    seller_cpu_ms: float
    buyer_cpu_ms: float
    seller_mb: float
    buyer_mb: float
    failed: int


class Pair:
    """Subclasses set `seller`, `buyer`, `drivers` and `ready_secs`, and give `buy` and `runs`."""

    def measure(self, kind, count, at_once):
        """`kind` names the service: `paid` or `free`."""
        pids = self.seller.process.pid, self.buyer.process.pid
        sides = process_tree(pids[0]), process_tree(pids[1]) + self.drivers
        runs = self.runs()
        before = [cpu_seconds(side) for side in sides]
        done, per_sec = self.buy(kind, count, at_once)
        spent = [cpu_seconds(side) - start for side, start in zip(sides, before, strict=True)]
        if not 0 < done <= (ran := self.runs() - runs) <= count:
            raise RuntimeError(f"of {count} tasks, {done} completed and {ran} ran")
        cpu_ms = (1000 * seconds / done for seconds in spent)
        return Sample(per_sec, *cpu_ms, *map(resident_mb, pids), count - done)


def _ready_secs(daemon):
    """Start a daemon, and read from its log how long that took. Polling would overshoot."""
    began = time.time()
    *_, line = (row for row in daemon.start().log().splitlines() if " is ready on " in row)
    return datetime.fromisoformat(line.split()[0].removeprefix("time=")).timestamp() - began


class Tallynode(Pair):
    """Two tallynode daemons. This process sends the buyer its requests."""

    name = "tallynode"

    def __init__(self, rig, **limits):
        services = [service("paid", PRICE, **limits), service("free")]
        self.seller, self.buyer = rig.daemon(services, "seller"), rig.daemon(name="buyer")
        self.buyer.peers = [self.seller.as_peer()]
        self.drivers = [os.getpid()]  # Net's driver is inside its buyer, so ours counts too.
        self.start()

    def start(self):
        self.ready_secs = max(map(_ready_secs, (self.seller, self.buyer)))

    def stop(self):
        for daemon in (self.buyer, self.seller):
            daemon.stop()

    def buy(self, kind, count, at_once):
        fields = {"peer": "seller", "service": kind, "prompt": PROMPT}
        with closing(Client(self.buyer.directory / "admin.sock")) as client:
            began = time.monotonic()
            orders = client.post_many("/v1/buy", fields, count, at_once)
            done = sum(
                (order["state"], order["result_ref"]) == ("completed", PROMPT) for order in orders
            )
            return done, done / (time.monotonic() - began)

    def runs(self):
        return self.seller.runs().total()


class Net(Pair):
    """Two Net nodes."""

    name = f"net-mesh {NET_RELEASE}"

    def __init__(self, rig, wrapper_for=lambda name: ()):
        self.seller, self.buyer = (
            rig.net(NET_RELEASE, name, wrapper=wrapper_for(name)) for name in ("seller", "buyer")
        )
        self.drivers = []
        self._link()

    def start(self):
        self.seller.restart()
        self.buyer.restart()
        self._link()

    def stop(self):
        self.seller.close()
        self.buyer.close()

    def _link(self):
        self.buyer.dial_net(self.seller)
        self.seller("start")
        self.buyer("start")
        self.seller("serve", services={"paid": {"price": PRICE}, "free": {}})

    def buy(self, kind, count, at_once):
        report = load(self.buyer, self.seller, kind, count, at_once)
        # The time ends at the last success, so a call that Net loses does not lower Net's rate.
        return report["done"], report["per_s"]

    def runs(self):
        return sum(self.seller("runs").values())


def load(net, seller, kind, count, at_once):
    """Have a Net node make `count` purchases or `status` calls, and return its report."""
    work = {"kind": kind, "service": "paid" if kind == "paid" else "free", "prompt": PROMPT}
    sizes = {"count": count, "concurrency": at_once, "seconds": 600, "timeout": 700}
    return net("load", node=seller.node_id, **work, **sizes)

"""A seller and a buyer of each kind, as separate processes, and one timed run of tasks."""

import tempfile
import time
from contextlib import contextmanager
from datetime import datetime

from attrs import frozen

from tallynode.client import Client
from tests.bench.cpu import cpu_seconds, process_tree, reaped_cpu_seconds, resident_mb
from tests.support.daemon import eventually, service
from tests.support.netnode import Rig

NET_RELEASE = "0.45.1"
PRICE, PROMPT = 2500, "ping"
PREPAID_TASKS = 10_000  # A full balance pays for this many tasks.
WARM_UP_BATCH = 128
# The command is an echo that also appends its input to this file, which thus counts the runs.
COMMAND_LOG = "marks/prompts"


@frozen
class Sample:
    """The figures of one run. CPU time is for one task, and memory is the resident size.

    The seller's children are its worker, its guardian and its commands. Net has no children, and
    its client is inside its buyer.
    """

    per_sec: float
    seller_cpu_ms: float
    children_cpu_ms: float
    buyer_cpu_ms: float
    client_cpu_ms: float
    seller_mb: float
    buyer_mb: float
    failed: int


@contextmanager
def scratch(options):
    with tempfile.TemporaryDirectory(dir=options.directory) as directory, Rig(directory) as rig:
        yield rig


@contextmanager
def fresh(kind, options, service="paid", **arguments):
    """Yield a running pair with new stores, which has made one sale."""
    with scratch(options) as rig:
        pair = kind(rig, **arguments)
        pair.start()
        pair.buy(service, 1, 1)  # The link, the subscriptions and the worker are then up.
        yield pair


def in_turn(subjects, repeat):
    """Reverse the order in every other repeat, so that no subject always goes first."""
    return reversed(subjects) if repeat % 2 else subjects


class Pair:
    """Subclasses set `seller` and `buyer`, and give `start`, `stop`, `buy` and `runs`."""

    def measure(self, kind, count, at_once):
        """`kind` names the service: `paid`, `free` or, for tallynode, `command`."""
        seller, buyer = self.seller.process.pid, self.buyer.process.pid
        _, *children = process_tree(seller)

        def clocks():
            of_children = cpu_seconds(children) + reaped_cpu_seconds([seller, *children])
            return cpu_seconds([seller]), of_children, cpu_seconds([buyer]), time.thread_time()

        runs, before = self.runs(), clocks()
        done, per_sec = self.buy(kind, count, at_once)
        spent = [end - start for start, end in zip(before, clocks(), strict=True)]
        if not 0 < done <= (ran := self.runs() - runs) <= count:
            raise RuntimeError(f"of {count} tasks, {done} completed and {ran} ran")
        cpu_ms = (1000 * seconds / done for seconds in spent)
        return Sample(per_sec, *cpu_ms, resident_mb(seller), resident_mb(buyer), count - done)


def _ready_secs(daemon):
    """Start a daemon, and read from its log how long that took. Polling would overshoot."""
    began = time.time()
    *_, line = (row for row in daemon.start().log().splitlines() if " is ready on " in row)
    return datetime.fromisoformat(line.split()[0].removeprefix("time=")).timestamp() - began


class Tallynode(Pair):
    """Two tallynode daemons. This process buys through the Python client.

    With `prepays`, the buyer keeps a balance at the seller. `limits` go to the service `paid`.
    """

    name = "tallynode"

    def __init__(self, rig, prepays=False, **limits):
        services = [
            service("paid", PRICE, **limits),
            service("free"),
            service("command", PRICE, command=["/usr/bin/tee", "-a", COMMAND_LOG]),
        ]
        self.seller, self.buyer = rig.daemon(services, "seller"), rig.daemon(name="buyer")
        (self.seller.directory / COMMAND_LOG).touch()
        self.buyer.peers = [self.seller.as_peer()]
        self._client = rig.enter_context(Client(self.buyer.directory))
        self._prepays = prepays
        self._last_orders = []

    def start(self):
        if self._prepays:
            self.buyer.spend[0]["prepay"] = str(PREPAID_TASKS * PRICE)
        self.ready_secs = max(map(_ready_secs, (self.seller, self.buyer)))

    def stop(self):
        for daemon in (self.buyer, self.seller):
            daemon.stop()

    def warm_up(self, most_tasks):
        """Buy untimed tasks until neither journal's write-ahead log grows any more.

        Syncing a file that grows takes about twice as long as syncing one that is overwritten, and
        a daemon's log grows only until its first checkpoint.
        """
        if self._prepays:
            eventually(lambda: any(int(r["balance"]) for r in self.buyer.json("prepaid", "list")))
        logs = [daemon.directory / "journal.db-wal" for daemon in (self.seller, self.buyer)]
        for _ in range(most_tasks // WARM_UP_BATCH):
            sizes = [log.stat().st_size for log in logs]
            self.buy("paid", WARM_UP_BATCH, 16)
            if sizes == [log.stat().st_size for log in logs]:
                return
        print(f"The write-ahead logs may still grow after the warm-up of {most_tasks} tasks.")

    def measure(self, kind, count, at_once):
        sample = super().measure(kind, count, at_once)
        views = [order.view for order in self._last_orders if order.view]
        prepaid = sum(view.prepaid for view in views)
        if prepaid != (count if self._prepays else 0):
            raise RuntimeError(f"{prepaid} of {count} tasks were paid from a balance")
        return sample

    def buy(self, kind, count, at_once):
        began = time.monotonic()
        if at_once == 1:
            orders = [self._client.buy("seller", kind, PROMPT) for _ in range(count)]
        else:
            orders = list(self._client.map("seller", kind, [PROMPT] * count, jobs=at_once))
        seconds, self._last_orders = time.monotonic() - began, orders
        done = sum(order.result == PROMPT for order in orders)
        return done, done / seconds

    def runs(self):
        commands = (self.seller.directory / COMMAND_LOG).read_text().count(PROMPT)
        return self.seller.runs().total() + commands


class Net(Pair):
    """Two Net nodes."""

    name = f"net-mesh {NET_RELEASE}"

    def __init__(self, rig, wrapper_for=lambda name: ()):
        self.seller, self.buyer = (
            rig.net(NET_RELEASE, name, wrapper=wrapper_for(name)) for name in ("seller", "buyer")
        )
        self._is_stopped = False

    def stop(self):
        self.seller.close()
        self.buyer.close()
        self._is_stopped = True

    def start(self):
        if self._is_stopped:
            self.seller.restart()
            self.buyer.restart()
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

"""Two real daemons trade while one or the other is killed, again and again."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from tallynode.client.failure import Failure
from tallynode.journal import admissions, earnings, orders
from tallynode.journal.values import NEVER
from tallynode.journal.writer import offline_snapshot
from tallynode.node.executors import reaper
from tests.crash import checks
from tests.crash.forked import ForkedDaemon
from tests.support.admin_client import UntypedClient
from tests.support.daemon import eventually, service

# If the daemon is killed at the right moment, `linger` leaves a child that the guardian must end.
_SCRIPT = """echo "\\"$TALLYNODE_TASK_ID\\"" >> runs.jsonl; read -r prompt
case $prompt in fail) exit 1;; linger) sleep 3600 & sleep 0.05; kill $!;; esac; echo "$prompt"
"""
_LIMITS = {"max_in_flight": 256, "max_reservations_per_peer": 256, "refund_on_failure": True}
_SERVICES = [
    service("worker", 7, **_LIMITS),
    service("command", 1009, command=["/bin/sh", "-c", _SCRIPT], **_LIMITS),
]
_WORK = [
    *[("worker", "echo")] * 5,
    ("worker", "sleep:0.02"),
    ("worker", "fail"),
    ("command", "echo"),
    ("command", "linger"),
    ("command", "fail"),
]
_ENDED = ("finished", "refunded", "interrupted")
BUYERS = 3
LONGEST_STALL_SECS = 120


class Load:
    """Buyers that each buy one task after another, and resume it whenever the daemon is back."""

    def __init__(self, buyer, seed):
        self.socket, self.seed = buyer.directory / "admin.sock", seed
        self.started = {}  # The prompt of each task, by its id.
        self.reported = {}  # The state with which `buy` answered, by task id.
        self.finished_one = threading.Event()
        self.stop = self.abandon = False

    def buy(self, number):
        rng = random.Random(f"{self.seed}/{number}")
        for n in count():
            if self.stop:
                return
            task_id, (name, prompt) = f"{number}-{n}", rng.choice(_WORK)
            self.started[task_id] = prompt
            while task_id not in self.reported and not self.abandon:
                self._attempt(peer="seller", service=name, prompt=prompt, task_id=task_id)

    def _attempt(self, **work):
        try:
            with closing(UntypedClient(self.socket)) as api:
                order = api.post("/v1/buy", **work)
        except Failure as failure:
            if failure.code not in ("no_daemon", "daemon_lost", "daemon_unreachable"):
                raise
            order = None
        if order and order["phase"] in _ENDED:
            self.reported[work["task_id"]] = order["state"]
            self.finished_one.set()
        else:
            time.sleep(0.02)


def task_processes(seller):
    """Return the processes whose working directory is the seller's, which are its tasks."""
    found = []
    for pid in reaper.process_ids():
        with suppress(OSError):
            if Path(f"/proc/{pid}/cwd").readlink() == seller.directory.resolve():
                found.append(pid)
    return set(found)


def _is_at_rest(seller, buyer):
    """Return whether every task has either ended or is waiting for an operator."""
    sold, bought = seller.json("task", "list"), buyer.json("order", "list")
    refunded = {sale["task_id"] for sale in sold if sale["payment"] == "refunded"}
    return (
        not any(
            sale["state"] == "running" or sale["payment"] in ("settling", "refund_owed")
            for sale in sold
        )
        and all(order["phase"] in _ENDED for order in bought)
        and refunded == {order["task_id"] for order in bought if order["phase"] == "refunded"}
    )


def _kill_under_load(seller, buyer, kills, seed, counts, progress):
    rng, load = random.Random(seed), Load(buyer, seed)
    with ThreadPoolExecutor(BUYERS) as pool:
        buyers = [pool.submit(load.buy, number) for number in range(BUYERS)]
        try:
            for done in range(kills):
                # Wait until trade has resumed, so that the kill finds purchases at every step.
                for _ in range(rng.randint(1, 4)):
                    load.finished_one.clear()
                    assert load.finished_one.wait(LONGEST_STALL_SECS), "trade has stopped"
                time.sleep(rng.uniform(0, 0.03))
                victim = rng.choice((seller, buyer))
                tasks = task_processes(seller) if victim is seller else set()
                counts["kills with a purchase under way"] += len(load.started) > len(load.reported)
                victim.kill()
                counts[f"kills of the {victim.name}"] += 1
                victim.start()
                counts["task processes alive at a kill"] += len(tasks)
                eventually(lambda tasks=tasks: not tasks & task_processes(seller))
                progress(done + 1, len(load.reported))
            load.stop = True
            for thread in buyers:
                thread.result(LONGEST_STALL_SECS)
        except BaseException:
            load.stop = load.abandon = True
            buyer.close()  # Ends the calls that are waiting.
            raise
    return load


def run(directory, kills, seed, progress=lambda kills, tasks: None):
    """Return the run's statistics, and a list of the problems found."""
    seller = ForkedDaemon(directory / "seller", _SERVICES)
    buyer = ForkedDaemon(directory / "buyer")
    seller.peers, buyer.peers = [buyer.as_peer()], [seller.as_peer()]
    counts = Counter()
    try:
        load = _kill_under_load(seller.start(), buyer.start(), kills, seed, counts, progress)
        eventually(lambda: _is_at_rest(seller, buyer), LONGEST_STALL_SECS)
        queues = seller.json("unresolved")["tasks"], buyer.json("unresolved")["orders"]
        problems = [
            problem
            for node in (seller, buyer)
            for problem in json.loads(node.cli("verify", "--json").stdout)["problems"]
        ]
        seller.kill()
        eventually(lambda: not task_processes(seller))
    finally:
        seller.close()
        buyer.close()
    problems += [
        f"the {node.name} logged a traceback"
        for node in (seller, buyer)
        if "Traceback" in node.log()
    ]
    with (
        offline_snapshot(seller.directory / "journal.db") as sales,
        offline_snapshot(buyer.directory / "journal.db") as purchases,
    ):
        record = checks.TradeRecords(
            sold={sale.task_id: sale for sale in admissions.everything(sales)},
            bought={order.brief.task_id: order for order in orders.everything(purchases)},
            earnings=earnings.between(sales, 0, NEVER),
            spent=sum(orders.totals(purchases).values()),
            runs=seller.runs(),
            prompts=load.started,
            reported=load.reported,
            queued=[{entry["task_id"] for entry in queue} for queue in queues],
        )
    return dict(sorted(counts.items())) | checks.statistics(record), [
        *problems,
        *checks.problems(record),
    ]

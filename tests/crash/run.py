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

from tallynode.client.connection import AdminClient
from tallynode.client.failure import Failure
from tallynode.journal import admissions, earnings, orders
from tallynode.journal.values import NEVER
from tallynode.journal.writer import offline_snapshot
from tallynode.node.executors import reaper
from tests.crash import books
from tests.crash.forked import ForkedDaemon
from tests.support.daemon import eventually, service

# Killed at the right moment, `linger` leaves a child that stays unless somebody ends it.
_SCRIPT = """echo "\\"$TALLYNODE_TASK_ID\\"" >> runs.jsonl; read -r prompt
case $prompt in fail) exit 1;; linger) sleep 3600 & sleep 0.05; kill $!;; esac; echo "$prompt"
"""
_ROOM = {"max_in_flight": 256, "max_reservations_per_peer": 256, "refund_on_failure": True}
_SERVICES = [
    service("worker", 7, **_ROOM),
    service("command", 1009, command=["/bin/sh", "-c", _SCRIPT], **_ROOM),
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
        self.begun = {}  # Task id: prompt.
        self.told = {}  # Task id: the state that `buy` answered with.
        self.finished_one = threading.Event()
        self.stop = self.abandon = False

    def buy(self, number):
        rng = random.Random(f"{self.seed}/{number}")
        for n in count():
            if self.stop:
                return
            task_id, (name, prompt) = f"{number}-{n}", rng.choice(_WORK)
            self.begun[task_id] = prompt
            while task_id not in self.told and not self.abandon:
                self._attempt(peer="seller", service=name, prompt=prompt, task_id=task_id)

    def _attempt(self, **work):
        try:
            with closing(AdminClient(self.socket)) as api:
                order = api.post("/v1/buy", **work)
        except Failure as failure:
            if failure.code not in ("no_daemon", "daemon_lost", "daemon_unreachable"):
                raise
            order = None
        if order and order["phase"] in _ENDED:
            self.told[work["task_id"]] = order["state"]
            self.finished_one.set()
        else:
            time.sleep(0.02)


def task_processes(seller):
    """Everything that lives in the seller's directory, as only its tasks and guardians do."""
    found = []
    for pid in reaper.process_ids():
        with suppress(OSError):
            if Path(f"/proc/{pid}/cwd").readlink() == seller.directory.resolve():
                found.append(pid)
    return set(found)


def _settled(seller, buyer):
    """Nothing moves any more: whatever is unfinished waits for an operator."""
    sold, bought = seller.json("task", "list"), buyer.json("order", "list")
    refunded = {it["task_id"] for it in sold if it["payment"] == "refunded"}
    return (
        not any(
            it["state"] == "running" or it["payment"] in ("settling", "refund_owed") for it in sold
        )
        and all(it["phase"] in _ENDED for it in bought)
        and refunded == {it["task_id"] for it in bought if it["phase"] == "refunded"}
    )


def _kill_under_load(seller, buyer, kills, seed, tally, progress):
    rng, load = random.Random(seed), Load(buyer, seed)
    with ThreadPoolExecutor(BUYERS) as pool:
        buyers = [pool.submit(load.buy, number) for number in range(BUYERS)]
        try:
            for done in range(kills):
                # Once trade flows again, so that the kill finds purchases at every step.
                for _ in range(rng.randint(1, 4)):
                    load.finished_one.clear()
                    assert load.finished_one.wait(LONGEST_STALL_SECS), "trade has stopped"
                time.sleep(rng.uniform(0, 0.03))
                victim = rng.choice((seller, buyer))
                tasks = task_processes(seller) if victim is seller else set()
                tally["kills with a purchase under way"] += len(load.begun) > len(load.told)
                victim.kill()
                tally[f"kills of the {victim.name}"] += 1
                victim.start()
                tally["task processes alive at a kill"] += len(tasks)
                eventually(lambda tasks=tasks: not tasks & task_processes(seller))
                progress(done + 1, len(load.told))
            load.stop = True
            for it in buyers:
                it.result(LONGEST_STALL_SECS)
        except BaseException:
            load.stop = load.abandon = True
            buyer.close()  # Ends the calls that are waiting.
            raise
    return load


def run(directory, kills, seed, progress=lambda kills, tasks: None):
    """Returns the tallies, and what is wrong."""
    seller = ForkedDaemon(directory / "seller", _SERVICES)
    buyer = ForkedDaemon(directory / "buyer")
    seller.peers, buyer.peers = [buyer.as_peer()], [seller.as_peer()]
    tally = Counter()
    try:
        load = _kill_under_load(seller.start(), buyer.start(), kills, seed, tally, progress)
        eventually(lambda: _settled(seller, buyer), LONGEST_STALL_SECS)
        queues = seller.json("unresolved")["tasks"], buyer.json("unresolved")["orders"]
        problems = [
            p
            for node in (seller, buyer)
            for p in json.loads(node.cli("verify", "--json").stdout)["problems"]
        ]
        seller.kill()
        eventually(lambda: not task_processes(seller))
    finally:
        seller.close()
        buyer.close()
    problems += [
        f"the {it.name} logged a traceback" for it in (seller, buyer) if "Traceback" in it.log()
    ]
    with (
        offline_snapshot(seller.directory / "journal.db") as sales,
        offline_snapshot(buyer.directory / "journal.db") as purchases,
    ):
        record = books.Record(
            sold={it.task_id: it for it in admissions.everything(sales)},
            bought={it.brief.task_id: it for it in orders.everything(purchases)},
            earnings=earnings.between(sales, 0, NEVER),
            spent=sum(orders.totals(purchases).values()),
            runs=seller.runs(),
            prompts=load.begun,
            told=load.told,
            queued=[{entry["task_id"] for entry in queue} for queue in queues],
        )
    return dict(sorted(tally.items())) | books.tallies(record), [*problems, *books.problems(record)]

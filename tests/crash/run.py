"""Two real daemons trade while they and the seller's workers are killed or restarted."""

import json
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count, cycle
from pathlib import Path

from tallynode.client.failure import Failure
from tallynode.config import layout
from tallynode.journal import admissions, artifacts, earnings, orders, prepaid
from tallynode.journal.values import LOCAL, NEVER
from tallynode.journal.writer import offline_snapshot
from tallynode.node.executors import reaper
from tallynode.wire.artifacts import digest_of
from tallynode.wire.payments.prepaid import BUILT_IN_SERVICES
from tests.crash import checks
from tests.support.admin_client import UntypedClient
from tests.support.daemon import WORKER, Daemon, eventually, service

# If the daemon is killed at the right moment, `linger` leaves a child that the guardian must end.
_SCRIPT = """echo "\\"$TALLYNODE_TASK_ID\\"" >> runs.jsonl; read -r prompt
case $prompt in fail) exit 1;; linger) sleep 3600 & sleep 0.05; kill $!;; esac; echo "$prompt"
"""
_LIMITS = {"max_in_flight": 256, "max_reservations_per_peer": 256}
_SERVICES = [
    service("worker", 7, **_LIMITS),
    service("command", 1009, command=["/bin/sh", "-c", _SCRIPT], **_LIMITS),
]
_WORK = [
    *[("worker", "echo")] * 5,
    ("worker", "sleep:0.02"),
    ("worker", "sleep:0.2"),
    ("worker", "big:100000"),
    ("worker", "fail"),
    ("command", "echo"),
    ("command", "linger"),
    ("command", "fail"),
]
_ENDED = ("finished", "refunded", "interrupted")
# Each round of five kills has these victims and two graceful restarts, in a random order.
_KILLS = ("the seller", "the seller", "the buyer", "the buyer", "a worker")
_RESTARTS = ("the seller", "the buyer")
BUYERS = 3
LONGEST_STALL_SECS = 120
PREPAY = "3000"  # This pays for two commands, so top-ups are frequent.
# With each start of the buyer, its config takes the next of these values of `prepay`.
_PREPAYS = (PREPAY, PREPAY, None)
_WITHDRAW_BEFORE_EVERY = 3  # A withdrawal begins just before every third kill or restart.
_DAEMON_IS_DOWN = ("no_daemon", "daemon_lost", "daemon_unreachable")
_BAD_LOG_LINES = ("Traceback", "disputes our prepaid balance", "disagrees about its prepaid")


class Load:
    """Buyers that each buy one task after another, and resume it whenever the daemon is back."""

    def __init__(self, buyer, seed):
        self.socket, self.seed = buyer.directory / "admin.sock", seed
        self.started = {}  # The prompt of each task, by its id.
        self.reported = {}  # The state with which `buy` answered, by task id.
        self.finished_one = threading.Event()
        self.wants_withdrawal = threading.Event()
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

    def withdraw(self):
        while not self.stop:
            if self.wants_withdrawal.wait(0.2):
                self.wants_withdrawal.clear()
                self.withdraw_once()

    def withdraw_once(self):
        """A withdrawal is refused while the seller is down, or while a payment is undecided."""
        refusals = *_DAEMON_IS_DOWN, "unreachable", "wrong_state"
        self._post("/v1/prepaid/withdraw", refusals, peer="seller")

    def _post(self, route, expected_failures, **fields):
        try:
            with closing(UntypedClient(self.socket)) as api:
                return api.post(route, **fields)
        except Failure as failure:
            if failure.code not in expected_failures:
                raise
            return None

    def _attempt(self, **work):
        order = self._post("/v1/buy", _DAEMON_IS_DOWN, **work)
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


def _workers(seller):
    found = []
    for pid in task_processes(seller):
        with suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1] == WORKER:
                found.append(pid)
    return found


def _unsettled(seller, buyer):
    """Return what is still under way or in an unresolved queue."""
    sold, bought = seller.json("task", "list"), buyer.json("order", "list")
    refunded = {sale["task_id"] for sale in sold if sale["payment"] == "refunded"}
    return [
        *seller.json("unresolved")["tasks"],
        *buyer.json("unresolved")["orders"],
        *(
            sale
            for sale in sold
            if sale["state"] == "running" or sale["payment"] in ("settling", "refund_owed")
        ),
        *(order for order in bought if not _has_ended(order, order["task_id"] in refunded)),
    ]


def _has_ended(order, is_refunded):
    if order["service"] in BUILT_IN_SERVICES and order["phase"] == "refused":
        return True  # The final checks show whether this top-up or withdrawal has moved money.
    is_final = order["phase"] == ("refunded" if is_refunded else "finished")
    return is_final and order.get("download") != "due"


def _balances(seller, buyer):
    return [*seller.json("prepaid", "list"), *buyer.json("prepaid", "list")]


def _settle_without_operator(seller, buyer, load):
    """Shorten the deadline for interrupted work, withdraw, and return the problems that remain."""
    seller.services = [{**entry, "refund_unresolved_after_secs": 1} for entry in seller.services]
    seller.reload()
    deadline = time.monotonic() + LONGEST_STALL_SECS
    while time.monotonic() < deadline:
        if unsettled := _unsettled(seller, buyer):
            time.sleep(0.5)
        elif unsettled := _balances(seller, buyer):
            load.withdraw_once()
        else:
            break
    return [f"this is not settled: {entry}" for entry in unsettled]


def _held_results(buyer, db):
    """Return the result of each order, read from the buyer's disk while no daemon runs."""
    held = {}
    for order in orders.everything(db):
        if not order.is_completed or order.brief.service in BUILT_IN_SERVICES:
            continue
        if (digest := digest_of(order.state.result_ref)) is None:
            held[order.brief.task_id] = order.state.result_ref.encode()
        elif file := artifacts.find(db, LOCAL, digest):
            path = buyer.directory / layout.ARTIFACTS / layout.STORE / file.file
            held[order.brief.task_id] = path.read_bytes()
    return held


def _disturbances(rng, kills):
    """Yield pairs of an action and its victim, up to and including the last kill."""
    while True:
        round_ = [("kills", name) for name in _KILLS] + [("restarts", name) for name in _RESTARTS]
        for action, victim in rng.sample(round_, len(round_)):
            yield action, victim
            kills -= action == "kills"
            if not kills:
                return


def _start_again(daemon):
    """Set the log aside first, because a start reads the whole log, which grows with every task."""
    with (daemon.directory / "earlier.log").open("a") as earlier:
        earlier.write(daemon.log())
    (daemon.directory / "daemon.log").unlink()
    daemon.start()


def _whole_log(daemon):
    earlier = daemon.directory / "earlier.log"
    return (earlier.read_text() if earlier.exists() else "") + daemon.log()


def _set_prepay(buyer, prepay):
    limit = {key: value for key, value in buyer.spend[0].items() if key != "prepay"}
    buyer.spend = [limit | ({"prepay": prepay} if prepay else {})]


def _kill(daemon, counts):
    assert daemon.process.poll() is None, daemon.log()
    tasks = task_processes(daemon)
    daemon.kill()
    _start_again(daemon)
    counts["task processes alive at a kill"] += len(tasks)
    eventually(lambda: not tasks & task_processes(daemon))


def _restart(daemon):
    """Stop the daemon gracefully, which must let every running task end, and start it again."""
    assert daemon.stop() == 0, daemon.log()
    with offline_snapshot(daemon.directory / "journal.db") as db:
        running = [sale.task_id for sale in admissions.in_progress(db) if sale.phase == "running"]
    assert not running, f"a graceful stop left {running} running"
    assert not re.search(r"\bending \d+ running task", daemon.log()), "a graceful stop ended a task"
    _start_again(daemon)


def _kill_under_load(seller, buyer, kills, seed, counts, progress):
    rng, load = random.Random(seed), Load(buyer, seed)
    prepays = cycle(_PREPAYS)
    with ThreadPoolExecutor(BUYERS + 1) as pool:
        buyers = [pool.submit(load.buy, number) for number in range(BUYERS)]
        buyers.append(pool.submit(load.withdraw))
        try:
            done = 0
            for number, (action, victim) in enumerate(_disturbances(rng, kills)):
                # Wait until trade has resumed, so that the kill finds purchases at every step.
                for _ in range(rng.randint(1, 4)):
                    load.finished_one.clear()
                    assert load.finished_one.wait(LONGEST_STALL_SECS), "trade has stopped"
                if number % _WITHDRAW_BEFORE_EVERY == 0:
                    load.wants_withdrawal.set()
                time.sleep(rng.uniform(0, 0.03))
                counts[f"{action} of {victim}"] += 1
                daemon = buyer if victim == "the buyer" else seller
                if daemon is buyer:
                    _set_prepay(buyer, next(prepays))
                if action == "restarts":
                    _restart(daemon)
                    continue
                counts["kills with a purchase under way"] += len(load.started) > len(load.reported)
                if victim == "a worker":
                    os.kill(eventually(lambda: _workers(seller))[0], signal.SIGKILL)
                else:
                    _kill(daemon, counts)
                progress(done := done + 1, len(load.reported))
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
    seller = Daemon(directory / "seller", _SERVICES)
    buyer = Daemon(directory / "buyer")
    seller.peers, buyer.peers = [buyer.as_peer()], [seller.as_peer()]
    _set_prepay(buyer, PREPAY)
    counts = Counter()
    try:
        load = _kill_under_load(seller.start(), buyer.start(), kills, seed, counts, progress)
        problems = _settle_without_operator(seller, buyer, load)
        problems += [
            problem
            for node in (seller, buyer)
            for problem in json.loads(node.cli("verify", "--json").stdout)["problems"]
        ]
        assert seller.process.poll() is None, seller.log()
        seller.kill()
        eventually(lambda: not task_processes(seller))
    finally:
        seller.close()
        buyer.close()
    problems += [
        f"the {node.name} logged {text!r}"
        for node in (seller, buyer)
        for text in _BAD_LOG_LINES
        if text in _whole_log(node)
    ]
    with (
        offline_snapshot(seller.directory / "journal.db") as sales,
        offline_snapshot(buyer.directory / "journal.db") as purchases,
    ):
        sold, sold_transfers, bought, bought_transfers = {}, {}, {}, {}
        for sale in admissions.everything(sales):
            (sold_transfers if sale.service in BUILT_IN_SERVICES else sold)[sale.task_id] = sale
        for order in orders.everything(purchases):
            is_transfer = order.brief.service in BUILT_IN_SERVICES
            (bought_transfers if is_transfer else bought)[order.brief.task_id] = order
        record = checks.TradeRecords(
            sold=sold,
            bought=bought,
            sold_transfers=sold_transfers,
            bought_transfers=bought_transfers,
            accounts=[*prepaid.everything(sales), *prepaid.everything(purchases)],
            earnings=earnings.between(sales, 0, NEVER),
            spent=sum(orders.totals(purchases).values()),
            runs=seller.runs(),
            prompts=load.started,
            reported=load.reported,
            held=_held_results(buyer, purchases),
        )
    return dict(sorted(counts.items())) | checks.statistics(record), [
        *problems,
        *checks.problems(record),
    ]

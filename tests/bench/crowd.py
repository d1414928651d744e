"""One seller under many buyers and many running tasks, and what that does to a status call.

The buyers are whole nodes, each with its own keys, socket and journal, in one other process.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import trio

from tallynode.config.load import load as load_config
from tallynode.node.daemon import World, open_node, own_journal
from tallynode.node.mesh.udp import open_udp
from tallynode.node.settlement.mock import MockSettler
from tallynode.wire.a2a.documents import Brief
from tests.bench.cpu import resident_mb
from tests.bench.pairs import NET_RELEASE, Tallynode, load, scratch
from tests.bench.report import figure, print_table
from tests.support.daemon import eventually
from tests.support.memory import MemoryLauncher
from tests.support.netnode import link

BUYERS, TASKS_EACH, TASK_SECS, CALLS = 200, 5, 45, 3000
TASKS = BUYERS * TASKS_EACH


def _p99_ms(client, seller, options):
    reports = [load(client, seller, "status", CALLS, 1) for _ in range(options.repeats)]
    return median(report["p99_ms"] for report in reports), sum(
        CALLS - report["done"] for report in reports
    )


def crowd(options):
    """A seller with 200 buyers and 1,000 running tasks. This needs Net."""
    with scratch(options) as rig:
        seller, client = Tallynode(rig, max_in_flight=TASKS).seller, rig.net(NET_RELEASE)
        link(seller, client)
        idle_ms, idle_failed = _p99_ms(client, seller, options)
        idle_mb, earlier = resident_mb(seller.process.pid), seller.runs()
        buyers = [rig.daemon(name=f"buyer-{number}") for number in range(BUYERS)]
        for buyer in buyers:
            buyer.peers = [seller.as_peer()]
            buyer.write_config()
        command = [sys.executable, "-m", "tests.bench.crowd", *(buyer.config for buyer in buyers)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                eventually(lambda: seller.runs() - earlier, 120)
                began = time.monotonic()
                eventually(lambda: len(seller.runs() - earlier) == TASKS, TASK_SECS)
                busy_ms, busy_failed = _p99_ms(client, seller, options)
                busy_mb = resident_mb(seller.process.pid)
                if time.monotonic() > began + TASK_SECS:
                    raise RuntimeError("the first task ended before the measurement did")
                states = json.loads(process.communicate(timeout=5 * TASK_SECS)[0])
            finally:
                process.kill()
        if (ran := (seller.runs() - earlier)).total() - len(ran):
            raise RuntimeError("a task ran twice")
    failed = idle_failed + busy_failed + TASKS - states.get("completed", 0)
    busy = f"{BUYERS} buyers, {TASKS:,} tasks running"
    rows = [("Idle", figure(idle_ms), figure(idle_mb)), (busy, figure(busy_ms), figure(busy_mb))]
    print_table("A Net client's status calls to our seller", ("", "p99 ms", "Seller MB"), rows)
    return [
        (f"{busy}: failed calls and purchases", failed),
        (f"{busy}: status p99", f"{figure(busy_ms / idle_ms)} times that of an idle seller"),
    ]


async def _open_buyer(stack, path):
    config, counters = load_config(Path(path)), Counter()
    journal = stack.enter_context(own_journal(config, trio.to_thread.run_sync))
    world = World(
        transport=await stack.enter_async_context(open_udp(config.listen, counters)),
        now_ns=time.time_ns,
        random=os.urandom,
        launcher=MemoryLauncher(),
        settler=MockSettler(),
        counters=counters,
    )
    return await stack.enter_async_context(open_node(config, journal, world))


async def _buy_all(paths):
    states = Counter()

    async def buy(node):
        wanted = Brief(os.urandom(16).hex(), f"sleep:{TASK_SECS}", service="paid")
        order = await node.requester.buy(node.config.peers[0].node_id, wanted, wait=True)
        states[order.state.state if order.state else order.phase] += 1

    async with AsyncExitStack() as stack:
        nodes = [await _open_buyer(stack, path) for path in paths]
        async with trio.open_nursery() as nursery:
            for node in nodes * TASKS_EACH:
                nursery.start_soon(buy, node)
        print(json.dumps(states), flush=True)


if __name__ == "__main__":
    sys.setrecursionlimit(20 * BUYERS)  # Each node's nursery stands inside the one before.
    trio.run(_buy_all, sys.argv[1:])

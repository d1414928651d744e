"""What it costs to be in a mesh, and to come back to one: python -m tests.bench.mesh [NODES...]

Traffic is counted on the network in memory, with real meshes on the mock clock. Restarts are timed
between real daemons.
"""

import logging
import random
import statistics
import sys
import tempfile
import time
from collections import Counter

import trio

from tallynode.config.model import HostPort
from tests.node.mesh.conftest import World
from tests.support.daemon import eventually, service
from tests.support.memory import run_seeded
from tests.support.netnode import Rig, get, post

IP_AND_UDP_BYTES = 28
SETTLE_SECS = 20
MEASURED_SECS = 48  # The mean gap between announcements. Each node makes exactly one in it.
RESTARTS = 10
SERVICES = (
    *(f"net.a2a.{name}" for name in ("task", "status", "cancel", "describe", "prepare")),
    *("net.payments.quote.v1", "net.payments.pay.v1", "tally.refund.note"),
)
CATALOG = {"tally.offer.summarize": "x" * 120, "tally.catalog": "1"}


async def traffic(size):
    """Each node dials two earlier ones, so it has four neighbours on average."""
    sent, rng = Counter(), random.Random(0)

    def count(data, source, _):
        sent[source] += len(data) + IP_AND_UDP_BYTES

    async with trio.open_nursery() as nursery:
        world, names, nodes = World(0, nursery), [], []
        world.network.delay = (0.005, 0.04)
        for number in range(size):
            name = f"10.0.{number // 250}.{number % 250 + 1}"
            dials = rng.sample(names, min(2, len(names)))
            node = await world.node(name, *dials, **dict.fromkeys(SERVICES))
            node.mesh.set_address(HostPort(*node.address))
            node.mesh.set_metadata(CATALOG)
            names.append(name)
            nodes.append(node)
        await trio.sleep(SETTLE_SECS)
        world.network.tap, began = count, time.process_time()
        await trio.sleep(MEASURED_SECS)
        cpu = (time.process_time() - began) / size / MEASURED_SECS
        assert all(len(node.finds()) == size - 1 for node in nodes)
        body = len(nodes[0].mesh._context.announcer.body(trio.current_time()))
        degree = max(len(node.mesh.peers()) for node in nodes)
        nursery.cancel_scope.cancel()
    mean, most = (
        summary(sent.values()) / MEASURED_SECS / 1000 for summary in (statistics.mean, max)
    )
    print(
        f"{size} nodes: {mean:.1f} kB/s sent by each, {most:.1f} by the busiest ({degree} links); "
        f"{cpu:.2%} of a core each; an announcement has {body} bytes",
        flush=True,
    )


def restarts():
    with tempfile.TemporaryDirectory() as directory, Rig(directory) as rig:
        seller = rig.daemon([service("free")], "seller").start()
        buyer = rig.daemon(name="buyer")
        buyer.peers = [seller.as_peer()]
        buyer.start()
        for victim in (seller, buyer):
            starts, waits = [], []
            for _ in range(RESTARTS):
                eventually(lambda: get(buyer, "/v1/peers")["announced"])
                time.sleep(1)
                victim.kill()
                killed = time.monotonic()
                victim.start()
                ready = time.monotonic()
                assert post(buyer, "/v1/ping", peer="seller", count=1)["ok"]
                assert get(buyer, "/v1/describe", peer="seller")
                starts.append(ready - killed)
                waits.append(time.monotonic() - ready)
            print(
                f"the {victim.name} restarts: ready after {statistics.median(starts):.2f} s, "
                f"answered {statistics.median(waits):.3f} s later (at most {max(waits):.3f} s)",
                flush=True,
            )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for nodes in map(int, sys.argv[1:] or (10, 50, 200)):
        run_seeded(lambda size=nodes: traffic(size), 0)
    if not sys.argv[1:]:
        restarts()

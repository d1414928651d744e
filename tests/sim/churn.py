"""Many whole nodes that come and go while they find and pay each other.

    python -m tests.sim.churn --nodes 50 --seconds 120 --seeds 3

Each node is configured with two earlier ones that are not behind NAT. Nobody can reach a node
behind NAT from an address to which it has not sent.
"""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

import trio

from tallynode.config.model import HostPort
from tallynode.journal.orders import OrderPhase
from tallynode.node.recovery.audit import audit
from tallynode.wire.a2a import documents
from tests.support.memory import open_cluster, run_seeded, service
from tests.support.trading import TradingHost

PRICE = 25
QUIET_SECS = 90
DOWN_SECS = (0.5, 3, 20, 60)


class Churn:
    def __init__(self, cluster, size):
        self.cluster, self.rng = cluster, cluster.rng
        self.seen = Counter()
        self.bought = []
        self._behind_nat, self._holes, self._busy = set(), set(), set()
        self._public = []
        for number in range(size):
            dials = self.rng.sample(self._public, min(2, len(self._public)))
            host = cluster.host(f"n{number}", [service("paid", PRICE)], dials, kind=TradingHost)
            if number % 3 == 2:
                self._behind_nat.add(host.address)
            else:
                self._public.append(host)
        network = cluster.network
        network.tap, network.delay, network.mtu = self._nat, (0.005, 0.04), 1280

    def _nat(self, _, source, destination):
        """A hole is only for a public node: as with symmetric NATs, two cannot punch through."""
        if source in self._behind_nat and destination not in self._behind_nat:
            self._holes.add((destination, source))
        return destination not in self._behind_nat or (source, destination) in self._holes

    async def _outage(self, host):
        self._busy.add(host)
        await host.crash()
        await trio.sleep(self.rng.choice(DOWN_SECS))
        is_named = any(host.as_peer() in other.config.peers for other in self.cluster.hosts)
        if host.address not in self._behind_nat and not is_named:
            self.seen["moves"] += 1
            host.address = (host.address[0], host.address[1] + 1)
            host.configure(listen=HostPort(*host.address))
        await host.start()
        self._busy.remove(host)

    def _buy(self, buyer):
        found = [
            announced
            for announced in buyer.node.mesh.providers(documents.DESCRIBE)
            if announced.reachable
        ]
        if not found:
            return
        node_id, task_id = self.rng.choice(found).node_id, f"t{len(self.bought)}"
        seller = next(host for host in self.cluster.hosts if host.node_id == node_id)
        self.bought.append((buyer, seller, task_id))
        buyer.node.nursery.start_soon(self._attempt, buyer, seller, task_id)

    async def _attempt(self, buyer, seller, task_id):
        await buyer.buy(seller, "paid", "hi", task_id, wait=False)
        relayed = [
            view.relayed for view in buyer.node.mesh.peers() if view.node_id == seller.node_id
        ]
        self.seen["relayed purchases"] += any(relayed)

    async def run(self, seconds):
        hosts = self.cluster.hosts
        for host in hosts:
            await host.start()
        self.cluster.network.loss = 0.03
        async with trio.open_nursery() as outages:
            for _ in range(seconds):
                await trio.sleep(1)
                if up := [candidate for candidate in hosts if candidate not in self._busy]:
                    self._buy(self.rng.choice(up))
                    if self.rng.random() < len(hosts) / 100:
                        self.seen["restarts"] += 1
                        outages.start_soon(self._outage, self.rng.choice(up))
        self.cluster.network.loss = 0
        await trio.sleep(QUIET_SECS)
        await self._check()

    async def _check(self):
        hosts = self.cluster.hosts
        for host in hosts:
            listed = {
                announced.node_id for announced in host.node.mesh.providers(documents.DESCRIBE)
            }
            assert len(listed) == len(hosts) - 1, f"{host.name} lists {len(listed)} nodes"
            other = self.rng.choice([candidate for candidate in hosts if candidate is not host])
            pinged = await host.node.mesh.ping(other.node_id, 1, 5)
            assert pinged.failed_at is None, f"{host.name} to {other.name}: {pinged.cause}"
        charges = Counter()
        for buyer, seller, task_id in self.bought:
            await buyer.buy(seller, "paid", "hi", task_id)
            order = buyer.order(seller, task_id)
            assert order.phase in (OrderPhase.FINISHED, OrderPhase.INTERRUPTED), order
            assert (order.phase is OrderPhase.FINISHED) <= seller.runs()[task_id] <= 1, task_id
            charges[seller] += 1
            self.seen[order.phase.name.lower()] += 1
        for host in hosts:
            assert len(set(host.settler.charges)) == charges[host], host.name
            assert host.node.journal.read(audit).problems == []


def simulate(size, seconds, seed):
    """Raises AssertionError if the mesh does not heal, or a task is lost, run or paid twice."""

    async def main():
        with tempfile.TemporaryDirectory() as directory:
            async with open_cluster(Path(directory), seed) as cluster:
                churn = Churn(cluster, size)
                await churn.run(seconds)
        return churn.seen

    return run_seeded(main, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("nodes", 50), ("seconds", 120), ("seeds", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for seed in range(options.seeds):
        print(f"seed {seed}: {dict(simulate(options.nodes, options.seconds, seed))}", flush=True)

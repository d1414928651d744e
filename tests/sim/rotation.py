"""An owner removes members and rotates the key, while the network splits and nodes restart.

    python -m tests.sim.rotation --nodes 10 --seconds 120 --seeds 5

Each node is configured with one earlier node, which may be removed later. A removed node keeps
running, and so does a spare identity that holds the removed node's key and dials every member.
"""

import argparse
import logging
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import trio

from tallynode.config.keys import read_mesh_key
from tallynode.journal.orders import OrderPhase
from tallynode.node.recovery.audit import audit
from tallynode.node.support.errors import Refused
from tests.support.members import new_host, start_member, start_owner
from tests.support.memory import open_cluster, run_seeded

QUIET_SECS = 90
DOWN_SECS = (0.5, 5, 40)
MIN_MEMBERS = 4


class Rotations:
    def __init__(self, cluster):
        self.cluster, self.rng = cluster, cluster.rng
        self.seen = Counter()
        self.members = []
        self.bought = []
        self._keys = []  # Every key that the mesh has had, the oldest first.
        self._outsiders = {}  # How many of those keys each removed or spare node may know.
        self._newest_key = {}  # The index of the newest key that each node has used.
        self._busy = set()

    async def run(self, size, seconds):
        self.owner = await start_owner(self.cluster)
        self.members.append(self.owner)
        self._keys.append(self.owner.key)
        for number in range(1, size):
            dials = [self.rng.choice(self.members)]
            self.members.append(await start_member(self.owner, f"n{number}", dials))
        await trio.sleep(5)
        network = self.cluster.network
        network.loss, network.duplication, network.delay = 0.03, 0.02, (0.005, 0.04)
        async with trio.open_nursery() as outages:
            for second in range(seconds):
                await trio.sleep(1)
                self._check_safety()
                if second % 15 == 0:
                    self._split()
                if second % 15 == 5 and self.owner not in self._busy:
                    await self._rotate()
                up = [host for host in self.members if host not in self._busy]
                if len(up) >= 2:
                    self._buy(*self.rng.sample(up, 2))
                if up and self.rng.random() < 0.1:
                    host = self.rng.choice(up)
                    # The owner stays up until its first rotation, so that every run has one.
                    if host is not self.owner or self.seen["rotations"]:
                        self._busy.add(host)
                        outages.start_soon(self._outage, host)
        network.loss = 0
        network.heal()
        await trio.sleep(QUIET_SECS)
        self._check_safety()
        await self._check_recovery()

    def _split(self):
        """Put each host on one of two sides. The next split replaces this one."""
        network, hosts = self.cluster.network, self.cluster.hosts
        network.heal()
        side = self.rng.sample(hosts, self.rng.randrange(len(hosts) // 2 + 1))
        for one in side:
            for other in hosts:
                if other not in side:
                    network.partition(one.address, other.address)

    async def _rotate(self):
        removing = []
        others = [host for host in self.members[1:] if host not in self._busy]
        if others and len(self.members) > MIN_MEMBERS and self.rng.random() < 0.6:
            removing.append(removed := self.rng.choice(others))
            self.members.remove(removed)
            spare = new_host(self.cluster, f"spare-{removed.name}", self.members, removed.key)
            self._outsiders[removed] = self._outsiders[await spare.start()] = len(self._keys)
            self.seen["removals"] += 1
        rotation = await self.owner.node.membership.rotate([host.node_id for host in removing])
        self._keys.append(self.owner.key)
        self.seen["rotations"] += 1
        self.seen["members that missed a rotation"] += len(rotation.pending)

    async def _outage(self, host):
        self.seen["restarts"] += 1
        await host.crash()
        await trio.sleep(self.rng.choice(DOWN_SECS))
        await host.start()
        self._busy.remove(host)

    def _buy(self, buyer, seller):
        task_id = f"t{len(self.bought)}"
        self.bought.append((buyer, seller, task_id))
        buyer.node.nursery.start_soon(self._attempt, buyer, seller, task_id)

    async def _attempt(self, buyer, seller, task_id):
        with suppress(Refused):  # A buyer that restarted in a partition does not know the seller.
            await buyer.buy(seller, "paid", "hi", task_id, wait=False)

    def _check_safety(self):
        running = [host for host in self.cluster.hosts if host.node and host not in self._busy]
        for host in running:
            index = self._keys.index(host.key)
            assert index >= self._newest_key.get(host, 0), f"{host.name} went back to an old key"
            self._newest_key[host] = index
            assert index < self._outsiders.get(host, len(self._keys)), f"{host.name} got a new key"
            linked = {view.node_id for view in host.node.mesh.peers() if view.trust is not None}
            for outsider, known in self._outsiders.items():
                is_let_in = index >= known and outsider.node_id in linked
                assert not is_let_in, f"{host.name} has a session with {outsider.name}"

    async def _check_recovery(self):
        for host in self.members:
            assert host.key == read_mesh_key(host.directory) == self._keys[-1], host.name
            assert host is self.owner or await host.reaches(self.owner), host.name
            assert host.node.journal.read(audit).problems == []
        for outsider in self._outsiders:
            assert not await outsider.reaches(self.rng.choice(self.members), 2), outsider.name
        for buyer, seller, task_id in self.bought:
            assert seller.runs()[task_id] <= 1, task_id
            if buyer in self.members and seller in self.members:
                await buyer.buy(seller, "paid", "hi", task_id)
                phase = buyer.order(seller, task_id).phase
                ended = (OrderPhase.FINISHED, OrderPhase.INTERRUPTED, OrderPhase.REFUNDED)
                assert phase in ended, (task_id, phase)
                self.seen[phase.name.lower()] += 1


def simulate(size, seconds, seed):
    """Raises AssertionError if an outsider gets a key or a session, or a member is left behind."""

    async def main():
        with tempfile.TemporaryDirectory() as directory:
            async with open_cluster(Path(directory), seed) as cluster:
                rotations = Rotations(cluster)
                await rotations.run(size, seconds)
        return rotations.seen

    return run_seeded(main, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("nodes", 10), ("seconds", 120), ("seeds", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for seed in range(options.seeds):
        print(f"seed {seed}: {dict(simulate(options.nodes, options.seconds, seed))}", flush=True)

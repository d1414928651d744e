"""What a whole node remembers of its links, on the mock clock."""

import random
from collections import Counter

import pytest
import trio
from attrs import evolve

from tallynode.config.model import HostPort
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.identity import Identity
from tallynode.wire.transport import packet
from tallynode.wire.trust import Trust
from tests.support.memory import PSK, open_cluster, run_seeded, service
from tests.support.netlike import NetLikeMesh

HOUR_NS = 3600 * 10**9
NET = Identity.from_seed(b"n" * 32)


@pytest.fixture
def run(tmp_path):
    def running(scenario):
        async def main():
            async with open_cluster(tmp_path) as cluster:
                await scenario(cluster)

        run_seeded(main, 0)

    return running


async def ask(mesh, host, timeout):
    return await mesh.call(host.node_id, documents.STATUS, wrap("t"), timeout=timeout)


async def like_net(cluster, host, identity=NET, address=("10.9.9.9", 1)):
    """It links once, and never dials again."""
    mesh = NetLikeMesh(
        identity=identity,
        psk=PSK,
        peers=[host.as_peer()],
        transport=cluster.network.endpoint(address),
        now_ns=host.now_ns,
        random=random.Random(1).randbytes,
        counters=Counter(),
    )
    await cluster.nursery.start(mesh.run)
    await trio.sleep(1)
    mesh.set_peers([])
    return mesh


@pytest.mark.parametrize("down_secs", [0, 3, 20, 100])
@pytest.mark.parametrize("victim", ["dialer", "dialed", "relay", "relayed"])
def test_a_restart_between_tallynodes_costs_under_two_seconds(run, victim, down_secs):
    async def scenario(cluster):
        cluster.network.delay = (0.02, 0.025)
        hub = await cluster.host("hub").start()
        alice = await cluster.host("alice", dials=[hub]).start()
        bob = await cluster.host("bob", dials=[hub]).start()
        cluster.network.partition(alice.address, bob.address)
        other = bob if victim.startswith("relay") else hub
        await trio.sleep(3)
        await ask(alice.node.mesh, other, 2)
        host = {"dialer": alice, "relayed": bob}.get(victim, hub)
        await trio.sleep(1.1)
        await host.crash()
        await trio.sleep(down_secs)
        await host.start()
        async with trio.open_nursery() as both_ways:
            both_ways.start_soon(ask, alice.node.mesh, other, 2)
            both_ways.start_soon(ask, other.node.mesh, alice, 2)

    run(scenario)


def test_a_node_that_comes_back_elsewhere_with_its_clock_set_back_is_found(run):
    async def scenario(cluster):
        hub = await cluster.host("hub").start()
        buyer = await cluster.host("buyer", dials=[hub]).start()
        seller = await cluster.host("seller", [service("free")], dials=[hub]).start()
        await trio.sleep(3)
        await seller.crash()
        seller.clock_offset_ns, seller.address = -HOUR_NS, ("10.0.7.7", 7450)
        seller.configure(listen=HostPort(*seller.address))
        await seller.start()
        await trio.sleep(2)
        found = {node.node_id: node.address for node in buyer.node.mesh.providers(None)}
        assert found[seller.node_id] == "10.0.7.7:7450"
        assert (await ask(seller.node.mesh, buyer, 1)).status == 0

    run(scenario)


def test_a_pin_outlives_restarts_until_it_is_forgotten(run):
    async def scenario(cluster):
        seller = await cluster.host("seller").start()
        buyer = await cluster.host("buyer", dials=[seller]).start()
        await trio.sleep(1)
        await buyer.crash()
        await seller.restart()
        await trio.sleep(400)
        await seller.restart()
        assert seller.node.mesh.proven(buyer.node_id) is Trust.SEALED
        impostor = await like_net(cluster, seller, evolve(NET, node_id=buyer.node_id))
        impostor.set_peers([seller.as_peer()])
        with pytest.raises(CallFailed, match="no link"):
            await ask(impostor, seller, 3)
        assert seller.node.mesh.forget(buyer.node_id) is Trust.SEALED
        await seller.node.mesh.peer_store.save(seller.node.journal)
        await seller.restart()
        await ask(impostor, seller, 3)

    run(scenario)


def test_a_resumed_session_repeats_no_nonce_and_takes_no_replay(run):
    async def scenario(cluster):
        seller = await cluster.host("seller").start()
        theirs, nonces = [], []

        def tap(data, source, _):
            if data.startswith(packet.MAGIC):
                header = packet.decode(data)[1]
                if source == seller.address:
                    nonces.append((header.session_id, header.counter))
                elif header.flags & packet.RELIABLE:
                    theirs.append((data, source))

        cluster.network.tap = tap
        net = await like_net(cluster, seller)
        for _ in range(3):
            await ask(net, seller, 1)
            await trio.sleep(0.1)
            recorded, served = theirs[-1], []
            seller.clock_offset_ns -= HOUR_NS
            await seller.restart()
            handlers = seller.node.mesh._dispatcher.handlers
            handlers[documents.STATUS], status = served.append, handlers[documents.STATUS]
            for _ in range(2):  # Before the session is confirmed, and after.
                cluster.network.send(*recorded, seller.address)
                await trio.sleep(0.1)
            counters = seller.node.world.counters
            assert (counters["ignored_early_packet"], counters["dropped_replay"]) == (1, 1)
            cluster.network.send(*theirs[0], seller.address)
            await trio.sleep(0.1)
            assert served == []
            handlers[documents.STATUS] = status
        assert len({session for session, _ in nonces}) == 1
        assert len(set(nonces)) == len(nonces)
        secret = seller.node.mesh._links.by_node[NET.node_id].current.keys.digest
        stored = seller.node.journal.read(lambda db: list(db.execute("SELECT * FROM peer_contact")))
        assert secret not in stored[0][1]

    run(scenario)

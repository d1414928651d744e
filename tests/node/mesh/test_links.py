"""Dialling, restarts and bad networks, on the mock clock."""

import itertools

import pytest
import trio

from tallynode.config.model import Peer
from tallynode.node.mesh.mesh import PeerView
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire.rpc.frames import OK, Response
from tallynode.wire.transport import packet

LARGE = bytes(range(256)) * 400


async def large(request):
    return Response(OK, LARGE)


def spoil(network, loss=0.2):
    network.loss, network.duplication, network.delay = loss, 0.1, (0.01, 0.1)


async def test_a_newcomer_needs_no_entry_and_both_learn_what_the_other_serves(
    autojump_clock, world
):
    alice, bob = await world.pair(extra=large)
    assert alice.mesh.announces(bob.id, "extra")
    assert bob.mesh.announces(alice.id, "echo")
    assert not bob.mesh.announces(alice.id, "extra")
    recently = pytest.approx(0.1, abs=0.05)
    assert alice.mesh.peers() == [PeerView(bob.id, "bob", "bob:1", True, recently)]
    assert bob.mesh.peers() == [PeerView(alice.id, None, "alice:1", True, recently)]


async def test_lost_announcements_are_made_up_for(autojump_clock, world):
    lost = itertools.count()
    world.network.tap = lambda data, *_: (
        packet.decode(data)[1].subprotocol != packet.OFFER or next(lost) >= 6
    )
    alice, bob = await world.pair()
    await trio.sleep(3)
    assert alice.mesh.announces(bob.id, "echo")
    assert bob.mesh.announces(alice.id, "echo")


async def test_dials_alternate_and_slow_down_until_someone_waits(autojump_clock, world):
    dials = []
    world.network.tap = lambda data, *_: dials.append((trio.current_time(), data[:2]))
    alice = await world.node("alice", "bob")
    await trio.sleep(200)
    assert [kind for _, kind in dials[:4]] == [b"RT", b"EN", b"RT", b"EN"]
    gaps = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(dials)]
    assert all(0.7 < gap < 1.3 for gap in gaps[:30])
    assert all(2 < gap < 6 for gap in gaps[-20:])
    assert alice.mesh.peers() == [PeerView(world.entry("bob").node_id, "bob", "bob:1", False, None)]
    assert await alice.call(await world.node("bob"), timeout=1.5) == b"hello"


async def test_nets_direct_dial_is_answered_for_a_listed_peer(autojump_clock, world):
    world.network.tap = lambda data, *_: not data.startswith(packet.ENVELOPE_MAGIC)
    bob = await world.node("bob")
    alice = await world.node("alice", "bob", seals=False)
    with pytest.raises(CallFailed, match="no link"):
        await alice.call(bob, timeout=5)
    bob.mesh.set_peers([Peer("other", 1), Peer("alice", alice.id)])
    assert await alice.call(bob, timeout=5) == b"hello"


async def test_a_reload_drops_no_link_and_changes_the_next_dial(autojump_clock, world):
    alice, bob = await world.pair()
    for peers in ([], [world.entry("bob", port=2)]):
        alice.mesh.set_peers(peers)
        await trio.sleep(60)
        await alice.call(bob)
    assert alice.counters["sessions"] == 1
    bob.stop()
    await trio.sleep(2)
    assert await alice.call(await world.node("bob", port=2)) == b"hello"


async def test_an_idle_link_stays_up_on_little_traffic(autojump_clock, world):
    alice, bob = await world.pair()
    before = world.network.delivered
    await trio.sleep(1000)
    assert world.network.delivered - before < 600  # 400 of them are heartbeats.
    assert alice.mesh.announces(bob.id, "echo")
    assert await bob.call(alice) == await alice.call(bob)
    assert alice.counters["dials"] == 1


async def test_a_call_waits_for_the_new_session_of_a_restarted_peer(autojump_clock, world):
    alice, bob = await world.pair()
    bob.stop()
    await trio.sleep(1)
    bob = await world.node("bob")
    assert await alice.call(bob, timeout=2) == b"hello"


async def test_an_idle_dialer_notices_a_restart(autojump_clock, world):
    alice, bob = await world.pair()
    bob.stop()
    bob = await world.node("bob")
    assert await bob.call(alice, timeout=9) == b"hello"


@pytest.mark.parametrize("port", [1, 2])
async def test_a_restarted_dialer_is_reached_at_once(autojump_clock, world, port):
    alice, bob = await world.pair()
    await bob.call(alice)
    alice.stop()
    alice = await world.node("alice", "bob", port=port)
    await trio.sleep(0.0015)  # Its opening has arrived, and nothing else has.
    assert await bob.call(alice, timeout=0.1) == b"hello"


@pytest.mark.parametrize("dials_back", [(), ("alice",)])
async def test_a_request_that_went_out_never_reaches_a_restarted_peer(
    autojump_clock, world, dials_back
):
    restarted = []

    async def crash(request):
        bob.stop()
        world.nursery.start_soon(restart)
        await trio.sleep_forever()

    async def restart():
        await world.node("bob", *dials_back, work=record)

    async def record(request):
        restarted.append(request)
        return Response(OK, b"")

    alice, bob = await world.pair(work=crash)
    with trio.fail_after(3), pytest.raises(CallFailed, match="link to bob was replaced") as failure:
        await alice.call(bob, service="work")
    assert failure.value.sent
    await trio.sleep(60)
    assert restarted == []
    await alice.call(bob, service="work")
    assert len(restarted) == 1


async def test_a_call_survives_a_needless_redial(autojump_clock, world):
    async def slow(request):
        await trio.sleep(2.5)
        return Response(OK, b"done")

    def only_handshakes_until_redialed(data, *_):
        header = packet.decode(data)[1]
        is_handshake = header.flags == packet.HANDSHAKE or header.subprotocol == packet.HELLO
        return alice.counters["sessions"] > 1 or is_handshake

    alice, bob = await world.pair(slow=slow)
    await alice.call(bob, service="slow")
    world.network.tap = only_handshakes_until_redialed
    assert await alice.call(bob, service="slow") == b"done"
    assert alice.counters["sessions"] == 2


@pytest.mark.parametrize("outage", [3, 20, 100, 1000])
async def test_a_link_comes_back_after_an_outage(autojump_clock, world, outage):
    alice, bob = await world.pair()
    world.network.partition(alice.address, bob.address)
    with pytest.raises(CallFailed):
        await bob.call(alice, timeout=outage)
    if outage > 8:
        assert not alice.mesh.peers()[0].connected
    world.network.heal()
    assert await bob.call(alice, timeout=12) == await alice.call(bob, timeout=12)


async def test_nothing_is_kept_of_a_newcomer_that_has_left(autojump_clock, world):
    alice, bob = await world.pair()
    alice.stop()
    await trio.sleep(901)
    assert bob.mesh.peers() == []
    world.network.tap = lambda *_: pytest.fail("nobody is left to send to")
    await trio.sleep(1000)


@pytest.mark.parametrize("seed", range(20))
def test_simultaneous_dials_settle(simulate, seed):
    async def scenario(world):
        spoil(world.network, loss=0.2 if seed % 2 else 0)
        alice, bob = await world.node("alice", "bob"), await world.node("bob", "alice")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(alice.call, bob)
            nursery.start_soon(bob.call, alice)
        world.network.loss = 0
        await trio.sleep(20)
        dials = alice.counters["dials"], bob.counters["dials"]
        await trio.sleep(40)
        assert await alice.call(bob, timeout=1) == await bob.call(alice, timeout=1)
        assert (alice.counters["dials"], bob.counters["dials"]) == dials

    simulate(scenario, seed)


async def busy_on_a_bad_network(world):
    spoil(world.network)
    bob = await world.node("bob", large=large)
    alice = await world.node("alice", "bob")

    async def work(worker):
        for number in range(10):
            body = b"%d/%d" % (worker, number)
            assert await alice.call(bob, body) == body
        assert await alice.call(bob, service="large") == LARGE

    async with trio.open_nursery() as nursery:
        for worker in range(4):
            nursery.start_soon(work, worker)
    # The transport's own resends and the network's duplicates never run a handler.
    assert len(bob.requests) <= 40 + alice.counters["calls_repeated"]


@pytest.mark.parametrize("seed", range(5))
def test_calls_get_through_loss_duplication_and_reordering(simulate, seed):
    simulate(busy_on_a_bad_network, seed)


def test_one_seed_gives_one_history(simulate):
    first, again, other = (simulate(busy_on_a_bad_network, s).network.digest for s in (7, 7, 8))
    assert first == again != other

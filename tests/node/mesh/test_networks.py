"""Calls between tallynodes over narrow, lossy and crowded paths, on the mock clock."""

import pytest
import trio

from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire.rpc.frames import OK, Response
from tallynode.wire.transport.packet import ENVELOPE_BYTES
from tests.support.network import IP_AND_UDP_BYTES

BULK = bytes(256 << 10)


def spoil(network):
    network.mtu = 1280 - ENVELOPE_BYTES
    network.loss, network.duplication, network.delay = 0.2, 0.05, (0.08, 0.12)


def record(network):
    sizes = []
    network.tap = lambda datagram, *_: sizes.append(len(datagram) + IP_AND_UDP_BYTES)
    return sizes


async def sink(request):
    return Response(OK, b"")


async def upload(node, other, done):
    async def lane():
        while True:
            await node.call(other, BULK, "sink", timeout=60)
            done.append(trio.current_time())

    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(lane)


async def test_a_mebibyte_goes_each_way_over_a_bad_path_and_runs_once(autojump_clock, world):
    spoil(world.network)
    alice, bob = await world.pair()
    body = world.rng.randbytes(1 << 20)
    assert await alice.call(bob, body) == body
    assert len(bob.requests) == 1
    assert alice.connection(bob).session.round_trip.smoothed == pytest.approx(0.2, abs=0.04)
    assert alice.connection(bob).session.round_trip.loss == pytest.approx(0.2, abs=0.1)
    with pytest.raises(CallFailed, match="too large") as failure:
        await alice.call(bob, bytes(1100 << 10))
    assert not failure.value.sent


async def test_a_good_path_carries_large_datagrams_and_few_others(autojump_clock, world):
    alice, bob = await world.pair(sink=sink)
    await alice.call(bob, BULK, "sink")
    sizes = record(world.network)
    await alice.call(bob, bytes(1 << 20), "sink")
    assert len(sizes) < 170
    assert sum(sizes) < 1.04 * (1 << 20)


async def test_calls_carry_each_others_acknowledgements(autojump_clock, world):
    alice, bob = await world.pair()
    sizes = record(world.network)
    for _ in range(50):
        await alice.call(bob)
    assert len(sizes) == 100
    sizes.clear()
    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(alice.call, bob)
    assert len(sizes) < 30


# Behind a queue that never overflows only delay tells of congestion, and that favours a latecomer.
@pytest.mark.parametrize(("queue_secs", "ratio"), [(0.04, 1.5), (5.0, 4)])
async def test_two_senders_share_a_line_and_leave_room_for_calls(
    autojump_clock, world, queue_secs, ratio
):
    network = world.network
    network.delay = (0.02, 0.02)
    alice, bob = await world.pair(sink=sink)
    carol = await world.node("carol", "bob")
    network.bytes_per_sec, network.queue_secs = 1e6, queue_secs
    sizes, done = record(network), ([], [])
    async with trio.open_nursery() as nursery:
        for node, calls in zip((alice, carol), done, strict=True):
            nursery.start_soon(upload, node, bob, calls)
            await trio.sleep(1)
        with trio.move_on_after(14):
            while True:
                await alice.call(bob, timeout=1)
                await trio.sleep(0.5)
        nursery.cancel_scope.cancel()
    first, second = map(len, done)
    assert (first + second) * len(BULK) > 0.75 * 16 * 1e6
    assert 1 / ratio < first / second < ratio
    assert network.overflows < 0.08 * len(sizes)


async def test_a_call_outlasts_an_outage_and_ends_when_the_peer_is_gone(autojump_clock, world):
    world.network.delay = (0.05, 0.05)
    alice, bob = await world.pair()

    async def outage(seconds):
        await trio.sleep(0.15)
        world.network.loss = 1
        await trio.sleep(seconds)
        world.network.loss = 0

    world.nursery.start_soon(outage, 1)
    assert await alice.call(bob, BULK) == BULK
    assert len(bob.requests) == 1
    world.nursery.start_soon(outage, 1000)
    with trio.fail_after(61), pytest.raises(CallFailed) as failure:
        await alice.call(bob, 4 * BULK, timeout=60)
    assert failure.value.sent


async def test_a_net_peer_gets_only_small_calls_over_a_narrow_path(autojump_clock, world):
    world.network.mtu = 1280
    net = world.net_model("net")
    alice = await world.node("alice", "net")
    assert await alice.call(net, bytes(1000)) == bytes(1000)
    with pytest.raises(CallFailed, match="Net's limit is 8104"):
        await alice.call(net, bytes(9000))
    with pytest.raises(CallFailed, match="no answer"):
        await alice.call(net, bytes(2000), timeout=1)

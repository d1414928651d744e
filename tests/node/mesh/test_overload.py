"""A peer that asks for too much is slowed, and others are served."""

from collections import Counter

import pytest
import trio

from tallynode.config.model import HostPort
from tallynode.node.mesh import udp
from tallynode.node.mesh.rpc import dispatch
from tallynode.node.mesh.rpc.batch import serve_series
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.mesh.udp import Inbox, open_udp
from tallynode.wire.rpc import frames, series
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response
from tallynode.wire.session import MAX_QUEUED_BYTES
from tests.node.mesh.test_calls import Hang


async def statuses(node, other, count, service="echo", body=b""):
    seen = Counter()

    async def call():
        seen[(await node.mesh.call(other.id, service, body)).status] += 1

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(call)
    return seen


async def test_a_peer_that_calls_too_fast_is_refused_alone(autojump_clock, world, monkeypatch):
    monkeypatch.setattr(dispatch, "CALLS_PER_SEC", 50)
    monkeypatch.setattr(dispatch, "CALL_BURST", 100)
    flooder, bob = await world.pair()
    carol = await world.node("carol", "bob")
    assert await statuses(flooder, bob, 300) == {OK: 100, BACKPRESSURE: 200}
    assert await statuses(carol, bob, 100) == {OK: 100}
    await trio.sleep(0.5)
    assert 25 <= (await statuses(flooder, bob, 300))[OK] < 30


async def test_fifteen_thousand_calls_in_a_second_are_all_served(autojump_clock, world):
    alice, bob = await world.pair()
    began = trio.current_time()
    for _ in range(15):
        assert await statuses(alice, bob, 1000) == {OK: 1000}
        await trio.sleep(0.05)
    assert trio.current_time() - began < 1


async def test_peers_that_take_all_handlers_leave_each_a_few(autojump_clock, world, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_HANDLERS", 20)
    hang = Hang()
    flooder, bob = await world.pair(hang=hang)
    carol = await world.node("carol", "bob")
    with trio.move_on_after(2):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(statuses, flooder, bob, 100, "hang")
            await trio.sleep(0.5)
            assert hang.running == 20 + dispatch.RESERVED_HANDLERS
            assert await statuses(carol, bob, 4) == {OK: 4}
    await trio.sleep(0.5)
    assert await statuses(flooder, bob, 24) == {OK: 24}


async def test_the_bodies_being_served_are_bounded(autojump_clock, world, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_REQUEST_BYTES_PER_PEER", 350_000)

    async def slow(request):
        await trio.sleep(5)
        return Response(OK, b"")

    alice, bob = await world.pair(slow=slow)
    for _ in range(2):
        assert await statuses(alice, bob, 5, "slow", bytes(100_000)) == {OK: 3, BACKPRESSURE: 2}


async def test_nets_services_take_no_more_than_net_could_send(autojump_clock, world, monkeypatch):
    hang = Hang()
    alice, bob = await world.pair(**{"net.hang": hang})
    with pytest.raises(CallFailed, match="Net's limit"):
        await alice.call(bob, bytes(9000), "net.hang")
    encode = frames.encode_request
    monkeypatch.setattr(frames, "encode_request", lambda request, _: encode(request, 1 << 20))
    assert await statuses(alice, bob, 1, "net.hang", bytes(9000)) == {frames.BAD_REQUEST: 1}


async def test_a_series_is_no_way_around_that_limit(autojump_clock):
    async def work(request):
        return Response(OK, b"")

    for part, status in [
        (series.SeriesCall("net.work", bytes(8000)), OK),
        (series.SeriesCall("net.work", bytes(9000)), frames.BAD_REQUEST),
        (series.SeriesCall("net.work", b"", (("name", bytes(9000)),)), frames.BAD_REQUEST),
    ]:
        request = dispatch.Request(1, None, series.write_request([part]), ())
        assert (await serve_series({"net.work": work}, request)).status == status


async def test_a_peer_that_takes_no_responses_gets_no_more_work_done(autojump_clock, world):
    served = []

    async def big(request):
        served.append(request.peer)
        return Response(OK, bytes(1 << 20))

    flooder, bob = await world.pair(big=big)
    carol = await world.node("carol", "bob")
    world.network.tap = lambda data, _, to: to != flooder.address or len(data) < 1000
    with trio.move_on_after(1):
        async with trio.open_nursery() as nursery:
            for _ in range(40):
                nursery.start_soon(flooder.call, bob, b"", "big")
                await trio.sleep(0.01)
    assert len(served) < MAX_QUEUED_BYTES >> 20
    assert bob.counters["refused_busy"] == 40 - len(served)
    assert len(await carol.call(bob, b"", "big")) == 1 << 20


async def test_a_response_that_finds_no_room_is_replaced_by_an_error(
    autojump_clock, world, monkeypatch
):
    monkeypatch.setattr("tallynode.wire.session.MAX_QUEUED_BYTES", 100_000)

    async def big(request):
        return Response(OK, bytes(200_000))

    alice, bob = await world.pair(big=big)
    assert (await alice.mesh.call(bob.id, "big", b"")).status == frames.INTERNAL


async def test_fragments_from_a_net_peer_have_a_limit_too(autojump_clock, world, monkeypatch):
    monkeypatch.setattr("tallynode.wire.session.MAX_REASSEMBLY_BYTES", 50_000)

    async def big(request):
        return Response(OK, bytes(int(request.body)))

    alice, bob = await world.pair(seals=False, big=big)
    with pytest.raises(CallFailed, match="no answer"):
        await alice.call(bob, b"60000", "big", timeout=0.5)
    assert alice.counters["dropped_reassembly_limit"]
    assert await alice.call(bob, b"45000", "big") == bytes(45_000)


async def test_a_flooded_socket_serves_its_sources_in_turn(monkeypatch):
    monkeypatch.setattr(udp, "MAX_BYTES_PER_SOURCE", 50 * (udp.DATAGRAM_COST_BYTES + 5))
    listen, counters = HostPort("127.0.0.1", 0), Counter()
    async with (
        open_udp(listen, counters) as transport,
        open_udp(listen, Counter()) as flooder,
        open_udp(listen, Counter()) as other,
    ):
        address = ("127.0.0.1", transport.address.port)
        for _ in range(150):
            flooder.send(b"flood", address)
        other.send(b"hello", address)
        await trio.sleep(0.05)
        assert [(await transport.receive())[0] for _ in range(3)] == [b"flood", b"hello", b"flood"]
    assert counters == {"dropped_inbox_limit": 100}


def test_many_flooders_fill_only_part_of_the_inbox():
    box, datagram = Inbox(), bytes(8192)
    for port in range(20):
        while box.put(datagram, ("flooder", port)):
            pass
    assert box.put(b"hello", ("other", 1))
    assert b"hello" in [box.take()[0] for _ in range(21)]
    port = 20
    while box.put(datagram, ("flooder", port := port + 1)):
        assert box.size <= udp.MAX_BYTES

"""Calls and their handlers, on the mock clock."""

import itertools
import json
import math

import pytest
import trio

from tallynode.node.mesh.rpc.calls import CallFailed, NoSuchService
from tallynode.node.mesh.rpc.dispatch import MAX_HANDLERS_PER_PEER
from tallynode.wire.rpc import frames
from tallynode.wire.rpc.frames import OK, Response
from tallynode.wire.transport import packet


class Hang:
    def __init__(self):
        self.running = 0

    async def __call__(self, request):
        self.running += 1
        try:
            await trio.sleep_forever()
        finally:
            self.running -= 1


async def test_a_handler_sees_who_calls_and_any_status_comes_back(autojump_clock, world):
    refusal = Response(0x8006, b"pay first", (("why", b"unpaid"),))

    async def refuse(request):
        return refusal

    alice, bob = await world.pair(refuse=refuse)
    await alice.call(bob, b"body", headers=(("name", b"value"),))
    (request,) = bob.requests
    assert (request.peer, request.entity, request.body) == (alice.id, alice.entity, b"body")
    assert request.headers == (("name", b"value"),)
    assert await alice.mesh.call(bob.id, "refuse", b"") == refusal
    assert await bob.call(alice, b"back", timeout=math.inf) == b"back"


async def test_a_failing_handler_ends_only_its_call(autojump_clock, world, caplog):
    async def broken(request):
        raise RuntimeError("secret detail")

    async def huge(request):
        return Response(OK, bytes(2 << 20))

    alice, bob = await world.pair(broken=broken, huge=huge)
    for service in ("broken", "huge"):
        response = await alice.mesh.call(bob.id, service, b"")
        assert response == Response(frames.INTERNAL, b"the handler failed")
    assert bob.counters["handler_errors"] == 2
    assert "secret detail" in caplog.text
    assert await alice.call(bob) == b"hello"


async def test_failures_before_sending_say_so(autojump_clock, world):
    alice, bob = await world.pair(seals=False)
    with pytest.raises(CallFailed, match="no link to 42 within 3 s") as unlinked:
        await alice.mesh.call(42, "echo", b"", timeout=3)
    with pytest.raises(CallFailed, match="too large") as large:
        await alice.call(bob, bytes(9000))
    with pytest.raises(NoSuchService, match="bob does not serve absent") as absent:
        await alice.call(bob, service="absent")
    assert not (unlinked.value.sent or large.value.sent or absent.value.sent or bob.requests)
    assert [view.name for view in alice.mesh.peers()] == ["bob"]


async def test_a_call_on_a_stopped_mesh_fails_like_any_other(autojump_clock, world):
    alice = await world.node("alice")
    alice.stop()
    await trio.sleep(1)
    with pytest.raises(CallFailed, match="no link"):
        await alice.mesh.call(42, "echo", b"")


async def test_a_caller_that_gives_up_cancels_every_attempt(autojump_clock, world):
    hang = Hang()
    alice, bob = await world.pair(seals=False, hang=hang)
    with pytest.raises(CallFailed, match="no answer from bob within 5 s") as failure:
        await alice.call(bob, service="hang", timeout=5)
    assert failure.value.sent
    assert hang.running == 3  # Sent at 0, 1 and 3 s.
    with trio.move_on_after(0.5):
        await alice.call(bob, service="hang")
    await trio.sleep(0.1)
    assert hang.running == 0


async def test_a_handler_ends_at_its_deadline_when_the_caller_has_vanished(autojump_clock, world):
    hang = Hang()
    alice, bob = await world.pair(hang=hang)
    with trio.move_on_after(0.5):
        world.nursery.start_soon(cut_after, world, 0.2, alice, bob)
        await alice.call(bob, service="hang", timeout=5)
    await trio.sleep(14)
    assert hang.running == 1
    await trio.sleep(1)
    assert hang.running == 0


async def cut_after(world, seconds, one, other):
    await trio.sleep(seconds)
    world.network.partition(one.address, other.address)


async def test_a_cancel_that_overtakes_its_request_stops_it(autojump_clock, world):
    alice, bob = await world.pair()
    world.network.loss = 1
    with trio.move_on_after(0.01):
        world.nursery.start_soon(restore_after, world, 0.005)
        await alice.call(bob)
    await trio.sleep(2)
    assert (bob.requests, bob.counters["refused_cancelled"]) == ([], 1)


async def restore_after(world, seconds):
    await trio.sleep(seconds)
    world.network.loss = 0


async def test_ten_seconds_of_clock_skew_are_allowed(autojump_clock, world):
    alice, bob = await world.pair(seals=False)
    alice.clock_offset = -14
    assert await alice.call(bob, timeout=5) == b"hello"
    alice.clock_offset = -16
    assert (await alice.mesh.call(bob.id, "echo", b"", timeout=5)).status == frames.TIMEOUT
    assert len(bob.requests) == 1


async def test_one_peer_cannot_take_all_handlers(autojump_clock, world):
    hang = Hang()
    alice, bob = await world.pair(hang=hang)
    carol = await world.node("carol", "bob")
    async with trio.open_nursery() as nursery:
        for _ in range(MAX_HANDLERS_PER_PEER):
            nursery.start_soon(alice.call, bob, b"", "hang")
        await trio.sleep(0.5)
        assert hang.running == MAX_HANDLERS_PER_PEER
        assert (await alice.mesh.call(bob.id, "echo", b"")).status == frames.BACKPRESSURE
        assert await carol.call(bob) == b"hello"
        nursery.cancel_scope.cancel()
    await trio.sleep(0.5)
    assert await alice.call(bob) == b"hello"


async def test_concurrent_first_calls_share_one_subscription(autojump_clock, world):
    bob = await world.node("bob")
    alice = await world.node("alice", "bob")
    sent = []
    world.network.tap = lambda data, source, _: sent.append((source, packet.decode(data)[1]))
    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(alice.call, bob)
    assert len(bob.requests) == 50
    assert sum(s == alice.address and h.subprotocol == packet.MEMBERSHIP for s, h in sent) == 1


async def test_a_lost_response_is_replaced_by_a_new_attempt_with_a_new_body(autojump_clock, world):
    net = world.net_model("net")
    alice = await world.node("alice", "net")
    net.lose_responses = 2
    bodies = itertools.count()
    assert await alice.call(net, lambda: b"%d" % next(bodies)) == b"2"
    assert len({request.call_id for request in net.requests}) == 3


@pytest.mark.parametrize("idle", [59, 70, 125, 299, 310, 1000])
async def test_an_idle_stream_works_whether_or_not_net_has_forgotten_it(
    autojump_clock, world, idle
):
    net = world.net_model("net")
    alice = await world.node("alice", "net")
    for _ in range(3):
        for _ in range(5):
            assert await alice.call(net, timeout=0.5) == b"hello"
        await trio.sleep(idle)
    assert len(net.requests) == 15
    assert alice.counters["dials"] == 1


async def test_we_announce_again_when_net_has_dropped_our_identity(autojump_clock, world):
    net = world.net_model("net")
    alice = await world.node("alice", "net")
    await alice.call(net)
    net.pinned = False
    alice.clock_offset = -3600
    with pytest.raises(CallFailed):
        await alice.call(net, timeout=2)
    await trio.sleep(5.5)
    assert net.pinned
    net.pinned = False  # This time the subscription is refused, before any request is lost.
    assert await alice.call(net, timeout=0.9) == b"hello"
    await trio.sleep(150)
    versions = [json.loads(text)["version"] for text in net.announcements]
    assert len(versions) >= 5
    assert versions == sorted(set(versions))


async def test_the_announcement_after_an_outage_is_repeated_if_lost(autojump_clock, world):
    net = world.net_model("net")
    alice = await world.node("alice", "net")
    await alice.call(net)
    world.network.loss = 1
    await trio.sleep(22)
    world.network.loss = 0
    world.network.tap = lambda data, source, _: source != alice.address
    net.send(0x0D00, b"")
    await trio.sleep(0.05)
    world.network.tap = None
    await trio.sleep(0.5)
    assert len(net.announcements) == 2


async def test_asking_for_missing_services_never_gets_us_barred(autojump_clock, world):
    net = world.net_model("net")
    alice = await world.node("alice", "net")
    while trio.current_time() < 60:
        for service in ("one", "two", "three", "four"):
            with pytest.raises(NoSuchService):
                await alice.call(net, service=service)
        await trio.sleep(0.1)
    assert 4 < net.refusals < 16

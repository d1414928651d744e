"""Direct paths, dead relays and names with several addresses, on the mock clock."""

import math

import pytest
import trio

from tallynode.node.mesh.nat.coordinator import send
from tallynode.wire.rpc.frames import OK, Response
from tallynode.wire.transport import rendezvous
from tallynode.wire.transport.rendezvous import Introduction, PunchAck, PunchRejection, PunchRequest

# Hole punching needs IP addresses. These exist only in the in-memory network.
HUB, ALICE, BOB, OTHER = (f"192.0.2.{number}" for number in (1, 2, 3, 4))


def put_behind_nats(world, *hosts):
    """Let a packet reach these hosts only from an address to which the host has sent."""
    opened = set()

    def tap(_, source, destination):
        opened.add((source, destination))
        return destination[0] not in hosts or (destination, source) in opened

    world.network.tap, world.network.delay = tap, (0.02, 0.02)


async def three(world, *, seals=True, **services):
    hub = await world.node(HUB)
    alice, bob = await world.node(ALICE, HUB), await world.node(BOB, HUB, seals=seals, **services)
    await trio.sleep(3)
    return hub, alice, bob


def record_messages(monkeypatch, node):
    """Collect the hole-punching messages that a node receives, instead of handling them."""
    received = []

    def receive(_, event, *__):
        received.append(rendezvous.decode(event))

    monkeypatch.setattr(node.mesh._links.puncher, "receive", receive)
    return received


@pytest.mark.parametrize("seed", range(12))
def test_tallynodes_behind_cone_nats_go_direct_within_two_seconds(simulate, seed):
    async def scenario(world):
        put_behind_nats(world, ALICE, BOB)
        _, alice, bob = await three(world)
        deadline = trio.current_time() + 2
        await alice.call(bob)
        assert alice.view(bob).relayed
        while trio.current_time() < deadline:
            assert await alice.call(bob, timeout=0.17) == b"hello"  # This is two round trips.
        assert (alice.view(bob).relayed, bob.view(alice).relayed) == (False, False)

    simulate(scenario, seed)


async def test_a_punch_takes_a_link_with_net_direct_within_two_seconds(autojump_clock, world):
    put_behind_nats(world, ALICE, BOB)
    hub, alice, net = await three(world, seals=False)
    alice.mesh.set_peers([world.entry(HUB), world.entry(BOB)])
    await trio.sleep(2)
    assert (alice.view(net).relayed, hub.counters["punches_coordinated"]) == (False, 1)
    assert alice.counters["punches"] == alice.counters["punches_succeeded"] == 1


async def test_a_failed_punch_delays_no_call_and_an_upgrade_waits_for_open_calls(
    autojump_clock, world
):
    async def slow(request):
        await trio.sleep(25)
        return Response(OK, b"done")

    _, alice, net = await three(world, seals=False)
    alice.mesh.serve("slow", slow)
    world.network.partition(alice.address, net.address)
    alice.mesh.set_peers([world.entry(HUB), world.entry(BOB)])
    await alice.call(net)
    for _ in range(60):
        await trio.sleep(0.1)
        assert await alice.call(net, timeout=0.01) == b"hello"
    assert (alice.counters["punches"], alice.counters["punches_succeeded"]) == (1, 0)

    # A new session would cost a real Net node its open call, so the old session must stay.
    world.network.heal()
    old, theirs = alice.connection(net), net.connection(alice)
    # A real Net node is silent on a relayed session, and does not dial.
    theirs.quiet_until = theirs.session._heartbeat_at = math.inf
    net.mesh._links.by_node[alice.id].dialer._upgrade_at = math.inf
    theirs.session.peer_resends_responses = True  # Nor does Net repeat a call.
    assert await net.call(alice, service="slow") == b"done"
    assert alice.connection(net) is old


async def test_the_coordinator_refuses_by_name(autojump_clock, world, monkeypatch):
    hub, alice, bob = await three(world)
    to_alice, to_bob = (record_messages(monkeypatch, node) for node in (alice, bob))
    for request in (
        PunchRequest(42, 1, alice.address),
        PunchRequest(alice.id, 2, alice.address),
        PunchRequest(bob.id, 3, (OTHER, 1)),
        PunchRequest(bob.id, 4, (ALICE, 9)),
        PunchRequest(bob.id, 5, alice.address),
        PunchAck(hub.id, bob.id),
        PunchAck(alice.id, 42),
        PunchAck(alice.id, bob.id),
    ):
        send(alice.connection(hub), request)
    await trio.sleep(0.1)
    start_at_ms = to_bob[0].start_at_ms
    assert to_alice == [
        PunchRejection(42, 1, rendezvous.NO_SESSION),
        PunchRejection(alice.id, 2, rendezvous.NO_SESSION),
        PunchRejection(bob.id, 3, rendezvous.ADDRESS_MISMATCH),
        Introduction(bob.id, bob.address, start_at_ms),
        PunchRejection(bob.id, 5, rendezvous.RATE_LIMITED),
    ]
    assert to_bob == [Introduction(alice.id, (ALICE, 9), start_at_ms), PunchAck(alice.id, bob.id)]
    assert hub.counters["dropped_bad_punch"] == 2


async def test_introductions_cause_few_packets_and_none_to_unsafe_hosts(autojump_clock, world):
    hub, alice, bob = await three(world)
    keepalives = []

    def tap(datagram, _, destination):
        if len(datagram) == rendezvous.KEEPALIVE_BYTES:
            keepalives.append(destination[0])

    world.network.tap = tap
    unsafe = [(1, "127.0.0.1"), (1, "fe80::1"), (1, "224.0.0.1"), (1, "0.0.0.0"), (bob.id, OTHER)]
    for node_id, host in unsafe + [(number, OTHER) for number in range(10)]:
        send(hub.connection(alice), Introduction(node_id, (host, 1), 2**64 - 1))
    await trio.sleep(1)
    world.network.send(rendezvous.encode_keepalive(0), bob.address, alice.address)
    await trio.sleep(20)
    assert (set(keepalives) - {ALICE}, keepalives.count(OTHER)) == ({OTHER}, 4 * 19)
    assert (alice.counters["dropped_bad_punch"], alice.counters["dropped_punch_limit"]) == (5, 6)
    assert (alice.counters["ignored_keepalive"], alice.counters["punches_succeeded"]) == (1, 0)


@pytest.mark.parametrize("idle_secs", [0, 3])
@pytest.mark.parametrize("shape", ["two relays", "longer way", "dead relay further off"])
async def test_a_dead_relay_costs_under_three_seconds(autojump_clock, world, shape, idle_secs):
    async def slow(request):
        await trio.sleep(idle_secs + 0.5)
        return Response(OK, b"done")

    # Each node dials the nodes in its list. `dead` is on the shortest way, or on one of them.
    dials = {
        "two relays": {"dead": [], "spare": [], "alice": ["dead"], "bob": ["dead"]},
        "longer way": {"dead": [], "far": [], "spare": ["far"], "alice": ["dead"], "bob": ["dead"]},
        "dead relay further off": {
            "dead": [],
            "a": ["dead"],
            "b": ["dead"],
            "spare": [],
            "alice": ["a"],
            "bob": ["b"],
        },
    }[shape]
    world.network.delay = (0.02, 0.02)
    nodes = {name: await world.node(name, *peers, slow=slow) for name, peers in dials.items()}
    alice, bob = nodes["alice"], nodes["bob"]
    await trio.sleep(3)
    spare_links = {
        "two relays": {"alice": "spare", "bob": "spare"},
        "longer way": {"alice": "spare", "bob": "far"},
        "dead relay further off": {"a": "spare", "b": "spare"},
    }[shape]
    for name, peer in spare_links.items():
        nodes[name].mesh.set_peers([world.entry(each) for each in (*dials[name], peer)])
    await trio.sleep(3)
    await alice.call(bob)
    sessions = bob.counters["sessions"]

    async def open_call():
        assert await alice.call(bob, service="slow", timeout=idle_secs + 3) == b"done"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(open_call)
        await trio.sleep(idle_secs + 0.4)
        assert nodes["dead"].counters["relayed_packets"] > 0
        nodes["dead"].stop()
        assert await alice.call(bob, timeout=3) == b"hello"
    for _ in range(100):  # The routes through the dead relay are withdrawn during these calls.
        await trio.sleep(0.2)
        assert await alice.call(bob, timeout=0.5) == b"hello"
    assert bob.counters["sessions"] == sessions


async def test_a_first_call_passes_over_a_dead_relay(autojump_clock, world):
    relays = [await world.node(name) for name in ("one", "two")]
    alice, bob = [await world.node(name, "one", "two") for name in ("alice", "bob")]
    await trio.sleep(3)
    via = alice.mesh._context.routes.get(bob.id, trio.current_time()).via
    next(relay for relay in relays if relay.id == via).stop()
    assert await alice.call(bob, timeout=0.5) == b"hello"


@pytest.mark.parametrize(("records", "timeout"), [(2, 0.3), (8, 1), (20, 20)])
async def test_every_address_of_a_name_is_dialed(autojump_clock, world, records, timeout):
    async def resolve(*_):
        return [(f"silent{number}", 1) for number in range(records - 1)] + [bob.address]

    bob, alice = await world.node("bob"), await world.node("alice")
    alice.mesh._context.transport.resolve = resolve
    alice.mesh.set_peers([world.entry("bob")])
    assert await alice.call(bob, timeout=timeout) == b"hello"


async def test_a_call_to_a_node_behind_nat_does_not_wait_for_a_direct_dial(autojump_clock, world):
    hub, alice = await world.node(HUB), await world.node(ALICE, HUB)
    bob = await world.node(BOB, HUB)
    bob.mesh._context.reflex._is_own_host = lambda _: False
    world.network.partition(alice.address, bob.address)
    await trio.sleep(3)
    entries = hub.mesh._context.directory.entries(trio.current_time())
    behind_nat = [
        each.announcement.node_id for each in entries if "nat:cone" in each.announcement.tags
    ]
    assert behind_nat == [bob.id]
    assert await alice.call(bob, timeout=0.05) == b"hello"

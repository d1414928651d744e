"""Announcements, routes and relays, on the mock clock."""

import json

import pytest
import trio

from tallynode.config.model import HostPort
from tallynode.node.mesh import directory
from tallynode.node.mesh.link import link, links
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire.rpc.frames import OK, Response
from tallynode.wire.transport import announcement, packet, routing
from tallynode.wire.trust import Trust


async def chain(world, *names):
    """Each dials the one before it, and no two others can reach each other."""
    nodes = [await world.node(name, *names[:at][-1:]) for at, name in enumerate(names)]
    for at, node in enumerate(nodes):
        for other in nodes[at + 2 :]:
            world.network.partition(node.address, other.address)
    await trio.sleep(2)
    return nodes


async def star(world, *names):
    hub = await world.node("hub")
    nodes = [await world.node(name, "hub") for name in names]
    for node in nodes:
        node.mesh.set_address(HostPort(*node.address))
    await trio.sleep(2)
    return hub, *nodes


def offer_of(identity, version=1, hops=1, age_ms=0, sequence=2**63, **optional):
    body = announcement.encode(identity, version, 1, ["nrpc:echo"], **optional)
    offer = routing.RouteOffer(identity.node_id, sequence, version, hops, age_ms, body)
    return routing.encode_offer(offer)


async def test_one_bootstrap_peer_is_enough_to_find_and_dial_a_provider(autojump_clock, world):
    hub, alice, bob = await star(world, "alice", "bob")
    bob.mesh.set_metadata({"price": "5"})
    await trio.sleep(2)
    found = alice.finds()[bob.id]
    assert (found.reachable, found.address, found.metadata) == (True, "bob:1", {"price": "5"})
    assert alice.mesh.knows(bob.id)
    assert not alice.finds("absent")
    assert await alice.mesh.supports(bob.id, "echo")
    assert not await alice.mesh.supports(bob.id, "tally.absent")
    assert await alice.call(bob) == b"hello"
    assert (alice.view(bob).relayed, hub.counters["relayed_packets"]) == (False, 0)


async def test_supports_is_quick_for_net_and_fails_without_a_link(autojump_clock, world):
    net = world.net_model("net")
    alice = await world.node("alice", "net")
    with trio.fail_after(0.1):
        assert not await alice.mesh.supports(net.id, "tally.any")
    with pytest.raises(CallFailed, match="no link to 42 within 2 s"):
        await alice.mesh.supports(42, "tally.any", 2)


async def test_the_largest_announcement_crosses_a_small_lossy_path(autojump_clock, world):
    world.network.mtu, world.network.loss, world.network.delay = 1280, 0.2, (0.1, 0.13)
    alice, _, carol = await chain(world, "alice", "bob", "carol")
    wanted = {f"key{number:02}": "é" * 100 for number in range(30)}
    left_out = carol.mesh.set_metadata(wanted)
    await trio.sleep(20)
    found = alice.finds()[carol.id]
    assert found.partial
    assert [*found.metadata, *left_out] == list(wanted)
    assert 3800 < len(json.dumps(found.metadata, ensure_ascii=False).encode()) < 4200
    assert await alice.call(carol, bytes(5000)) == bytes(5000)


async def test_an_announcement_lasts_while_renewed_and_then_expires(autojump_clock, world):
    alice, _, carol = await chain(world, "alice", "bob", "carol")
    carol.clock_offset = -86_400
    await trio.sleep(700)
    assert alice.finds()[carol.id].reachable
    carol.stop()
    await trio.sleep(15)
    assert not alice.finds()[carol.id].reachable  # Withdrawn, and it has no address.
    await trio.sleep(290)
    assert carol.id not in alice.finds()
    assert not alice.mesh.knows(carol.id)


async def test_without_an_address_a_node_announces_where_it_is_seen(autojump_clock, world):
    await world.node("hub")
    alice, seller = await world.node("alice", "hub"), await world.node("192.0.2.7", "hub", port=9)
    seller.mesh.set_address(HostPort("0.0.0.0", 7450))
    await trio.sleep(3)
    assert alice.finds()[seller.id].address == "192.0.2.7:9"
    seller.mesh.set_address(HostPort("seller.example", 7450))
    await trio.sleep(2)
    assert alice.finds()[seller.id].address == "seller.example:7450"


@pytest.mark.parametrize("host", ["127.0.0.1", "fe80::1", "224.0.0.1"])
async def test_an_announcement_cannot_aim_us_at_this_host_or_its_link(autojump_clock, world, host):
    _, alice, bob = await star(world, "alice", "bob")
    bob.mesh.set_address(HostPort(host, 53))
    await trio.sleep(2)
    aimed_at = set()
    world.network.tap = lambda _, __, to: aimed_at.add(to[0])
    assert await alice.call(bob) == b"hello"
    assert host not in aimed_at


async def test_a_call_crosses_several_relays_end_to_end(autojump_clock, world):
    first, second, *_, last = await chain(world, "a", "b", "c", "d", "e", "f")
    assert await first.call(last, timeout=1) == await last.call(first, timeout=1)
    (request,) = last.requests
    assert (request.peer, request.trust, request.host) == (first.id, Trust.SEALED, None)
    assert (first.view(last).relayed, first.view(last).via) == (True, second.id)
    await trio.sleep(400)
    assert await first.call(last, timeout=0.1) == b"hello"
    assert first.counters["sessions"] == 2


async def test_a_relayed_link_becomes_direct_when_it_can(autojump_clock, world):
    _, alice, bob = await star(world, "alice", "bob")
    world.network.partition(alice.address, bob.address)
    assert await alice.call(bob, timeout=0.5) == b"hello"
    assert alice.view(bob).relayed
    world.network.heal()
    await trio.sleep(10)
    assert (alice.view(bob).relayed, bob.view(alice).relayed) == (False, False)
    assert await alice.call(bob, timeout=0.1) == b"hello"


async def test_a_lost_relay_is_replaced_by_a_longer_way(autojump_clock, world):
    short, long1 = await world.node("short"), await world.node("long1")
    await world.node("long2", "long1")
    alice = await world.node("alice", "short", "long1")
    bob = await world.node("bob", "short", "long2")
    await trio.sleep(3)
    await alice.call(bob)
    assert alice.view(bob).via == short.id
    short.stop()
    await trio.sleep(1.1)
    assert await alice.call(bob, timeout=3) == b"hello"
    assert alice.view(bob).via == long1.id


async def test_withdrawals_end_a_route_even_in_a_ring(autojump_clock, world):
    ring = [await world.node(f"n{at}", f"n{(at + 1) % 5}") for at in range(5)]
    leaf = await world.node("leaf", "n0")
    await trio.sleep(5)
    assert all(node.finds()[leaf.id].reachable for node in ring)
    leaf.stop()
    await trio.sleep(20)
    assert not any(node.finds()[leaf.id].reachable for node in ring)


async def test_a_node_that_does_not_relay_offers_no_routes(autojump_clock, world):
    alice, bob, carol = await chain(world, "alice", "bob", "carol")
    bob.mesh.set_relay_rate(0)
    dave = await world.node("dave", "bob")
    await trio.sleep(2)
    assert list(dave.finds()) == [bob.id]
    assert not alice.finds()[carol.id].reachable
    bob.mesh.set_relay_rate(1 << 20)
    await trio.sleep(2)
    assert await dave.call(carol) == b"hello"


async def test_a_relay_keeps_its_rate_and_a_share_for_others(autojump_clock, world):
    hub, greedy, modest, sink = await star(world, "greedy", "modest", "sink")
    world.network.partition(modest.address, sink.address)
    hub.mesh.set_relay_rate(100_000)
    await modest.call(sink)
    before = hub.counters["relayed_bytes"]
    junk = packet.envelope_for(greedy.id, sink.id) + packet.encode_handshake(bytes(914), None)
    for _ in range(100):
        for _ in range(30):
            world.network.send(junk, greedy.address, hub.address)
        assert await modest.call(sink, timeout=0.05) == b"hello"
        await trio.sleep(0.096)
    assert 450_000 < hub.counters["relayed_bytes"] - before < 600_000  # Half, for ten seconds.
    world.network.send(junk, ("stranger", 1), hub.address)
    await trio.sleep(0.1)
    assert hub.counters["dropped_relayed"] == 1


async def test_a_neighbour_cannot_forge_or_roll_back_an_announcement(autojump_clock, world):
    hub, alice, bob = await star(world, "alice", "bob")
    held, forger = alice.finds()[bob.id], hub.connection(alice)
    forged = offer_of(world.identity("bob"), version=2**63).replace(b"echo", b"ohce")
    stale = offer_of(world.identity("ghost"), age_ms=301_000)
    for event in (forged, offer_of(world.identity("bob")), stale):
        forger.session.send_unacknowledged(packet.OFFER, event)
    await trio.sleep(0.1)
    assert alice.finds()[bob.id] == held
    assert alice.counters["dropped_bad_announcement"] == 1
    assert alice.counters["dropped_expired_announcement"] == 1
    assert set(alice.finds()) == {hub.id, bob.id}


async def test_minted_identities_are_slowed_and_crowd_nobody_out(
    autojump_clock, world, monkeypatch
):
    monkeypatch.setattr(directory, "MAX_ENTRIES", 20)
    hub, mallory, alice = await star(world, "mallory", "alice")
    for number in range(1200):
        mallory.connection(hub).session.send_unacknowledged(
            packet.OFFER, offer_of(world.identity(f"sybil{number}"))
        )
    await trio.sleep(1)
    assert hub.counters["dropped_gossip_limit"] == 1200 - 1024
    late = await world.node("late", "alice")
    await trio.sleep(2)
    assert len(hub.finds()) == 20
    assert {alice.id, late.id} <= set(hub.finds())


async def test_one_host_cannot_take_all_links(autojump_clock, world, monkeypatch):
    monkeypatch.setattr(links, "MAX_LINKS_PER_HOST", 2)
    hub = await world.node("hub")
    for port in range(1, 5):
        await world.node(f"sybil{port}", "hub", host="crowded", port=port)
    alice = await world.node("alice", "hub")
    await trio.sleep(2)
    assert len(hub.mesh.peers()) == 3
    assert await alice.call(hub) == b"hello"


async def test_a_flood_of_handshakes_from_many_hosts_stops_no_dial_of_ours(autojump_clock, world):
    bob = await world.node("bob")
    alice = await world.node("alice")
    for number in range(600):
        opening = packet.encode_handshake(b"x" * 56, (1, alice.id))
        world.network.send(opening, (f"host{number}", 1), alice.address)
    alice.mesh.set_peers([world.entry("bob")])
    assert await alice.call(bob, timeout=0.5) == b"hello"
    assert alice.counters["dropped_handshake_limit"] == 100


async def test_pingwaves_count_only_from_a_net_neighbour(autojump_clock, world):
    hub = await world.node("hub")
    net = await world.node("net", "hub", seals=False)
    alice = await world.node("alice", "hub")
    await trio.sleep(1)
    for origin, source in ((1, net.address), (2, alice.address), (3, ("stranger", 1))):
        world.network.send(routing.encode_pingwave(origin, 1, 0), source, hub.address)
    await trio.sleep(1)

    def routed(node):
        return [
            node_id
            for node_id in (1, 2, 3)
            if node.mesh._context.routes.get(node_id, trio.current_time())
        ]

    assert routed(hub) == routed(alice) == [1]
    await trio.sleep(90)
    assert routed(hub) == routed(alice) == []


async def test_a_call_in_flight_goes_on_when_the_peer_moves(autojump_clock, world):
    async def slow(_):
        await trio.sleep(7)
        return Response(OK, b"done")

    def behind_a_new_nat_mapping(data, source, to):
        if source == alice.address:
            world.network.send(data, ("moved", 2), to)
        elif to == ("moved", 2):
            world.network._endpoints[alice.address].expect((trio.current_time(), 0, data, source))
        return source == ("moved", 2)

    alice, bob = await world.pair(slow=slow)
    await alice.call(bob)
    world.network.tap = behind_a_new_nat_mapping
    assert await alice.call(bob, service="slow") == b"done"
    assert (bob.view(alice).address, alice.counters["sessions"]) == ("moved:2", 1)


async def test_a_name_is_resolved_again_for_each_dial(autojump_clock, world):
    where = {"bob": ("old", 1)}
    bob = await world.node("bob", host="old")
    alice = await world.node("alice", "bob")

    async def resolve(host, _):
        return [where[host]]

    alice.mesh._context.transport.resolve = resolve
    alice.mesh.set_peers([world.entry("bob", port=2)])
    await alice.call(bob)
    bob.stop()
    bob, where["bob"] = await world.node("bob", host="new"), ("new", 1)
    await trio.sleep(1.1)
    assert await alice.call(bob, timeout=2) == b"hello"


async def test_a_configured_address_is_preferred_while_it_answers(autojump_clock, world):
    await world.node("hub")
    bob = await world.node("bob", "hub", port=2)
    bob.mesh.set_address(HostPort("bob", 2))
    alice = await world.node("alice", "hub", "bob")  # At port 1, where nothing is.
    assert await alice.call(bob, timeout=3) == b"hello"
    assert alice.view(bob).address == "bob:2"

    bob.mesh.set_address(HostPort("elsewhere", 2))
    carol = await world.node("carol", "hub")
    await trio.sleep(2)
    aimed_at = set()
    world.network.tap = lambda _, source, to: aimed_at.add((source, to[0]))
    carol.mesh.set_peers([world.entry("bob", port=2)])
    await carol.call(bob)
    await trio.sleep(2)
    assert (carol.address, "elsewhere") not in aimed_at


async def test_ping_names_the_step_that_fails(autojump_clock, world):
    async def step(node_id):
        return (await alice.mesh.ping(node_id, 2, 3)).failed_at

    hub, alice, bob, carol = await star(world, "alice", "bob", "carol")
    assert (await alice.mesh.ping(bob.id, 3, 3)).round_trips == [pytest.approx(0.002)] * 3
    assert await step(42) == "key"
    carol.mesh.set_address(None)
    await trio.sleep(2)
    carol.stop()
    await trio.sleep(15)
    assert await step(carol.id) == "route"
    alice.mesh.set_peers([world.entry("absent"), world.entry("victim")])
    assert await step(world.entry("absent").node_id) == "handshake"

    impostor = await world.node("mallory", claims="victim")
    alice.mesh.set_peers([world.entry("mallory", named="victim")])
    assert await step(impostor.id) == "identity"

    net = await world.node("net", "alice", seals=False)
    await trio.sleep(1)
    assert await step(net.id) is None
    net.stop()
    assert await step(net.id) == "echo"

    async def resolve(*_):
        return []

    alice.mesh._context.transport.resolve = resolve
    alice.mesh.set_peers([world.entry("nameless")])
    assert await step(world.entry("nameless").node_id) == "resolve"
    assert await step(hub.id) is None


async def test_idle_links_that_were_opened_for_a_call_end_but_for_a_few(
    autojump_clock, world, monkeypatch
):
    monkeypatch.setattr(link, "KEPT_NEIGHBOURS", 3)
    hub, buyer, busy, *sellers = await star(world, "buyer", "busy", "s1", "s2", "s3")
    for seller in (busy, *sellers):
        await buyer.call(seller)
    await trio.sleep(400)
    await busy.call(buyer)
    await trio.sleep(250)
    assert len(buyer.mesh.peers()) == 3
    assert buyer.view(hub)
    assert buyer.view(busy)
    assert sum(len(seller.mesh.peers()) for seller in sellers) == 4
    assert [await buyer.call(seller, timeout=0.1) for seller in sellers] == [b"hello"] * 3


async def test_what_a_relayed_peer_tells_us_itself_is_still_passed_on(autojump_clock, world):
    behind, alice, *_, bob = await chain(world, "behind", "alice", "r1", "r2", "bob")
    await alice.call(bob)
    world.network.tap = lambda data, source, _: source[0] != "r2" or not data.startswith(b"EN")
    bob.mesh.set_metadata({"price": "6"})
    await trio.sleep(1.2)
    assert behind.finds()[bob.id].metadata == {"price": "6"}


async def test_what_a_linked_peer_serves_outlasts_a_full_directory(
    autojump_clock, world, monkeypatch
):
    monkeypatch.setattr(directory, "MAX_ENTRIES", 1)
    hub, *others = await star(world, "alice", "bob")
    assert len(hub.finds()) == 1
    assert [await hub.mesh.supports(other.id, "echo") for other in others] == [True, True]


async def test_withdrawals_of_made_up_nodes_take_little_memory(autojump_clock, world):
    hub, mallory = await star(world, "mallory")
    for number in range(1000):
        event = routing.encode_withdrawal(routing.Withdrawal(number, 1))
        mallory.connection(hub).session.send_unacknowledged(packet.WITHDRAWAL, event)
    await trio.sleep(1)
    assert len(hub.mesh._gossip.neighbours[mallory.id].sequences) == 512


async def test_a_name_is_announced_and_an_unfit_one_is_not_shown(world, autojump_clock):
    alice, bob = await world.pair()
    for name, shown in [("Café 1", "Café 1"), ("a\x1b[2J", None), ("x" * 65, None), (None, None)]:
        bob.mesh.set_name(name)
        await trio.sleep(2)
        assert alice.mesh.announced_name(bob.id) == alice.finds()[bob.id].name == shown

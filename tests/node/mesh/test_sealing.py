"""Who is at the other end of a link, and who else can read it."""

import pytest
import trio

from tallynode.config.model import Peer
from tallynode.node.mesh import peer_store
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.transport import hello, packet, proof
from tallynode.wire.trust import Trust
from tests.node.mesh.conftest import PSK
from tests.support.eavesdrop import overheard

SECRET = b"the merger is on friday"


@pytest.mark.parametrize("seals", [True, False])
async def test_a_relay_reads_a_net_link_and_not_a_sealed_one(autojump_clock, world, seals):
    relay = await world.node("relay")
    bob = await world.node("bob", "relay", seals=seals)
    alice = await world.node("alice", "relay")
    key = world.identity("bob").noise_public
    alice.mesh.set_peers([world.entry("relay"), Peer("bob", bob.id, None, key)])
    carried = []
    world.network.tap = lambda data, _, to: carried.append(data) if to == relay.address else None
    assert await alice.call(bob, SECRET) == SECRET
    assert alice.view(bob).relayed
    seen, opened = overheard(carried, PSK, alice.id, bob.id, key)
    assert seen >= 6
    assert not any(SECRET in data for data in carried)
    if seals:
        assert opened == []
    else:
        assert (len(opened), sum(SECRET in text for text in opened)) == (seen, 2)


@pytest.mark.parametrize("seals", [True, False])
@pytest.mark.parametrize("known_by", ["live link", "pin", "announcement", "config"])
async def test_an_impostor_gets_no_session(autojump_clock, world, known_by, seals):
    await world.node("hub")
    bob = await world.node("bob", "hub")
    if known_by == "config":
        bob.mesh.set_peers([Peer("alice", world.entry("alice").node_id, sealed=True)])
    else:
        alice = await world.node("alice", "hub" if known_by == "announcement" else "bob")
        await trio.sleep(2)
    if known_by == "pin":
        alice.stop()
        await trio.sleep(1000)
        assert not bob.mesh.knows(alice.id)
    mallory = await world.node("mallory", "bob", claims="alice", seals=seals)
    with pytest.raises(CallFailed, match="no link"):
        await mallory.call(bob, timeout=5)
    assert bob.counters["dropped_bad_hello" if seals else "dropped_downgrade"]
    assert bob.requests == []
    if known_by == "live link":
        assert await bob.call(alice, timeout=0.1) == b"hello"
    assert mallory.requests == []


@pytest.mark.parametrize("ended_by", ["announcement", "link", "our dial"])
async def test_an_impostor_that_came_first_is_put_out(autojump_clock, world, ended_by):
    await world.node("hub")
    bob = await world.node("bob", "hub")
    if ended_by == "our dial":
        bob.mesh.set_peers([world.entry("alice")])
    mallory = await world.node("mallory", "bob", claims="alice", seals=False)
    await mallory.call(bob)
    assert bob.requests[0].trust is Trust.CLAIMED
    dials = {"announcement": ["hub"], "link": ["bob"], "our dial": []}[ended_by]
    alice = await world.node("alice", *dials)
    await trio.sleep(3)
    with pytest.raises(CallFailed):
        await mallory.call(bob, timeout=5)
    assert await bob.call(alice) == b"hello"
    assert (len(bob.requests), mallory.requests) == (1, [])


async def test_no_request_crosses_a_sealed_session_before_its_hello(autojump_clock, world):
    bob = await world.node("bob")
    mallory = await world.node("mallory", "bob", claims="alice")
    await trio.sleep(0.1)
    link = mallory.mesh._links.by_node[bob.id]
    link.confirm(link.connections()[0], trio.current_time())  # Mallory skips the hello.
    link.current.subscribed.add("echo")
    with pytest.raises(CallFailed):
        await mallory.call(bob, timeout=1)
    assert (bob.requests, bob.mesh.peers()) == ([], [])
    assert bob.counters["ignored_early_packet"]


async def test_a_pinned_peer_that_answers_as_net_gets_no_call_until_unpinned(autojump_clock, world):
    alice, bob = await world.pair()
    bob.stop()
    bob = await world.node("bob", seals=False)
    await trio.sleep(2)
    with pytest.raises(CallFailed, match=r"no link.*`unpin` it"):
        await alice.call(bob, timeout=400)
    assert (await alice.mesh.ping(bob.id, 1, 3)).failed_at == "identity"
    assert (bob.requests, alice.mesh.forget(bob.id)) == ([], Trust.SEALED)
    assert await alice.call(bob) == b"hello"


async def test_dropping_one_kind_of_handshake_downgrades_nothing(autojump_clock, world):
    world.network.tap = lambda data, *_: not data.startswith(packet.ENVELOPE_MAGIC)
    bob = await world.node("bob")
    await (await world.node("alice", "bob")).call(bob)
    assert bob.requests[0].trust is Trust.SEALED


async def test_a_first_contact_that_misses_one_dial_stands_at_the_next(autojump_clock, world):
    alice = await world.node("alice", "bob")
    await trio.sleep(0.1)
    bob = await world.node("bob")
    await alice.call(bob)
    assert (alice.counters["dials"], bob.counters["dropped_bad_handshake"]) == (2, 0)


def test_a_hello_is_good_for_one_session_role_and_receiver():
    alice, bob = Identity.from_seed(b"a" * 32), Identity.from_seed(b"b" * 32)
    event, digest = hello.encode(alice, bob.node_id, b"h" * 32, initiator=True), b"h" * 32
    right = {"sender": alice.node_id, "receiver": bob.node_id, "digest": digest, "initiator": True}
    assert hello.decode(event, **right) == hello.Hello(alice.entity_id, alice.noise_public)
    for wrong in ({"sender": 1}, {"receiver": 1}, {"digest": bytes(32)}, {"initiator": False}):
        with pytest.raises(Malformed):
            hello.decode(event, **(right | wrong))
    with pytest.raises(Malformed):
        hello.decode(event[:32] + bob.noise_public + event[64:], **right)


async def test_openings_in_a_victims_name_do_not_crowd_out_its_own(autojump_clock, world):
    world.network.delay = (0.2, 0.2)
    bob = await world.node("bob")
    alice = await world.node("alice", "bob")
    await trio.sleep(0.1)
    for port in range(1, 9):
        await world.node(f"m{port}", "bob", claims="alice", host="mallory", port=port)
    assert await alice.call(bob) == b"hello"
    assert alice.counters["dials"] == 1


async def proved_pair(world):
    bob = await world.node("bob")
    net = await world.node("net", "bob", seals=False)
    await net.call(bob)
    net.connection(bob).start_proof(trio.current_time())
    await trio.sleep(0.1)
    await net.call(bob)
    assert [request.trust for request in bob.requests] == [Trust.ANNOUNCED, Trust.PROVED]
    assert bob.mesh.proven(net.id) is Trust.PROVED
    return net, bob


async def test_an_unproved_session_never_takes_a_proved_peers_calls(autojump_clock, world):
    net, bob = await proved_pair(world)
    mallory = await world.node("mallory", "bob", claims="net", seals=False)
    await mallory.call(bob)
    assert bob.requests[-1].trust is Trust.CLAIMED
    mallory.connection(bob).start_proof(trio.current_time())
    await trio.sleep(5)
    assert bob.counters["dropped_bad_proof"]
    assert await bob.call(net, timeout=0.1) == b"hello"
    net.stop()
    await trio.sleep(2)
    with pytest.raises(CallFailed):
        await bob.call(net, timeout=1000)
    assert mallory.requests == []

    mallory.stop()
    net = await world.node("net", "bob", seals=False)
    await net.call(bob)
    net.connection(bob).start_proof(trio.current_time())
    assert await bob.call(net, timeout=1) == b"hello"


async def test_a_claim_does_not_displace_a_live_session_that_we_dialed(autojump_clock, world):
    alice, net = await world.pair(seals=False)
    mallory = await world.node("mallory", "alice", claims="bob", seals=False)
    await mallory.call(alice)
    for pause in (0, 60):
        await trio.sleep(pause)
        await alice.call(net)
    assert (len(net.requests), mallory.requests, alice.counters["dials"]) == (2, [], 1)


async def test_a_proof_from_another_session_is_refused(autojump_clock, world):
    bob = await world.node("bob")
    mallory = await world.node("mallory", "bob", claims="net", seals=False)
    await mallory.call(bob)
    ours, victim = mallory.connection(bob), world.identity("net")

    async def prove(session_id):
        ours.credentials.request_challenge()
        await trio.sleep(0.1)
        challenge = bob.connection(mallory).credentials._challenge
        text = proof.signed_bytes(bob.entity, victim.entity_id, session_id, challenge)
        message = proof.ChallengeResponse(1, victim.entity_id, challenge, victim.sign(text))
        ours.session.send_unacknowledged(packet.PROOF, proof.encode(message))
        await trio.sleep(0.1)
        return bob.connection(mallory).trust

    assert await prove(ours.session.id ^ 1) is Trust.CLAIMED
    assert await prove(ours.session.id) is Trust.PROVED


async def test_pins_are_bounded_and_a_configured_peer_always_gets_one(
    autojump_clock, world, monkeypatch
):
    monkeypatch.setattr(peer_store, "MAX_PINS", 1)
    alice, bob = await world.pair()
    carol, dave = await world.node("carol", "bob"), await world.node("dave")
    bob.mesh.set_peers([world.entry("dave")])
    await trio.sleep(1)
    assert set(bob.mesh.peer_store.pins) == {alice.id, dave.id}
    assert bob.mesh.proven(carol.id) is Trust.SEALED  # For as long as its link lasts.


async def test_a_pinned_peer_that_dials_us_as_net_is_explained(autojump_clock, world, caplog):
    alice, bob = await world.pair()
    bob.mesh.set_peers([Peer("alice", alice.id)])
    alice.stop()
    net = await world.node("alice", "bob", seals=False)
    await trio.sleep(10)
    net.stop()
    await trio.sleep(400)
    assert (await bob.mesh.ping(alice.id, 1, 1)).failed_at == "identity"
    assert caplog.text.count("refused a link in the name of alice") == 1

"""What must be dropped and counted, while good calls go on."""

import pytest
import trio

from tallynode.node.mesh.link import links
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire.transport import announcement, packet

ELSEWHERE = ("elsewhere", 1)


def dropped(node):
    return {name: n for name, n in node.counters.items() if name.startswith("dropped_")}


async def recorded_pair(world, seals=True):
    """A linked pair, and all that Alice has sent."""
    sent = []
    world.network.tap = lambda data, source, _: sent.append(data) if source[0] == "alice" else None
    alice, bob = await world.pair(seals=seals)
    world.network.tap = None
    return alice, bob, sent


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("counter", "change"),
    [
        ("dropped_replay", lambda data: data),
        ("dropped_truncated", lambda data: data[:-1]),
        ("dropped_truncated", lambda data: data[:20]),
        ("dropped_oversized", lambda data: data + bytes(9000)),
        ("dropped_bad_header", lambda data: b""),
        ("dropped_bad_header", lambda data: flip(data, 2)),
        ("dropped_unknown_session", lambda data: flip(data, 24)),
        ("dropped_bad_tag", lambda data: flip(data, 16)),
        ("dropped_bad_tag", lambda data: flip(data, 40)),
        ("dropped_bad_tag", lambda data: flip(data, 90)),
        (
            "dropped_relayed",
            lambda data: packet.encode_envelope(packet.Envelope(8, 0, 1, 2)) + data,
        ),
    ],
)
async def test_a_damaged_or_replayed_request(autojump_clock, world, counter, change):
    alice, bob, sent = await recorded_pair(world, seals=False)
    (request,) = [data for data in sent if data[3] & packet.RELIABLE]
    world.network.send(change(request), ELSEWHERE, bob.address)
    await trio.sleep(0.1)
    assert (dropped(bob), bob.requests) == ({counter: 1}, [])
    assert bob.mesh.peers()[0].address == "alice:1"
    assert await alice.call(bob) == b"hello"


async def test_a_replayed_handshake_displaces_nothing(autojump_clock, world):
    alice, bob, sent = await recorded_pair(world)
    for _ in range(2):  # The second restart makes Bob forget the recorded session.
        alice.stop()
        alice = await world.node("alice", "bob")
        await alice.call(bob)
    bob.requests.clear()
    for datagram in sent * 3:
        world.network.send(datagram, ELSEWHERE, bob.address)
        await trio.sleep(0.1)
    assert await bob.call(alice, timeout=0.1) == b"hello"
    assert (bob.counters["sessions"], bob.requests) == (3, [])


async def test_a_repeated_opening_gets_the_same_reply(autojump_clock, world):
    _, _, sent = await recorded_pair(world)
    bob = await world.node("bob")
    replies = []
    world.network.tap = lambda data, _, to: replies.append(data) if to == ELSEWHERE else None
    for _ in range(2):
        world.network.send(sent[0], ELSEWHERE, bob.address)
    await trio.sleep(0.01)
    first, second = [data for data in replies if data.startswith(packet.ENVELOPE_MAGIC)]
    assert first == second


async def test_the_wrong_mesh_key_gets_no_link(autojump_clock, world):
    bob = await world.node("bob")
    alice = await world.node("alice", "bob", psk=b"x" * 32)
    with pytest.raises(CallFailed, match="no link to bob"):
        await alice.call(bob, timeout=5)
    assert dropped(bob) == {"dropped_bad_handshake": alice.counters["dials"]}
    assert bob.mesh.peers() == []


async def test_one_source_cannot_use_up_the_handshakes(autojump_clock, world):
    bob = await world.node("bob")
    for _ in range(1000):
        world.network.send(packet.encode_handshake(b"x" * 56, (1, bob.id)), ELSEWHERE, bob.address)
    alice = await world.node("alice", "bob")
    assert await alice.call(bob, timeout=0.5) == b"hello"
    assert dropped(bob) == {"dropped_bad_handshake": 20, "dropped_handshake_limit": 980}


async def test_only_listed_peers_get_a_link_beyond_the_limit(autojump_clock, world, monkeypatch):
    monkeypatch.setattr(links, "MAX_LINKS", 1)
    _, bob = await world.pair()
    carol = await world.node("carol", "bob")
    with pytest.raises(CallFailed):
        await carol.call(bob, timeout=3)
    assert bob.counters["dropped_link_limit"]
    bob.mesh.set_peers([world.entry("carol")])
    assert await carol.call(bob) == b"hello"


async def test_nonsense_from_a_peer_that_has_the_keys(autojump_clock, world):
    net = world.net_model("net")
    alice = await world.node("alice", "net")
    await alice.call(net)
    anothers = announcement.encode(world.identity("carol"), 1, 1, ["nrpc:echo"])
    for subprotocol, event, counter in [
        (packet.RPC, b"\x10short", "dropped_bad_frame"),
        (packet.MEMBERSHIP, b"\x09", "dropped_bad_frame"),
        (packet.GRANT, b"short", "dropped_bad_feedback"),
        (packet.ANNOUNCEMENT, b"[" * 8000, "dropped_bad_announcement"),
        (packet.ANNOUNCEMENT, anothers, "dropped_bad_announcement"),
        (packet.WITHDRAWAL, b"short", "dropped_bad_frame"),
        (packet.PROOF, b"\x02", "dropped_bad_frame"),
        (packet.OFFER, b"", "ignored_subprotocol"),
        (packet.RENDEZVOUS, b"", "dropped_bad_frame"),
        (0x0D02, b"", "ignored_subprotocol"),
    ]:
        alice.counters.clear()
        net.send(subprotocol, event)
        await trio.sleep(0.01)
        assert alice.counters == {counter: 1}
    assert not alice.mesh.announces(net.id, "echo")
    assert await alice.call(net) == b"hello"

"""Meshes on the in-memory network, and a peer that has Net's habits."""

import random
from collections import Counter

import pytest
import trio
import trio.testing
from attrs import evolve

from tallynode.config.model import HostPort, Peer
from tallynode.wire.identity import Identity
from tallynode.wire.rpc import frames
from tallynode.wire.rpc.frames import OK, Response
from tallynode.wire.transport import membership, noise, packet
from tallynode.wire.transport.cipher import Cipher
from tallynode.wire.transport.streams import FEEDBACK_STREAM, GRANT_EVENT
from tests.support.netlike import mesh_class
from tests.support.network import Network

PSK = b"k" * 32


class World:
    def __init__(self, seed, nursery):
        self.rng = random.Random(seed)
        self.network = Network(self.rng)
        self.nursery = nursery

    def identity(self, name):
        return Identity.from_seed(name.encode().ljust(32))

    def entry(self, name, port=1, named=None):
        node_id = self.identity(named or name).node_id
        return Peer(name, node_id, HostPort(name, port), self.identity(name).noise_public)

    async def node(
        self, name, *dials, host=None, port=1, psk=PSK, seals=True, claims=None, **services
    ):
        """Start a node. Without `seals` it links as Net does. It poses as the node `claims`."""
        identity = self.identity(name)
        if claims is not None:
            identity = evolve(identity, node_id=self.identity(claims).node_id)
        node = Node(
            self, identity, (host or name, port), [self.entry(other) for other in dials], psk, seals
        )
        for service, handler in ({"echo": node.echo} | services).items():
            node.mesh.serve(service, handler)
        await self.nursery.start(node.run)
        return node

    async def pair(self, seals=True, **services):
        """Alice has dialed Bob and called him once."""
        bob = await self.node("bob", seals=seals, **services)
        alice = await self.node("alice", "bob")
        await alice.call(bob)
        await trio.sleep(0.1)
        bob.requests.clear()
        return alice, bob

    def net_model(self, name):
        model = NetModel(self, name)
        self.nursery.start_soon(model.run)
        return model


class Node:
    def __init__(self, world, identity, address, peers, psk, seals):
        self.id, self.entity, self.address = identity.node_id, identity.entity_id, address
        self.counters = Counter()
        self.requests = []
        self.clock_offset = 0
        self._scope = trio.CancelScope()
        self.stop = self._scope.cancel
        self.mesh = mesh_class(seals)(
            identity=identity,
            psk=psk,
            peers=peers,
            transport=world.network.endpoint(self.address),
            now_ns=lambda: int((1.8e9 + trio.current_time() + self.clock_offset) * 1e9),
            random=world.rng.randbytes,
            counters=self.counters,
        )

    def view(self, other):
        return next((peer for peer in self.mesh.peers() if peer.node_id == other.id), None)

    def finds(self, service="echo"):
        return {node.node_id: node for node in self.mesh.providers(service)}

    def connection(self, other):
        return self.mesh._links.by_node[other.id].current

    async def run(self, task_status):
        with self._scope:
            await self.mesh.run(task_status=task_status)

    async def echo(self, request):
        self.requests.append(request)
        return Response(OK, request.body)

    async def call(self, other, body=b"hello", service="echo", **options):
        return (await self.mesh.call(other.id, service, body, **options)).body


class NetModel:
    """Serves `echo` as Net would: it delivers in strict order, forgets a stream after 300 s,
    never resends, and answers only a caller whose announcement it holds."""

    def __init__(self, world, name):
        self.identity = world.identity(name)
        self.id = self.identity.node_id
        self.pinned = False
        self.refusals = 0
        self.announcements = []
        self.requests = []
        self.lose_responses = 0
        self._endpoint = world.network.endpoint((name, 1))
        self._streams = {}

    def send(self, subprotocol, event, stream_id=FEEDBACK_STREAM, sequence=0, flags=0):
        payload = packet.encode_event(event)
        sealed = self._cipher.seal(flags, subprotocol, 0, stream_id, sequence, 0, payload, 1)
        self._endpoint.send(sealed, self._peer)

    async def run(self):
        opening, self._peer = await self._endpoint.receive()
        envelope, _, sealed = packet.decode(opening)
        accepted = noise.respond(self.identity, PSK, sealed[68:], [envelope.source], b"e" * 32)
        self._cipher = Cipher(accepted.keys)
        reply = packet.encode_handshake(accepted.reply, (self.id, accepted.node_id))
        self._endpoint.send(reply, self._peer)
        while True:
            datagram, _ = await self._endpoint.receive()
            if len(datagram) == packet.PINGWAVE_BYTES:
                continue
            _, header, sealed = packet.decode(datagram)
            payload = self._cipher.open(header, sealed)
            if header.flags & packet.HEARTBEAT:
                self._endpoint.send(self._cipher.seal(0x20, 0, 0, 0, 0, 0, b"", 0), self._peer)
            elif header.stream_id != FEEDBACK_STREAM:
                self._packet(header, payload[4:])

    def _stream(self, stream_id):
        now = trio.current_time()
        stream = self._streams.get(stream_id)
        if stream is None or now - stream["used"] > 300:
            stream = self._streams[stream_id] = {"next": 0, "held": {}, "bounded": False}
        stream["used"] = now
        return stream

    def _packet(self, header, event):
        stream = self._stream(header.stream_id)
        if header.subprotocol == packet.ANNOUNCEMENT and event not in self.announcements:
            if b"hop_count" in event:
                return
            self.announcements.append(event)
            self.pinned = True
        elif header.subprotocol == packet.MEMBERSHIP:
            asked = membership.decode(event)
            reason = 2 if frames.service_of(asked.channel) != "echo" else int(not self.pinned)
            self.refusals += bool(reason)
            self.send(
                packet.MEMBERSHIP,
                membership.SubscriptionAck(asked.nonce, not reason, reason).encode(),
            )
        elif header.subprotocol == packet.RPC:
            if header.flags & packet.BOUNDARY and not stream["bounded"]:
                stream.update(next=header.sequence, bounded=True)
            stream["held"][header.sequence] = event
            while stream["next"] in stream["held"]:
                self._frame(frames.decode(stream["held"].pop(stream["next"])))
                stream["next"] += 1
        self.send(packet.GRANT, GRANT_EVENT.pack(header.stream_id, 0, stream["next"]))

    def _frame(self, request):
        if not isinstance(request, frames.RequestFrame):
            return
        self.requests.append(request)
        channel = frames.reply_hash("echo", request.origin)
        stream = self._stream(channel)
        stream["next"] += 1
        if self.lose_responses:
            self.lose_responses -= 1
        elif self.pinned:
            frame = frames.response_prefix(0, request.call_id, channel)
            frame += frames.encode_response(Response(OK, request.body))
            self.send(packet.RPC, frame, channel, stream["next"] - 1, packet.RELIABLE)


@pytest.fixture
def simulate(monkeypatch):
    """Runs `scenario(world)` on the mock clock. The seed also orders trio's tasks."""
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)

    def run(scenario, seed=0):
        async def main():
            async with trio.open_nursery() as nursery:
                world = World(seed, nursery)
                with trio.fail_after(10_000):
                    await scenario(world)
                nursery.cancel_scope.cancel()
            return world

        monkeypatch.setattr(trio._core._run, "_r", random.Random(seed))
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))

    return run


@pytest.fixture
def world(nursery):
    """A test must also take `autojump_clock` itself, or pytest-trio does not find the clock."""
    return World(0, nursery)

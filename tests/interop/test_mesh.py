"""The mesh over real UDP against real Net nodes."""

import json
import os
import subprocess
import time
import zlib
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

from tallynode.config.model import HostPort, Peer
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed, NoSuchService
from tallynode.node.mesh.udp import open_udp
from tallynode.wire.identity import Identity
from tallynode.wire.rpc.frames import OK, Response
from tallynode.wire.transport import packet
from tallynode.wire.trust import Trust
from tests.support.external import NET_VERSIONS, net_python

PSK = bytes([0x5A]) * 32
US = Identity.from_seed(b"u" * 32)
WHEEL_SEED = b"w" * 32
WHEEL = Identity.from_seed(WHEEL_SEED)
DIALS_US = Peer("wheel", WHEEL.node_id)
LARGEST = 1_048_569

each_version = pytest.mark.parametrize("version", NET_VERSIONS)


def pattern(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


def summary(body):
    return [len(body), zlib.crc32(body)]


class WheelError(Exception):
    pass


class Wheel:
    def __init__(self, process):
        self._process = process

    async def read(self):
        line = b""
        with trio.fail_after(60):
            while not line.endswith(b"\n"):
                line += await self._process.stdout.receive_some() or pytest.fail("the wheel died")
        reply = json.loads(line)
        if "error" in reply:
            raise WheelError(reply["error"])
        return reply["result"]

    async def begin(self, *command):
        await self._process.stdin.send_all(json.dumps(command).encode() + b"\n")

    async def __call__(self, *command):
        await self.begin(*command)
        return await self.read()


@asynccontextmanager
async def real_node(version, port=0):
    script = Path(__file__).with_name("rpc_wheel.py")
    command = [net_python(version), str(script), PSK.hex(), WHEEL_SEED.hex(), str(port)]
    process = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        wheel = Wheel(process)
        address, key = await wheel.read()
        wheel.port = int(address.rpartition(":")[2])
        where = HostPort("127.0.0.1", wheel.port)
        wheel.entry = Peer("wheel", WHEEL.node_id, where, bytes.fromhex(key))
        yield wheel
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdin.aclose()
            await process.stdout.aclose()


class Us:
    """A mesh that serves what the wheel serves, and can lose its next RPC packets."""

    def __init__(self, udp, peers, counters):
        self.address, self.receive_any, self.resolve = udp.address, udp.receive, udp.resolve
        self.is_own_host = udp.is_own_host
        self.counters = counters
        self.requests = []
        self.cancelled = trio.Event()
        self.lose_outgoing = self.lose_incoming = 0
        self._udp = udp
        self.mesh = Mesh(
            identity=US,
            psk=PSK,
            peers=peers,
            transport=self,
            now_ns=time.time_ns,
            random=os.urandom,
            counters=counters,
        )
        for name in ("echo", "pattern", "refuse", "hang"):
            self.mesh.serve(name, getattr(self, name))

    def send(self, datagram, address):
        if self.lose_outgoing and datagram[3] & packet.RELIABLE:
            self.lose_outgoing -= 1
        else:
            self._udp.send(datagram, address)

    async def receive(self):
        while True:
            datagram, source = await self.receive_any()
            is_rpc = datagram.startswith(packet.MAGIC) and datagram[3] & packet.RELIABLE
            if not (self.lose_incoming and is_rpc):
                return datagram, source
            self.lose_incoming -= 1

    async def echo(self, request):
        self.requests.append(request)
        return Response(OK, request.body)

    async def pattern(self, request):
        return Response(OK, pattern(int(request.body)))

    async def refuse(self, request):
        return Response(0x8006, b"pay first", (("why", b"unpaid"),))

    async def hang(self, request):
        try:
            await trio.sleep_forever()
        finally:
            self.cancelled.set()

    async def call(self, service, body, **options):
        return await self.mesh.call(WHEEL.node_id, service, body, **options)


@asynccontextmanager
async def our_node(*peers, port=0):
    counters = Counter()
    async with open_udp(HostPort("127.0.0.1", port), counters) as udp:
        us = Us(udp, peers, counters)
        async with trio.open_nursery() as nursery:
            await nursery.start(us.mesh.run)
            yield us
            nursery.cancel_scope.cancel()


async def dial_us(wheel, us):
    await wheel("connect", str(us.address), US.noise_public.hex(), US.node_id)


async def start(wheel):
    await wheel("start")
    await wheel("serve")


@asynccontextmanager
async def linked(version, how):
    async with real_node(version) as wheel, our_node(DIALS_US) as us:
        if how == "we dial routed":
            await start(wheel)
            us.mesh.set_peers([wheel.entry])
        elif how == "we dial direct":
            await wheel.begin("accept", US.node_id)
            us.mesh.set_peers([wheel.entry])
            await wheel.read()
            await start(wheel)
        elif how == "Net dials direct":
            await dial_us(wheel, us)
            await start(wheel)
        elif how == "Net dials routed":
            us.mesh.set_peers([])
            await start(wheel)
            with pytest.raises(WheelError):
                await wheel("join", f"{us.address}|{US.noise_public.hex()}|{US.node_id}")
        elif how == "both dial":
            await start(wheel)
            us.mesh.set_peers([wheel.entry])
            await dial_us(wheel, us)
        yield wheel, us


async def echo_both_ways(wheel, us):
    assert await us.call("echo", b"forth") == Response(OK, b"forth")
    assert await wheel("call", US.node_id, "echo", "back") == summary(b"back")


@each_version
@pytest.mark.parametrize(
    "how", ["we dial routed", "we dial direct", "Net dials direct", "Net dials routed", "both dial"]
)
async def test_calls_go_both_ways_whoever_dials(version, how):
    async with linked(version, how) as (wheel, us):
        await echo_both_ways(wheel, us)
        (request,) = us.requests
        assert (request.peer, request.entity) == (WHEEL.node_id, WHEEL.entity_id)
        assert await wheel("find", "nrpc:pattern") in (
            [US.node_id, WHEEL.node_id],
            [WHEEL.node_id, US.node_id],
        )
        if how != "both dial":
            assert not [name for name in us.counters if name.startswith("dropped_")]


@each_version
async def test_the_identity_proof_and_the_reflex_request_in_both_roles(version):
    async with linked(version, "Net dials direct") as (wheel, us):
        await echo_both_ways(wheel, us)
        with pytest.raises(WheelError, match=r"(?i)unknown"):  # The channel, after the proof.
            await wheel("prove", US.node_id)
        await echo_both_ways(wheel, us)
        assert [request.trust for request in us.requests] == [Trust.ANNOUNCED, Trust.PROVED]
        assert await wheel("reflex", US.node_id) == f"127.0.0.1:{wheel.port}"
        with trio.fail_after(20):
            while not us.counters["proofs_given"]:  # noqa: ASYNC110 - a counter has no event.
                await trio.sleep(0.05)
        assert json.loads(us.mesh._context.announcer.body(trio.current_time()))[
            "reflex_addr"
        ] == str(us.address)


@each_version
async def test_a_caller_that_serves_nothing_is_made_to_announce_itself(version):
    async with real_node(version) as wheel, our_node(DIALS_US) as us:
        await dial_us(wheel, us)
        await wheel("start")
        await wheel("call", US.node_id, "echo", "")
        assert us.requests[0].entity == WHEEL.entity_id


@each_version
async def test_sizes_statuses_and_cancellation(version):
    async with linked(version, "we dial routed") as (wheel, us):
        for size in (8065, 8066, 22_000, LARGEST):
            assert (await us.call("pattern", b"%d" % size)).body == pattern(size)
            assert await wheel("call", US.node_id, "pattern", str(size)) == summary(pattern(size))
        assert (await us.call("echo", pattern(8052))).body == pattern(8052)

        refusal = await us.call("refuse", b"")
        assert (refusal.status, refusal.body) == (0x8006, b"pay first")
        with pytest.raises(WheelError, match=r"0x8006.*pay first"):
            await wheel("call", US.node_id, "refuse", "")

        for _ in range(40):  # Sixteen refusals would get us barred.
            with pytest.raises(NoSuchService):
                await us.call("absent", b"")
        with pytest.raises(WheelError, match="NoRoute"):
            await wheel("call", US.node_id, "absent", "")

        with pytest.raises(WheelError, match="Timeout"):
            await wheel("call", US.node_id, "hang", "", 1000)
        with trio.fail_after(8):  # Before the handler's own deadline.
            await us.cancelled.wait()
        await echo_both_ways(wheel, us)


@each_version
async def test_credit_does_not_run_out(version):
    async with linked(version, "Net dials direct") as (wheel, us):
        for _ in range(200):
            assert (await us.call("echo", pattern(7000))).body == pattern(7000)
        await wheel("load", US.node_id, 200, 4, "x" * 7000)
        assert len(us.requests) == 200


@each_version
async def test_lost_packets_block_nothing(version):
    async with linked(version, "we dial routed") as (wheel, us):
        await echo_both_ways(wheel, us)
        us.lose_outgoing = 2
        assert (await us.call("pattern", b"5")).body == pattern(5)
        us.lose_outgoing = 3
        assert await wheel("call", US.node_id, "pattern", "50000") == summary(pattern(50_000))
        us.lose_incoming = 1
        assert (await us.call("pattern", b"50000")).body == pattern(50_000)
        assert us.counters["calls_repeated"] >= 1
        us.lose_incoming = 1
        with pytest.raises(WheelError, match="Timeout"):
            await wheel("call", US.node_id, "echo", "lost", 300)
        await echo_both_ways(wheel, us)


@each_version
@pytest.mark.parametrize("same_port", [True, False])
async def test_a_restarted_wheel_that_dials_us_replaces_its_session(version, same_port):
    async with our_node(DIALS_US) as us:
        port = 0
        for _ in range(2):
            async with real_node(version, port) as wheel:
                await dial_us(wheel, us)
                await start(wheel)
                await echo_both_ways(wheel, us)
                port = wheel.port if same_port else 0


@each_version
async def test_a_restarted_wheel_is_dialled_once_we_have_its_new_key(version):
    async with our_node() as us:
        async with real_node(version) as wheel:
            await start(wheel)
            us.mesh.set_peers([wheel.entry])
            await echo_both_ways(wheel, us)
        async with real_node(version) as wheel:
            await start(wheel)
            with pytest.raises(CallFailed):
                await us.call("echo", b"", timeout=2)
            us.mesh.set_peers([wheel.entry])
            await echo_both_ways(wheel, us)


@each_version
async def test_we_get_back_in_after_our_restart(version):
    """Net ignores us until the old session has been silent for 15 s."""
    async with real_node(version) as wheel:
        await start(wheel)
        for _ in range(2):
            async with our_node(wheel.entry) as us:
                await echo_both_ways(wheel, us)


@pytest.mark.slow
@pytest.mark.timeout(420)
async def test_streams_work_after_net_has_forgotten_them():
    async def idle(version, how):
        async with linked(version, how) as (wheel, us):
            for _ in range(3):
                await echo_both_ways(wheel, us)
            before = us.counters.copy()
            await trio.sleep(310)
            for _ in range(3):
                await echo_both_ways(wheel, us)
            for name in ("sessions", "calls_repeated", "ignored_resent"):
                assert us.counters[name] == before[name], name

    async with trio.open_nursery() as nursery:
        for version in NET_VERSIONS:
            for how in ("we dial routed", "Net dials direct"):
                nursery.start_soon(idle, version, how)

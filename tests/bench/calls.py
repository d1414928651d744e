"""The mesh alone, between processes on loopback: a call's CPU, bulk transfer, and a flood.

python -m tests.bench.calls
"""

import multiprocessing
import os
import time
from collections import Counter
from contextlib import asynccontextmanager, contextmanager

import trio

from tallynode.config.model import HostPort, Peer
from tallynode.node.mesh.udp import open_udp
from tallynode.wire.identity import Identity
from tallynode.wire.rpc.frames import OK, RequestFrame, Response, encode_request
from tallynode.wire.transport.packet import RPC
from tests.support.netlike import mesh_class

SERVER, CLIENT, FLOODER = (Identity.from_seed(letter * 32) for letter in (b"s", b"c", b"f"))
FLOOD_SECS = 3
# Name, calls, how many at once, bytes of each request.
LOADS = [
    ("one at a time", 5_000, 1, 100),
    ("64 at once", 32_000, 64, 100),
    ("256 KiB, 4 at once", 1_024, 4, 256 << 10),
]


@asynccontextmanager
async def running(identity, peers, native, **services):
    counters = Counter()
    async with open_udp(HostPort("127.0.0.1", 0), counters) as udp, trio.open_nursery() as nursery:
        mesh = mesh_class(native)(
            identity=identity,
            psk=bytes(32),
            peers=peers,
            transport=udp,
            now_ns=time.time_ns,
            random=os.urandom,
            counters=counters,
        )
        for name, handler in services.items():
            mesh.serve(name, handler)
        await nursery.start(mesh.run)
        yield mesh, udp.address
        nursery.cancel_scope.cancel()


async def serve(pipe, native):
    async def sink(request):
        return Response(OK, request.body[:100])

    async def cpu(request):
        return Response(OK, str(time.process_time()).encode())

    async with running(SERVER, [], native, sink=sink, cpu=cpu) as (_, address):
        pipe.send(address)
        await trio.sleep_forever()


async def flood(pipe, peer):
    """A node that sends requests as fast as it can, and waits for no answer."""
    async with running(FLOODER, [peer], True) as (mesh, _):
        await mesh.call(SERVER.node_id, "sink", b"")
        session = mesh._links.by_node[SERVER.node_id].current.session
        pipe.send(None)
        sent, ends = 0, time.monotonic() + FLOOD_SECS
        while time.monotonic() < ends:
            sent += 1
            session.send_control(RPC, encode_request(RequestFrame(1, sent, "sink", 0, 0, (), b"")))
        pipe.send(sent)


@contextmanager
def process(main, *arguments):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(
        target=trio.run, args=(main, theirs, *arguments)
    )
    child.start()
    try:
        yield ours
    finally:
        child.kill()
        child.join()


async def measure_under_flood(peer):
    async with running(CLIENT, [peer], True) as (mesh, _):
        await mesh.call(SERVER.node_id, "sink", b"")
        with process(flood, peer) as pipe:
            await trio.to_thread.run_sync(pipe.recv)
            waits = []
            while not pipe.poll():
                began = time.monotonic()
                assert (await mesh.call(SERVER.node_id, "sink", b"")).status == OK
                waits.append(1000 * (time.monotonic() - began))
            waits.sort()
            print(
                f"beside a flood of {pipe.recv() / FLOOD_SECS:,.0f} requests/s: {len(waits)} calls,"
                f" median {waits[len(waits) // 2]:.1f} ms, longest {waits[-1]:.0f} ms"
            )


async def measure(peer, native):
    async with running(CLIENT, [peer], native) as (mesh, _):

        async def clocks():
            theirs = float((await mesh.call(SERVER.node_id, "cpu", b"")).body)
            return time.process_time(), theirs, time.monotonic()

        async def repeat(count, body):
            for _ in range(count):
                assert (await mesh.call(SERVER.node_id, "sink", body)).status == OK

        for name, calls, at_once, size in LOADS if native else LOADS[:2]:
            before = await clocks()
            async with trio.open_nursery() as nursery:
                for _ in range(at_once):
                    nursery.start_soon(repeat, calls // at_once, bytes(size))
            ours, theirs, wall = (
                (b - a) / calls for a, b in zip(before, await clocks(), strict=True)
            )
            print(
                f"{'tallynode' if native else 'Net'} wire, {name}: CPU a call {ours * 1e6:.0f} µs"
                f" calling, {theirs * 1e6:.0f} µs serving; {1 / wall:,.0f} calls/s,"
                f" {size / wall / 2**20:.1f} MiB/s"
            )


def main():
    for native in (False, True):
        with process(serve, native) as pipe:
            peer = Peer("server", SERVER.node_id, pipe.recv(), SERVER.noise_public)
            trio.run(measure, peer, native)
            if native:
                trio.run(measure_under_flood, peer)


if __name__ == "__main__":
    main()

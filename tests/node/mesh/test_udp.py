import socket
from collections import Counter

import pytest
import trio

from tallynode.config.model import HostPort
from tallynode.node.mesh.udp import BATCH, open_udp

LOOPBACK = HostPort("127.0.0.1", 0)


def has_ipv6():
    try:
        with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sock:
            sock.bind(("::1", 0))
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", *["::1"] * has_ipv6()])
async def test_a_datagram_and_its_reply(host):
    listen = HostPort(host, 0)
    async with open_udp(listen, Counter()) as one, open_udp(listen, Counter()) as other:
        (address,) = await one.resolve(host, other.address.port)
        one.send(b"ping", address)
        with trio.fail_after(10):
            datagram, source = await other.receive()
            other.send(datagram + b" pong", source)
            assert await one.receive() == (b"ping pong", address)


async def test_a_port_in_use_is_an_error():
    async with open_udp(LOOPBACK, Counter()) as udp:
        with pytest.raises(OSError, match="in use"):
            async with open_udp(udp.address, Counter()):
                pass


async def test_socket_errors_end_nothing():
    counters = Counter()
    async with open_udp(LOOPBACK, counters) as udp:
        async with open_udp(LOOPBACK, counters) as gone:
            closed = ("127.0.0.1", gone.address.port)
        own = ("127.0.0.1", udp.address.port)
        udp.send(b"to a closed port", closed)
        udp.send(bytes(70_000), own)
        assert await udp.resolve("::1", 1) == []
        assert await udp.resolve("not..a..name", 1) == []
        udp.send(b"still here", own)
        with trio.fail_after(10):
            assert await udp.receive() == (b"still here", own)
    assert counters == {"socket_errors": 1}


async def test_a_full_socket_does_not_starve_other_tasks():
    received = 0

    async def drain():
        nonlocal received
        while True:
            await udp.receive()
            received += 1

    async with open_udp(LOOPBACK, Counter()) as udp, trio.open_nursery() as nursery:
        for _ in range(4 * BATCH):
            udp.send(b"x", ("127.0.0.1", udp.address.port))
        nursery.start_soon(drain)
        while not received:
            await trio.lowlevel.checkpoint()
        assert received <= 2 * BATCH
        nursery.cancel_scope.cancel()

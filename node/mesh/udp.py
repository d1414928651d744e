"""The real network: one unconnected UDP socket."""

import socket
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from tallynode.config.model import HostPort
from tallynode.node.mesh.inbox import Inbox
from tallynode.node.mesh.transport import Address
from tallynode.wire.transport.packet import ENVELOPE_BYTES, MAX_PACKET_BYTES

SOCKET_BUFFER_BYTES = 8 << 20  # The kernel caps this at net.core.rmem_max and wmem_max.
BATCH = 32  # Datagrams handled before other tasks get a turn.
READ_BATCH = 1024  # Reading is cheap, and must outrun a flood.
ERROR_PAUSE_SECS = 0.01
_READ_BYTES = ENVELOPE_BYTES + MAX_PACKET_BYTES + 1  # One more, so that too long shows.


class UdpTransport:
    """Uses the socket directly, because trio's wrapper visits the scheduler for each datagram."""

    def __init__(self, sock: socket.socket, counters: Counter[str]) -> None:
        self.address = HostPort(*sock.getsockname()[:2])
        self._socket = sock
        self._counters = counters
        self._inbox = Inbox()
        self._turn_left = 0
        self._drained = True

    def send(self, datagram: bytes, address: Address) -> None:
        try:
            self._socket.sendto(datagram, address)
        except OSError:
            self._counters["socket_errors"] += 1

    async def receive(self) -> tuple[bytes, Address]:
        while not (self._turn_left and self._inbox.size):
            if self._drained and not self._inbox.size:
                await trio.lowlevel.wait_readable(self._socket)
            else:
                await trio.lowlevel.checkpoint()
            self._turn_left = BATCH
            try:
                self._read()
            except OSError:
                self._counters["socket_errors"] += 1
                await trio.sleep(ERROR_PAUSE_SECS)
        self._turn_left -= 1
        return self._inbox.take()

    async def resolve(self, host: str, port: int) -> Address | None:
        try:
            found = await trio.socket.getaddrinfo(
                host, port, self._socket.family, socket.SOCK_DGRAM, flags=socket.AI_V4MAPPED
            )
        except (OSError, UnicodeError):
            return None
        return str(found[0][4][0]), port

    def _read(self) -> None:
        self._drained = False
        try:
            for _ in range(READ_BATCH):
                datagram, source = self._socket.recvfrom(_READ_BYTES)
                if not self._inbox.put(datagram, source[:2]):
                    self._counters["dropped_inbox_limit"] += 1
        except BlockingIOError:
            self._drained = True


@asynccontextmanager
async def open_udp(listen: HostPort, counters: Counter[str]) -> AsyncIterator[UdpTransport]:
    """Raises OSError if it cannot bind. A name with both kinds of address gets its IPv4 one."""
    try:
        found = await trio.socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_DGRAM)
    except UnicodeError as error:
        raise OSError(f"{listen.host!r} is not a host name") from error
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        sock.bind(address)
        try:
            yield UdpTransport(sock, counters)
        finally:
            trio.lowlevel.notify_closing(sock)

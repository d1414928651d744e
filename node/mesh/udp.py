"""The mesh's interface to the network, and its implementation on one UDP socket."""

import socket
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

import trio

from tallynode.config.model import HostPort
from tallynode.wire.transport.packet import ENVELOPE_BYTES, MAX_PACKET_BYTES

SOCKET_BUFFER_BYTES = 8 << 20  # The kernel caps this at net.core.rmem_max and wmem_max.
BATCH = 32  # This many datagrams are handled before other tasks get a turn.
READ_BATCH = 1024  # Reading is cheaper than handling, and must keep up with a flood.
ERROR_PAUSE_SECS = 0.01
# One byte more than the largest valid datagram, so that an oversized datagram can be recognized.
_READ_BYTES = ENVELOPE_BYTES + MAX_PACKET_BYTES + 1

# The limits of the inbox.
MAX_BYTES_PER_SOURCE = 4 << 20
MAX_BYTES = 32 << 20
CROWDED_BYTES_PER_SOURCE = 64 << 10  # This limit applies while the inbox is more than half full.
DATAGRAM_COST_BYTES = 256  # The memory that a queued datagram takes besides its data.

Address = tuple[str, int]  # An IP address and a port.


class Transport(Protocol):
    """Sends and receives datagrams. A simulation supplies an in-memory implementation."""

    def send(self, datagram: bytes, address: Address) -> None:
        """Never blocks and never raises: a datagram that cannot be sent is counted and lost."""

    async def receive(self) -> tuple[bytes, Address]: ...

    async def resolve(self, host: str, port: int) -> Address | None:
        """Return the address at which this transport reaches a host, or None if there is none."""


class _Queue(deque[bytes]):
    size = 0


class Inbox:
    """Datagrams that have been read from the socket and not yet handled, queued by source.

    The kernel's queue is first come, first served, so there one flooding source would push out
    everyone else's datagrams. Here the sources take turns, a flood fills only its own queue, and
    the excess is dropped before any work is spent on decrypting it.
    """

    def __init__(self) -> None:
        self.size = 0
        self._queues: dict[Address, _Queue] = {}
        self._turns: deque[Address] = deque()

    def put(self, datagram: bytes, source: Address) -> bool:
        """Queue a datagram. Return False if there is no room."""
        cost = len(datagram) + DATAGRAM_COST_BYTES
        if self.size + cost > MAX_BYTES:
            return False
        queue = self._queues.get(source)
        limit = MAX_BYTES_PER_SOURCE if 2 * self.size < MAX_BYTES else CROWDED_BYTES_PER_SOURCE
        if queue is None:
            queue = self._queues[source] = _Queue()
            self._turns.append(source)
        elif queue.size + cost > limit:
            return False
        queue.append(datagram)
        queue.size += cost
        self.size += cost
        return True

    def take(self) -> tuple[bytes, Address]:
        source = self._turns.popleft()
        queue = self._queues[source]
        datagram = queue.popleft()
        cost = len(datagram) + DATAGRAM_COST_BYTES
        queue.size -= cost
        self.size -= cost
        if queue:
            self._turns.append(source)
        else:
            del self._queues[source]
        return datagram, source


class UdpTransport:
    """A `Transport` on one unconnected UDP socket.

    The socket is used directly, because trio's wrapper enters the scheduler for each datagram.
    """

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
    """Bind a socket, or raise OSError. A name with IPv4 and IPv6 addresses is bound on IPv4."""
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

"""The mesh's interface to the network, and its implementation on one UDP socket."""

import socket
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

import trio

from tallynode.config.model import HostPort
from tallynode.node.support import udp_socket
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

MAX_SOURCES = 16384  # For this many sources, we remember which of our addresses they sent to.
_IP_PKTINFO = 8  # Python 3.11 has no name for this socket option.
_PKTINFO_SPACE = socket.CMSG_SPACE(20)

Address = tuple[str, int]  # An IP address and a port.


class Transport(Protocol):
    """Sends and receives datagrams. A simulation supplies an in-memory implementation."""

    def send(self, datagram: bytes, address: Address) -> None:
        """Never blocks and never raises: a datagram that cannot be sent is counted and lost."""

    async def receive(self) -> tuple[bytes, Address]: ...

    async def resolve(self, host: str, port: int) -> list[Address]:
        """Return all addresses of a host that this transport can send to, the best one first."""

    def is_own_host(self, ip: str) -> bool:
        """Return whether an IP address belongs to this host."""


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


def _send_from(level: int, kind: int, pktinfo: bytes) -> tuple[int, int, bytes]:
    """Turn a received datagram's packet information into a choice of source address.

    The interface index is cleared so that the routing table still chooses the interface. Only an
    IPv6 link-local address keeps the index, since such an address means nothing without it.
    """
    if level == socket.IPPROTO_IP:
        return level, kind, bytes(4) + pktinfo[4:]
    return level, kind, pktinfo if pktinfo.startswith(b"\xfe\x80") else pktinfo[:16] + bytes(4)


class UdpTransport:
    """A `Transport` on one unconnected UDP socket.

    The socket is used directly, because trio's wrapper enters the scheduler for each datagram.

    A socket on a wildcard address sends to each peer from the address that the peer last sent to.
    The kernel might choose another of this host's addresses, which the peer's NAT or stateful
    firewall would not let in.
    """

    def __init__(self, sock: socket.socket, counters: Counter[str]) -> None:
        self.address = HostPort(*sock.getsockname()[:2])
        self._socket = sock
        self._counters = counters
        self._inbox = Inbox()
        self._turn_left = 0
        self._drained = True
        # The packet information of each source's last datagram. Only a wildcard socket gets any.
        self._arrived_at: OrderedDict[Address, tuple[int, int, bytes]] = OrderedDict()

    def send(self, datagram: bytes, address: Address) -> None:
        try:
            if arrived_at := self._arrived_at.get(address):
                self._socket.sendmsg([datagram], [_send_from(*arrived_at)], 0, address)
            else:
                self._socket.sendto(datagram, address)
        except OSError as error:
            if not isinstance(error, BlockingIOError):
                self._arrived_at.pop(address, None)  # This host may have lost that address.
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

    async def resolve(self, host: str, port: int) -> list[Address]:
        # These flags give an IPv6 socket a name's IPv4 addresses as well as its IPv6 addresses.
        flags = socket.AI_V4MAPPED | socket.AI_ALL
        try:
            found = await trio.socket.getaddrinfo(
                host, port, self._socket.family, socket.SOCK_DGRAM, flags=flags
            )
        except (OSError, UnicodeError):
            return []
        return list(dict.fromkeys((str(entry[4][0]), port) for entry in found))

    def is_own_host(self, ip: str) -> bool:
        return udp_socket.is_own_host(ip)

    def _read(self) -> None:
        self._drained = False
        try:
            for _ in range(READ_BATCH):
                datagram, pktinfo, _, sender = self._socket.recvmsg(_READ_BYTES, _PKTINFO_SPACE)
                source = sender[:2]
                if not self._inbox.put(datagram, source):
                    self._counters["dropped_inbox_limit"] += 1
                elif pktinfo:
                    self._remember_arrival(source, pktinfo[0])
        except BlockingIOError:
            self._drained = True

    def _remember_arrival(self, source: Address, pktinfo: tuple[int, int, bytes]) -> None:
        self._arrived_at[source] = pktinfo
        self._arrived_at.move_to_end(source)
        if len(self._arrived_at) > MAX_SOURCES:
            self._arrived_at.popitem(last=False)


@asynccontextmanager
async def open_udp(listen: HostPort, counters: Counter[str]) -> AsyncIterator[UdpTransport]:
    """Bind a socket, or raise OSError."""
    with await trio.to_thread.run_sync(udp_socket.bind_udp, listen) as sock:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        if sock.getsockname()[0] == "0.0.0.0":
            sock.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, True)
        elif sock.getsockname()[0] == "::":
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, True)
        try:
            yield UdpTransport(sock, counters)
        finally:
            trio.lowlevel.notify_closing(sock)

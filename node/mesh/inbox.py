"""Datagrams read from the socket and not yet handled. Their sources take turns."""

from collections import deque

from tallynode.node.mesh.transport import Address

MAX_BYTES_PER_SOURCE = 4 << 20
MAX_BYTES = 32 << 20
CROWDED_BYTES_PER_SOURCE = 64 << 10  # The limit while the inbox is more than half full.
DATAGRAM_COST_BYTES = 256  # What a queued datagram takes besides its data.


class _Queue(deque[bytes]):
    size = 0


class Inbox:
    """The kernel's queue is first come, first served, so there a flood would push out everyone.

    Here it fills only its own queue, and what it loses has cost no decryption.
    """

    def __init__(self) -> None:
        self.size = 0
        self._queues: dict[Address, _Queue] = {}
        self._turns: deque[Address] = deque()

    def put(self, datagram: bytes, source: Address) -> bool:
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

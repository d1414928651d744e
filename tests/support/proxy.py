"""A bad network between real sockets on loopback."""

import heapq
import itertools
import random
import select
import socket
import threading
import time
from collections import Counter

from tallynode.wire.transport.packet import ENVELOPE_BYTES, ENVELOPE_MAGIC
from tests.support.network import IP_AND_UDP_BYTES


class LossyProxy:
    """Carries datagrams between `target` and whoever else last wrote to `address`.

    A datagram's size is counted with IPv6 and UDP headers, and with a routing header even if it has
    none. Each has a delay of its own, so they overtake each other.
    """

    def __init__(self, target, *, loss=0.2, duplication=0.05, delay=(0.08, 0.12), mtu=1280):
        host, port = target.rsplit(":", 1)
        self.counts = Counter()
        self._target, self._client = (host, int(port)), None
        self._loss, self._duplication, self._delay, self._mtu = loss, duplication, delay, mtu
        self._rng = random.Random(0)
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        self._socket.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self._stopping = False
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()
        self._socket.close()

    def _run(self):
        held, order = [], itertools.count()
        while not self._stopping:
            while held and held[0][0] <= time.monotonic():
                self._socket.sendto(*heapq.heappop(held)[2:])
            wait = max(0, held[0][0] - time.monotonic()) if held else 0.1
            if not select.select([self._socket], [], [], wait)[0]:
                continue
            datagram, source = self._socket.recvfrom(65536)
            if source != self._target:
                self._client = source
            destination = self._client if source == self._target else self._target
            for _ in range(self._copies(datagram) if destination else 0):
                at = time.monotonic() + self._rng.uniform(*self._delay)
                heapq.heappush(held, (at, next(order), datagram, destination))

    def _copies(self, datagram):
        routing = 0 if datagram.startswith(ENVELOPE_MAGIC) else ENVELOPE_BYTES
        if len(datagram) + routing + IP_AND_UDP_BYTES > self._mtu:
            verdict, copies = "too large", 0
        elif self._rng.random() < self._loss:
            verdict, copies = "lost", 0
        elif self._rng.random() < self._duplication:
            verdict, copies = "doubled", 2
        else:
            verdict, copies = "carried", 1
        self.counts[verdict] += 1
        return copies

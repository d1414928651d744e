"""A network in memory, for trio's mock clock. All of its randomness is from one generator."""

import hashlib
import heapq
import itertools
import math

import trio

IP_AND_UDP_BYTES = 48


class Network:
    """Addresses are (host, port). `loss`, `duplication` and `delay` may change at any time.

    A datagram that takes more than `mtu` bytes with IPv6 and UDP headers is lost. With
    `bytes_per_sec`, all that go to one address share a line of that speed, and are lost when more
    than `queue_secs` of them wait for it.

    `digest` covers every delivery and its time. `tap`, if set, is called with (datagram, source,
    destination) for each one sent, and loses it by returning False.
    """

    def __init__(self, rng, endpoint_class=None):
        self.rng = rng
        self.loss = 0.0
        self.duplication = 0.0
        self.delay = (0.001, 0.001)
        self.mtu = math.inf
        self.bytes_per_sec = None
        self.queue_secs = 0.05
        self.overflows = 0
        self.tap = None
        self.delivered = 0
        self._hash = hashlib.sha256()
        self._endpoint_class = endpoint_class or Endpoint
        self._endpoints = {}
        self._cuts = set()
        self._line_free_at = {}
        self._order = itertools.count()

    @property
    def digest(self):
        return self._hash.hexdigest()

    def endpoint(self, address):
        """Replaces any endpoint there, as a restart does: the old one can no longer send."""
        endpoint = self._endpoints[address] = self._endpoint_class(self, address)
        return endpoint

    def partition(self, a, b):
        self._cuts |= {(a, b), (b, a)}

    def heal(self):
        self._cuts.clear()

    def send(self, datagram, source, destination):
        if self.tap is not None and self.tap(datagram, source, destination) is False:
            return
        target = self._endpoints.get(destination)
        if target is None or (source, destination) in self._cuts or self.rng.random() < self.loss:
            return
        size, leaves = len(datagram) + IP_AND_UDP_BYTES, trio.current_time()
        if size > self.mtu:
            return
        if self.bytes_per_sec is not None:
            starts = max(leaves, self._line_free_at.get(destination, leaves))
            if starts > leaves + self.queue_secs:
                self.overflows += 1
                return
            leaves = self._line_free_at[destination] = starts + size / self.bytes_per_sec
        for _ in range(2 if self.rng.random() < self.duplication else 1):
            arrival = leaves + self.rng.uniform(*self.delay)
            target.expect((arrival, next(self._order), datagram, source))

    def is_live(self, endpoint):
        return self._endpoints[endpoint.address] is endpoint

    def record(self, arrival, datagram, source, destination):
        self.delivered += 1
        self._hash.update(repr((arrival, source, destination)).encode() + datagram)


class Endpoint:
    def __init__(self, network, address):
        self.address = address
        self._network = network
        self._arriving = []
        self._wait = trio.CancelScope()

    def send(self, datagram, address):
        if self._network.is_live(self):
            self._network.send(datagram, self.address, address)

    async def receive(self):
        await self._wait_for_arrival()
        arrival, _, datagram, source = heapq.heappop(self._arriving)
        self._network.record(arrival, datagram, source, self.address)
        return datagram, source

    async def resolve(self, host, port):
        await trio.lowlevel.checkpoint()
        return [(host, port)]

    def is_own_host(self, ip):
        return ip == self.address[0]

    def expect(self, delivery):
        heapq.heappush(self._arriving, delivery)
        self._expect_by(self._arriving[0][0])

    async def _wait_for_arrival(self):
        await trio.lowlevel.checkpoint()
        while not self._arriving or self._arriving[0][0] > trio.current_time():
            with trio.move_on_at(
                self._arriving[0][0] if self._arriving else math.inf
            ) as self._wait:
                await trio.sleep_forever()

    def _expect_by(self, arrival):
        self._wait.deadline = arrival

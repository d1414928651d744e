"""Two native sessions back to back, with every datagram in the test's hands."""

import heapq
import itertools
import math
import random
from collections import Counter

import pytest

from tallynode.wire.session import (
    MAX_REASSEMBLY_BYTES,
    PACKET_BURST,
    PACKETS_PER_SEC,
    RESERVE_BYTES,
    Session,
)
from tallynode.wire.transport import packet
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.native import layout
from tallynode.wire.transport.native.layout import CHUNK, HEAD, MAX_MESSAGE_BYTES, UNIT_BYTES
from tallynode.wire.transport.native.sender import MAX_PROBE_PAUSE_SECS
from tallynode.wire.transport.noise import SessionKeys
from tallynode.wire.transport.packet import Dropped

TOTAL = 64 << 20


class Pair:
    def __init__(self, seed=0, loss=0.0, mtu=math.inf, delay=(0.001, 0.001)):
        self.rng, self.loss, self.mtu, self.delay = random.Random(seed), loss, mtu, delay
        self.now = 0.0
        self.budgets = [Budget(TOTAL), Budget(TOTAL)]
        self.got = [[], []]
        self.dropped = Counter()
        self._due = [0.0, 0.0]
        self._flying = []
        self._order = itertools.count()
        self.ends = [self._end(0, b"a", b"b"), self._end(1, b"b", b"a")]

    def _end(self, side, send, receive):
        def emit(datagram):
            if len(datagram) <= self.mtu and self.rng.random() >= self.loss:
                for _ in range(1 + (self.rng.random() < self.loss)):
                    at = self.now + self.rng.uniform(*self.delay)
                    heapq.heappush(self._flying, (at, next(self._order), 1 - side, datagram))

        def wake(at):
            self._due[side] = min(self._due[side], at)

        keys = SessionKeys(1, send * 32, receive * 32, sealed=True)
        return Session(keys, 0, self.budgets[side], emit, wake, 0.0)

    def send(self, side, data, subprotocol=packet.RPC):
        return self.ends[side]._send_native(subprotocol, data, self.now)

    def run(self, seconds):
        until = self.now + seconds
        while (at := min(*self._due, self._flying[0][0] if self._flying else math.inf)) < until:
            self.now = max(self.now, at)
            if at in self._due:
                side = self._due.index(at)
                self._due[side] = self.ends[side].tick(self.now)
                assert self._due[side] > self.now
                continue
            _, _, side, datagram = heapq.heappop(self._flying)
            _, header, sealed = packet.decode(datagram)
            try:
                payload = self.ends[side].cipher.open(header, sealed)
                events = self.ends[side].receive(header, payload, self.now)
            except Dropped as dropped:
                self.dropped[dropped.counter] += 1
            else:
                self.got[side] += [(header.subprotocol, event) for event in events]
        self.now = until


def inject(session, number, *chunks, now=0.0):
    payload = HEAD.pack(0, 0, 0, 0, 0) + b"".join(
        CHUNK.pack(message, total, first, len(data)) + data
        for message, total, first, data in chunks
    )
    header = packet.Header(0, 0, 0, 0, 0, 1, layout.STREAM, number, 0, len(payload), 0)
    return session.receive(header, payload, now)


@pytest.mark.parametrize("seed", range(12))
def test_each_message_arrives_once_however_the_path_changes(seed):
    pair = Pair(seed)
    rng, sent = pair.rng, [[], []]
    sizes = [1, 100, UNIT_BYTES - 1, UNIT_BYTES, UNIT_BYTES + 1, 7 * UNIT_BYTES, 9000, 100_000]
    for _ in range(12):
        pair.loss = rng.choice([0, 0.05, 0.2, 0.5, 1])
        pair.mtu = rng.choice([1214, math.inf])
        pair.delay = rng.choice([(0.0001, 0.0002), (0.05, 0.15), (0.0, 1.0)])
        for _ in range(rng.randrange(20)):
            side, subprotocol = rng.randrange(2), rng.choice([packet.RPC, 0x7A01])
            data = rng.randbytes(rng.choice(sizes))
            assert pair.send(side, data, subprotocol)
            sent[1 - side].append((subprotocol, data))
        pair.run(rng.choice([0.001, 0.1, 3]))
    pair.loss, pair.mtu, pair.delay = 0.2, 1214, (0.08, 0.12)
    pair.run(55)
    assert [Counter(messages) for messages in pair.got] == [Counter(messages) for messages in sent]
    assert [budget.left for budget in pair.budgets] == [TOTAL, TOTAL]


def test_datagrams_grow_where_they_can_and_shrink_when_the_path_narrows():
    pair = Pair()
    sizes = []
    for mtu in (1214, math.inf, 1214, math.inf):
        pair.mtu = mtu
        pair.run(MAX_PROBE_PAUSE_SECS)
        for _ in range(10):
            message = pair.send(0, bytes(20_000))
            pair.run(0.5)
            assert message.settled
        sizes.append(pair.ends[0]._sender.path.payload_bytes + packet.OVERHEAD_BYTES)
    assert sizes == [1214, 8192, 1214, 8192]


def test_a_round_trip_longer_than_any_timeout_is_measured():
    pair = Pair(delay=(1.5, 1.5))
    message = pair.send(0, bytes(50_000))
    pair.run(20)
    assert message.settled
    assert pair.ends[0].round_trip.smoothed == pytest.approx(3, abs=0.05)


def test_a_lost_message_holds_back_only_so_many_later_ones(monkeypatch):
    for module in ("sender", "receiver"):
        monkeypatch.setattr(f"tallynode.wire.transport.native.{module}.MESSAGE_SPAN", 8)
    pair = Pair(loss=0.3)
    for index in range(300):
        pair.send(0, bytes(600) + b"%d" % index)
    pair.run(60)
    assert len(set(pair.got[1])) == len(pair.got[1]) == 300
    assert "dropped_reassembly_limit" not in pair.dropped


def test_an_outage_does_not_grow_the_record_of_packets(monkeypatch):
    monkeypatch.setattr("tallynode.wire.transport.native.sender.PACKET_SPAN", 32)
    pair = Pair(loss=1)
    message = pair.send(0, bytes(5000))
    pair.run(200)
    assert len(pair.ends[0]._sender._flight) <= 32
    pair.loss = 0
    pair.run(3)
    assert message.settled


def test_unfinished_messages_are_bounded_and_expire():
    pair = Pair()
    session, room = pair.ends[0], MAX_REASSEMBLY_BYTES // MAX_MESSAGE_BYTES
    for index in range(room):
        inject(session, index, (index, MAX_MESSAGE_BYTES, 0, bytes(UNIT_BYTES)))
    with pytest.raises(Dropped, match="dropped_reassembly_limit"):
        inject(session, room, (room, MAX_MESSAGE_BYTES, 0, bytes(UNIT_BYTES)))
    assert pair.budgets[0].left == TOTAL - room * MAX_MESSAGE_BYTES + RESERVE_BYTES
    session.tick(61.0)
    assert pair.budgets[0].left == TOTAL


def test_when_others_hold_all_the_room_short_messages_pass_and_long_ones_wait():
    pair = Pair()
    assert pair.budgets[1].take(TOTAL)
    long = pair.send(0, bytes(200_000))
    pair.run(1)
    short = pair.send(0, bytes(9000))
    pair.run(10)
    assert (short.settled, long.settled) == (True, False)
    pair.budgets[1].give_back(TOTAL)
    pair.run(10)
    assert [len(data) for _, data in pair.got[1]] == [9000, 200_000]


def test_closing_gives_back_all_room():
    pair = Pair()
    pair.send(0, bytes(500_000))
    pair.run(0.002)
    assert all(budget.left < TOTAL for budget in pair.budgets)
    for end in pair.ends:
        end.close()
    assert [budget.left for budget in pair.budgets] == [TOTAL, TOTAL]


@pytest.mark.parametrize(
    "chunk",
    [
        (1, MAX_MESSAGE_BYTES + 1, 0, bytes(UNIT_BYTES)),
        (1, 5000, 0, bytes(UNIT_BYTES - 1)),
        (1, 5000, 5, bytes(UNIT_BYTES)),
        (1, 10, 0, bytes(11)),
        (1, 0, 0, b""),
        (0, 6000, 1, bytes(UNIT_BYTES)),
    ],
)
def test_a_chunk_that_does_not_fit_its_message_is_refused(chunk):
    session = Pair().ends[0]
    inject(session, 0, (0, 5000, 0, bytes(UNIT_BYTES)))
    with pytest.raises(Dropped, match="dropped_bad_chunk"):
        inject(session, 1, chunk)


def test_a_net_peer_cannot_use_these_packets():
    session = Pair().ends[0]
    session._native = False
    with pytest.raises(Dropped, match="ignored_subprotocol"):
        inject(session, 0, (0, 1, 0, b"x"))


def test_a_session_takes_only_so_many_packets_a_second():
    session = Pair().ends[0]
    for number in range(PACKET_BURST):
        inject(session, number)
    with pytest.raises(Dropped, match="dropped_packet_rate"):
        inject(session, 0, (0, 1, 0, b"x"))
    assert inject(session, 0, (0, 1, 0, b"x"), now=2 / PACKETS_PER_SEC) == [b"x"]

"""The replay window and the two ends of a stream."""

import math

from hypothesis import given
from hypothesis import strategies as st

from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.congestion import RoundTrip
from tallynode.wire.transport.packet import BOUNDARY
from tallynode.wire.transport.replay import ReplayWindow
from tallynode.wire.transport.streams import GAP_SPAN, InboundStream, OutboundStream


@given(st.lists(st.integers(0, 40) | st.integers(1020, 1070) | st.integers(0, 2**64 - 2)))
def test_a_counter_is_accepted_once_and_only_within_the_window(counters):
    window, seen = ReplayWindow(), set()
    for counter in counters:
        expected = counter not in seen and counter >= max(seen, default=0) - 1023
        assert window.accept(counter) == expected
        seen.add(counter)


def test_the_edges_of_the_replay_window():
    window = ReplayWindow()
    offered = [2000, 977, 976, 977, 2000, 2**64 - 1, 2001]
    assert [window.accept(c) for c in offered] == [True, True, False, False, False, False, True]


@given(st.lists(st.integers(0, 30)))
def test_each_sequence_is_delivered_once_and_the_whole_prefix_acknowledged(sequences):
    stream, seen = InboundStream(0.0), set()
    for sequence in sequences:
        assert stream.accept(sequence, boundary=False) == (sequence not in seen)
        seen.add(sequence)
        assert stream.expected == min(set(range(32)) - seen)


def test_a_gap_that_is_never_filled_is_left_behind():
    stream = InboundStream(0.0)
    assert all(stream.accept(sequence, False) for sequence in range(1, GAP_SPAN + 2))
    assert stream.expected == GAP_SPAN + 2
    assert stream.accept(2**64 - 1, False)
    assert not stream.accept(2**64 - 1, False)


def test_a_boundary_starts_a_stream_anywhere_and_keeps_what_overtook_it():
    stream = InboundStream(0.0)
    assert stream.accept(51, False)
    assert stream.accept(50, True)
    assert stream.expected == 52
    assert not stream.accept(51, True)


def sender(limit=1 << 20):
    sent, budget = [], Budget(limit)

    def transmit(stream, flags, segment, now):
        sent.append((segment.sequence, bool(flags & BOUNDARY)))

    return OutboundStream(1, 1, transmit, RoundTrip(), budget), sent, budget


def test_sending_stays_within_what_net_will_hold():
    for size, fit in ((10, 128), (8108, 8)):
        stream, sent, _ = sender(1 << 22)
        stream.push([bytes(size)] * 200, 0.0)
        assert len(sent) == fit
        stream.acknowledge(3, 0.01)
        assert [sequence for sequence, _ in sent] == list(range(fit + 3))


def test_only_what_is_unacknowledged_is_resent_and_the_oldest_is_the_boundary():
    stream, sent, _ = sender()
    last = stream.push([b"a", b"b", b"c"], 0.0)
    stream.acknowledge(1, 0.01)
    stream.acknowledge(4, 0.01)  # More than was sent.
    stream.resend(stream.resend_at)
    assert sent == [(0, True), (1, False), (2, False), (1, True), (2, False)]
    assert not last.settled
    stream.acknowledge(3, 0.3)
    assert last.settled
    assert stream.resend_at == math.inf


def test_a_repeated_nack_causes_one_resend():
    stream, sent, _ = sender()
    stream.push([b"x"] * 5, 0.0)
    sent.clear()
    for now in (0.01, 0.035, 0.06):
        stream.missing(1, 0b10, now)
    assert [sequence for sequence, _ in sent] == [1, 3]


def test_the_queue_is_bounded_and_its_room_comes_back():
    stream, sent, budget = sender(limit=3000)
    assert stream.push([bytes(1000)] * 3, 0.0) is None
    assert not sent
    assert stream.push([bytes(1000)] * 2, 0.0)
    stream.acknowledge(1, 0.0)
    stream.abandon()
    assert budget.left == 3000

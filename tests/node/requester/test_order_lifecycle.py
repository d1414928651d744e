"""Every state that an order can reach, against every event."""

import subprocess
from functools import cache
from typing import get_args, get_type_hints

import pytest
from msgspec.structs import replace

from tallynode.journal.orders import SETTLED, Order, OrderPhase, Quoted, RefundClaim, Refusal
from tallynode.journal.values import Money
from tallynode.node.recovery import unresolved
from tallynode.node.requester import events as on
from tallynode.node.requester import lifecycle
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State
from tallynode.wire.a2a.live import Question
from tests.support.external import program
from tests.support.trading import brief, interrupted

NOW = 10**18
QUOTED = Quoted(
    quote_id="q",
    quote=b"",
    payload=b"bearer secret",
    payee=b"",
    price=Money("mock:net", "musd", "25"),
    expires_at=2 * NOW,
    reserved_until=2 * NOW,
)
UNSIGNED = replace(QUOTED, payload=b"", price=Money("eip155:1", "0x1", "25"))
RETRYABLE, PERMANENT = Refusal("busy", "later", True), Refusal("rejected", "no", False)
DETAILS = ("outcome_unknown", "paid_not_started")
AS_BLOB = State("completed", result_ref="blob:" + "ab" * 32)
REFUNDED = on.Refunded("note")
PARTLY_REFUNDED = (on.RefundDue(10), on.Refunded("note", remainder="10"))
QUESTION = Question(1, "Which one?", 0)
QUESTIONING = (on.Asked(QUESTION), on.Replied(QUESTION))
EVENTS = (
    on.Drive(),
    on.Stalled(RETRYABLE),
    on.AttemptRefused(RETRYABLE),
    on.AttemptRefused(PERMANENT),
    on.ApprovalNeeded(PERMANENT),
    on.Approve(),
    on.Deny(),
    on.Paying(),
    on.Signed(b"bearer secret", 3 * NOW),
    on.Transferred("0x2"),
    on.Unpaid(RETRYABLE),
    on.ReceiptReceived(None, None),
    on.Sending(),
    on.NotSent(RETRYABLE),
    *(
        on.Observed(state)
        for state in (State("running"), State("cancelled"), AS_BLOB, *map(interrupted, DETAILS))
    ),
    on.ResultUrlReceived("http://127.0.0.1/result"),
    on.Downloaded(),
    on.DownloadFailed(RETRYABLE),
    on.DownloadFailed(PERMANENT),
    on.Lost(PERMANENT),
    on.Withdraw(),
    on.RefundClaimed(RefundClaim("note", "0x3", 3 * NOW)),
    REFUNDED,
    *PARTLY_REFUNDED,
    *QUESTIONING,
    *(on.Resolve(resolution) for resolution in ("paid", "not_paid", "closed")),
    on.Restored(),
)
ONLY_ON_CHAIN = on.Signed | on.Transferred | on.Unpaid | on.RefundClaimed


@cache
def graph():
    """For each reachable state, the events that it takes and where they lead."""
    moves = {}
    for quoted in (None, QUOTED, UNSIGNED):
        prepared = on.Prepared(brief(), None, quoted)
        pending = [lifecycle.begin(1, prepared, None, NOW)]
        while pending:
            if (old := pending.pop()) not in moves:
                moves[old] = {}
                for event in (prepared, *EVENTS):
                    if quoted is not UNSIGNED and isinstance(event, ONLY_ON_CHAIN):
                        continue
                    if quoted is UNSIGNED and event in (*PARTLY_REFUNDED, *QUESTIONING):
                        continue  # These do the same on every network, and the walk stays short.
                    try:
                        moves[old][event] = replace(lifecycle.step(old, event, NOW), history=())
                    except Refused as refusal:
                        assert refusal.code in ("wrong_state", "restored")
                pending += moves[old].values()
    return moves


def moves():
    return [(old, event, new) for old, taken in graph().items() for event, new in taken.items()]


@pytest.mark.behaviour(99)
def test_each_event_moves_or_is_refused_and_the_walk_misses_none():
    assert {order.phase for order in graph()} == set(OrderPhase)
    assert {type(event) for _, event, _ in moves()} == set(get_args(on.Event))
    assert any(on.Resolve("closed") not in taken for taken in graph().values())


def test_the_changes_that_mypy_checks_have_the_types_of_the_order_s_fields():
    assert get_type_hints(lifecycle.OrderChanges).items() <= get_type_hints(Order).items()


@pytest.mark.behaviour(86, 90)
def test_only_the_operator_or_the_chain_allows_a_second_payment():
    for old, event, new in moves():
        if old.spent_on is not None:
            assert not isinstance(event, on.Prepared | on.Paying)
            if event not in (on.Resolve("not_paid"), on.Unpaid(RETRYABLE)):
                assert new.phase not in lifecycle.UNPAID
                assert (new.spent_on is None) == (event == REFUNDED)
    for order in graph():
        if order.quoted and (lifecycle.may_submit(order) or order.phase is OrderPhase.PAYING):
            assert order.spent_on is not None


@pytest.mark.behaviour(89, 91)
def test_late_news_does_not_undo_what_is_settled():
    for old, event, new in moves():
        if old.phase in SETTLED:
            assert new.phase is (OrderPhase.REFUNDED if event == REFUNDED else old.phase)
        if old.state == State("cancelled"):
            assert new.state == old.state
        if old.accepted:
            assert new.accepted
            assert new.phase not in (*lifecycle.UNPAID, OrderPhase.PAYING, OrderPhase.AMBIGUOUS)


@pytest.mark.behaviour(98)
def test_money_that_is_out_is_followed_or_queued():
    for order in graph():
        if order.spent_on is not None and order.phase not in SETTLED:
            assert order.unfinished
            assert order.queue_from is not None or lifecycle.next_step(order) == "status"


def test_the_daemon_pays_only_for_buy_and_does_nothing_for_a_restored_order():
    for order in graph():
        if order.restored:
            assert lifecycle.next_step(order) is None
        if order.quoted and not order.driven and order.phase is not OrderPhase.SUBMITTING:
            assert lifecycle.next_step(order) in (None, "status", "reconcile", "download")


def test_every_queued_state_has_an_entry_whose_commands_are_taken():
    events = {"--paid": "paid", "--not-paid": "not_paid", "--closed": "closed"}
    reasons = set()
    for order, taken in graph().items():
        if order.queue_from is not None:
            entry = unresolved.order_entry(order, NOW + 7 * 10**9)
            reasons.add(entry.reason)
            assert (entry.age_secs, entry.amount) == (7, order.quoted and "25")
            assert entry.known
            assert "bearer secret" not in repr(entry)
            flags = [line.split()[5] for line in entry.commands if " resolve 1 t " in line]
            assert flags
            assert all(on.Resolve(events[flag]) in taken for flag in flags), (order.phase, entry)
    assert reasons == {
        "restored",
        "payment_unknown",
        "funds_ambiguous",
        "paid_not_submitted",
        "unexecutable",
        "interrupted",
        "provider_silent",
        "result_not_fetched",
        "refund_unconfirmed",
        "refund_not_received",
    }


@pytest.mark.parametrize("task_id", ["a b'c", "$(echo x)", "é\n\x1b[2J", "--json"], ids=ascii)
def test_a_command_pasted_into_a_shell_names_the_same_task(task_id):
    order = lifecycle.begin(1, on.Prepared(brief(task_id=task_id), None, QUOTED), None, NOW)
    line = unresolved.order_entry(lifecycle.step(order, on.Paying(), NOW), NOW).commands[0]
    script = f"tallynode() {{ printf '%s\\0' \"$@\"; }}; {line}"
    output = subprocess.run([program("bash"), "-c", script], capture_output=True, check=True).stdout
    guard = ["--"] if task_id.startswith("-") else []
    assert line.isprintable()
    assert output.decode().split("\0") == ["order", "purchase", *guard, "1", task_id, ""]

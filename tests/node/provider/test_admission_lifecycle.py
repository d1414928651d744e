"""Every state that an admission can reach, against every event."""

from functools import cache
from typing import get_args, get_type_hints

import pytest
from msgspec.structs import replace

from tallynode.journal.admissions import (
    Admission,
    ExternalRun,
    Payment,
    PaymentChanges,
    Phase,
    Terms,
)
from tallynode.journal.values import Money, Owner
from tallynode.node.provider import events as on
from tallynode.node.provider import lifecycle, rules
from tallynode.node.provider.events import Effect
from tallynode.node.recovery import unresolved
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Bounds, Offer, State
from tests.support.trading import EXECUTOR_SPEC, brief, interrupted

NOW = 10**18
PRICE = Money("mock:net", "musd", "25")
PAYMENT = Payment(
    state="settling", quote_id="q", payer=bytes(32), capability="c", price=PRICE, paid_at=NOW
)
DONE, FAILED = State("completed", result_ref="r"), State("failed", error="e")
EVENTS = (
    on.Renew(),
    on.Release(),
    on.Pay(PAYMENT),
    on.Pay(replace(PAYMENT, price=replace(PRICE, amount="1"))),
    on.Debit(replace(PAYMENT, state="settled", transaction="transaction", billing_event="bill")),
    on.Withdraw(replace(PAYMENT, state="settled", transaction="transaction", billing_event="bill")),
    on.Progressed("sent", replace(PAYMENT, sent=True, overdue_at=NOW + 1)),
    on.Settled("transaction", "bill"),
    on.PaymentDeclined("no"),
    *(on.Claim(quote_id) for quote_id in ("q", "other", None)),
    on.HandleReceived(ExternalRun(executor_spec=EXECUTOR_SPEC, started_at=NOW, handle="h")),
    on.CancelRequested(),
    on.ClaimConfirmed(),
    on.Revoke("no"),
    *(on.Ended(outcome) for outcome in (DONE, State("running"), interrupted("outcome_unknown"))),
    on.Ended(FAILED),
    on.Ended(FAILED, never_began=True),
    on.Ended(interrupted("outcome_unknown"), stopped=True),
    on.Ended(DONE, undeliverable=True),
    on.Ended(DONE, refund_amount=10),
    on.ResultRead(),
    on.OwnerRefused(NOW + 1),
    on.ResultDownloading(),
    on.DeadlineShortened(NOW + 1),
    on.Restarted(),
    on.Restored(),
    on.Due(),
    on.Resolve(DONE),
    on.Resolve(FAILED),
    on.Refund(),
    on.Abort(),
    on.Forget(),
    on.Refunded("note"),
    on.NoteDelivered(),
)


def reserved(price, spec=EXECUTOR_SPEC):
    offer = Offer(
        service_id="paid",
        revision="r1",
        bounds=Bounds(9, 9, 9, 9, 9),
        reservation_ttl_secs=1,
        reservation_retention_secs=4,
        retention_secs=3,
    )
    terms = Terms(offer=offer, price=price, executor_spec=spec)
    return lifecycle.reserve(Owner.peer(1), None, brief(), terms, "id", NOW)


@cache
def graph():
    """For each reachable state, the events that it takes: {event: (next state, effect)}."""
    refunding = replace(EXECUTOR_SPEC, refund_on_failure=True, refund_unresolved_after_secs=9)
    specs = (EXECUTOR_SPEC, refunding)
    moves, pending = {}, [reserved(price, spec) for price in (None, PRICE) for spec in specs]
    while pending:
        if (old := pending.pop()) not in moves:
            moves[old] = {}
            for event in EVENTS:
                try:
                    new, effect = lifecycle.step(old, event, NOW)
                except Refused as refusal:
                    assert refusal.code in ("wrong_state", "restored")
                    continue
                moves[old][event] = new and replace(new, history=()), effect
                pending += [moves[old][event][0]] if new else []
    return moves


def moves():
    return [(old, event, *to) for old, taken in graph().items() for event, to in taken.items()]


def money(admission):
    return admission.payment.state if admission and admission.payment else None


@pytest.mark.behaviour(60)
def test_each_event_moves_or_is_refused_and_the_walk_misses_none():
    assert {admission.phase for admission in graph()} == set(Phase)
    assert {type(event) for _, event, _, _ in moves()} == set(get_args(on.Event))
    assert len(moves()) < len(graph()) * len(EVENTS) / 4


def test_an_admission_launches_once_and_only_when_its_price_is_settled():
    for old, event, new, effect in moves():
        if old.launched:
            assert new.launched
        assert (effect is Effect.LAUNCH) == bool(new and new.launched and not old.launched)
        if effect is Effect.LAUNCH and old.price is not None:
            assert (money(old), old.payment.price, event.quote_id) == ("settled", PRICE, "q")


def test_what_has_left_the_open_states_never_returns():
    for old, _, new, effect in moves():
        if old.phase not in lifecycle.OPEN:
            assert new.phase not in lifecycle.OPEN
            assert effect is not Effect.LAUNCH
            assert rules.submitted_already(old, brief()) is not None
    for admission in graph():
        if admission.restored or money(admission) in ("refund_owed", "refunded"):
            assert admission.phase not in (*lifecycle.OPEN, Phase.RUNNING)


def test_money_only_goes_forward_and_each_transfer_is_asked_for():
    order = [None, "settling", "settled", "refund_owed", "refunded"]
    for old, event, new, effect in moves():
        if not isinstance(event, on.PaymentDeclined):
            assert order.index(money(new)) >= order.index(money(old))
        if money(new) != money(old) and money(new) in ("settling", "refund_owed"):
            assert effect is lifecycle.pending_effect(new) is not None
        if isinstance(event, on.Resolve):
            assert new.payment == old.payment
        if effect is Effect.REFUND:
            assert money(new) == "refund_owed"


def test_money_leaves_the_queue_only_for_work_a_refund_or_the_operators_word():
    def watched(admission):
        return admission.queue_from is not None or admission.phase is Phase.RUNNING

    for old, event, new, _ in moves():
        if new and money(new) and not watched(new) and (watched(old) or not money(old)):
            delivered = isinstance(event, on.Settled) and new.outcome in (DONE, None)
            ends = on.Ended | on.ResultDownloading | on.Refunded | on.Resolve
            assert delivered or isinstance(event, ends), (old, event)


@pytest.mark.behaviour(10)
def test_a_finished_task_keeps_its_outcome():
    for old, _, new, _ in moves():
        if old.phase is Phase.FINISHED:
            assert new.outcome == old.outcome or new.phase is Phase.RETIRED


def test_the_sweep_can_act_on_all_that_falls_due_and_drops_no_money():
    for admission, taken in graph().items():
        assert (admission.due_at is not None) == (on.Due() in taken)
        if admission.due_at is not None:
            after, _ = taken[on.Due()]
            assert after is None or after.due_at is None or admission.refund_at is not None
            assert after is not None or admission.payment is None


def test_every_queued_state_has_an_entry_whose_commands_are_taken():
    events = {
        "tallynode task resolve 1 t --completed REF": on.Resolve(DONE),
        "tallynode task resolve 1 t --failed TEXT": on.Resolve(FAILED),
        "tallynode task refund 1 t": on.Refund(),
    }
    reasons = set()
    for admission, taken in graph().items():
        if admission.queue_from is not None:
            entry = unresolved.task_entry(admission, NOW + 7 * 10**9)
            reasons.add(entry.reason)
            # A refund that is owed may be only a part of the price.
            is_refund = admission.payment and admission.payment.state == "refund_owed"
            at_stake = admission.payment.refund.amount if is_refund else admission.price and "25"
            assert (entry.age_secs, entry.amount) == (7, at_stake)
            assert entry.known
            if entry.reason in ("settling", "refund_owed"):  # The daemon settles these.
                assert entry.commands == ["tallynode task show 1 t"]
            else:
                assert entry.commands
                changing = set(entry.commands) - {"tallynode task output 1 t"}
                assert all(events[command] in taken for command in changing), entry
    assert reasons >= {
        "restored",
        "settling",
        "refund_owed",
        "paid_not_submitted",
        "paid_not_started",
        "outcome_unknown",
        "result_undeliverable",
    }


@pytest.mark.parametrize(
    ("changes", "record"), [(lifecycle.AdmissionChanges, Admission), (PaymentChanges, Payment)]
)
def test_the_changes_that_mypy_checks_have_the_types_of_the_records_fields(changes, record):
    assert get_type_hints(changes).items() <= get_type_hints(record).items()

"""What a buyer's stores become."""

import base64
import copy

import pytest

from tallynode.journal import orders
from tallynode.journal.values import Money, day_of
from tallynode.journal.writer import offline_snapshot
from tallynode.node.recovery import unresolved
from tallynode.node.requester.lifecycle import next_step

PURCHASES, PAID = "a2a-purchases.json", "paid-never-submitted"


def spent(move, node):
    with offline_snapshot(node.directory / "journal.db") as db:
        return orders.spent(db, day_of(move.now), Money("mock:net", "musd", "0"))


def paid_attempt(store):
    return next(it for it in store["attempts"].values() if it["key"]["task_id"] == PAID)


def test_the_sample_stores(each_move):
    report = each_move.into(buyer := each_move.node("buyer"))
    assert (report.tasks, report.orders, len(report.others)) == (0, 5, 2)
    _, bought = each_move.contents(buyer)
    assert {name: (it.phase, next_step(it)) for name, it in bought.items()} == {
        "completed": ("submitted", "status"),
        "killed-mid-run": ("submitted", "status"),
        PAID: ("paid", None),
        "quoted-only": ("prepared", None),
        "revoked": ("unexecutable", None),
    }
    for it in each_move.read(PURCHASES)["attempts"].values():
        quoted = bought[it["key"]["task_id"]].quoted
        assert quoted.quote == base64.b64decode(it["quote_bytes"])
        if "payload_bytes" in it:
            assert quoted.payload == base64.b64decode(it["payload_bytes"])
    assert spent(each_move, buyer) == 10000


def test_old_submitted_attempts_are_closed_and_count_on_their_own_day(move):
    move.now += 2 * 86400 * 10**9
    move.into(buyer := move.node("buyer"))
    it = move.contents(buyer)[1]["completed"]
    assert (it.phase, it.queue_from, it.unfinished, spent(move, buyer)) == (
        "closed",
        None,
        False,
        0,
    )


def test_spend_with_no_attempt_still_counts_today_and_only_once(move):
    with move.editing("payment-policy.json") as policy:
        policy["counters"] = dict.fromkeys(policy["counters"], "10777")
    buyer = move.node("buyer")
    for _ in range(2):
        move.into(buyer)
        assert spent(move, buyer) == 10777
    move.contents(buyer)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"state": "paying", "lease_id": "1", "since_ns": 1}, "payment_unknown"),
        ({"state": "unknown", "last_error": "timeout"}, "payment_unknown"),
        ({"state": "refused_exposed", "reason": "no", "reservation_kept": True}, "funds_ambiguous"),
        ({"state": "paid", "proof": {}, "billing": "seen on the chain"}, "paid_not_submitted"),
        ({"state": "resolved", "outcome": "written off", "evidence": None}, None),
        ({"state": "awaiting_approval"}, None),
    ],
)
def test_money_that_is_out_is_queued_and_nothing_is_driven(move, state, reason):
    with move.editing(PURCHASES) as store:
        paid_attempt(store)["state"] = state
    move.into(buyer := move.node("buyer"))
    it = move.contents(buyer)[1][PAID]
    assert next_step(it) is None
    assert (None if it.queue_from is None else unresolved.order_entry(it, 0).reason) == reason


@pytest.mark.parametrize("table", ["superseded", "attempts"])
def test_a_superseded_payment_is_queued_beside_the_live_attempt(move, table):
    with move.editing(PURCHASES) as store:
        store[table]["another key"] = copy.deepcopy(live := paid_attempt(store))
        live["state"] = {"state": "quoted"}
    move.into(buyer := move.node("buyer"))
    bought = move.contents(buyer)[1]
    [old] = [it for name, it in bought.items() if name.startswith(f"{PAID}#superseded/1-")]
    assert (bought[PAID].phase, old.phase, old.queue_from) == ("prepared", "unexecutable", 0)


def test_another_callers_attempts_and_spend_are_reported_and_left(move):
    with move.editing(PURCHASES) as store:
        paid_attempt(store)["key"]["caller_hex"] = "ab" * 32
    report = move.into(buyer := move.node("buyer"), PURCHASES, "payment-policy.json")
    assert (report.orders, len(report.others), spent(move, buyer)) == (4, 1, 7500)

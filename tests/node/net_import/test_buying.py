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


def spent(migration, node):
    with offline_snapshot(node.directory / "journal.db") as db:
        return orders.spent(db, day_of(migration.now), Money("mock:net", "musd", "0"))


def paid_attempt(store):
    return next(
        attempt for attempt in store["attempts"].values() if attempt["key"]["task_id"] == PAID
    )


def test_the_sample_stores(migration_of_each_version):
    report = migration_of_each_version.into(buyer := migration_of_each_version.node("buyer"))
    assert (report.tasks, report.orders, len(report.others)) == (0, 5, 2)
    _, bought = migration_of_each_version.contents(buyer)
    assert {name: (order.phase, next_step(order)) for name, order in bought.items()} == {
        "completed": ("submitted", "status"),
        "killed-mid-run": ("submitted", "status"),
        PAID: ("paid", None),
        "quoted-only": ("prepared", None),
        "revoked": ("unexecutable", None),
    }
    for attempt in migration_of_each_version.read(PURCHASES)["attempts"].values():
        quoted = bought[attempt["key"]["task_id"]].quoted
        assert quoted.quote == base64.b64decode(attempt["quote_bytes"])
        if "payload_bytes" in attempt:
            assert quoted.payload == base64.b64decode(attempt["payload_bytes"])
    assert spent(migration_of_each_version, buyer) == 10000


def test_old_submitted_attempts_are_closed_and_count_on_their_own_day(migration):
    migration.now += 2 * 86400 * 10**9
    migration.into(buyer := migration.node("buyer"))
    order = migration.contents(buyer)[1]["completed"]
    assert (order.phase, order.queue_from, order.unfinished, spent(migration, buyer)) == (
        "closed",
        None,
        False,
        0,
    )


def test_spend_with_no_attempt_still_counts_today_and_only_once(migration):
    with migration.editing("payment-policy.json") as policy:
        policy["counters"] = dict.fromkeys(policy["counters"], "10777")
    buyer = migration.node("buyer")
    for _ in range(2):
        migration.into(buyer)
        assert spent(migration, buyer) == 10777
    migration.contents(buyer)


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
def test_money_that_is_out_is_queued_and_nothing_is_driven(migration, state, reason):
    with migration.editing(PURCHASES) as store:
        paid_attempt(store)["state"] = state
    migration.into(buyer := migration.node("buyer"))
    order = migration.contents(buyer)[1][PAID]
    assert next_step(order) is None
    assert (None if order.queue_from is None else unresolved.order_entry(order, 0).reason) == reason


@pytest.mark.parametrize("table", ["superseded", "attempts"])
def test_a_superseded_payment_is_queued_beside_the_live_attempt(migration, table):
    with migration.editing(PURCHASES) as store:
        store[table]["another key"] = copy.deepcopy(live := paid_attempt(store))
        live["state"] = {"state": "quoted"}
    migration.into(buyer := migration.node("buyer"))
    bought = migration.contents(buyer)[1]
    [old] = [order for name, order in bought.items() if name.startswith(f"{PAID}#superseded/1-")]
    assert (bought[PAID].phase, old.phase, old.queue_from) == ("prepared", "unexecutable", 0)


def test_another_callers_attempts_and_spend_are_reported_and_left(migration):
    with migration.editing(PURCHASES) as store:
        paid_attempt(store)["key"]["caller_hex"] = "ab" * 32
    report = migration.into(buyer := migration.node("buyer"), PURCHASES, "payment-policy.json")
    assert (report.orders, len(report.others), spent(migration, buyer)) == (4, 1, 7500)

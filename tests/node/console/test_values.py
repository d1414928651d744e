"""Expiry, amounts, old outcomes and the chart's arithmetic, which need no daemon."""

import os
from types import SimpleNamespace

import pytest

from tallynode.config.tokens import KNOWN
from tallynode.journal.admissions import Phase
from tallynode.journal.earnings import Earning
from tallynode.journal.values import SECOND, Money
from tallynode.node.admin.views import sale_outcome
from tallynode.node.console.amounts import CREDITS, Unit
from tallynode.node.console.operator.chart import charts
from tallynode.node.console.signin import LINK_SECS, MAX_KEPT, SIGN_IN_SECS, SignIns


def test_links_and_sign_ins_expire():
    now = 0
    sign_ins = SignIns(lambda: now, os.urandom)
    (early, _), (late, _) = sign_ins.create_link(None), sign_ins.create_link(None)
    now = LINK_SECS * SECOND - 1
    cookie, sign_in = sign_ins.redeem(early)
    now += 1
    assert sign_ins.redeem(late) is None
    assert sign_ins.find(cookie) == sign_in
    now += SIGN_IN_SECS * SECOND
    assert sign_ins.find(cookie) is None


def test_one_link_too_many_ends_the_oldest():
    sign_ins = SignIns(lambda: 0, os.urandom)
    tokens = [sign_ins.create_link(None)[0] for _ in range(MAX_KEPT + 1)]
    assert sign_ins.redeem(tokens[0]) is None and sign_ins.redeem(tokens[1])


def earning(day, paid, refunded=0, service="s", asset="musd"):
    return Earning(day, service, "mock:net", asset, 1, paid, 0, refunded)


def test_services_add_up_and_a_refund_hangs_below_zero():
    rows = [earning(0, 100), earning(0, 200, service="t"), earning(3, 0, 100)]
    spent = [(0, Money("mock:net", "musd", "100"))]
    ours, other = charts([*rows, earning(1, 5, asset="other")], spent, range(4), KNOWN)
    assert ours.ticks == [(-100, 100), (0, 75), (100, 50), (200, 25), (300, 0)]
    assert [(bar.series, bar.amount, bar.y, bar.height) for bar in ours.bars] == [
        ("earned", 300, 0, 75),
        ("spent", 100, 50, 25),
        ("earned", -100, 75, 25),
    ]
    assert ours.bars[0].x + ours.bar_width <= ours.bars[1].x
    assert [bar.amount for bar in other.bars] == [5]


@pytest.mark.parametrize(("paid", "refunded"), [(5, 5), (1, 0), (0, 7), (2**128, 0)])
def test_a_bar_stays_inside_the_plot(paid, refunded):
    [chart] = charts([earning(6, paid, refunded)], [], range(7), KNOWN)
    assert len(chart.bars) == (paid != refunded) and 2 <= len(chart.ticks) <= 6
    for bar in chart.bars:
        assert 0 <= bar.y <= bar.y + bar.height <= 100 and bar.x + chart.bar_width <= 100


USDC = Unit("USDC", 6)


@pytest.mark.parametrize(
    ("unit", "text", "amount"),
    [
        (USDC, "5", 5_000_000),
        (USDC, " 1,000.50 usdc", 1_000_500_000),
        (USDC, ".000001", 1),
        (CREDITS, "1,000", 1000),
        (CREDITS, "7.0 credits", 7),
        (CREDITS, "0", 0),
    ],
)
def test_an_amount_is_read_in_its_unit_and_as_it_is_shown(unit, text, amount):
    assert unit.parse(text) == unit.parse(unit.show(amount)) == amount


@pytest.mark.parametrize(
    "text", ["1,5", "0,500", "1,0000", "-1", "1e3", ".", "5 DAI", "0.0000001", "9" * 40, "\u0665"]
)
def test_an_amount_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match=r"^(must|is) "):
        USDC.parse(text)


@pytest.mark.parametrize(
    ("notes", "outcome"),
    [
        (["launched", "completed", "operator: refund"], "completed"),
        (["launched", "failed; refund owed", "refunded 5 musd"], "failed"),
        (["interrupted: the daemon stopped", "operator: resolved as failed: completed"], "failed"),
        (["paid 5 musd", "never submitted; refund owed"], "interrupted"),
        (["paid 5 musd", "credited"], "completed"),
        (["launched"], None),
    ],
)
def test_a_task_that_was_retired_in_format_3_has_the_outcome_of_its_history(notes, outcome):
    history = tuple(enumerate(["reserved", *notes, "result retired"]))
    retired = SimpleNamespace(outcome=None, ended_as=None, phase=Phase.RETIRED, history=history)
    assert sale_outcome(retired) == outcome

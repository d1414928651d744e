"""Expiry and the chart's arithmetic, which need no daemon."""

import os

import pytest

from tallynode.journal.earnings import Earning
from tallynode.journal.values import SECOND
from tallynode.node.console.chart import charts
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
    ours, other = charts([*rows, earning(1, 5, asset="other")], range(4))
    assert ours.ticks == [(-100, 100), (0, 75), (100, 50), (200, 25), (300, 0)]
    assert [(bar.net, bar.y, bar.height) for bar in ours.bars] == [(300, 0, 75), (-100, 75, 25)]
    assert [bar.net for bar in other.bars] == [5]


@pytest.mark.parametrize(("paid", "refunded"), [(5, 5), (1, 0), (0, 7), (2**128, 0)])
def test_a_bar_stays_inside_the_plot(paid, refunded):
    [chart] = charts([earning(6, paid, refunded)], range(7))
    [bar] = chart.bars
    assert 0 <= bar.y <= bar.y + bar.height <= 100 and bar.x + chart.bar_width <= 100
    assert 2 <= len(chart.ticks) <= 6

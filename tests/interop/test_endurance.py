"""Links that stay idle for long, and links that carry many calls."""

import itertools
import time

import pytest

from tests.support.daemon import service
from tests.support.external import NET_VERSIONS
from tests.support.netnode import (
    DIAL_MODES,
    NetBuyer,
    admin,
    completed,
    counters,
    link,
    post,
    state_of,
)

IDLE_SECS = 100  # Net's session timeout is 30 s, and it gives a peer up after three of them.
CALLS = 5000


@pytest.mark.timeout(400)
def test_idle_links_stay_up(rig):
    daemon, nets = rig.daemon([service("paid", 25)]), []
    for number, (release, how) in enumerate(itertools.product(NET_VERSIONS, DIAL_MODES)):
        nets.append(net := rig.net(release, f"net{number}"))
        link(daemon, net, how)
        net("serve", services={"paid": {"price": 7}})

    def trade(task_id):
        for net in nets:
            assert NetBuyer(net, daemon).buy(task_id) == completed("hi"), net.name
            order = post(daemon, "/v1/buy", peer=net.name, service="paid", prompt="hi")
            assert state_of(order) == completed("hi"), net.name

    trade("before")
    sessions = counters(daemon)["sessions"]
    time.sleep(IDLE_SECS)
    trade("after")
    assert counters(daemon)["sessions"] == sessions


def test_thousands_of_calls_each_way_over_one_link(rig, release):
    daemon, net = rig.pair(release, [service("free")])
    net_buyer = NetBuyer(net, daemon)
    report = net_buyer(
        "load",
        kind="status",
        count=CALLS,
        service="free",
        prompt="x" * 200,
        seconds=180,
        timeout=220,
    )
    # Net never resends a call, and now and then loses one.
    assert report["done"] + sum(report["errors"].values()) == CALLS, report
    assert report["done"] >= CALLS - 2, report

    net("serve", services={"free": {}})
    with admin(daemon) as client:
        for _ in range(CALLS):  # Each is one call to Net.
            assert client.get("/v1/describe", peer="net")["items"][0]["service_id"] == "free"
    assert counters(daemon)["sessions"] == 1

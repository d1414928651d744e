"""Either side is killed with work under way, and comes back."""

import pytest

from tests.support.daemon import PREFLIGHT, eventually, service
from tests.support.netnode import NetBuyer, NetError, completed, get, link, post, state_of

NET_SERVICES = {"paid": {"price": 7}}


def interrupted(detail):
    return {"state": "interrupted", "detail": detail}


def queued(daemon, side):
    return {entry["task_id"]: entry["reason"] for entry in daemon.json("unresolved")[side]}


def buy(daemon, task_id, prompt, **options):
    fields = {"peer": "net", "service": "paid", "prompt": prompt, "task_id": task_id}
    return post(daemon, "/v1/buy", **fields, **options)


@pytest.mark.parametrize("how", ["Net dials", "we dial a started Net"])
def test_net_learns_what_our_crash_did_to_its_tasks(rig, release, how):
    services = [
        service("paid", 25, preflight=PREFLIGHT),
        service("old", 25, interrupted_as_failed=True),
    ]
    daemon, net = rig.pair(release, services, how)
    net_buyer = NetBuyer(net, daemon)
    assert net_buyer.buy("done") == completed("hi")
    quoted = net_buyer.prepare("quoted")
    waiting, revoked = net_buyer.pay("waiting"), net_buyer.pay("revoked")
    running = net_buyer.pay("running", "sleep:600")
    net_buyer.submit(*running)
    net_buyer.start("old", "sleep:600", "old")
    (daemon.directory / "refuse").write_text("no")
    assert net("submit_paid", prepared=revoked[0])["status"] == "unexecutable"
    (daemon.directory / "refuse").unlink()
    eventually(lambda: daemon.runs()["running"] and daemon.runs()["old"])

    daemon.kill()
    daemon.start()
    if how == "Net dials":
        net.dial(daemon)
    eventually(lambda: get(daemon, "/v1/status")["peers"][0]["connected"], 90)

    assert net_buyer.state("done") == completed("hi")
    assert net_buyer.state("quoted") is None
    assert net_buyer.state("waiting") == interrupted("paid_not_started")
    assert net_buyer.state("running") == interrupted("outcome_unknown")
    assert net_buyer.state("revoked") == interrupted("admission_revoked")
    assert net_buyer.state("old") == {"state": "failed", "error": "interrupted: outcome_unknown"}
    unknown = dict.fromkeys(["running", "old"], "outcome_unknown")
    assert queued(daemon, "tasks") == {"waiting": "paid_not_started", **unknown}

    assert net_buyer.submit(*running) == "running"
    with pytest.raises(NetError) as refused:
        net_buyer.submit(*revoked)
    assert refused.value.schematic["reason"] == "admission_revoked"
    for _ in range(2):
        assert net_buyer.submit(*waiting) == "waiting"
        assert net_buyer.outcome("waiting") == completed("hi")
    assert net_buyer.state("running") == interrupted("outcome_unknown")
    assert daemon.runs() == dict.fromkeys(["done", "waiting", "running", "old"], 1)
    assert queued(daemon, "tasks") == unknown

    daemon.json("task", "resolve", net.node_id, "running", "--completed", "by hand")
    assert net_buyer.state("running") == completed("by hand")
    if how == "Net dials":  # Otherwise Net's wait may have outlasted the quote.
        net_buyer.submit(quoted, net_buyer.purchase(quoted))
        assert net_buyer.outcome("quoted") == completed("hi")


@pytest.mark.parametrize("how", ["Net dials", "we dial a started Net"])
def test_we_finish_our_purchases_after_our_crash(rig, release, how):
    daemon, net = rig.pair(release, how=how)
    net("serve", services=NET_SERVICES)
    daemon.json("order", "prepare", "net", "paid", "hi", "--task-id", "waiting")
    daemon.json("order", "purchase", "net", "waiting")
    assert buy(daemon, "running", "sleep:2", wait=False)["accepted"]
    daemon.kill()
    daemon.start()
    if how == "Net dials":
        net.dial(daemon)

    def order():
        return get(daemon, "/v1/orders/show", peer="net", task_id="running")

    eventually(lambda: order()["state"] == "completed", 90)  # With nobody asking.
    assert state_of(buy(daemon, "waiting", "hi")) == completed("hi")
    assert (net("runs"), len(net("billing"))) == ({"running": 1, "waiting": 1}, 2)
    assert queued(daemon, "orders") == {}


@pytest.mark.parametrize("how", ["Net dials", "we dial a waiting Net", "we dial a started Net"])
def test_net_crashes_as_seller_and_buyer(rig, release, how):
    daemon, net = rig.pair(release, [service("paid", 25)], how)
    net("serve", services=NET_SERVICES)
    net_buyer, key = NetBuyer(net, daemon), net.public_key
    prepared, _ = net_buyer.pay("its")
    post(daemon, "/v1/orders/prepare", peer="net", service="paid", prompt="hi", task_id="waiting")
    assert post(daemon, "/v1/orders/purchase", peer="net", task_id="waiting")["ok"]
    assert buy(daemon, "running", "sleep:600", wait=False)["accepted"]
    eventually(lambda: net.runs("running"))

    net.restart()
    assert net.public_key != key
    link(daemon, net, how)
    net("serve", services=NET_SERVICES)

    order = daemon.json("buy", "net", "paid", "sleep:600", "--task-id", "running", exits=1)
    assert state_of(order) == interrupted("outcome_unknown")
    assert state_of(buy(daemon, "waiting", "hi")) == completed("hi")
    assert list(queued(daemon, "orders")) == ["running"]
    assert (net("runs"), len(net("billing"))) == ({"running": 1, "waiting": 1}, 2)

    assert net("submit_paid", prepared=prepared)["status"] == "accepted"
    assert (net_buyer.outcome("its"), daemon.runs()) == (completed("hi"), {"its": 1})

    owner = {"kind": "peer", "node": daemon.node_id}
    net("resolve", owner=owner, task_id="running", state=completed("by hand"))
    assert state_of(daemon.json("order", "status", "net", "running")) == completed("by hand")
    assert queued(daemon, "orders") == {}

"""Catalogs, owners and large results between the daemon and real Net nodes."""

import base64
import json

import pytest
from blake3 import blake3

from tests.support.daemon import eventually, service
from tests.support.netnode import NetBuyer, NetError, completed, link, post, state_of


def test_a_catalog_of_many_pages_is_read_whole_both_ways(rig, release):
    names = [f"s{number:02}" for number in range(30)]
    text = "é" * 400
    daemon, net = rig.pair(release, [service(name, 5, description=text) for name in names])
    net_buyer = NetBuyer(net, daemon)
    assert "next" in json.loads(net_buyer.raw("net.a2a.describe", b"{}")["body"])
    offers = net_buyer("describe")
    assert [(offer["service_id"], offer["description"]) for offer in offers] == [
        (n, text) for n in names
    ]
    assert net_buyer.buy("t", "hi", names[-1]) == completed("hi")

    net("serve", services={name: {"price": 7, "description": text} for name in names})
    seen = [(offer["service_id"], offer["amount"]) for offer in daemon.json("describe", "net")]
    assert seen == [(name, "7") for name in names]
    assert state_of(daemon.json("buy", "net", names[-1], "hi")) == completed("hi")


def test_tasks_belong_to_their_submitter(rig, release):
    daemon, net = rig.pair(release, [service("paid", 25)])
    link(daemon, other := rig.net(release, "other"))
    owner, stranger = NetBuyer(net, daemon), NetBuyer(other, daemon)
    documents = owner.pay("t", "sleep:600")
    with pytest.raises(NetError) as refused:
        stranger.submit(*documents)
    assert refused.value.schematic["reason"] == "no_reservation"

    owner.submit(*documents)
    assert stranger.state("t") is None
    assert stranger("cancel", task_id="t") is False
    assert stranger.buy("t", "mine") == completed("mine")
    assert owner.state("t") == {"state": "running"}
    tasks = {task["owner"]: task["state"] for task in daemon.json("task", "list")}
    assert tasks == {str(net.node_id): "running", str(other.node_id): "completed"}


@pytest.mark.parametrize("revision", ["r1", "r2"])
def test_a_reservation_outlives_a_change_of_price(rig, release, revision):
    daemon, net = rig.pair(release, [service("paid", 25)])
    net_buyer = NetBuyer(net, daemon)
    paid, quoted = net_buyer.pay("paid")[0], net_buyer.prepare("quoted")
    daemon.services = [service("paid", 40, revision=revision)]
    daemon.reload()

    net_buyer.purchase(quoted)
    for prepared in (paid, quoted):
        assert net("submit_paid", prepared=prepared)["status"] == "accepted"
    assert net_buyer.outcome("paid") == net_buyer.outcome("quoted") == completed("hi")
    assert net_buyer.buy("new") == completed("hi")
    tasks = {
        task["task_id"]: (task["revision"], task["amount"]) for task in daemon.json("task", "list")
    }
    assert tasks == {"paid": ("r1", "25"), "quoted": ("r1", "25"), "new": (revision, "40")}
    assert daemon.runs() == dict.fromkeys(tasks, 1)


def test_a_large_result_reaches_net_as_a_blob(rig, release):
    daemon, net = rig.pair(release, [service("paid", 25), service("free")])
    net_buyer = NetBuyer(net, daemon)
    for size in (2000, 500_000):
        name = f"blob:{blake3(b'x' * size).hexdigest()}"
        assert net_buyer.buy(f"t{size}", f"big:{size}") == completed(name)
    assert net_buyer.buy("fits", "big:1400") == completed("x" * 1400)
    net_buyer("submit", service="free", prompt="hi", task_id="passed on", context_refs=[name])
    assert net_buyer.outcome("passed on") == completed("hi")
    output = daemon.json("task", "output", net.node_id, "t500000")
    assert base64.b64decode(output["base64"]) == b"x" * 500_000

    # Net charges for such a result, and can then never report it. That must not go unseen.
    net("serve", services={"paid": {"price": 7}})
    order = daemon.json("buy", "net", "paid", "big:5000", "--task-id", "lost", exits=1)
    assert order["refusal"]["reason"] == "reply_too_large"
    assert [entry["task_id"] for entry in daemon.json("unresolved")["orders"]] == ["lost"]


@pytest.mark.parametrize("how", ["Net dials", "we dial a started Net"])
def test_we_buy_from_a_provider_with_no_catalog(rig, release, how):
    daemon, net = rig.pair(release, how=how)
    net("serve_free")
    assert daemon.json("describe", "net", exits=1)["code"] == "no_catalog"

    def buy(task_id, prompt, **options):
        fields = {"peer": "net", "service": "any", "prompt": prompt, "task_id": task_id}
        return post(daemon, "/v1/buy", **fields, **options)

    assert state_of(daemon.json("buy", "net", "any", "hi", "--task-id", "a")) == completed("hi")
    assert buy("b", "fail")["state"] == "failed"
    for task_id in ("c", "d"):
        assert buy(task_id, "sleep:600", wait=False)["accepted"]
    eventually(lambda: net.runs("c") and net.runs("d"))
    assert post(daemon, "/v1/orders/cancel", peer="net", task_id="c")["ok"]
    assert buy("c", "sleep:600")["state"] == "cancelled"

    # Such a provider forgets everything in a restart, so it would run a repeated submit again.
    net.restart()
    link(daemon, net, how)
    net("serve_free")
    for _ in range(2):
        order = buy("d", "sleep:600")
        assert (order["state"], order["detail"]) == ("interrupted", "outcome_unknown")
    post(daemon, "/v1/orders/submit", peer="net", task_id="d")
    assert state_of(buy("a", "hi")) == state_of(buy("e", "hi")) == completed("hi")
    assert net("runs") == dict.fromkeys("abcde", 1)

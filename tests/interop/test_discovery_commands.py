"""`find`, `buy any` and the access settings, with real daemons and a real Net node."""

import pytest

from tests.support.daemon import eventually, service
from tests.support.external import NET_VERSIONS
from tests.support.netnode import NetBuyer, NetError, Rig, completed, get, link, post, state_of


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("mesh")) as rig:
        hub, net = rig.daemon([service("paid", 30)], "hub"), rig.net(NET_VERSIONS[-1])
        link(hub, net)
        net("serve", services={"paid": {"price": 7}})
        far, buyer = rig.daemon([service("paid", 10)], "far"), rig.daemon(name="buyer")
        for daemon in (far, buyer):
            daemon.peers = [hub.as_peer()]
            daemon.start()
        eventually(lambda: len(get(buyer, "/v1/find", service="paid")["items"]) == 3, 60)
        yield hub, net, far, buyer


def test_one_peer_is_enough_to_find_and_buy(mesh, tmp_path):
    hub, net, far, buyer = mesh
    found = buyer.json("find", "paid")
    assert [(row["node_id"], row["revision"], row["amount"], row["dialable"]) for row in found] == [
        (str(far.node_id), "r1", "10", True),
        (str(hub.node_id), "r1", "30", True),
        (str(net.node_id), None, None, False),
    ]
    shown = buyer.cli("find", "paid").stdout.decode()
    assert "10 musd" in shown and "could not be asked" in shown
    assert get(buyer, "/v1/describe", peer=str(far.node_id))["items"][0]["amount"] == "10"

    order = buyer.json("buy", "any", "paid", "hi", "--task-id", "t")
    assert (order["peer"], state_of(order)) == (str(far.node_id), completed("hi"))
    assert buyer.json("order", "status", "any", "t")["peer"] == str(far.node_id)

    (batch := tmp_path / "tasks.txt").write_text("one\ntwo\n")
    for _ in range(2):
        results = buyer.json("buy", "any", "paid", "--batch", batch)
        assert [order["result_ref"] for order in results] == ["one", "two"]
    assert sorted(far.runs().values()) == [1, 1, 1]

    long = "word " * 2000 + "end"
    assert buyer.cli("buy", "any", "paid", long).stdout.decode().strip() == long

    refused = buyer.cli("buy", "any", "paid", "hi", "--max-price", "9")
    assert refused.returncode == 1 and refused.stderr.count(b"over the cap") == 2


def test_a_net_provider_that_we_reach_is_asked_and_chosen(mesh):
    hub, *_ = mesh
    cheapest = get(hub, "/v1/find", service="paid")["items"][0]
    assert (cheapest["peer_name"], cheapest["amount"], cheapest["dialable"]) == ("net", "7", True)
    order = post(hub, "/v1/buy", peer="any", service="paid", prompt="hi")
    assert (order["peer_name"], state_of(order)) == ("net", completed("hi"))


def test_a_stock_net_node_meets_the_allow_list_and_the_strict_mode(mesh):
    hub, net, _, _ = mesh
    net_buyer = NetBuyer(net, hub)
    hub.services += [
        service("listed", 5, allow=["net"], min_trust="claimed"),
        service("proved", 5, allow=["net"]),
    ]
    hub.reload()
    assert net_buyer.buy("a", service="listed") == completed("hi")
    refusal = net_buyer("prepare", service="proved", prompt="hi", task_id="b")
    assert "have proved their identity" in str(refusal) and hub.task("b") is None

    hub.config.write_text(hub.config.read_text() + '[access]\nunproved = "refuse"\n')
    post(hub, "/v1/reload")
    with pytest.raises(NetError, match="only callers that have proved"):
        net_buyer.state("a")

"""Real daemons and real Net nodes in one mesh, with each kind as the relay of the other."""

import socket
import time

import pytest

from tests.support.daemon import eventually, service
from tests.support.netnode import NetBuyer, completed, counters, get, link, post

SELLS = "nrpc:net.a2a.task"


@pytest.fixture
def nowhere():
    """An address that answers nothing, like that of a NAT."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


def behind_nat(rig, name, bootstrap, nowhere, services=()):
    daemon = rig.daemon(services, name)
    daemon.node["advertise"], daemon.peers = nowhere, [bootstrap.as_peer()]
    return daemon.start()


def link_to(daemon, other):
    links = get(daemon, "/v1/peers")["items"]
    return next((row for row in links if row["node_id"] == str(other.node_id)), None)


def found(daemon, name):
    return {int(row["node_id"]): row for row in get(daemon, "/v1/find", service=name)["items"]}


def buy(buyer, seller, name, prompt="hi"):
    return post(buyer, "/v1/buy", peer=str(seller.node_id), service=name, prompt=prompt)


def test_tallynodes_find_and_pay_each_other_through_net(rig, release, nowhere):
    net = rig.net(release)
    net("start")
    seller = behind_nat(rig, "seller", net, nowhere, [service("paid", 25)])
    buyer = behind_nat(rig, "buyer", net, nowhere)
    assert eventually(lambda: found(buyer, "paid"))[seller.node_id]["revision"] == "r1"
    assert seller.node_id in net("find", tags=[SELLS])
    assert buy(buyer, seller, "paid")["result_ref"] == "hi"
    relayed = link_to(buyer, seller)
    assert (relayed["path"], relayed["via"], relayed["trust"]) == (
        "relayed",
        str(net.node_id),
        "sealed",
    )
    eventually(lambda: counters(buyer).get("proofs_given") == 1)
    assert post(buyer, "/v1/ping", peer="net")["ok"]


def test_net_nodes_find_and_call_each_other_through_a_tallynode(rig, release, nowhere):
    relay = rig.daemon()
    seller = rig.net(release, "seller", flags=["--reflex", nowhere])
    buyer = rig.net(release, "buyer")
    for net in (seller, buyer):
        link(relay, net)
    seller("serve_free")
    eventually(lambda: seller.node_id in buyer("find", tags=[SELLS]))

    # A tallynode that is further off hears of the seller too, and needs only the seller's key.
    far = behind_nat(rig, "far", relay, nowhere, [service("free")])
    eventually(lambda: far.node_id in buyer("find", tags=[SELLS]))
    eventually(lambda: get(far, "/v1/peers")["announced"] >= 2)
    assert post(far, "/v1/ping", peer=str(seller.node_id))["failed_at"] == "key"

    reach = {"coordinator": relay.node_id}
    calls = [
        buyer.begin("connect_via", node=target.node_id, public_key=target.public_key, **reach)
        for target in (seller, far)
    ]
    for call in calls:
        call.result(60)
    task_id = buyer("submit", node=seller.node_id, prompt="hi")
    assert NetBuyer(buyer, seller).outcome(task_id)["state"] == "completed"
    assert NetBuyer(buyer, far).buy("t", service="free") == completed("hi")
    assert link_to(far, buyer)["path"] == "relayed"

    far.peers.append(seller.as_caller() | {"noise_public_key": seller.public_key})
    far.write_config()
    post(far, "/v1/reload")
    assert post(far, "/v1/ping", peer="seller", timeout_secs=30)["link"]["path"] == "relayed"
    assert buy(far, seller, "any")["state"] == "completed"
    assert counters(relay)["relayed_packets"] > 20


def test_a_seller_behind_nat_as_its_operator_sees_it(rig, nowhere):
    relay = rig.daemon(name="relay").start()
    seller = behind_nat(rig, "seller", relay, nowhere, [service("paid", 25)])
    buyer = behind_nat(rig, "buyer", relay, nowhere)
    eventually(lambda: found(buyer, "paid"))
    assert buy(buyer, seller, "paid")["result_ref"] == "hi"

    direct, relayed = buyer.cli("peers").stdout.decode().splitlines()[1:3]
    assert f"direct {relay.address}" in direct
    assert "via relay" in relayed
    assert relayed.endswith("sealed")
    assert len(buyer.json("ping", seller.node_id, "--count", 2)["round_trips_ms"]) == 2
    failed = buyer.cli("ping", 42)
    assert (failed.returncode, b"fails at the step `key`" in failed.stderr) == (1, True)

    buyer.peers[0]["sealed"] = True
    buyer.reload()
    assert buyer.json("unpin", "relay", exits=1)["code"] == "still_sealed"
    assert buyer.json("unpin", seller.node_id)["pin"] == "sealed"
    seller.kill()
    seller.start()
    eventually(lambda: found(buyer, "paid"))
    assert buy(buyer, seller, "paid")["result_ref"] == "hi"


@pytest.mark.parametrize("how", ["Net dials", "we dial a started Net"])
def test_a_net_requester_that_keeps_calling_is_served_after_our_restart(rig, release, how):
    seller, net = rig.pair(release, [service("paid", 25)], how)
    net_buyer = NetBuyer(net, seller)
    for task_id in ("first", "second"):
        assert net_buyer.buy(task_id) == completed("hi")
        seller.kill()
        seller.start()
        eventually(lambda: link_to(seller, net)["connected"])
        assert net_buyer.state(task_id) == completed("hi")
        assert "dials" not in counters(seller)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_net_goes_on_relaying_after_its_routes_would_have_died(rig, release, nowhere):
    net = rig.net(release)
    net("start")
    middle = behind_nat(rig, "middle", net, nowhere)
    seller = behind_nat(rig, "seller", middle, nowhere, [service("paid", 25)])
    buyer = behind_nat(rig, "buyer", net, nowhere)
    time.sleep(210)
    assert buy(buyer, seller, "paid")["result_ref"] == "hi"
    assert link_to(buyer, seller)["via"] == str(net.node_id)

"""A real Net node on a mesh whose owner rotates the key."""

from tallynode.config.keys import read_mesh_key
from tests.support.daemon import eventually, service
from tests.support.external import NET_VERSIONS
from tests.support.netnode import NetBuyer, completed, get, is_connected, link, post

NET = NET_VERSIONS[-1]


def test_net_is_cut_off_and_listed_until_it_is_given_the_new_key(rig):
    owner, net = rig.pair(NET, [service("paid", 25)])
    owner.json("mesh", "owner", owner.node_id)
    assert NetBuyer(net, owner).buy("before") == completed("hi")
    assert owner.json("member", "confirm", "net", exits=1)["code"] == "unsupported_peer"

    def rotate():
        return [(row["peer_name"], row["reason"]) for row in owner.json("mesh", "rotate")]

    assert rotate() == [("net", "unsupported")]
    assert not is_connected(owner, net)
    # The owner has forgotten what the node is, so this confirmation is accepted.
    owner.json("member", "confirm", "net")
    owner.stop()
    owner.start()  # The stored session with the Net node is not resumed either.
    assert not post(owner, "/v1/ping", peer="net", timeout_secs=1)["ok"]

    net.close()
    net = rig.net(NET, flags=["--psk", read_mesh_key(owner.directory).hex()])
    link(owner, net)
    assert NetBuyer(net, owner).buy("after") == completed("hi")
    net("serve", services={"paid": {"price": 25}})
    eventually(lambda: get(owner, "/v1/peers")["announced"])
    assert owner.json("buy", "net", "paid", "hi")["state"] == "completed"
    assert rotate() == [("net", "unsupported")]
    assert not is_connected(owner, net)

"""A tallynode's operator goes back to Net under the same identity key."""

from contextlib import closing
from hashlib import sha256

import pytest

from tests.support.daemon import Daemon, eventually, service
from tests.support.external import NET_VERSIONS
from tests.support.netnode import NetBuyer, completed, post


@pytest.mark.slow
def test_the_messages_lead_its_peer_to_take_it_back(rig, tmp_path):
    seller = rig.daemon([service("paid", 25)])
    with closing(Daemon(tmp_path / "before", seed=sha256(b"net").digest())) as before:
        seller.peers = [{"name": "net", "node_id": str(before.node_id), "sealed": True}]
        before.peers = [seller.as_peer()]
        seller.start()
        before.start()
        assert post(before, "/v1/buy", peer="us", service="paid", prompt="hi")["accepted"]

    net = rig.net(NET_VERSIONS[-1])
    assert net.node_id == before.node_id
    net.begin("connect", addr=seller.address, public_key=seller.public_key, node=seller.node_id)
    eventually(lambda: "`unpin` it" in seller.log())
    assert "`unpin` it" in post(seller, "/v1/ping", peer="net", timeout_secs=0.1)["cause"]
    assert b"sealed = true" in seller.cli("unpin", "net").stderr

    seller.peers = [net.as_caller()]
    seller.write_config()
    post(seller, "/v1/reload")
    assert post(seller, "/v1/unpin", peer="net")["pin"] == "sealed"
    net.restart()
    net.dial(seller)
    net("start")
    assert NetBuyer(net, seller).buy("after") == completed("hi")

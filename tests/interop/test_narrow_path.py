"""What a real Net node can do on a path that carries only 1,280 bytes."""

import pytest

from tests.support.daemon import service
from tests.support.external import NET_VERSIONS
from tests.support.netnode import NetBuyer, completed, link, post, state_of
from tests.support.proxy import LossyProxy


@pytest.mark.slow
def test_short_free_tasks_pass_both_ways(rig):
    daemon, net = rig.daemon([service("free", default=True)]), rig.net(NET_VERSIONS[-1])
    with LossyProxy(net.address, loss=0, duplication=0, delay=(0, 0)) as proxy:
        net.address = proxy.address
        link(daemon, net, "we dial a waiting Net")
        net("serve", services={"free": {}})
        prompt = "x" * 30
        assert NetBuyer(net, daemon).buy("theirs", prompt, "free") == completed(prompt)
        order = post(daemon, "/v1/buy", peer="net", service="free", prompt="hi", task_id="ours")
        assert state_of(order)["state"] == "completed", (order, proxy.counts)

"""A real Net node reads the state of its market tasks, and nothing else."""

from contextlib import closing

import pytest

from tallynode.client.failure import Failure
from tests.support.external import NET_VERSIONS
from tests.support.netnode import Rig, get, link, post


@pytest.mark.parametrize("version", NET_VERSIONS)
def test_a_net_client_reads_only_the_state(version, tmp_path, market_daemon):
    with Rig(tmp_path) as rig, closing(market_daemon(tmp_path / "m")) as market:
        link(market, net := rig.net(version))
        post(market, "/v1/market/add_profile", name="net", owner=str(net.node_id))
        post(market, "/v1/market/add_profile", name="local")

        def hire(client="net", provider="local"):
            work = {"as": client, "provider": provider, "text": "private", "price": "0"}
            return post(market, "/v1/market/hire", **work)["id"]

        def status(task):
            return net("status", node=market.node_id, task_id=task)

        def after(task, actor, action):
            post(market, "/v1/market/do", task=task, action=action, text="private", **{"as": actor})
            record = status(task)
            assert "private" not in str(record)
            return record["state"]

        task, running = hire(), {"state": "running"}
        assert status(task) is None  # The caller has no proof, and its entry names no address.
        market.peers[-1]["calls_from"] = ["127.0.0.1"]
        market.reload()
        assert after(task, "net", "message") == {"state": "requested"}
        for action in ("approve", "pause", "resume", "deliver"):
            assert after(task, "local", action) == running
        assert after(task, "net", "accept") == {"state": "completed", "result_ref": task}
        assert after(task := hire(), "local", "approve") == after(task, "net", "dispute") == running
        assert after(hire(), "local", "reject") == {"state": "failed", "error": "rejected"}
        assert after(hire(), "net", "cancel") == {"state": "cancelled"}
        assert status(hire("local", "net")) is None
        assert status("market:0") is None
        with pytest.raises(Failure, match="net hosts no market"):
            get(market, "/v1/market/info", at="net")

"""A real Net provider is replaced by a tallynode, under a real Net buyer that keeps running."""

import pytest

from tests.support.daemon import MOCK, eventually, service
from tests.support.external import NET_VERSIONS
from tests.support.netnode import NetError, Rig

SEED = bytes(range(32))


@pytest.mark.parametrize("version", NET_VERSIONS)
def test_nothing_runs_again_and_what_was_paid_runs_once(daemons, tmp_path, version):
    price = {**MOCK, "amount": "25", "pay_to": "netpeer"}
    ours = daemons("ours", [service("work", retention_secs=3600) | {"price": price}], seed=SEED)
    ours.write_config()
    with Rig(tmp_path) as rig:
        buyer, seller = rig.net(version, "buyer"), rig.net(version, "seller", seed=SEED)
        buyer.dial_net(seller)
        seller("start")
        buyer("start")
        seller("serve", services={"work": {"price": 25}})
        node, prepared = seller.node_id, {}

        def prepare(task_id):
            reply = buyer("prepare", node=node, service="work", prompt=task_id, task_id=task_id)
            return reply.get("prepared")

        for task_id in ("finished", "waiting"):
            prepared[task_id] = eventually(lambda task_id=task_id: prepare(task_id))
            assert buyer("purchase", prepared=prepared[task_id])["status"] == "paid"
        proofs = {row["key"]["task_id"]: row["state"]["proof"] for row in buyer("attempts")}
        buyer("submit_paid", prepared=prepared["finished"])
        buyer("wait", node=node, task_id="finished")
        assert "Net is still running" in ours.json("import", seller.directory, exits=75)["detail"]
        eventually(lambda: '"terminal"' in (seller.directory / "journal.json").read_text())
        seller.close()

        report = ours.json("import", seller.directory)
        assert (report["tasks"], report["unhonoured"]) == (2, [])
        assert report["owners_without_address"] == [str(buyer.node_id)]
        ours.peers = [{"name": "buyer", "node_id": str(buyer.node_id), "calls_from": "127.0.0.1"}]
        ours.start()
        buyer("connect", addr=ours.address, public_key=ours.public_key, node=node)

        def submit_again(task_id):
            try:
                return buyer("submit_with_proof", prepared=prepared[task_id], proof=proofs[task_id])
            except NetError as error:  # Net takes a while to trust a peer's new session.
                assert error.schematic is None, error
                return None

        eventually(lambda: submit_again("finished"), 120)
        assert not ours.runs()
        assert buyer("submit_paid", prepared=prepared["waiting"])["status"] == "accepted"
        for task_id in prepared:
            state = buyer("wait", node=node, task_id=task_id)["state"]
            assert state == {"state": "completed", "result_ref": task_id}
            assert submit_again(task_id)
    assert ours.runs() == {"waiting": 1}
    assert ours.json("verify")["ok"]
    assert ours.json("unresolved") == {"tasks": [], "orders": []}

"""A directory that the last release wrote opens, and its node trades with that release."""

from tests.support.daemon import TALLYNODE, eventually, service
from tests.support.large_files import echo_service, make_file, ref_of_file
from tests.support.netnode import get, post

PRICE = 25


def buy(buyer, seller, task_id, prompt="hi", service="paid"):
    order = post(
        buyer, "/v1/buy", peer=seller.name, service=service, prompt=prompt, task_id=task_id
    )
    return order["state"], order["result_ref"]


def assert_records_agree(*nodes):
    for node in nodes:
        assert node.json("verify")["ok"]
        assert set(node.runs().values()) == {1}
    for buyer, seller in (nodes, reversed(nodes)):
        paid = {task["task_id"] for task in seller.json("task", "list") if task["amount"]}
        assert paid == {
            order["task_id"] for order in buyer.json("order", "list") if order["amount"]
        }


def test_an_upgraded_node_keeps_its_past_and_trades_with_the_release(released_daemons, tmp_path):
    catalog = [service("paid", PRICE, refund_on_failure=True), service("free"), echo_service(PRICE)]
    upgraded, released = (
        released_daemons("upgraded", catalog),
        released_daemons("released", catalog),
    )
    upgraded.peers, released.peers = [released.as_peer()], [upgraded.as_peer()]
    upgraded.start()
    released.start()
    both_roles = (upgraded, released), (released, upgraded)
    for buyer, seller in both_roles:
        assert buy(buyer, seller, "finished") == ("completed", "hi")
        key = {"peer": seller.name, "task_id": "only-paid"}
        assert post(buyer, "/v1/orders/prepare", service="paid", prompt="later", **key)["ok"]
        assert post(buyer, "/v1/orders/purchase", **key)["phase"] == "paid"
    earnings = upgraded.json("earnings")

    upgraded.upgrade()
    assert upgraded.program == TALLYNODE != released.program
    assert upgraded.json("earnings") == earnings
    _, result_ref = make_file(tmp_path / "input", 2)
    for buyer, seller in both_roles:
        assert buy(buyer, seller, "finished") == ("completed", "hi")
        assert buy(buyer, seller, "only-paid", "later") == ("completed", "later")
        assert buy(buyer, seller, "new") == ("completed", "hi")
        assert buy(buyer, seller, "free", service="free") == ("completed", "hi")

        buy(buyer, seller, "failed", "fail")
        eventually(lambda buyer=buyer: buyer.order("failed")["phase"] == "refunded")

        output = tmp_path / f"{buyer.name}-output"
        buyer.json("buy", seller.name, "echo", "hi", "--attach", tmp_path / "input", "-o", output)
        assert ref_of_file(output) == result_ref

        assert seller.runs().keys() == {"finished", "only-paid", "new", "free", "failed"}
        assert get(seller, "/v1/unresolved")["tasks"] == []
    assert_records_agree(upgraded, released)

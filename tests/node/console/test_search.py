"""The index behind the lists, with more tasks than the first search indexes at once."""

import re

from tallynode.node.console.search import FIRST_RECORDS
from tests.bench.history import fill_journal
from tests.support.console import Console
from tests.support.daemon import eventually, service
from tests.support.netnode import post


def test_a_search_reaches_the_oldest_sale_and_follows_changes(daemons):
    seller, buyer = daemons("seller", [service("summarize", 25)]).with_console(), daemons("buyer")
    buyer.peers = [seller.as_peer()]
    seller.start(), buyer.start()
    oldest = "ab" * 16
    order = {"peer": "seller", "service": "summarize"}
    post(buyer, "/v1/buy", **order, prompt="翻译一份中文合同 for Zoë", task_id=oldest)
    seller.stop()
    fill_journal(seller.directory / "journal.db", FIRST_RECORDS + 100)
    console = Console(post(seller.start(), "/v1/console/login")["url"])

    def found(**query):
        page = console.get("/sales", **query)
        assert page.status == 200
        ids = re.findall(r'id="entry-peer-\w+-(\w+)"', page.body.decode())
        return [bytes.fromhex(task_id).decode() for task_id in ids]

    assert "Still searching" in console.get("/sales", search=oldest).text
    eventually(lambda: "No sale matches" in console.get("/sales", search="zebra").text)
    assert found(search=oldest[:10], party=buyer.node_id) == [oldest]
    assert len(found(search="合同 ZOE", service="summarize")) == 50
    assert found(payment="refunded") == []
    task = {"owner": str(buyer.node_id), "task_id": oldest}
    post(seller, "/v1/tasks/refund", **task)
    assert found(payment="refunded") == found(search=f"{oldest} zoe") == [oldest]
    post(seller, "/v1/tasks/forget", **task)
    assert found(search=f"{oldest} zoe") == []
    assert found(search=oldest, status="completed") == [oldest]

    for odd in ('"a* OR \0', "!!!", "facets:x", " "):
        found(search=odd), found(status=odd)
    assert "at most 256 characters" in console.get("/sales", search="x" * 257).refusal
    for path in ("/sales/x", "/sales/peer-zz-00", "/purchases/-1-00", f"/purchases/{2**64}-00"):
        assert console.get(path).status == 404
    assert "First tick" in console.post("/sales", act="sale:refund").refusal
    entry = re.search(r'id="entry-([^"]+)"', console.get("/sales", search=oldest).body.decode())[1]
    assert "does not apply" in console.post("/sales", act="sale:refund", entry=entry).refusal
    assert console.get(f"/sales/{entry}/files/result").status == 404

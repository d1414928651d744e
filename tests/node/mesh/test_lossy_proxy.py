"""Real daemons trading through a bad network."""

from tallynode.client import Client
from tests.support.daemon import service
from tests.support.proxy import LossyProxy

TASKS = 200
PROMPT = "A brief that needs several datagrams. " * 20


def test_200_paid_tasks_each_finish_once(daemons):
    seller = daemons("seller", [service("work", 7, max_in_flight=TASKS)]).start()
    buyer = daemons("buyer")
    with LossyProxy(seller.address) as proxy:
        buyer.peers = [seller.as_peer() | {"address": proxy.address}]
        buyer.start()
        with Client(buyer.directory) as client:
            orders = list(client.map("seller", "work", [PROMPT] * TASKS, jobs=100))

    assert [(order.state, order.result) for order in orders] == [("completed", PROMPT)] * TASKS
    ids = {order.task_id for order in orders}
    assert len(ids) == TASKS
    assert seller.runs() == dict.fromkeys(ids, 1)
    for daemon in (seller, buyer):
        assert daemon.json("unresolved") == {"tasks": [], "orders": []}
        daemon.json("verify")
    (earned,) = seller.json("earnings")["totals"]
    assert (earned["sales"], earned["paid"], earned["refunds"]) == (TASKS, str(7 * TASKS), 0)
    # All the trade went through the proxy, and the proxy did its worst.
    assert proxy.counts["carried"] > 5 * TASKS
    assert min(proxy.counts[outcome] for outcome in ("too large", "lost", "doubled")) > 0

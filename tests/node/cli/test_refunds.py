"""Refunds as a seller and a buyer see them, with real daemons and the command."""

from tests.support.daemon import eventually, service

FAILURES = {
    "exits": {"command": ["sh", "-c", "exit 3"]},
    "no-tool": {"command": ["sh", "-c", "no-such-tool"]},
    "slow": {"command": ["sleep", "60"], "timeout_secs": 1},
    "wordy": {"command": ["sh", "-c", "printf 12345678901"], "max_output_bytes": 10},
}
WAITS = {"command": ["sleep", "600"]}


def test_failures_are_refunded_and_interrupted_tasks_are_listed_and_refunded_together(daemons):
    services = [service(name, 25, **keys) for name, keys in FAILURES.items()]
    services += [service("a", 25, **WAITS), service("b", 25, refund_on_failure=False, **WAITS)]
    seller, buyer = daemons("seller", services), daemons("buyer")
    buyer.peers.append(seller.as_peer())
    seller.start()
    buyer.start()
    owner = str(buyer.node_id)

    def ids(*command):
        return [task["task_id"] for task in seller.json(*command)]

    offers = buyer.json("describe", "seller")
    assert [offer["service_id"] for offer in offers if offer["refund_on_failure"] is not True] == [
        "b"
    ]
    assert b"REFUND ON FAILURE" in buyer.cli("describe", "seller").stdout
    for name in FAILURES:
        assert buyer.json("buy", "seller", name, "x", "--task-id", name, exits=1)["error"]
    eventually(lambda: {order["state"] for order in buyer.json("order", "list")} == {"refunded"})

    for task_id in ("a1", "a2", "a3", "b1", "b2"):
        buyer.json("buy", "seller", task_id[0], "x", "--task-id", task_id, "--no-wait")
    seller.kill()
    seller.start()
    assert ids("task", "list", "--state", "failed", "--payment", "refunded") == list(FAILURES)
    assert ids("task", "list", "--service", "b", "--owner", owner) == ["b1", "b2"]
    first = seller.cli("task", "list", "--state", "interrupted", "--limit", "2")
    cursor = first.stderr.split()[-1].decode()
    assert len(first.stdout.splitlines()) == 3
    assert ids("task", "list", "--after", cursor) == ["a3", "b1", "b2"]
    assert seller.json("task", "list", "--service", "none") == []

    first = seller.cli("unresolved", "--limit", "4")
    assert first.stdout.count(b"Unless you decide first, the task is refunded at") == 4
    rest = seller.json("unresolved", "--after", first.stderr.split()[-1].decode())
    assert ([entry["task_id"] for entry in rest["tasks"]], rest["orders"]) == (["b2"], [])
    assert len(seller.json("unresolved", "--service", "a", "--peer", owner)["tasks"]) == 3
    assert seller.json("unresolved", "--reason", "settling") == {"tasks": [], "orders": []}

    kept = seller.cli("task", "resolve", owner, "a3", "--failed", "it broke")
    assert b"keeps the payment of 25 musd" in kept.stdout
    assert ids("task", "refund", "--unresolved", "--service", "a") == ["a1", "a2"]
    several = seller.cli("task", "refund", owner, "a1", "b1", "b2")
    assert (several.returncode, several.stdout.splitlines()[-1]) == (1, b"Refunded 2 tasks.")
    assert b"already refunded" in several.stderr
    assert seller.cli("task", "refund", "--service", "a").returncode == 2
    assert ids("task", "list", "--payment", "settled") == ["a3"]
    for node in (seller, buyer):
        eventually(lambda node=node: node.cli("unresolved", "--check").returncode == 0)
        assert node.json("verify")["ok"]

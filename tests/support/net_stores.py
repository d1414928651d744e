"""Sample stores for the tests of `tallynode import`, written by two real Net nodes.

The provider sells `summarize` for 2500 mock units and `echo` for nothing, and is killed at the end.
The stores then hold these tasks:

| Task id              | The provider's journal | Its payment engine    | The requester's attempt |
|----------------------|------------------------|-----------------------|-------------------------|
| completed            | terminal               | redeemed              | submitted               |
| free-completed       | terminal               | no record             | no record               |
| killed-mid-run       | launched               | redeemed              | submitted               |
| paid-never-submitted | reserved               | settled, not redeemed | paid                    |
| quoted-only          | reserved               | no record             | quoted                  |
| revoked              | reconcile              | settled, not redeemed | paid_unexecutable       |
"""

import json
import shutil
import tempfile
import time

from tests.support.daemon import eventually
from tests.support.netnode import NetBuyer, Rig

SEEDS = {"seller": b"\x11" * 32, "buyer": b"\x22" * 32}
PAY_TO = "netpeer"
CATALOG = {"summarize": {"price": 2500, "max_in_flight": 8}, "echo": {"max_in_flight": 1}}
# The driver's name for each store, and the name of the store's copy.
_STORES = {
    "seller/journal.json": "a2a-journal.json",
    "seller/engine.json": "payment-engine.json",
    "seller/billing.jsonl": "billing.jsonl",
    "buyer/purchases.json": "a2a-purchases.json",
    "buyer/policy.json": "payment-policy.json",
}
_DAY_SECS = 86400
_MIDNIGHT_MARGIN_SECS = 100


def write_stores(version, target):
    """Fill `target` with the five stores, and with `catalog.json`, which is not a store."""
    # Spending is counted by the UTC day, and the tests read the stores as of a minute later.
    if (until_midnight := -time.time() % _DAY_SECS) < _MIDNIGHT_MARGIN_SECS:
        time.sleep(until_midnight)
    with tempfile.TemporaryDirectory() as directory, Rig(directory) as rig:
        seller = rig.net(version, "seller", ["--preflight"], seed=SEEDS["seller"])
        buyer = rig.net(version, "buyer", seed=SEEDS["buyer"])
        buyer.dial_net(seller)
        seller("start")
        buyer("start")
        seller("serve", services=CATALOG)
        _trade(seller, NetBuyer(buyer, seller))
        (target / "catalog.json").write_text(json.dumps(buyer("describe", node=seller.node_id)))
        seller.close()
        for name, copy_name in _STORES.items():
            shutil.copy(f"{directory}/{name}", target / copy_name)
    return target


def _trade(seller, buyer):
    def prepare(task_id, prompt):
        brief = {"task_id": task_id, "prompt": prompt, "context_refs": ["blob://ctx"]}
        return eventually(
            lambda: buyer("prepare", service="summarize", tags=["demo"], **brief).get("prepared")
        )

    def pay_and_submit(task_id, prompt):
        buyer.purchase(prepared := prepare(task_id, prompt))
        assert buyer.net("submit_paid", prepared=prepared)["status"] == "accepted"

    def journal_states():
        records = json.loads((seller.directory / "journal.json").read_bytes())["records"]
        return [record["state"]["admission"] for record in records]

    prepare("quoted-only", "just asking the price")
    buyer.purchase(prepare("paid-never-submitted", "summarize the report"))

    buyer.purchase(revoked := prepare("revoked", "summarize the secrets"))
    seller("preflight", refuse="authority withdrawn")
    assert buyer.net("submit_paid", prepared=revoked)["status"] == "unexecutable"
    seller("preflight")

    pay_and_submit("completed", "blob://completed")  # The result of a task is its prompt.
    pay_and_submit("killed-mid-run", "sleep:3600")
    buyer("submit", service="echo", prompt="echo this", task_id="free-completed")
    eventually(lambda: journal_states().count("terminal") == 2)

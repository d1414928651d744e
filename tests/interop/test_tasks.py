"""Everyday tasks between the daemon and a real Net node, in both roles, whoever dials."""

import pytest

from tests.support.daemon import COMMAND, MOCK, eventually, service
from tests.support.netnode import DIAL_MODES, NetBuyer, Rig, completed, get, post, state_of

PROMPTS = [
    'say "hi", it\'s a \\ and a /',
    "\x00\x01\x08\t\n\x0c\r\x1b[31m\x1f\x7f\u0085\u2028\u2029 end",
    "\U0001f469\u200d\U0001f4bb \U0001f1fa\U0001f1e6 e\u0301 \ufeff",
    "\u202e\u05e9\u05dc\u05d5\u05dd\u202c \u0645\u0631\u062d\u0628\u0627 \u200f",
    "",
]
each_kind = pytest.mark.parametrize("kind", ["free", "paid"])


@pytest.fixture(scope="module", params=DIAL_MODES)
def pair(request, release, tmp_path_factory):
    services = [
        service("free", default=True),
        service("paid", 25),
        service("script", 30, command=COMMAND),
        service("by-rate") | {"price": MOCK | {"amount": "40", "per_kib": "5", "metered": True}},
    ]
    with Rig(tmp_path_factory.mktemp("pair")) as rig:
        daemon, net = rig.pair(release, services, request.param)
        net("serve", services={"free": {}, "paid": {"price": 7}})
        yield daemon, net


@pytest.fixture
def daemon(pair):
    return pair[0]


@pytest.fixture
def net(pair):
    return pair[1]


@pytest.fixture
def net_buyer(daemon, net):
    return NetBuyer(net, daemon)


def sold(daemon, net, task_id):
    return get(daemon, "/v1/tasks/show", owner=str(net.node_id), task_id=task_id)


def buy(daemon, task_id, kind, prompt, **options):
    fields = {"peer": "net", "service": kind, "prompt": prompt, "task_id": task_id}
    return post(daemon, "/v1/buy", **fields, **options)


@pytest.mark.parametrize("kind, amount", [("free", None), ("paid", "25"), ("script", "30")])
def test_net_buys_a_task(daemon, net, net_buyer, task_id, kind, amount):
    assert net_buyer.buy(task_id, "hello", kind) == completed("hello")
    task = sold(daemon, net, task_id)
    assert (task["state"], task["amount"], daemon.runs()[task_id]) == ("completed", amount, 1)


def test_net_verifies_our_billing_event(daemon, net, net_buyer, task_id):
    net_buyer.pay(task_id)
    (attempt,) = [row for row in net("attempts") if row["key"]["task_id"] == task_id]
    kept = attempt["state"]["billing"]["billing_event"]  # Null if it did not verify.
    assert kept is not None and kept == sold(daemon, net, task_id)["billing_event"]


def test_a_plain_submit_goes_to_the_default_service(daemon, net, net_buyer, task_id):
    net_buyer("submit", prompt="plain", task_id=task_id, context_refs=["a"], tags=["b"])
    record = net_buyer("wait", task_id=task_id)
    assert record["state"] == completed("plain")
    brief = {"task_id": task_id, "prompt": "plain", "context_refs": ["a"], "tags": ["b"]}
    assert record["brief"] == brief
    assert sold(daemon, net, task_id)["service"] == "free"


@each_kind
def test_net_sees_a_task_fail(net_buyer, task_id, kind):
    assert net_buyer.buy(task_id, "fail", kind) == {"state": "failed", "error": "asked to fail"}


@pytest.mark.parametrize("kind", ["free", "paid", "script"])
def test_net_cancels_a_task(daemon, net_buyer, task_id, kind):
    net_buyer.start(task_id, "sleep:600", kind)
    eventually(lambda: daemon.runs()[task_id])
    assert net_buyer.state(task_id) == {"state": "running"}
    assert net_buyer("cancel", task_id=task_id) is True
    assert net_buyer.outcome(task_id) == {"state": "cancelled"}
    assert net_buyer("cancel", task_id=task_id) is False


@pytest.mark.parametrize("prompt", ["hi", "sleep:600"])
def test_a_repeated_submit_from_net_runs_nothing(daemon, net_buyer, task_id, prompt):
    documents, free_id = net_buyer.pay(task_id, prompt), f"{task_id}-free"
    for _ in range(3):
        assert net_buyer.submit(*documents) == task_id
        net_buyer.start(free_id, prompt, "free")
    net_buyer.buy(f"{task_id}-later", "hi", "free")  # The worker has read all that came before.
    eventually(lambda: daemon.runs()[task_id] and daemon.runs()[free_id])
    assert (daemon.runs()[task_id], daemon.runs()[free_id]) == (1, 1)


def test_a_buyer_that_prepays_pays_net_for_each_task(daemon, net, task_id):
    daemon.spend[0]["prepay"] = "1000"
    daemon.reload()
    try:
        order = buy(daemon, task_id, "paid", "hello")
    finally:
        del daemon.spend[0]["prepay"]
        daemon.reload()
    assert (state_of(order), order["charged"], order["prepaid"]) == (completed("hello"), "7", False)
    assert get(daemon, "/v1/prepaid")["items"] == []


def test_we_buy_a_task_once_however_often_we_ask(daemon, net, task_id):
    before = len(net("billing"))
    order = daemon.json("buy", "net", "paid", "hello", "--task-id", task_id)
    assert (state_of(order), order["amount"]) == (completed("hello"), "7")
    assert state_of(buy(daemon, task_id, "paid", "hello")) == completed("hello")
    (billed,) = net("billing")[before:]
    assert (billed["quote_id"], net.runs(task_id)) == (order["quote_id"], 1)
    shown = get(daemon, "/v1/orders/show", peer="net", task_id=task_id)
    assert billed["billing_event_id"] in shown["billing_event"]


def test_we_buy_a_free_task(daemon, net, task_id):
    order = buy(daemon, task_id, "free", "hello")
    assert (state_of(order), order["amount"], net.runs(task_id)) == (completed("hello"), None, 1)


def test_we_buy_step_by_step(daemon, net, task_id):
    key, before = {"peer": "net", "task_id": task_id}, len(net("billing"))
    assert post(daemon, "/v1/orders/prepare", service="paid", prompt="hi", **key)["amount"] == "7"
    assert len(net("billing")) == before
    for step in ("purchase", "purchase", "submit", "submit"):
        assert post(daemon, f"/v1/orders/{step}", **key)["ok"], step
    eventually(lambda: post(daemon, "/v1/orders/status", **key)["state"] == "completed")
    assert (len(net("billing")), net.runs(task_id)) == (before + 1, 1)


@each_kind
def test_we_see_a_task_fail(daemon, task_id, kind):
    order = buy(daemon, task_id, kind, "fail")
    assert order["state"] == "failed" and "asked to fail" in order["error"]


@each_kind
def test_we_cancel_a_task(daemon, net, task_id, kind):
    assert buy(daemon, task_id, kind, "sleep:600", wait=False)["accepted"]
    eventually(lambda: net.runs(task_id))
    assert post(daemon, "/v1/orders/cancel", peer="net", task_id=task_id)["ok"]
    assert state_of(buy(daemon, task_id, kind, "sleep:600")) == {"state": "cancelled"}
    assert net.runs(task_id) == 1


def test_odd_text_hashes_alike_on_both_sides(daemon, net_buyer, task_id):
    """Each buyer checks the seller's commitment against its own before it pays."""
    for number, prompt in enumerate(PROMPTS):
        name = f'{task_id} "{number}" \U0001f600 א'
        assert net_buyer.buy(name, prompt) == completed(prompt)
        assert state_of(buy(daemon, name, "paid", prompt)) == completed(prompt)


def test_net_pays_one_fixed_price_for_a_service_with_a_rate(daemon, net, net_buyer, task_id):
    assert net_buyer.buy(task_id, "hi", "by-rate") == completed("hi")
    assert sold(daemon, net, task_id)["charged"] == "45"

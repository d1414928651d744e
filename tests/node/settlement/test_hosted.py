"""Real daemons with stand-ins for hosted facilitators and RPC nodes. Balances are exact."""

import json
from contextlib import ExitStack

import pytest

from tests.support import hosted
from tests.support.chain import USDC
from tests.support.console import Console
from tests.support.daemon import eventually, service
from tests.support.netnode import get, post
from tests.support.servers import free_tcp_port

PRICE = 250_000


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda stand_in: stack.enter_context(hosted.serving(stand_in))


@pytest.fixture
def open_seller(chain, daemons, serve):
    """Gives a function that starts a seller with a market, in which `ann` has 5,000 units."""

    def start(front, node, **market):
        seller, wallet = daemons("seller"), chain.wallet(10**6)
        price = {**USDC, "amount": str(PRICE), "pay_to": wallet.address}
        seller.services = [service("paid") | {"price": price}]
        seller.use_chain(chain, wallet).market = USDC | market
        seller.assets = [chain.asset(rpc_url=serve(node))]
        front.configure(seller, serve(front))
        post(seller.start(), "/v1/market/add_profile", name="ann")
        post(seller, "/v1/market/deposit", name="ann", amount="5000")
        return seller, wallet

    return start


def findings(daemon, check):
    found = json.loads(daemon.cli("doctor", "--json").stdout)["findings"]
    return [(finding["level"], finding["detail"]) for finding in found if finding["check"] == check]


def last_payout(seller):
    return get(seller, "/v1/market/payouts")["items"][0]


@pytest.mark.parametrize(
    ("kind", "node_kind"),
    [
        (hosted.Coinbase, hosted.Alchemy),
        (hosted.PayAI, hosted.QuickNode),
        (hosted.Coinbase, hosted.PublicNode),
    ],
)
def test_a_sale_a_refund_and_a_payout(chain, facilitator, daemons, open_seller, kind, node_kind):
    front, node = kind(facilitator), node_kind(chain)
    seller, wallet = open_seller(front, node)
    payer, member = chain.wallet(PRICE), chain.wallet()
    buyer = daemons("buyer").use_chain(chain, payer)
    buyer.peers = [seller.as_peer()]
    buyer.start()
    ordered = {"peer": "seller", "task_id": "t"}

    assert post(buyer, "/v1/buy", **ordered, service="paid", prompt="hi")["state"] == "completed"
    assert chain.balances(payer, wallet) == [0, 10**6 + PRICE]
    post(seller, "/v1/tasks/refund", owner=str(buyer.node_id), task_id="t")
    eventually(lambda: get(buyer, "/v1/orders/show", **ordered)["state"] == "refunded", 60)
    post(seller, "/v1/market/withdraw", **{"as": "ann"}, amount="1000", to=member.address)
    eventually(lambda: last_payout(seller)["state"] == "sent", 60)

    assert chain.balances(payer, wallet, member) == [PRICE, 10**6 - 1000, 1000]
    assert (front.calls["verify"], len(front.outcomes)) == (3, 3)
    if kind is hosted.Coinbase:  # Each pending reply names its transaction, which saves a search.
        assert node.spans() == []
    assert post(seller, "/v1/verify")["problems"] == []
    assert front.secret not in seller.log() and "Traceback" not in seller.log()


def test_a_payout_that_coinbase_refuses_is_shown_everywhere_and_can_be_ended(
    chain, facilitator, open_seller
):
    console = f"127.0.0.1:{free_tcp_port()}"
    front = hosted.Coinbase(facilitator)
    seller, wallet = open_seller(front, hosted.QuickNode(chain), console=console)
    assert [level for level, _ in findings(seller, "facilitator")] == ["ok"]
    withdraw = "market", "withdraw", 999, "--as=ann", "--to"
    assert b"no less than 1000" in seller.cli(*withdraw, chain.wallet().address).stderr
    seller.json(*withdraw, wallet.address)
    eventually(lambda: last_payout(seller)["state"] == "booked")

    seller.market["min_payout"] = "1"
    seller.reload()
    seller.json(*withdraw, chain.wallet().address)
    [entry] = eventually(lambda: get(seller, "/v1/unresolved").get("payouts"))
    assert "amount_too_low" in entry["known"]
    status = seller.cli("status").stdout
    assert b"1 payout" in status and b"nothing" not in status
    assert ("warning", "unresolved payouts: 1") in findings(seller, "daemon")
    assert f"market payout cancel {entry['id']}".encode() in seller.cli("unresolved").stdout
    page = Console(post(seller, "/v1/market/login")["url"]).get("/unresolved").text
    assert "Cancel and return 0.000999 USDC to the balance" in page

    assert seller.json("market", "payout", "cancel", entry["id"])["state"] == "cancelling"
    assert seller.json("market", "payout", "sent", entry["id"], "0xabc")["state"] == "sent"
    assert not any(get(seller, "/v1/unresolved").values())
    assert post(seller, "/v1/verify")["problems"] == []


def test_doctor_tries_the_facilitator_and_each_rpc_node_with_no_daemon(
    chain, facilitator, daemons, serve
):
    chain.mine(100)
    seller, front = daemons("seller"), hosted.PayAI(facilitator)
    seller.use_chain(chain, chain.wallet())
    nodes = hosted.QuickNode(chain), hosted.PublicNode(chain), lambda *_: (200, {"result": "0x1"})
    seller.assets = [chain.asset(rpc_url=[serve(node) + "/s3cret" for node in nodes])]
    front.configure(seller, serve(front))
    seller.payments["facilitator_auth"]["key_id"] = "another"
    seller.write_config()
    found = json.loads((done := seller.cli("doctor", "--json")).stdout)["findings"]
    found = [finding for finding in found if finding["check"] in ("facilitator", "rpc")]
    assert [finding["level"] for finding in found] == ["problem", "ok", "warning", "problem"]
    expected = "401 to /verify", "5 blocks at a time", "older blocks", "leads to eip155:1"
    assert all(text in finding["detail"] for text, finding in zip(expected, found, strict=True))
    assert (done.returncode, b"s3cret" in done.stdout) == (1, False)

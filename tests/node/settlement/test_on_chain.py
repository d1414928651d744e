"""Real daemons on the local chain, with the x402 package's facilitator. Balances are exact."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

from tallynode.node.settlement.x402.readiness import FRESH_SECS
from tests.support.chain import USDC, open_facilitator
from tests.support.daemon import Daemon, eventually, service
from tests.support.netnode import get, post

PRICE = 250_000
TOKEN = "s3cret-bearer"
_numbers = count()


def selling(chain, facilitator, daemon, wallet):
    price = {**USDC, "amount": "0.25 USDC", "pay_to": wallet.address}
    daemon.services = [service("paid", refund_on_failure=True) | {"price": price}, service("free")]
    return daemon.use_chain(chain, wallet, facilitator)


class Trade:
    def __init__(self, chain, facilitator, seller, buyer):
        self.chain, self.facilitator, self.seller, self.buyer = chain, facilitator, seller, buyer
        # The seller has funds of its own, so that a refund which went twice would show.
        self.wallets = chain.wallet(10**8), chain.wallet(10**8)
        selling(chain, facilitator, seller, self.wallets[1])
        facilitator.token = TOKEN
        (seller.directory / "facilitator.key").write_text(TOKEN)
        seller.payments["facilitator_token_file"] = "facilitator.key"
        seller.market = USDC
        buyer.use_chain(chain, self.wallets[0]).peers = [seller.as_peer()]
        seller.start(), buyer.start()
        eventually(lambda: get(buyer, "/v1/status")["peers"][0]["connected"])

    def begin(self):
        self.task_id = f"t{next(_numbers)}"
        self.sold = {"owner": str(self.buyer.node_id), "task_id": self.task_id}
        self.ordered = {"peer": "seller", "task_id": self.task_id}
        self._before = self.chain.balances(*self.wallets)

    def moved(self):
        """From the buyer to the seller, by the chain."""
        now = self.chain.balances(*self.wallets)
        assert sum(now) == sum(self._before)
        return now[1] - self._before[1]

    def buy(self, prompt="hi"):
        return post(self.buyer, "/v1/buy", **self.ordered, service="paid", prompt=prompt)

    def task(self):
        return get(self.seller, "/v1/tasks/show", **self.sold)

    def order(self):
        return get(self.buyer, "/v1/orders/show", **self.ordered)

    def kill_seller_at(self, pause):
        pause.wait()
        self.seller.kill()
        pause.release()
        self.seller.start()


@pytest.fixture(scope="module")
def pair(chain, tmp_path_factory):
    root = tmp_path_factory.mktemp("chain")
    with (
        open_facilitator(chain) as facilitator,
        closing(Daemon(root / "seller")) as seller,
        closing(Daemon(root / "buyer")) as buyer,
    ):
        yield Trade(chain, facilitator, seller, buyer)
        log = seller.log()
        secrets = [
            body["paymentPayload"]["payload"]["signature"] for _, body in facilitator.calls if body
        ]
        assert not [text for text in (*secrets, TOKEN, facilitator.url, "Traceback") if text in log]
        assert post(seller, "/v1/verify")["problems"] == []


@pytest.fixture
def trade(pair):
    pair.begin()
    yield pair
    pair.facilitator.heal()
    eventually(lambda: not any(get(pair.seller, "/v1/unresolved").values()))


@pytest.fixture
def in_background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)  # After a failure, a `buy` ends only with its daemon.


def test_a_sale_and_its_refund(trade):
    order = trade.buy()
    assert (order["state"], order["price"], trade.moved()) == ("completed", "0.25 USDC", PRICE)
    assert (
        trade.chain.rpc("eth_getTransactionReceipt", trade.task()["transaction"])["status"] == "0x1"
    )
    for daemon, *command in (
        (trade.seller, "earnings"),
        (trade.seller, "status"),
        (trade.seller, "task", "list"),
        (trade.buyer, "describe", "seller"),
    ):
        assert b".25 USDC" in daemon.cli(*command).stdout

    post(trade.seller, "/v1/tasks/refund", **trade.sold)
    note = json.loads(eventually(lambda: trade.task()["refund_note"]))
    assert trade.chain.rpc("eth_getTransactionReceipt", note["transaction"])["status"] == "0x1"
    eventually(lambda: trade.order()["state"] == "refunded")
    assert trade.seller.cli("task", "refund", *trade.sold.values()).returncode == 1
    assert trade.moved() == 0


@pytest.mark.parametrize(
    ("step", "fault"),
    [("verify", 429), ("settle", 503), ("settle", "lie"), ("settled", "hang"), ("settled", 502)],
)
def test_a_facilitator_that_fails(trade, step, fault):
    settles = trade.facilitator.count("settle")
    trade.facilitator.fail(step, fault)
    assert (trade.buy()["state"], trade.moved()) == ("completed", PRICE)
    assert (
        trade.chain.rpc("eth_getTransactionReceipt", trade.task()["transaction"])["status"] == "0x1"
    )
    assert trade.facilitator.count("settle") - settles == (2 if step == "settle" else 1)
    assert trade.seller.runs()[trade.task_id] == 1


@pytest.mark.parametrize("step", ["supported", "verify", "settle", "settled"])
def test_the_seller_is_killed_while_it_collects(trade, step, in_background):
    if step == "supported":
        time.sleep(FRESH_SECS)  # Or the quote would not ask.
    pause = trade.facilitator.pause(step)
    bought = in_background(trade.buy)
    trade.kill_seller_at(pause)
    assert (bought.result(200)["state"], trade.moved()) == ("completed", PRICE)
    assert trade.seller.runs()[trade.task_id] == 1


@pytest.mark.parametrize("step", ["verify", "settle", "settled"])
def test_the_seller_is_killed_while_it_refunds(trade, step, in_background):
    post(trade.buyer, "/v1/orders/prepare", **trade.ordered, service="paid", prompt="hi")
    eventually(lambda: post(trade.buyer, "/v1/orders/purchase", **trade.ordered)["ok"])
    assert trade.moved() == PRICE
    pause = trade.facilitator.pause(step)
    in_background(post, trade.seller, "/v1/tasks/refund", **trade.sold)
    trade.kill_seller_at(pause)
    eventually(lambda: trade.order()["state"] == "refunded", 120)
    assert (trade.moved(), trade.seller.runs()[trade.task_id]) == (0, 0)


def test_a_market_is_funded_and_pays_out(trade):
    market, outsider = {"at": "seller", "as": "ann"}, trade.chain.wallet()
    post(trade.buyer, "/v1/market/add_profile", at="seller", name="ann")
    assert post(trade.buyer, "/v1/market/fund", **market, amount="700")["state"] == "completed"
    assert trade.moved() == 700
    [before] = trade.chain.balances(trade.wallets[1])
    trade.facilitator.fail("settled", 502)
    left = trade.buyer.json(
        "market", "withdraw", 300, "--to", outsider.address, "--at=seller", "--as=ann"
    )
    eventually(lambda: get(trade.seller, "/v1/market/payouts")["items"][0]["transaction"])
    assert left["available"] == "400"
    assert trade.chain.balances(trade.wallets[1], outsider) == [before - 300, 300]

    seller = trade.seller
    [balance] = seller.json("wallet")["assets"]
    assert (balance["owed"], balance["shortfall"]) == ("400", None)
    assert seller.json("verify")["wallet"] == [balance]
    seller.json("market", "deposit", "ann", int(balance["balance"]))
    for command in ("wallet", "doctor", "verify"):
        done = seller.cli(command)
        assert b"0.0004 USDC is missing" in done.stdout and done.returncode == (command != "wallet")
    seller.kill()
    assert b"0.0004 USDC is missing" in seller.cli("verify").stdout
    seller.start()
    own = {"as": "ann", "amount": balance["balance"], "to": trade.wallets[1].address}
    post(seller, "/v1/market/withdraw", **own)
    eventually(lambda: seller.cli("verify").returncode == 0)


def test_with_no_rpc_url_the_operator_says_what_the_chain_shows(trade, in_background):
    assets, trade.seller.assets = trade.seller.assets, [{**USDC, "eip712_name": "USDC"}]
    trade.seller.market = None
    trade.seller.payments["trust_facilitator"] = True
    trade.seller.kill()
    trade.seller.start()
    trade.facilitator.fail("settled", "drop")
    bought = in_background(trade.buy)
    [entry] = eventually(lambda: get(trade.seller, "/v1/unresolved")["tasks"], 120)
    assert (entry["reason"], trade.moved(), trade.seller.runs()[trade.task_id]) == (
        "settling",
        PRICE,
        0,
    )
    sent = trade.chain.rpc("eth_getLogs", {"address": USDC["asset"], "fromBlock": "0x0"})
    transaction = sent[-1]["transactionHash"]
    trade.seller.json("task", "payment", *trade.sold.values(), "--paid", transaction)
    assert bought.result(200)["state"] == "completed"
    trade.seller.assets = assets
    trade.seller.write_config()
    post(trade.seller, "/v1/reload")


def test_what_the_facilitator_does_not_settle_stops_a_reload_and_the_start(trade, daemons):
    seller = selling(trade.chain, trade.facilitator, daemons("other"), trade.wallets[1])
    assert "refuses our credentials" in get(seller.start(), "/v1/status")["facilitator_error"]

    price = trade.seller.services[0]["price"]
    trade.seller.services[0]["price"] = price | {"network": "eip155:84532", "asset": "USDC"}
    trade.seller.write_config()
    trade.seller.services[0]["price"] = price
    reloaded = trade.seller.cli("reload")
    trade.seller.kill()
    for refused in (reloaded, trade.seller.cli("run")):
        assert (refused.returncode, b"on eip155:84532" in refused.stderr) == (78, True)

    trade.facilitator.fail("supported", 503, times=None)
    trade.seller.start()
    assert "503" in get(trade.seller, "/v1/status")["facilitator_error"]
    free = post(trade.buyer, "/v1/buy", **trade.ordered, service="free", prompt="hi")
    assert free["state"] == "completed"

"""A real daemon buys from another on the local chain. Balances are the token's own."""

import re
import sys
from contextlib import suppress
from threading import Thread

import pytest

from tallynode.client.failure import Failure
from tests.support.chain import USDC, open_facilitator
from tests.support.daemon import eventually, service
from tests.support.netnode import Rig, get, post, spent

PRICE = 250_000
SIGN = """
import json, sys
from eth_account import Account
key = open("wallet.key").read().strip()
signed = Account.sign_typed_data(key, full_message=json.load(sys.stdin))
print(bytes(signed.signature).hex())
"""


class Trade:
    def __init__(self, rig, chain, facilitator):
        self.chain, self.facilitator, self.payee = chain, facilitator, chain.wallet()
        price = {**USDC, "amount": "0.25 USDC", "pay_to": self.payee.address}
        self.seller = rig.daemon([service("paid") | {"price": price}], "seller")
        self.seller.use_chain(chain, self.payee, facilitator).start()
        self.buyer = rig.daemon(name="buyer")
        self.buyer.peers = [self.seller.as_peer()]

    def begin(self):
        self.payer = self.chain.wallet(4 * PRICE)
        self.buyer.use_chain(self.chain, self.payer)
        self.apply()
        self._before = self.chain.balance(self.payee.address), spent(self.buyer)

    def apply(self):
        if self.buyer.process is None or self.buyer.process.poll() is not None:
            self.buyer.start()
        else:
            self.buyer.write_config()
            post(self.buyer, "/v1/reload")

    def sign_with(self, *command):
        signer = {"wallet_signer": command, "wallet_address": self.payer.address.lower()}
        self.buyer.payments = {"settlement": "x402", **signer}
        self.apply()

    def paid(self):
        """What left the payer's wallet. The payee's, and the day's total, must say the same."""
        left, earned = self.chain.balances(self.payer, self.payee)
        assert 4 * PRICE - left == earned - self._before[0] == spent(self.buyer) - self._before[1]
        assert get(self.buyer, "/v1/unresolved")["orders"] == []
        return 4 * PRICE - left

    def buy(self, task_id, prompt="hi", route="/v1/buy"):
        return post(
            self.buyer, route, peer="seller", service="paid", prompt=prompt, task_id=task_id
        )

    def begin_buying(self, task_id, prompt="hi"):
        def buy():
            with suppress(Failure):  # The daemon may be killed.
                self.buy(task_id, prompt)

        Thread(target=buy, daemon=True).start()

    def order(self, task_id):
        with suppress(Failure):
            return get(self.buyer, "/v1/orders/show", peer="seller", task_id=task_id)
        return {"phase": None}


@pytest.fixture(scope="module")
def nodes(chain, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("trade")) as rig, open_facilitator(chain) as facilitator:
        yield (made := Trade(rig, chain, facilitator))
        assert post(made.buyer, "/v1/verify")["problems"] == []
        assert set(made.seller.runs().values()) <= {1}


@pytest.fixture
def trade(nodes):
    nodes.begin()
    yield nodes
    nodes.facilitator.heal()


def test_a_purchase_with_approval_and_its_refund_as_the_operator_sees_them(trade):
    buyer, task = trade.buyer, ("seller", "dear")
    buyer.spend[0]["approve_above"] = "0.1 USDC"
    trade.apply()
    buy = ["buy", "seller", "paid", "hello", "--task-id", "dear", "--max-price"]
    capped = buyer.cli(*buy, "0.249999 USDC")
    assert capped.returncode == 1 and b"0.25 USDC, is over the cap of 0.249999" in capped.stderr
    held = buyer.cli(*buy, "0.25 USDC")
    assert held.returncode == 1 and b"order approve seller dear" in held.stderr
    assert b"Awaiting approval: 1 order" in buyer.cli("status").stdout
    assert b"awaiting_approval  0.25 USDC on eip155:8453" in buyer.cli("order", "list").stdout
    assert trade.paid() == 0

    assert buyer.json("order", "approve", *task, "--note", "ok")["approval"]["price"] == "0.25 USDC"
    order = trade.buy("dear", "hello")
    assert (order["result_ref"], trade.paid()) == ("hello", PRICE)
    assert trade.chain.rpc("eth_getTransactionReceipt", order["transaction"])["status"] == "0x1"
    assert 'msg="the operator approved an order"' in buyer.log()
    assert b"wallet  0.75 USDC on eip155:8453" in re.sub(b"  +", b"  ", buyer.cli("doctor").stdout)
    shown = buyer.cli("wallet").stdout.decode()
    assert trade.payer.address in shown and "0.75 USDC on eip155:8453" in shown

    post(trade.seller, "/v1/tasks/refund", owner=str(buyer.node_id), task_id="dear")
    eventually(lambda: trade.order("dear")["phase"] == "refunded", 60)
    assert trade.paid() == 0
    sent = [body["paymentPayload"]["payload"] for _, body in trade.facilitator.calls if body]
    visible = buyer.log() + repr(trade.order("dear"))
    for secret in (
        trade.chain.url,
        trade.payer.key.hex(),
        *(payload["signature"][2:] for payload in sent),
    ):
        assert secret not in visible


def test_a_denial_frees_the_sellers_slot(trade):
    trade.buyer.spend[0]["approve_above"] = "0"
    trade.apply()
    assert trade.buy("denied")["state"] == "awaiting_approval"
    assert trade.buyer.json("order", "deny", "seller", "denied")["state"] == "denied"
    eventually(lambda: get(trade.seller, "/v1/status")["services"][0]["in_flight"] == 0)
    assert (trade.buy("denied")["state"], trade.paid()) == ("denied", 0)


def test_any_names_the_chosen_seller_in_an_approval(trade):
    buyer = trade.buyer
    buyer.spend[0]["approve_above"] = "0"
    trade.apply()
    for task_id, decision, state in (("no", "deny", "denied"), ("yes", "approve", "completed")):
        work = {"peer": "any", "service": "paid", "prompt": "hi", "task_id": task_id}
        assert (post(buyer, "/v1/buy", **work)["state"], trade.paid()) == ("awaiting_approval", 0)
        post(buyer, f"/v1/orders/{decision}", peer="any", task_id=task_id)
        assert post(buyer, "/v1/buy", **work)["state"] == state
    assert trade.paid() == PRICE


def test_an_external_signer_pays(trade):
    trade.sign_with(sys.executable, "-c", SIGN)
    assert (trade.buy("external")["state"], trade.paid()) == ("completed", PRICE)
    wallet = get(trade.buyer, "/v1/wallet")
    assert (wallet["address"], wallet["signer"]) == (trade.payer.address, "command")
    assert [asset["balance"] for asset in wallet["assets"]] == [str(3 * PRICE)]


def test_too_few_funds_are_refused_before_anything_is_signed(trade):
    batch = ["buy", "seller", "paid", "--batch", "-", "--format", "text"]
    done = trade.buyer.cli(*batch, stdin=b"a\nb\nc\nd\n")
    assert b"4 completed. Paid 1 USDC on eip155:8453." in done.stderr
    calls = trade.facilitator.count("verify")
    refusal = trade.buy("short")["refusal"]
    assert refusal["reason"] == "insufficient_funds" and "has 0 USDC" in refusal["message"]
    assert (trade.paid(), trade.facilitator.count("verify")) == (4 * PRICE, calls)
    trade.chain.mint(trade.payer.address, PRICE)
    assert (trade.buy("short")["state"], trade.chain.balance(trade.payer.address)) == (
        "completed",
        0,
    )


def test_an_authorization_that_expires_unused_is_released(trade):
    trade.facilitator.fail("settle", 502, times=None)
    calls = trade.facilitator.count("settle")
    trade.begin_buying("expiring")
    eventually(lambda: trade.facilitator.count("settle") > calls, 60)
    with trade.chain.ahead(700):
        eventually(lambda: trade.order("expiring")["phase"] == "refused", 60)
        assert "expired unused" in trade.order("expiring")["error"] and trade.paid() == 0
    trade.facilitator.heal()
    assert (trade.buy("expiring")["state"], trade.paid()) == ("completed", PRICE)


@pytest.mark.parametrize(
    "step", ["prepared", "signing", "verify", "settle", "settled", "paid", "submitted"]
)
def test_the_buyer_is_killed(trade, step):
    buyer, prompt = trade.buyer, "sleep:1" if step == "submitted" else "hi"
    if step in ("prepared", "paid"):
        trade.buy(step, route="/v1/orders/prepare")
        if step == "paid":
            post(buyer, "/v1/orders/purchase", peer="seller", task_id=step)
        buyer.kill()
    elif step == "signing":
        trade.sign_with("/bin/sh", "-c", f"kill -9 {buyer.process.pid}")
        trade.begin_buying(step)
        assert buyer.process.wait(60) == -9
        buyer.use_chain(trade.chain, trade.payer)
    elif step == "submitted":
        trade.begin_buying(step, prompt)
        eventually(lambda: trade.seller.runs()[step], 60)
        buyer.kill()
    else:
        pause = trade.facilitator.pause(step)
        trade.begin_buying(step)
        pause.wait()
        buyer.kill()
        pause.release()
    buyer.start()
    if step in ("prepared", "paid"):  # The daemon takes no step that `buy` did not ask for.
        assert trade.order(step)["phase"] == step
        trade.buy(step)
    eventually(lambda: trade.order(step).get("state") == "completed", 90)
    assert (trade.paid(), trade.seller.runs()[step]) == (PRICE, 1)
    assert trade.order(step)["transaction"]

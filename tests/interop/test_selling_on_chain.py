"""The real wheel pays a real daemon on the local chain. Its signatures are eth-account's."""

import sys
import time

import pytest
import trio
from attrs import evolve

from tallynode.node.chain.wallet import KeySigner
from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import decode, encode
from tallynode.wire.payments import evm, exact, pay, quote
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import read_requirements
from tests.support.chain import TOKEN, USDC, open_facilitator
from tests.support.daemon import eventually, service
from tests.support.netnode import NetBuyer, Rig, completed, get, link, unwrapped, wrapped

PRICE = 2500
SIGN = """
import json, sys
from eth_account import Account
signed = Account.sign_typed_data(sys.argv[1], full_message=json.load(sys.stdin))
print("0x" + bytes(signed.signature).hex())
"""


class Shop:
    def __init__(self, rig, release, chain, facilitator):
        self.chain, self.facilitator = chain, facilitator
        self.payer, self.payee = chain.wallet(10**6), chain.wallet()
        price = {**USDC, "amount": "0.0025 USDC", "pay_to": self.payee.address}
        other = {"network": USDC["network"], "asset": "0x" + "12" * 20}
        self.daemon = rig.daemon([service("paid") | {"price": price}])
        self.daemon.use_chain(chain, facilitator=facilitator)
        # A second price, in a token that the wheel does not know, must not put it off.
        names = {"symbol": "TOY", "decimals": 2, "eip712_name": "Toy", "eip712_version": "1"}
        self.daemon.assets.append(other | names | {"rpc_url": self.daemon.assets[0]["rpc_url"]})
        self.daemon.services[0]["price"] = [price, price | other | {"amount": "1.5 TOY"}]
        net = rig.net(release)
        signer = [sys.executable, "-c", SIGN, self.payer.key.hex()]
        net("use_wallet", network=USDC["network"], address=self.payer.address, signer=signer)
        link(self.daemon, net)
        self.net_buyer = NetBuyer(net, self.daemon)

    def held(self):
        return self.chain.balances(self.payer, self.payee)

    def quote(self, task_id):
        """Through the wheel's RPC, as a requester that then signs whatever it likes."""
        brief = {"task_id": task_id, "prompt": "hi", "service": "paid", "revision": "r1"}
        brief |= {"context_refs": [], "tags": []}
        reserved = unwrapped(self.net_buyer.raw("net.a2a.prepare", wrapped(brief)))
        terms = read_terms(reserved["pricing_terms"])
        call = quote.write_request(
            Identity.from_seed(bytes(32)),
            provider=terms.provider,
            capability=terms.capability,
            template=terms.accepts[0],
            input_hash=reserved["purchase_hash"],
            nonce=task_id,
            now_ns=time.time_ns(),
        )
        reply = self.net_buyer.raw(quote.SERVICE, encode(call))
        return decode(reply["body"].encode(), quote.QuoteReply).quote_b64

    def sign(self, signed, **changes):
        quoted, payer = quote.read_quote(signed), self.payer.address
        validity, nonce = (
            (0, quoted.expires_at_ns // 10**9),
            evm.payment_nonce(quoted.quote_id, payer),
        )
        authorization = evolve(
            evm.Authorization(payer, self.payee.address, PRICE, *validity, nonce), **changes
        )
        signature = trio.run(KeySigner(self.payer.key).sign, TOKEN, authorization)
        return evm.write_payload(read_requirements(quoted.requirements), authorization, signature)

    def pay(self, signed, payload):
        def verdict():
            reply = self.net_buyer.raw(pay.SERVICE, encode(pay.PayCall(signed, payload)))
            found = decode(reply["body"].encode(), pay.ANY_VERDICT)
            return None if found == pay.InProgress() else [found]

        return eventually(verdict, 120)[0]


@pytest.fixture(scope="module", params=[pytest.param("0.37.0", marks=pytest.mark.slow), "0.45.1"])
def shop(request, chain, tmp_path_factory):
    with open_facilitator(chain) as facilitator, Rig(tmp_path_factory.mktemp("chain")) as rig:
        yield Shop(rig, request.param, chain, facilitator)


def test_the_wheel_buys_although_the_settle_reply_is_lost(shop, task_id):
    payer, payee = shop.held()
    shop.facilitator.fail("settled", 502)
    assert shop.net_buyer.buy(task_id) == completed("hi")
    assert shop.held() == [payer - PRICE, payee + PRICE]
    assert shop.daemon.runs()[task_id] == 1
    assert get(shop.daemon, "/v1/unresolved") == {"tasks": [], "orders": []}


def test_an_expired_authorization_moves_nothing(shop, task_id):
    before, signed = shop.held(), shop.quote(task_id)
    over = shop.pay(signed, shop.sign(signed, valid_before=int(time.time()) - 1))
    assert over == pay.PaymentRejected(exact.EXPIRED)
    # The facilitator wants six seconds more. On a slow machine, we or the chain refuse it first.
    ending = shop.pay(signed, shop.sign(signed, valid_before=int(time.time()) + 4))
    assert "valid_before" in ending.reason or "expired" in ending.reason
    assert shop.held() == before


def test_one_authorization_pays_for_one_of_two_quotes(shop, task_id):
    payer, payee = shop.held()
    first, second = shop.quote(task_id), shop.quote(f"{task_id}-again")
    payload = shop.sign(first)
    assert isinstance(shop.pay(first, payload), pay.Served)
    for spelling in (
        payload,
        payload.replace(shop.payer.address.encode(), shop.payer.address.lower().encode()),
    ):
        assert shop.pay(second, spelling) == pay.PaymentRejected(pay.PAYLOAD_CONSUMED)
    assert shop.held() == [payer - PRICE, payee + PRICE]

"""The buttons that record what became of money, pressed on nodes in memory."""

import re

import httpx
import pytest
import trio

from tallynode.config.model import MarketSettings
from tallynode.node.console.app import COOKIE, ConsoleApp
from tallynode.node.console.signin import SignIns
from tallynode.node.market import operations as op
from tallynode.node.process import console_backend
from tallynode.wire.payments import funding
from tests.node.market.test_agents_and_funding import perform
from tests.node.settlement.conftest import TokenSale
from tests.support.console import multipart
from tests.support.trading import PRICE, TTL, paid, trading, until


async def never_refund(progress):
    await trio.sleep_forever()


async def press(host, act, task_id, **fields):
    """Find the entry on the page Unresolved, press a button that it offers, and confirm."""
    sign_ins = SignIns(host.now_ns, host.node.world.random)
    cookie, sign_in = sign_ins.redeem(sign_ins.create_link(None)[0])
    router = ConsoleApp(console_backend(host.node), sign_ins).router

    async def app(scope, receive, send):
        await router(scope | {"state": {"deadline": trio.CancelScope()}}, receive, send)

    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app),
        base_url=f"http://console.invalid{sign_in.base}",
        cookies={COOKIE: cookie},
    ) as browser:

        async def post(path, **more):
            kind, body = multipart({"csrf": sign_in.csrf, "act": act, **fields, **more})
            return await browser.post(path, content=body, headers={"content-type": kind})

        listed = (await browser.get("/unresolved")).text
        entry = re.search(f'name="entry" value="([^"]+-{task_id.encode().hex()})"', listed)[1]
        path = f"/{act.partition(':')[0]}s/{entry}"
        assert f'value="{act}"' in (await browser.get(path)).text
        question = (await post(path, entry=entry)).text
        confirmed = re.search(r'name="confirmed" value="([^"]+)"', question)[1]
        assert (await post(path, entry=entry, confirmed=confirmed)).status_code == 303
        assert (await browser.get(path)).status_code == 200


@pytest.mark.parametrize("arrived", [True, False])
@trading
async def test_the_seller_records_whether_a_payment_arrived(nodes, arrived):
    sale = TokenSale()
    seller, client = await sale.open(nodes, rpc_url=None)
    sale.facilitator.lasting["settled" if arrived else "settle"] = 502
    await client.pay(*await sale.order())
    if arrived:
        await trio.sleep(30)
        await press(seller, "sale:arrived", "t", text="0xabc")
        assert (sale.state(), sale.payment().transaction) == ("settled", "0xabc")
    else:
        await trio.sleep(TTL + 100)
        await press(seller, "sale:never_arrived", "t")
        assert sale.state() is None
    assert seller.queue() == []


@trading
async def test_the_buyer_records_whether_a_restored_order_was_paid(nodes):
    seller, buyer = await nodes.pair()
    for task_id in ("yes", "no"):
        await buyer.prepare(seller, task_id=task_id)
    await nodes.restore(buyer)
    await press(buyer, "purchase:paid", "yes", text="The chain shows it.")
    await press(buyer, "purchase:not_paid", "no")
    assert [buyer.order(seller, each).phase for each in ("yes", "no")] == ["paid", "refused"]
    assert buyer.spent() == PRICE


@trading
async def test_the_seller_credits_a_funding_and_closes_a_restored_sale(nodes):
    market = MarketSettings(network="mock:net", asset="musd")
    seller = await nodes.seller(paid(), market=market)
    buyer = await nodes.buyer(seller)
    await perform(seller, op.ADD_PROFILE, name="bea", owner=str(buyer.node_id))
    await trio.sleep(5)
    brief = funding.brief("f", funding.FundingRequest("bea", "5"))
    await buyer.node.requester.prepare(seller.node_id, brief)
    await buyer.step("purchase", seller, task_id="f")
    seller.settler.refund = never_refund
    await buyer.buy(seller, "paid", "fail", wait=False)
    await until(lambda: seller.task(buyer).payment.state == "refund_owed")
    await nodes.restore(seller)
    await press(seller, "sale:credit", "f")
    assert (await perform(seller, op.BALANCE, actor="bea")).available == "5"
    del seller.settler.refund
    await press(seller, "sale:close", "t")
    await until(lambda: not seller.queue())
    task = seller.task(buyer)
    assert (task.outcome.state, task.payment.state) == ("failed", "refunded")

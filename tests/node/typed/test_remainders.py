"""The remainder of a metered price in a real token, on the mock clock."""

import pytest
import trio
from attrs import evolve
from msgspec.structs import replace

from tallynode.config.model import SpendLimit
from tallynode.journal.orders import OrderPhase
from tallynode.node.provider import pricing
from tallynode.node.recovery.audit import audit
from tallynode.node.requester import lifecycle
from tests.support import settling
from tests.support.chain import ASSET, NETWORK, TOKEN, Wallet
from tests.support.memory import MemoryLauncher
from tests.support.memory_chain import MemoryChain
from tests.support.trading import paid, trading, until

PAYER, PAYEE = map(Wallet.named, ("buyer", "seller"))


@pytest.fixture(autouse=True)
def _tasks_charge_their_prompt(monkeypatch):
    run = MemoryLauncher.run

    async def charging(self, job, *arguments, **options):
        await trio.sleep(1)
        return replace(await run(self, job, *arguments, **options), charge=(job.prompt,))

    monkeypatch.setattr(MemoryLauncher, "run", charging)


async def open_pair(nodes, **rate):
    chain = nodes.cluster.chain = MemoryChain(TOKEN)
    nodes.cluster.facilitator = settling.MemoryFacilitator(chain)
    chain.mint(ASSET, PAYER.address, 100)
    work = evolve(
        paid(refund_on_failure=True), price=evolve(settling.price(40, PAYEE.address), **rate)
    )
    seller = await nodes.seller(work, spend=(), **settling.settings(PAYEE))
    limit = SpendLimit(NETWORK, ASSET, max_per_task=100, max_per_day=100)
    wallet = settling.settings(PAYER) | {"facilitator": None}
    buyer = await nodes.buyer(seller, spend=(limit,), **wallet)
    await trio.sleep(2)
    return buyer, seller


def kept(nodes):
    return nodes.cluster.chain.held(ASSET, PAYEE.address)


async def buy_with_refunds_refused(nodes, buyer, seller, reason):
    async def refuse():
        await until(lambda: kept(nodes))
        nodes.cluster.facilitator.lasting.update(verify={"isValid": False, "invalidReason": reason})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(refuse)
        await buyer.buy(seller, "paid", "15", "t")


def require_settled(*hosts):
    for host in hosts:
        assert host.queue() == [] and host.node.journal.read(audit).problems == []


@pytest.mark.parametrize(("charge", "charged"), [("15", 15), ("0.00001 USDC", 10), ("0.5", 0)])
@trading
async def test_the_remainder_frees_the_limit_once_the_chain_shows_it(nodes, charge, charged):
    buyer, seller = await open_pair(nodes, metered=True)
    order = await buyer.buy(seller, "paid", charge, "t")
    assert (order.charged, buyer.spent(NETWORK, ASSET)) == (charged, 40)
    assert order.state.state == ("completed" if charged else "failed")
    await until(lambda: buyer.spent(NETWORK, ASSET) == charged)
    assert kept(nodes) == charged
    require_settled(buyer, seller)


@trading
async def test_a_remainder_that_is_too_small_to_send_is_kept_and_the_buyer_is_told(nodes):
    buyer, seller = await open_pair(nodes, metered=True)
    await buy_with_refunds_refused(nodes, buyer, seller, "amount_too_low")
    await until(lambda: buyer.order(seller).remainder == "0")
    await trio.sleep(60)
    assert buyer.order(seller).charged == seller.task(buyer).payment.charged == kept(nodes) == 40
    require_settled(buyer, seller)


@trading
async def test_a_promised_remainder_that_never_comes_is_shown_to_the_operator(nodes, monkeypatch):
    monkeypatch.setattr(lifecycle, "REFUND_GRACE_NS", 60 * 10**9)
    buyer, seller = await open_pair(nodes, metered=True)
    await buy_with_refunds_refused(nodes, buyer, seller, "kyt_risk_detected")
    await trio.sleep(70)
    assert (buyer.queue(), seller.queue()) == (["refund_not_received"], ["refund_owed"])
    assert seller.entries()[0].amount == seller.task(buyer).payment.refund_amount != "40"
    await buyer.node.requester.resolve((seller.node_id, "t"), "closed", "")
    assert (buyer.order(seller).charged, buyer.queue()) == (40, [])


@trading
async def test_a_provider_that_counts_another_size_is_not_paid(nodes, monkeypatch):
    buyer, seller = await open_pair(nodes, per_kib=5)
    honest = pricing.terms_by_rate
    monkeypatch.setattr(pricing, "terms_by_rate", lambda terms, size: honest(terms, size + 1024))
    order = await buyer.buy(seller, "paid", "15", "t")
    assert (order.phase, order.refusal.reason) == (OrderPhase.REFUSED, "offer_changed")
    assert kept(nodes) == 0

"""A node that hosts a market in a token spends only what is its own."""

from collections import Counter
from functools import partial

import trio
from attrs import evolve

from tallynode.config.model import MarketSettings, SpendLimit
from tallynode.journal import set_aside
from tallynode.node.market import operations as op
from tallynode.node.recovery.wallet_audit import wallet_balances
from tallynode.wire.payments import funding
from tests.node.settlement.test_sending import REFUNDING, ask, fail_a_task
from tests.support import settling
from tests.support.chain import ASSET, NETWORK
from tests.support.trading import PRICE, paid, together, trading, until

LIMIT = SpendLimit(NETWORK, ASSET, max_per_task=100, max_per_day=1000)


async def open_market(nodes, sale, own):
    """Start a market that holds 60 for a member and `own` for itself, and a shop to buy from."""
    host, _ = await sale.open(nodes, keys=REFUNDING)
    shop = await nodes.seller(
        evolve(paid(), price=settling.price(PRICE, sale.float.address)),
        spend=(),
        dials=[host],
        **settling.settings(),
    )
    await host.crash()
    host.configure(market=MarketSettings(network=NETWORK, asset=ASSET), spend=(LIMIT,))
    await host.start()
    await ask(host, op.ADD_PROFILE, name="ann")
    await ask(host, op.DEPOSIT, name="ann", amount="60")
    sale.chain.mint(ASSET, sale.payee.address, 60 + own)
    await trio.sleep(20)
    return host, shop


async def outcome(host, shop, task_id):
    order = await host.buy(shop, "paid", "hi", task_id)
    return order.refusal.reason if order.refusal else order.state.state


async def compared(host):
    [view] = await wallet_balances(host.config, host.node.journal, host.node.chain)
    return view.balance, view.owed, view.shortfall


@trading
async def test_purchases_made_at_once_spend_exactly_the_nodes_own_money(nodes, sale):
    host, shop = await open_market(nodes, sale, own=3 * PRICE)
    assert await outcome(host, shop, "first") == "completed"
    outcomes = await together(*(partial(outcome, host, shop, f"t{n}") for n in range(5)))
    assert Counter(outcomes) == {"completed": 2, "insufficient_funds": 3}
    assert await compared(host) == ("60", "60", None)
    await ask(host, op.WITHDRAW, actor="ann", amount="60", to=sale.payer.address)
    await until(lambda: sale.held() == [160, 0])


@trading
async def test_an_unsettled_payment_counts_across_a_restart_until_it_expires(nodes, sale):
    host, shop = await open_market(nodes, sale, own=PRICE)
    sale.facilitator.lasting["settle"] = 503
    await host.prepare(shop, task_id="unsettled")
    with trio.move_on_after(5):
        await host.step("purchase", shop, task_id="unsettled")
    await host.restart()
    assert await outcome(host, shop, "second") == "insufficient_funds"
    await trio.sleep(300)
    sale.facilitator.lasting.clear()
    assert await outcome(host, shop, "third") == "completed"
    assert len(host.node.journal.read(lambda db: set_aside.outflows(db, NETWORK, ASSET))) == 1


@trading
async def test_nothing_is_signed_while_the_balance_is_unknown(nodes, sale):
    host, shop = await open_market(nodes, sale, own=PRICE)
    await host.prepare(shop)
    sale.chain.down = True
    order = await host.step("purchase", shop)
    assert "holds money for others" in order.refusal.message and not sale.chain.uses


@trading
async def test_a_refund_waits_for_the_nodes_own_money(nodes, sale):
    host, _ = await open_market(nodes, sale, own=0)
    await fail_a_task(sale, before=lambda: sale.chain.mint(ASSET, sale.payee.address, -1))
    await trio.sleep(200)
    assert sale.held() == [75, 84] and "is set aside" in host.entries()[0].known
    sale.chain.mint(ASSET, sale.payee.address, 1)
    await until(lambda: sale.state() == "refunded")
    assert sale.held() == [100, 60]


@trading
async def test_uncredited_funding_and_unsent_payouts_are_set_aside_too(nodes, sale):
    host, shop = await open_market(nodes, sale, own=PRICE - 1)
    await ask(host, op.ADD_PROFILE, name="bea", owner=str(sale.client.node_id))
    reservation = await sale.client.prepare(funding.brief("f", funding.FundingRequest("bea", "40")))
    signed = await sale.client.quote(reservation)
    await sale.client.pay(signed, await sale.sign(signed))
    sale.facilitator.lasting["verify"] = 503
    await ask(host, op.WITHDRAW, actor="ann", amount="60", to=sale.payer.address)
    assert await compared(host) == ("124", "100", None)
    assert await outcome(host, shop, "t") == "insufficient_funds"

    sale.facilitator.lasting = {"settled": "hang"}
    await until(lambda: sale.held(sale.payee) == [64])
    assert await compared(host) == ("64", "40", None)  # The payout is mined, but not yet recorded.
    sale.chain.mint(ASSET, sale.payee.address, -30)
    assert await compared(host) == ("34", "40", "6")

"""Prepaid balances together with organisations, Net providers and the budgets of tasks."""

from functools import partial

import trio

from tallynode.node.executors.launcher import Buy
from tests.node.access.test_organisation import join
from tests.node.prepaid.conftest import LIMIT
from tests.node.provider.test_live import purchases, reselling
from tests.support.trading import together, trading


@trading
async def test_only_a_member_of_the_organisation_prepays(nodes, pair):
    seller, buyer = await pair.open(nodes)
    join(seller)
    await trio.sleep(3)
    assert "admits only members" in (await pair.buy("outside")).refusal.message
    assert pair.transfers() == [[], []]
    join(buyer)
    await trio.sleep(40)
    assert (await pair.buy()).is_prepaid
    await pair.withdraw()
    assert pair.transfers() == [[200], [175]]


@trading
async def test_prepaid_purchases_of_a_task_stay_within_its_budget(nodes):
    async def work(script):
        await together(*[partial(script.call, Buy, supplier.name, "paid", "hi")] * 4)
        return b"done"

    supplier, seller, buyer = await reselling(nodes, work)
    seller.configure(spend=(LIMIT,))
    await buyer.buy(seller, "paid", "hi")
    charged = [order for order in purchases(seller, buyer) if order.charged]
    assert [(order.charged, order.is_prepaid) for order in charged] == [(10, True)] * 2

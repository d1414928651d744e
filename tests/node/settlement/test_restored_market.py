"""A market in a real token, after its journal has gone back in time."""

import pytest
import trio

from tallynode.journal.values import Owner
from tallynode.node.market import operations as op
from tallynode.node.support.errors import Refused
from tests.node.settlement.test_sending import ask, open_market
from tests.support.chain import ASSET
from tests.support.trading import trading


@trading
async def test_members_withdraw_again_only_once_the_operator_says_so(nodes, sale):
    seller, ann = await open_market(nodes, sale), Owner("local", b"ann")
    sale.chain.mint(ASSET, sale.payee.address, 1000)
    await nodes.restore(seller)
    await seller.restart()

    def as_ann(operation, **fields):
        return seller.node.market.perform(operation, operation.params(**fields), ann)

    payout = {"actor": "ann", "amount": "20", "to": sale.float.address}
    with pytest.raises(Refused, match="restored from a backup"):
        await as_ann(op.WITHDRAW, **payout)
    with pytest.raises(Refused, match="only the market's operator"):
        await as_ann(op.REOPEN)
    await ask(seller, op.WITHDRAW, actor="ann", amount="40", to=sale.payee.address)
    await ask(seller, op.REOPEN)
    assert (await as_ann(op.WITHDRAW, **payout)).available == "0"
    await trio.sleep(30)
    assert sale.held(sale.payee, sale.float) == [980, 20]
    assert [payout.state for payout in (await ask(seller, op.PAYOUTS)).items] == ["sent", "booked"]

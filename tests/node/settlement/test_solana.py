"""Selling on Solana, with the x402 package's client and facilitator on LiteSVM."""

import pytest
from attrs import evolve

from tallynode.config.errors import ConfigError
from tallynode.config.tokens import KNOWN
from tallynode.wire.payments import pay
from tallynode.wire.payments.pay import PaymentRejected
from tallynode.wire.payments.quote import read_quote
from tests.support import settling
from tests.support.trading import ACCEPTED, brief, paid, trading, until


def assets_with(fee_payer):
    return KNOWN.plus(evolve(settling.SOLANA, scheme_extra=(("feePayer", fee_payer),)))


class SolanaSale:
    """`payer` starts with 100, and each task costs 25."""

    async def open(self, nodes):
        from tests.support.solana import Solana

        self.chain = nodes.cluster.facilitator = chain = Solana()
        self.payer, self.payee = chain.wallet(100), chain.wallet()
        assets = assets_with(chain.fee_payers[0])
        price = settling.price(25, str(self.payee.pubkey()), assets.known[-1])
        self.seller, self.client = await nodes.raw_pair(
            evolve(paid(refund_on_failure=True), price=price),
            spend=(),
            **settling.settings() | {"assets": assets},
        )
        return self.seller, self.client

    async def order(self, task, payer=None):
        signed = await self.client.quote(await self.client.prepare(task))
        return signed, self.chain.sign(payer or self.payer, read_quote(signed).requirements)

    def held(self):
        return [self.chain.balance(wallet) for wallet in (self.payer, self.payee)]


@pytest.fixture
def solana():
    return SolanaSale()


@pytest.mark.parametrize("pending_replies", [0, 2])
@trading
async def test_a_sale_is_paid_once_and_pays_for_one_task(nodes, solana, pending_replies):
    seller, client = await solana.open(nodes)
    solana.chain.signer.unconfirmed = pending_replies
    signed, payload = await solana.order(brief())
    served = await client.pay(signed, payload)
    assert await client.submit(brief(), client.proof(signed)) == ACCEPTED
    await seller.restart()
    assert await client.pay(signed, payload) == served
    other, _ = await solana.order(brief(task_id="other"))
    assert await client.pay(other, payload) == PaymentRejected(pay.PAYLOAD_CONSUMED)
    assert solana.held() == [75, 25]
    assert [solana.chain.calls[route] for route in ("verify", "settle")] == [1, 1 + pending_replies]


@trading
async def test_an_empty_wallet_is_refused(nodes, solana):
    _, client = await solana.open(nodes)
    verdict = await client.pay(*await solana.order(brief(), solana.chain.wallet()))
    assert "simulation_failed" in verdict.reason
    assert (solana.held(), solana.chain.calls["settle"]) == ([100, 0], 0)


@trading
async def test_a_refund_is_left_to_the_operator(nodes, solana):
    seller, client = await solana.open(nodes)
    signed, payload = await solana.order(task := brief(prompt="fail"))
    await client.pay(signed, payload)
    await client.submit(task, client.proof(signed))
    await until(lambda: seller.queue() == ["refund_owed"])
    await seller.node.provider.operator.decide_payment(seller.key(client), "refunded", "5" * 88)
    assert seller.queue() == []


@trading
async def test_the_fee_payer_must_be_one_of_the_facilitators(nodes, solana):
    seller, _ = await solana.open(nodes)
    check = seller.node.provider.check_settlement
    for fee_payer in solana.chain.fee_payers * 4:  # The facilitator suggests either at random.
        await check(evolve(seller.config, assets=assets_with(fee_payer)))
    with pytest.raises(ConfigError, match="does not have the feePayer 'Stale'"):
        await check(evolve(seller.config, assets=assets_with("Stale")))

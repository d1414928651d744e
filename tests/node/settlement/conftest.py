"""A provider that takes a real token, and a requester that pays it, on the mock clock."""

import pytest
from attrs import evolve

from tallynode.node.chain.wallet import KeySigner
from tallynode.wire.payments import evm
from tallynode.wire.payments.quote import read_quote
from tallynode.wire.payments.x402 import read_requirements
from tests.support import settling
from tests.support.chain import ASSET, TOKEN, Wallet
from tests.support.memory_chain import MemoryChain
from tests.support.trading import PRICE, brief, free, paid


class TokenSale:
    """`payer` starts with 100, and each task costs 25."""

    payer, payee, float = map(Wallet.named, ("buyer", "seller", "float"))

    async def open(self, nodes, *, wallet=payee, prices=(), keys=(), **asset):
        self.chain = nodes.cluster.chain = MemoryChain(TOKEN)
        self.facilitator = nodes.cluster.facilitator = settling.MemoryFacilitator(self.chain)
        self.chain.mint(ASSET, self.payer.address, 100)
        self.work = evolve(paid(**dict(keys)), price=settling.price(PRICE, self.payee.address))
        self.facilitator.kinds += [self.facilitator.kinds[0] | {"network": settling.SOLANA.network}]
        self.seller, self.client = await nodes.raw_pair(
            free(),
            evolve(self.work, other_prices=prices),
            spend=(),
            **settling.settings(wallet, **asset),
        )
        return self.seller, self.client

    def held(self, *wallets):
        return [
            self.chain.held(ASSET, wallet.address) for wallet in wallets or (self.payer, self.payee)
        ]

    async def quote(self, task_id="t", prompt="hi"):
        reservation = await self.client.prepare(brief(task_id=task_id, prompt=prompt))
        return await self.client.quote(reservation)

    async def sign(self, signed, **changes):
        quote = read_quote(signed)
        terms, payer = read_requirements(quote.requirements), self.payer.address
        life = quote.issued_at_ns // 10**9 - 60, quote.expires_at_ns // 10**9
        nonce = evm.payment_nonce(quote.quote_id, payer)
        authorization = evm.Authorization(payer, terms.pay_to, int(terms.amount), *life, nonce)
        authorization = evolve(authorization, **changes)
        return evm.write_payload(
            terms, authorization, await KeySigner(self.payer.key).sign(TOKEN, authorization)
        )

    async def order(self, task_id="t", prompt="hi", **changes):
        """A quote and its payload."""
        signed = await self.quote(task_id, prompt)
        return signed, await self.sign(signed, **changes)

    def payment(self, task_id="t"):
        return self.seller.task(self.client, task_id).payment

    def state(self, task_id="t"):
        return self.payment(task_id) and self.payment(task_id).state


@pytest.fixture
def sale():
    return TokenSale()

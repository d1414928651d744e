"""Signing the payment of an order on an EVM chain, once its price is held against the limits."""

from collections.abc import Callable
from contextlib import suppress

import trio

from tallynode.config.model import Config
from tallynode.config.tokens import Asset
from tallynode.journal.orders import Order, Quoted, Refusal
from tallynode.journal.values import SECOND
from tallynode.node.chain.authorization import confirmation_timeout_secs
from tallynode.node.chain.clients import ChainClients, token_of
from tallynode.node.chain.reader import ChainUnavailable
from tallynode.node.chain.wallet import CannotSign
from tallynode.node.requester import checks, spend_policy
from tallynode.node.requester import events as on
from tallynode.node.requester.refusals import StepError, permanent_error
from tallynode.wire.payments import evm
from tallynode.wire.payments.quote import Quote, read_quote
from tallynode.wire.payments.x402 import Requirements

BALANCE_SECS = 3.0
BACKDATED_SECS = 60  # As Net does, for a chain whose clock is behind ours.
# Until it ends, a refused payment holds its part of the limits. A provider's wish counts only
# between these two.
SHORTEST_LIFE_SECS = 60
LONGEST_LIFE_SECS = 600

EXPIRED = Refusal("quote_expired", "the quote expired unpaid; prepare the order again", True)


def authorization(quote: Quote, terms: Requirements, payer: str, now: int) -> evm.Authorization:
    life = min(max(terms.max_timeout_seconds, SHORTEST_LIFE_SECS), LONGEST_LIFE_SECS)
    return evm.Authorization(
        payer=payer,
        payee=evm.checksummed(terms.pay_to.lower()),
        value=int(terms.amount),
        valid_after=max(min(quote.issued_at_ns, now) // SECOND - BACKDATED_SECS, 0),
        valid_before=min(quote.expires_at_ns // SECOND, now // SECOND + life),
        nonce=evm.payment_nonce(quote.quote_id, payer),
    )


class Payer:
    def __init__(
        self, config: Callable[[], Config], purse: ChainClients, now_ns: Callable[[], int]
    ) -> None:
        self._config = config
        self._purse = purse
        self._now = now_ns

    async def sign(self, order: Order, quoted: Quoted) -> on.Signed | on.Unpaid:
        try:
            return await self._sign(order, quoted)
        except StepError as setback:
            return on.Unpaid(setback.refusal)
        except CannotSign as error:
            return on.Unpaid(Refusal("cannot_sign", str(error), retryable=False))

    async def _sign(self, order: Order, quoted: Quoted) -> on.Signed:
        config, price, began = self._config(), quoted.price, self._now()
        asset, signer = config.assets.find(price.network, price.asset), self._purse.signer()
        if asset is None or signer is None or spend_policy.limit_for(config.spend, price) is None:
            raise permanent_error(
                "spend_limit", f"no [[spend]] entry allows {price.asset!r} any more"
            )
        quote = read_quote(quoted.quote)
        terms = checks.offered(order, quote, config)
        if began >= quoted.expires_at:
            raise StepError(EXPIRED)
        await self._require_funds(asset, signer.address, price.units)
        it = authorization(quote, terms, signer.address, self._now())
        signature = await signer.sign(token_of(asset), it)
        if (now := self._now()) >= quoted.expires_at:
            if 2 * (now - began) > quote.expires_at_ns - quote.issued_at_ns:
                raise CannotSign("the signer takes too long for this provider's quotes")
            raise StepError(EXPIRED)
        decided_by = (
            it.valid_before * SECOND + confirmation_timeout_secs(asset) * SECOND
            if asset.rpc_url
            else None
        )
        return on.Signed(evm.write_payload(terms, it, signature), decided_by)

    async def _require_funds(self, asset: Asset, address: str, amount: int) -> None:
        """Only to spare a doomed payment its wait, so a chain that is down stops nothing."""
        if (chain := self._purse.chain(asset)) is None:
            return
        with trio.move_on_after(BALANCE_SECS), suppress(ChainUnavailable):
            if (held := await chain.balance(asset.asset, address)) < amount:
                has = f"the wallet {address} has {asset.show(held)} on {asset.network}"
                raise permanent_error(
                    "insufficient_funds", f"{has}, and the price is {asset.show(amount)}"
                )

"""Signs an order's payment on an EVM chain, after its price is reserved against the limits."""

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
from tallynode.node.chain.set_aside import MoneySetAside
from tallynode.node.chain.wallet import CannotSign
from tallynode.node.requester import checks, events, spend_policy
from tallynode.node.requester.refusals import QUOTE_EXPIRED, StepError, permanent_error
from tallynode.node.requester.web import replies
from tallynode.wire.payments import evm
from tallynode.wire.payments.quote import read_quote
from tallynode.wire.payments.x402 import Requirements

BALANCE_TIMEOUT_SECS = 3.0
# An authorization is backdated, as Net does, in case the chain's clock is behind ours.
BACKDATED_SECS = 60
# A refused payment counts against the limits until its authorization expires, so the lifetime that
# a provider asks for is kept between these two values.
SHORTEST_LIFETIME_SECS = 60
LONGEST_LIFETIME_SECS = 600


class Payer:
    """Has the wallet sign the EIP-3009 authorization that pays a quote."""

    def __init__(
        self, config: Callable[[], Config], chains: ChainClients, now_ns: Callable[[], int]
    ) -> None:
        self._config = config
        self._chains = chains
        self._now = now_ns

    async def sign(self, order: Order, quoted: Quoted) -> events.Signed | events.Unpaid:
        """Return the signed payload, or the reason why nothing was signed."""
        try:
            return await self._sign(order, quoted)
        except StepError as error:
            return events.Unpaid(error.refusal)
        except MoneySetAside as error:
            return events.Unpaid(Refusal("insufficient_funds", str(error), retryable=False))
        except CannotSign as error:
            return events.Unpaid(Refusal("cannot_sign", str(error), retryable=False))

    async def _sign(self, order: Order, quoted: Quoted) -> events.Signed:
        config, price, began = self._config(), quoted.price, self._now()
        asset, signer = config.assets.find(price.network, price.asset), self._chains.signer()
        if asset is None or signer is None or spend_policy.limit_for(config.spend, price) is None:
            why = f"no [[spend]] entry allows {price.asset!r} any more"
            raise permanent_error("spend_limit", why)
        if order.web is None:
            quote = read_quote(quoted.quote)
            terms = checks.quoted_requirements(order, quote, config)
            issued_at, expires_at = quote.issued_at_ns, quote.expires_at_ns
        else:  # An x402 server's price has no expiry, so only its `maxTimeoutSeconds` applies.
            terms = replies.quoted_requirements(quoted.quote, config)
            issued_at, expires_at = began, began + LONGEST_LIFETIME_SECS * SECOND
        if began >= quoted.expires_at:
            raise StepError(QUOTE_EXPIRED)
        await self._require_funds(asset, signer.address, price.units)
        authorization = _authorization(
            quoted.quote_id, issued_at, expires_at, terms, signer.address, self._now()
        )
        signature = await signer.sign(token_of(asset), authorization)
        if (now := self._now()) >= quoted.expires_at:
            # If signing took over half of the quote's lifetime, a new quote would expire too.
            if 2 * (now - began) > expires_at - issued_at:
                raise CannotSign("the signer takes too long for this provider's quotes")
            raise StepError(QUOTE_EXPIRED)
        decided_by = None
        if asset.rpc_url:
            decided_by = (authorization.valid_before + confirmation_timeout_secs(asset)) * SECOND
        return events.Signed(evm.write_payload(terms, authorization, signature), decided_by)

    async def _require_funds(self, asset: Asset, address: str, amount: int) -> None:
        """Refuse a payment that the wallet cannot cover.

        This check only saves the wait for a payment that would fail, so it is skipped if the chain
        cannot be read.
        """
        if (chain := self._chains.chain(asset)) is None:
            return
        with trio.move_on_after(BALANCE_TIMEOUT_SECS), suppress(ChainUnavailable):
            if (balance := await chain.balance(asset.asset, address)) < amount:
                has = f"the wallet {address} has {asset.show(balance)} on {asset.network}"
                why = f"{has}, and the price is {asset.show(amount)}"
                raise permanent_error("insufficient_funds", why)


def _authorization(
    quote_id: str, issued_at: int, expires_at: int, terms: Requirements, payer: str, now: int
) -> evm.Authorization:
    lifetime = min(max(terms.max_timeout_seconds, SHORTEST_LIFETIME_SECS), LONGEST_LIFETIME_SECS)
    return evm.Authorization(
        payer=payer,
        payee=evm.checksummed(terms.pay_to.lower()),
        value=int(terms.amount),
        valid_after=max(min(issued_at, now) // SECOND - BACKDATED_SECS, 0),
        valid_before=min(expires_at // SECOND, now // SECOND + lifetime),
        nonce=evm.payment_nonce(quote_id, payer),
    )

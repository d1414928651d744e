"""The settler of real money, through the facilitator, wallet and chains that the config names."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import trio

from tallynode.config.model import Config
from tallynode.config.tokens import Asset
from tallynode.journal import payouts
from tallynode.journal.admissions import Payment
from tallynode.journal.database import Db
from tallynode.journal.values import SECOND, Money, day_of
from tallynode.node.chain.authorization import Used, confirmation_timeout_secs
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.http import Web
from tallynode.node.settlement.retry import POLL_CHAIN_SECS
from tallynode.node.settlement.settler import NeedsOperator, PaymentProgress, Stuck, Undecided
from tallynode.node.settlement.x402 import collect, send
from tallynode.node.settlement.x402.authorization import AuthorizationOnChain
from tallynode.node.settlement.x402.facilitator import SETTLE_SECS, Facilitator, require_facilitator
from tallynode.node.settlement.x402.readiness import Readiness
from tallynode.node.settlement.x402.send import OutgoingTransfer
from tallynode.node.settlement.x402.tracker import Tracker
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import evm, exact, mock
from tallynode.wire.payments.evm import Authorization
from tallynode.wire.payments.x402 import Payload, read_requirements

# How far before a payment the chain is searched. This exceeds the longest life of a quote, with a
# margin for the chain's clock.
_SEARCH_BACK_SECS = 3600
_ARRIVAL_TIMEOUT_SECS = 5.0
# For this long after an authorization has expired, the chain is polled without backing off.
_POLL_AFTER_EXPIRY_SECS = 30
_NO_WALLET = "the config has no wallet to send the money from"


class X402Settler:
    """A `Settler` for every network but the mock one. It also sends a market's payouts."""

    def __init__(
        self,
        config: Callable[[], Config],
        chains: ChainClients,
        web: Web,
        now_ns: Callable[[], int],
        counters: Counter[str],
    ) -> None:
        self._config = config
        self._chains = chains
        self._web = web
        self._now = now_ns
        self._counters = counters
        self.readiness = Readiness(config, self._facilitator)

    def handles(self, network: str) -> bool:
        return network != mock.NETWORK

    async def quote_objection(self, requirements: bytes) -> str | None:
        price = read_requirements(requirements)
        if not self.handles(price.network):  # Such a quote is refused for good, by the caller.
            return None
        return await self.readiness.objection(price.network, price.asset)

    def replay_key(self, payload: Payload) -> str:
        return exact.replay_key(payload)

    def accept(self, payment: Payment, *, has_arrived: bool) -> Payment | str:
        now_secs = self._now() // SECOND
        objection = exact.objection(json_codec.decode(payment.payload, Payload), now_secs)
        if objection and not (has_arrived and objection == exact.EXPIRED):
            return objection
        if (on_chain := self._on_chain(payment)) is None:
            return payment
        # The chain decides the payment by the authorization's expiry, without the operator.
        expiry = max(on_chain.authorization.valid_before, now_secs)
        overdue_at = (expiry + confirmation_timeout_secs(on_chain.asset)) * SECOND
        return payment.changed(overdue_at=overdue_at)

    def settle_at_once(self, payment: Payment) -> str | None:
        return None

    async def verify(self, payload: bytes, requirements: bytes) -> str | None:
        facilitator = require_facilitator(self._facilitator(self._config()))
        return await facilitator.objection(payload, requirements)

    async def has_arrived(self, payment: Payment) -> bool:
        """Whether the chain shows this quote paid. Anyone who holds a payload can settle it."""
        on_chain = self._on_chain(payment)
        if on_chain and collect.is_bound_to_quote(payment, on_chain.authorization):
            with trio.move_on_after(_ARRIVAL_TIMEOUT_SECS), suppress(Undecided):
                status = await on_chain.status()
                return isinstance(status, Used) and on_chain.matches(status)
        return False

    async def collect(self, progress: PaymentProgress) -> str:
        facilitator = self._facilitator(self._config())
        if on_chain := self._on_chain(progress.payment, collect.tracker_of(progress)):
            return await collect.checking_chain(progress, facilitator, on_chain, self._now())
        return await collect.trusting_facilitator(progress, facilitator, self._now())

    async def refund(self, progress: PaymentProgress) -> str:
        payment = progress.payment
        if (paid := _authorization(payment)) is None:
            raise NeedsOperator(
                "only an EIP-3009 payment whose payload is on record can be sent back"
            )
        if self._chains.signer() is None and payment.refund_from is None:
            raise NeedsOperator(_NO_WALLET)
        asset = self.asset(payment.price)
        transfer = OutgoingTransfer(
            asset=asset,
            wallet=payment.refund_from or await self._choose_wallet(progress, asset, paid),
            to=paid.payer,
            amount=payment.refund.units,
            nonce=evm.refund_nonce(payment.quote_id),
            since=payment.paid_at,
            tracker=collect.tracker_of(progress),
        )
        return await self.send(transfer)

    def max_pause_secs(self, payment: Payment) -> float:
        """Do not sleep through an authorization's expiry, which frees its reservation."""
        if payment.state != "settling" or (authorization := _authorization(payment)) is None:
            return math.inf
        left = authorization.valid_before - self._now() / SECOND
        return max(left, POLL_CHAIN_SECS) if left > -_POLL_AFTER_EXPIRY_SECS else math.inf

    def operator_objection(self, payment: Payment, *, as_unpaid: bool) -> str | None:
        authorization = _authorization(payment) if as_unpaid else None
        if authorization and (left := authorization.valid_before - self._now() // SECOND) > 0:
            return (
                f"the payment's authorization can still be used for {left} s; "
                "look at the chain after that"
            )
        return None

    async def send(self, transfer: OutgoingTransfer) -> str:
        """Make one attempt to send money from the wallet, and return the transaction."""
        facilitator = self._facilitator(self._config())
        return await send.send(transfer, self._chains, facilitator, self._now())

    async def abandon(self, transfer: OutgoingTransfer, stopped_at: int) -> str:
        """Ask the chain about a transfer that will not be signed again, as `send.abandon` does."""
        return await send.abandon(transfer, self._chains, stopped_at)

    def asset(self, money: Money) -> Asset:
        """Return the configured asset of an amount. Raises Stuck."""
        if (asset := self._config().assets.find(money.network, money.asset)) is None:
            raise Stuck(f"the config has no [[assets]] entry for {money.asset}")
        return asset

    def wallet(self) -> str:
        """Return the address of the configured wallet. Raises Stuck."""
        if (signer := self._chains.signer()) is None:
            raise Stuck(_NO_WALLET)
        return signer.address

    async def _choose_wallet(
        self, progress: PaymentProgress, asset: Asset, paid: Authorization
    ) -> str:
        """Journal the wallet that will send a refund, if that wallet is allowed to.

        Unless the operator asked for the refund, the wallet returns only payments that it received
        itself, and others up to `max_refunds_per_day`.
        """
        wallet, payment, now = self.wallet(), progress.payment, self._now()
        budget = asset.max_refunds_per_day or 0

        def is_allowed(db: Db) -> bool:
            if payment.refund_asked or evm.same(wallet, paid.payee):
                return True
            return payouts.draw_refund(db, day_of(self._now()), payment.refund, budget)

        if not await progress.save(
            f"refunding from {wallet}",
            only_if=is_allowed,
            refund_from=wallet,
            tracking=None,
            overdue_at=now + (SETTLE_SECS + confirmation_timeout_secs(asset)) * SECOND,
            doubt=None,
        ):
            # A refund that fits a whole day's budget is tried again, because a new day will come.
            obstacle = Stuck if payment.refund.units <= budget else NeedsOperator
            raise obstacle(
                "the wallet was not the payee, and max_refunds_per_day does not cover this refund; "
                "`task refund` sends the refund anyway"
            )
        return wallet

    def _on_chain(
        self, payment: Payment, tracker: Tracker | None = None
    ) -> AuthorizationOnChain | None:
        """Return None unless the payment is EIP-3009 and its asset has an `rpc_url`."""
        asset = self._config().assets.find(payment.price.network, payment.price.asset)
        chain, authorization = self._chains.chain(asset), _authorization(payment)
        if asset is None or chain is None or authorization is None:
            return None
        since = payment.paid_at // SECOND - _SEARCH_BACK_SECS
        return AuthorizationOnChain(chain, asset, authorization, since, tracker or Tracker())

    def _facilitator(self, config: Config) -> Facilitator | None:
        if config.facilitator is None:
            return None
        return Facilitator(
            config.facilitator, self._web, self._counters, self._now, self.readiness.report_account
        )


def _authorization(payment: Payment) -> Authorization | None:
    try:
        return exact.authorization_in(payment.payload)
    except Malformed:  # A payment that was imported from Net may have no payload.
        return None

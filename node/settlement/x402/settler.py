"""Real money, in and out, by whatever the config names now."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import trio
from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.config.tokens import Asset
from tallynode.journal import payouts
from tallynode.journal.admissions import Payment
from tallynode.journal.values import SECOND, Money, day_of
from tallynode.node.chain.authorization import Used, confirmation_timeout_secs
from tallynode.node.chain.clients import ChainClients
from tallynode.node.provider.lifecycle import SETTLING_GRACE_NS
from tallynode.node.provider.store import Transaction
from tallynode.node.settlement.settler import Stuck, Undecided
from tallynode.node.settlement.x402 import collect, send
from tallynode.node.settlement.x402.authorization import LOOK_EVERY_SECS, Watch
from tallynode.node.settlement.x402.facilitator import Facilitator, Web
from tallynode.node.settlement.x402.progress import Case
from tallynode.node.settlement.x402.readiness import Readiness
from tallynode.node.settlement.x402.send import Sending
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import evm, exact, mock
from tallynode.wire.payments.evm import Authorization
from tallynode.wire.payments.x402 import Payload

_QUOTE_AGE_SECS = 3600  # Above the longest life of a quote, with room for the chain's clock.
_LATE_LOOK_SECS = 5.0
_END_WATCH_SECS = 30


class X402Settler:
    def __init__(
        self,
        config: Callable[[], Config],
        purse: ChainClients,
        web: Web,
        now_ns: Callable[[], int],
        counters: Counter[str],
    ) -> None:
        self._config = config
        self._purse = purse
        self._web = web
        self._now = now_ns
        self._counters = counters
        self.readiness = Readiness(config, self._facilitator)

    @property
    def is_real(self) -> bool:
        return self._config().settlement == "x402"

    def takes(self, network: str) -> bool:
        """A reservation keeps its offer, even one made under the other kind of settlement."""
        return (network == mock.NETWORK) != self.is_real

    def receive(self, payment: Payment, *, arrived: bool = False) -> Payment | str:
        """As it is to be recorded, or why it is refused before anyone else has seen it."""
        now = self._now()
        if not self.takes(payment.price.network):
            return f"this node no longer takes payments on {payment.price.network}"
        if payment.price.network == mock.NETWORK:
            return payment
        objection = exact.objection(json_codec.decode(payment.payload, Payload), now // SECOND)
        if objection and not (arrived and objection == exact.EXPIRED):
            return objection
        overdue_at = now + SETTLING_GRACE_NS
        if watch := self._watch(payment):
            end = max(watch.it.valid_before, now // SECOND)
            overdue_at = (end + confirmation_timeout_secs(watch.asset)) * SECOND
        return replace(payment, overdue_at=overdue_at)

    async def has_arrived(self, payment: Payment) -> bool:
        """Whether the chain shows this quote paid. Anyone who holds a payload can settle it."""
        if (watch := self._watch(payment)) and collect.is_bound(payment, watch.it):
            with trio.move_on_after(_LATE_LOOK_SECS), suppress(Undecided):
                return isinstance(fate := await watch.fate(), Used) and watch.is_whole(fate)
        return False

    def longest_pause(self, payment: Payment) -> float:
        """The end of an authorization frees its reservation, so it is not slept through."""
        if payment.state != "settling" or (it := _authorization(payment)) is None:
            return math.inf
        left = it.valid_before - self._now() / SECOND
        return max(left, LOOK_EVERY_SECS) if left > -_END_WATCH_SECS else math.inf

    async def collect(self, case: Case) -> str:
        facilitator = self._facilitator(self._config())
        if watch := self._watch(case.payment):
            return await collect.by_chain(case, facilitator, watch, self._now())
        return await collect.by_word(case, facilitator, self._now())

    async def refund(self, case: Case) -> str:
        payment = case.payment
        if (paid := _authorization(payment)) is None:
            raise Stuck("only an EIP-3009 payment whose payload is on record can be sent back")
        asset = self.asset(payment.price)
        sending = Sending(
            asset=asset,
            wallet=payment.refund_from or await self._choose_wallet(case, asset, paid),
            to=paid.payer,
            amount=payment.price.units,
            nonce=evm.refund_nonce(payment.quote_id),
            since=payment.paid_at,
        )
        return await self.send(sending)

    async def send(self, sending: Sending) -> str:
        return await send.send(sending, self._purse, self._facilitator(self._config()), self._now())

    def asset(self, money: Money) -> Asset:
        if (asset := self._config().assets.find(money.network, money.asset)) is None:
            raise Stuck(f"the config has no [[assets]] entry for {money.asset}")
        return asset

    def wallet(self) -> str:
        if (signer := self._purse.signer()) is None:
            raise Stuck("the config has no wallet to send it from")
        return signer.address

    async def _choose_wallet(self, case: Case, asset: Asset, paid: Authorization) -> str:
        """Unasked, the wallet returns only what it received, or what its budget allows."""
        wallet, price = self.wallet(), case.payment.price

        def is_allowed(draft: Transaction) -> bool:
            if case.payment.refund_asked or evm.same(wallet, paid.payee):
                return True
            budget = asset.max_refunds_per_day or 0
            return payouts.draw_refund(draft.db, day_of(draft.now), price, budget)

        overdue_at = self._now() + confirmation_timeout_secs(asset) * SECOND
        fields = {"refund_from": wallet, "overdue_at": overdue_at, "doubt": None}
        if not await case.keep(f"refunding from {wallet}", is_allowed, **fields):
            raise Stuck(
                "the wallet was not the payee, and max_refunds_per_day does not cover it; "
                "`task refund` sends it all the same"
            )
        return wallet

    def _watch(self, payment: Payment) -> Watch | None:
        asset = self._config().assets.find(payment.price.network, payment.price.asset)
        chain, it = self._purse.chain(asset), _authorization(payment)
        if asset is None or chain is None or it is None:
            return None
        return Watch(chain, asset, it, payment.paid_at // SECOND - _QUOTE_AGE_SECS)

    def _facilitator(self, config: Config) -> Facilitator | None:
        if config.facilitator is None:
            return None
        return Facilitator(config.facilitator, self._web, self._counters)


def _authorization(payment: Payment) -> Authorization | None:
    try:
        return exact.authorization_in(payment.payload)
    except Malformed:  # An imported payment may have no payload.
        return None

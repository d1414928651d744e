"""Asks the chain about doubtful payments and refunds, which a provider's claim cannot prove."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache

import trio

from tallynode.config.model import Config
from tallynode.config.tokens import Asset
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import IN_DOUBT, Key, Order, Quoted, RefundClaim, Refusal
from tallynode.journal.values import SECOND
from tallynode.node.chain.authorization import (
    AuthorizationStatus,
    Expired,
    Pending,
    Used,
    authorization_status,
    confirmation_timeout_secs,
    last_confirmed,
)
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.reader import Chain, ChainUnavailable, SearchCursor
from tallynode.node.requester import checks, events, lifecycle
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.refusals import PAYMENT_PENDING, StepError
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.aio import backoff
from tallynode.wire import json_codec
from tallynode.wire.payments import evm, http
from tallynode.wire.payments.x402 import Payload

log = logging.getLogger(__name__)

CHAIN_TIMEOUT_SECS = 120.0
_MAX_CURSORS = 1024
_FIRST_PAUSE_SECS = 1.0
_LONGEST_PAUSE_SECS = 60.0
# With no chain to ask, this is how long we allow the provider to learn of an authorization that was
# used just before it expired.
_LAST_BLOCK_SECS = 15

_UNSIGNED = Refusal("not_signed", "the daemon stopped before it signed; prepare it again", True)
_AS_RESOLVED = Refusal("not_paid", "the operator established that nothing was paid", False)


class Reconciler:
    """Brings orders into agreement with the chain."""

    def __init__(
        self,
        nursery: trio.Nursery,
        orders: OrderStore,
        providers: ProviderClients,
        config: Callable[[], Config],
        chains: ChainClients,
    ) -> None:
        self._nursery = nursery
        self._orders = orders
        self._providers = providers
        self._config = config
        self._chains = chains
        self._confirming: set[Key] = set()
        self._cursor_for = lru_cache(_MAX_CURSORS)(lambda nonce: SearchCursor())
        self._last_errors: dict[str, str] = {}  # A network's error is logged only when it changes.

    def can_check(self, order: Order) -> bool:
        """Say whether `check_payment` has any way to learn the outcome of the order's payment."""
        return bool(lifecycle.is_unsigned(order) or order.live_until or self._chain_of(order))

    async def check_payment(self, key: Key) -> Order:
        """Ask once about a doubtful payment. The order is unchanged if the chain cannot tell."""
        async with self._orders.lock(key):
            order = self._orders.require(key)
            # A step that signs holds this lock, so no signature can be on its way.
            if lifecycle.is_unsigned(order):
                return await self._orders.apply(key, events.Unpaid(_UNSIGNED))
        quoted, signed = order.quoted, lifecycle.authorization(order)
        if not (quoted and signed and (order.phase in IN_DOUBT or order.live_until)):
            return order
        settling = order.refusal is not None and order.refusal.reason == PAYMENT_PENDING
        if settling and self._orders.now() < signed.valid_before * SECOND:
            return order  # The provider is still settling the payment, and will have a receipt.

        event, grace_secs = None, _LAST_BLOCK_SECS
        status: AuthorizationStatus = Pending()
        if found := self._chain_of(order):
            asset, chain = found
            async with self._reading_chain(asset):
                status = await authorization_status(
                    chain,
                    asset.asset,
                    signed,
                    asset.confirmations,
                    cursor=self._cursor_for(signed.nonce),
                )
            event = _payment_event(order, signed, status)
            grace_secs = confirmation_timeout_secs(asset)
        has_expired = (
            order.live_until is not None
            and self._orders.now() >= order.live_until + grace_secs * SECOND
        )
        if event is None and has_expired and isinstance(status, Pending):
            event = await self._ask_provider(order, quoted)
        if event is None:
            return self._orders.require(key)
        async with self._orders.lock(key):
            return await self._apply_if_same_quote(key, quoted, event)

    async def _ask_provider(self, order: Order, quoted: Quoted) -> events.Event:
        """Send an expired payment again. That moves no money, and shows whether it was settled."""
        if order.web is not None:
            return events.Unpaid(_AS_RESOLVED)
        try:
            served = await self._providers.get(order.provider).pay(quoted)
        except StepError:
            return events.Unpaid(_AS_RESOLVED)
        return checks.check_receipt(served, quoted, self._config().identity)

    def confirm_refund(self, order: Order) -> None:
        """Start polling the chain for the refund that the order's provider claims to have made."""
        if order.key not in self._confirming and self._chain_of(order) is not None:
            self._confirming.add(order.key)
            self._nursery.start_soon(self._poll_for_refund, order.key)

    async def _poll_for_refund(self, key: Key) -> None:
        for pause in backoff(_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS):
            with suppress(JournalUnavailable):
                order = self._orders.require(key)
                claim, quoted, found = order.refund_claim, order.quoted, self._chain_of(order)
                if not (claim and quoted and found):
                    break
                if await self._is_refunded(order, quoted, claim, *found):
                    refunded = events.Refunded(claim.note, claim.remainder)
                    await self._apply_if_same_quote(key, quoted, refunded)
                    continue
                if lifecycle.is_dormant(order, self._orders.now()):
                    break  # Each later check of the order asks the chain once more.
            await trio.sleep(pause)
        self._confirming.remove(key)

    async def _is_refunded(
        self, order: Order, quoted: Quoted, claim: RefundClaim, asset: Asset, chain: Chain
    ) -> bool:
        signed, signer = lifecycle.authorization(order), self._chains.signer()
        wallet = signed.payer if signed else signer.address if signer else ""
        # The nonce is derived from the quote, so one transfer cannot count for two orders.
        nonce = evm.refund_nonce(_quote_id_at_provider(order, quoted))
        amount = int(claim.remainder or quoted.price.amount)
        async with self._reading_chain(asset):
            refund = await chain.transfer(asset.asset, claim.transaction, nonce)
            if refund and evm.same(refund.payee, wallet) and refund.amount >= amount:
                head = await chain.block()
                return refund.block <= await last_confirmed(chain, asset.confirmations, head)
        return False

    def _chain_of(self, order: Order) -> tuple[Asset, Chain] | None:
        """Return the order's asset and its chain, or None if the config gives no `rpc_url`."""
        price = order.quoted and order.quoted.price
        asset = self._config().assets.find(price.network, price.asset) if price else None
        chain = self._chains.chain(asset)
        return (asset, chain) if asset and chain else None

    async def _apply_if_same_quote(self, key: Key, quoted: Quoted, event: events.Event) -> Order:
        """Apply the event, unless the order got a new quote while the chain was being read."""

        def update(db: Db, order: Order, now: int) -> Order:
            return lifecycle.step(order, event, now) if order.quoted == quoted else order

        return await self._orders.update(key, update)

    @asynccontextmanager
    async def _reading_chain(self, asset: Asset) -> AsyncIterator[None]:
        """Leave the body early, and log why, if the chain fails or takes too long."""
        failure = f"no answer in {CHAIN_TIMEOUT_SECS:g} s"
        with trio.move_on_after(CHAIN_TIMEOUT_SECS):
            try:
                yield
                failure = ""
            except ChainUnavailable as error:
                failure = str(error)
        if failure and failure != self._last_errors.get(asset.network):
            log.warning("an order waits for %s: %s", asset.network, failure)
        self._last_errors[asset.network] = failure


def _quote_id_at_provider(order: Order, quoted: Quoted) -> str:
    if order.web is None:
        return quoted.quote_id
    return http.quote_id(evm.replay_key(json_codec.decode(quoted.payload, Payload)))


def _payment_event(
    order: Order, signed: evm.Authorization, status: AuthorizationStatus
) -> events.Event | None:
    """Return what the chain proves about the order's payment, or None if it proves nothing yet."""
    match status:
        case Used(transfer, is_confirmed=True):
            if transfer.amount == signed.value and evm.same(transfer.payee, signed.payee):
                return events.Transferred(transfer.transaction)
        case Expired(why):
            earlier = f" ({order.refusal.message})" if order.refusal else ""
            message = f"nothing was paid: the chain shows that {why}{earlier}"
            return events.Unpaid(Refusal("not_paid", message, retryable=False))
    return None

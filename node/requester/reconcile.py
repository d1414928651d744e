"""Letting the chain decide what a provider's word cannot: a payment in doubt, and a refund."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import trio

from tallynode.config.model import Config
from tallynode.config.tokens import Asset
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key, Order, Quoted, Refusal
from tallynode.journal.values import SECOND
from tallynode.node.chain.authorization import (
    AuthorizationStatus,
    Expired,
    Pending,
    Used,
    authorization_status,
    confirmation_timeout_secs,
)
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.reader import Chain, ChainUnavailable
from tallynode.node.requester import checks, lifecycle
from tallynode.node.requester import events as on
from tallynode.node.requester.provider_client import Remote
from tallynode.node.requester.refusals import PENDING, StepError
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.aio import backoff
from tallynode.wire.payments import evm

log = logging.getLogger(__name__)

ASK_SECS = 120.0
_FIRST_PAUSE_SECS = 1.0
_LONGEST_PAUSE_SECS = 60.0
_LAST_BLOCK_NS = 15 * SECOND  # For word of an authorization that was used in its last moment.

_UNSIGNED = Refusal("not_signed", "the daemon stopped before it signed; prepare it again", True)
_AS_RESOLVED = Refusal("not_paid", "the operator established that nothing was paid", False)


def _verdict(
    order: Order, it: evm.Authorization, fate: AuthorizationStatus, depth: int
) -> on.Event | None:
    match fate:
        case Used(moved, deep) if deep >= depth:
            if moved.amount == it.value and evm.same(moved.payee, it.payee):
                return on.Transferred(moved.transaction)
        case Expired(why):
            said = f" ({order.refusal.message})" if order.refusal else ""
            message = f"nothing was paid: the chain shows that {why}{said}"
            return on.Unpaid(Refusal("not_paid", message, retryable=False))
    return None


class Reconciler:
    def __init__(
        self,
        nursery: trio.Nursery,
        book: OrderStore,
        remote: Remote,
        config: Callable[[], Config],
        purse: ChainClients,
    ) -> None:
        self._nursery = nursery
        self._book = book
        self._remote = remote
        self._config = config
        self._purse = purse
        self._confirming: set[Key] = set()
        self._troubles: dict[str, str] = {}  # The last one logged, by network.

    def _place(self, order: Order) -> tuple[Asset, Chain] | None:
        price = order.quoted and order.quoted.price
        asset = self._config().assets.find(price.network, price.asset) if price else None
        chain = self._purse.chain(asset)
        return (asset, chain) if asset and chain else None

    def can_decide(self, order: Order) -> bool:
        return bool(lifecycle.is_unsigned(order) or order.live_until or self._place(order))

    async def decide(self, key: Key) -> Order:
        """Ask once about a payment in doubt. The order is unchanged if the chain cannot tell."""
        async with self._book.turn(key):
            order = self._book.require(key)
            if lifecycle.is_unsigned(order):  # Whoever signs holds the turn, so nobody does.
                return await self._book.apply(key, on.Unpaid(_UNSIGNED))
        quoted, it = order.quoted, lifecycle.authorization(order)
        if not (quoted and it and (order.phase in lifecycle.IN_DOUBT or order.live_until)):
            return order
        settling = order.refusal is not None and order.refusal.reason == PENDING
        if settling and self._book.now() < it.valid_before * SECOND:
            return order  # The provider is at work on it, and will have a receipt.

        event, grace = None, _LAST_BLOCK_NS
        fate: AuthorizationStatus = Pending()
        if place := self._place(order):
            asset, chain = place
            async with self._asking(asset):
                fate = await authorization_status(chain, asset.asset, it, asset.confirmations)
            event, grace = (
                _verdict(order, it, fate, asset.confirmations),
                confirmation_timeout_secs(asset) * SECOND,
            )
        is_over = order.live_until is not None and self._book.now() >= order.live_until + grace
        if event is None and is_over and isinstance(fate, Pending):
            event = await self._providers_word(order.provider, quoted)
        if event is None:
            return self._book.require(key)
        async with self._book.turn(key):
            return await self._apply(key, quoted, event)

    async def _providers_word(self, provider: int, quoted: Quoted) -> on.Event:
        """Sent again after its end, a payment moves nothing, and shows whether it was taken."""
        try:
            served = await self._remote.pay(provider, quoted)
        except StepError:
            return on.Unpaid(_AS_RESOLVED)
        return checks.receipt(served, quoted, self._config().identity)

    def notice(self, order: Order) -> None:
        """Call with every order that has a refund note which is not yet confirmed."""
        if order.key not in self._confirming and self._place(order) is not None:
            self._confirming.add(order.key)
            self._nursery.start_soon(self._confirm, order.key)

    async def _confirm(self, key: Key) -> None:
        for pause in backoff(_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS):
            with suppress(JournalUnavailable):
                order = self._book.require(key)
                claim, quoted, place = order.refund_claim, order.quoted, self._place(order)
                if not (claim and quoted and place):
                    break
                if await self._is_returned(order, quoted, claim.transaction, *place):
                    await self._apply(key, quoted, on.Refunded(claim.note))
                    continue
            await trio.sleep(pause)
        self._confirming.remove(key)

    async def _is_returned(
        self, order: Order, quoted: Quoted, transaction: str, asset: Asset, chain: Chain
    ) -> bool:
        """The nonce follows from the quote, so no transfer can stand for two orders."""
        it, signer = lifecycle.authorization(order), self._purse.signer()
        ours = it.payer if it else signer.address if signer else ""
        nonce = evm.refund_nonce(quoted.quote_id)
        async with self._asking(asset):
            moved = await chain.transfer(asset.asset, transaction, nonce)
            if moved and evm.same(moved.payee, ours) and moved.amount >= quoted.price.units:
                return (await chain.block()).number - moved.block + 1 >= asset.confirmations
        return False

    async def _apply(self, key: Key, about: Quoted, event: on.Event) -> Order:
        def decide(db: Db, it: Order, now: int) -> Order:
            return lifecycle.step(it, event, now) if it.quoted == about else it

        return await self._book.update(key, decide)

    @asynccontextmanager
    async def _asking(self, asset: Asset) -> AsyncIterator[None]:
        """A chain that fails only cuts the block short."""
        trouble = f"no answer in {ASK_SECS:g} s"
        with trio.move_on_after(ASK_SECS):
            try:
                yield
                trouble = ""
            except ChainUnavailable as error:
                trouble = str(error)
        if trouble and trouble != self._troubles.get(asset.network):
            log.warning("an order waits for %s: %s", asset.network, trouble)
        self._troubles[asset.network] = trouble

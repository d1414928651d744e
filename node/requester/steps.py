"""The steps of an order that exists. Each may be repeated, or cut short by a crash, at any point.

A step that fails says why in the `refusal` of the order that it returns.
"""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal.database import Db
from tallynode.journal.orders import Key, Order, OrderPhase, Refusal
from tallynode.node.requester import budget, checks, lifecycle
from tallynode.node.requester import events as on
from tallynode.node.requester.payer import Payer
from tallynode.node.requester.provider_client import Onward, Remote
from tallynode.node.requester.reconcile import Reconciler
from tallynode.node.requester.refusals import UNREACHABLE, StepError
from tallynode.node.requester.replies import Started
from tallynode.node.requester.store import OrderStore
from tallynode.wire.a2a.documents import State, tool_id
from tallynode.wire.identity import Identity
from tallynode.wire.payments.proof import Proof

_FORGOTTEN = Refusal("forgotten", "the provider no longer knows this task", False)


def _outcome(setback: StepError) -> on.Event:
    refusal = setback.refusal
    return on.Stalled(refusal) if refusal.retryable else on.TurnedDown(refusal)


def _of_start(started: Started) -> list[on.Event]:
    if not started.accepted:
        return [_outcome(started.setback)] if started.setback else []
    return [on.Observed(state) for state in (State("accepted"), started.state) if state]


class Steps:
    def __init__(
        self,
        identity: Identity,
        book: OrderStore,
        remote: Remote,
        config: Callable[[], Config],
        payer: Payer,
        referee: Reconciler,
    ) -> None:
        self._identity = identity
        self._book = book
        self._remote = remote
        self._config = config
        self._payer = payer
        self._referee = referee

    async def purchase(self, key: Key, onward: Onward = Onward.NO) -> Order:
        """Pay the stored quote with the stored payload, which is on disk before it is sent."""
        async with self._book.turn(key):
            order = await self._pay(key, onward)
        if order.phase in lifecycle.IN_DOUBT and lifecycle.is_on_chain(order):
            return await self._referee.decide(key)
        return order

    async def _pay(self, key: Key, onward: Onward) -> Order:
        order = self._book.require(key)
        if order.phase is OrderPhase.PREPARED and not order.restored:
            order = await self._book.update(key, self._expose)
        if order.restored:
            raise lifecycle.from_backup()
        if order.quoted is not None and lifecycle.is_unsigned(order):
            order = await self._book.apply(key, await self._payer.sign(order, order.quoted))
        if order.phase is not OrderPhase.PAYING or order.quoted is None:
            return order
        events: list[on.Event] = []
        try:
            if onward and self._remote.pushes(order.provider):
                served, started = await self._remote.pay_and_start(
                    order.provider, order.quoted, order.brief, self._proof(order), onward
                )
                events = _of_start(started)
            else:
                served = await self._remote.pay(order.provider, order.quoted)
        except StepError as setback:
            return await self._book.apply(key, _outcome(setback))
        receipt = checks.receipt(served, order.quoted, self._identity)
        return await self._book.apply(key, receipt, *events)

    def _expose(self, db: Db, it: Order, now: int) -> Order:
        return budget.expose(self._config(), db, it, now)

    async def submit(self, key: Key, onward: Onward = Onward.NO) -> Order:
        async with self._book.turn(key):
            order, absence = self._book.require(key), None
            if order.lacks_receipt and lifecycle.may_submit(order) and not order.restored:
                absence = await self._collect_receipt(order)
                order = self._book.require(key)
            order = await self._submit(order, onward, absence)
            if order.lacks_receipt and order.phase is OrderPhase.SUBMITTED:
                await self._collect_receipt(order)
                return self._book.require(key)
            return order

    async def _submit(self, order: Order, onward: Onward, absence: Refusal | None) -> Order:
        """With an `absence` the provider may not know of the payment, so no refusal is final."""
        key = order.key
        if order.restored:
            raise lifecycle.from_backup()
        if not lifecycle.may_submit(order):
            return order
        if order.phase is OrderPhase.SUBMITTING:
            return await self.status(key, sent=True)
        durable = order.offer is not None
        if not durable:
            await self._book.apply(key, on.Sending())
        proof, started = self._proof(order), Started(accepted=True)
        try:
            if onward and durable and not order.lacks_receipt and self._remote.pushes(key[0]):
                started = await self._remote.start(key[0], order.brief, proof, onward)
            else:
                await self._remote.submit(key[0], order.brief, proof, durable=durable)
        except StepError as setback:
            if not durable and not setback.sent:
                return await self._book.apply(key, on.NotSent(setback.refusal))
            order = await self._book.apply(
                key, _outcome(StepError(absence) if absence else setback)
            )
            return replace(order, refusal=setback.refusal)
        return await self._book.apply(key, *_of_start(started))

    async def _collect_receipt(self, order: Order) -> Refusal | None:
        """The same payment again moves nothing, and has a provider that missed it bill it.

        Returns the refusal only if the provider was not reached.
        """
        if order.quoted is None:
            return None
        try:
            served = await self._remote.pay(order.provider, order.quoted)
        except StepError as setback:
            return setback.refusal if setback.refusal.reason == UNREACHABLE else None
        await self._book.apply(order.key, checks.receipt(served, order.quoted, self._identity))
        return None

    def _proof(self, order: Order) -> Proof:
        if order.quoted is None or order.offer is None:
            return Proof(None, None)
        return Proof.sign(self._identity, order.quoted.quote_id, tool_id(order.offer.service_id))

    def is_pushed(self, order: Order) -> bool:
        return self._remote.pushes(order.provider)

    async def status(self, key: Key, *, sent: bool = False, note_running: bool = True) -> Order:
        """Ask the provider. `sent` says that no submit of ours can still be on its way."""
        order = self._book.require(key)
        if order.phase in (OrderPhase.FINISHED, OrderPhase.DENIED):
            return order
        if lifecycle.lacks_ending(order):
            return await self._book.apply(key, await self._last_word(order))
        # Silence about a task means something only if the provider had it before we asked.
        expected = order.phase is OrderPhase.SUBMITTED or sent
        event: on.Event | None
        try:
            record = await self._remote.status(*key)
        except StepError as setback:
            refusal = setback.refusal
            if not expected or order.restored:
                return replace(order, refusal=refusal)
            event = on.Stalled(refusal) if refusal.retryable else on.Lost(refusal)
        else:
            if record is None or record.brief != order.brief:
                event = on.Lost(_FORGOTTEN) if expected and not order.restored else None
            elif order.restored or (order.driven and order.phase is OrderPhase.PAYING):
                # A task that began with its payment is not followed before its receipt is stored.
                return replace(order, state=record.state)
            elif record.state.ended or note_running or order.refusal or not order.accepted:
                event = on.Observed(record.state)
            else:
                event = None
        return order if event is None else await self._book.apply(key, event)

    async def _last_word(self, order: Order) -> on.Event:
        """Asked once only: the money is back, so no answer is worth waiting for."""
        with suppress(StepError):
            record = await self._remote.status(*order.key)
            if record is not None and record.brief == order.brief and record.state.ended:
                return on.Observed(record.state)
        return on.Lost(_FORGOTTEN)

    async def cancel(self, key: Key) -> tuple[Order, bool]:
        """Returns the order, and whether this call is what stopped it."""
        async with self._book.turn(key):
            order = self._book.require(key)
            if order.phase in lifecycle.SETTLED:
                return order, False
            if order.restored:
                raise lifecycle.from_backup()
            unpaid = order.quoted is not None and order.phase in lifecycle.UNPAID
            if unpaid:  # Nothing can have started, so this holds whatever the provider says.
                order = await self._book.apply(key, on.Withdraw())
            try:
                stopped = await self._remote.cancel(*key)
                if order.phase in lifecycle.UNPAID and not await self._remote.status(*key):
                    return await self._book.apply(key, on.Withdraw()), True
            except StepError as setback:
                return (order, True) if unpaid else (replace(order, refusal=setback.refusal), False)
            return await self.status(key), unpaid or stopped

    async def resolve(self, key: Key, event: on.Resolve | on.Approve | on.Deny) -> Order:
        async with self._book.turn(key):
            return await self._book.apply(key, event)

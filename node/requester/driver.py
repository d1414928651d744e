"""Carrying orders forward, one task for each, whether or not anybody is watching."""

from functools import partial

import trio
from attrs import Factory, define
from msgspec.structs import replace

from tallynode.journal import orders
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key, Order, OrderPhase
from tallynode.journal.values import SECOND
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.requester import events as on
from tallynode.node.requester import lifecycle
from tallynode.node.requester.prepare import Preparer, require_same_work
from tallynode.node.requester.provider_client import Onward
from tallynode.node.requester.reconcile import Reconciler
from tallynode.node.requester.refusals import BUSY, PENDING, STILL_SETTLING, UNREACHABLE
from tallynode.node.requester.steps import Steps
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.aio import backoff, detached
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import extensions
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc.frames import BAD_REQUEST, OK, Response

MAX_FOLLOWED = 10_000
PATIENCE_SECS = 25.0  # For a busy or absent provider, while no money is exposed.
SILENCE_SECS = 60.0  # After so long with no answer `buy` stops watching. The order goes on.
LONGEST_WATCH_SECS = 7 * 86_400.0

_BRIEF = (BUSY, STILL_SETTLING)
_FIRST_PAUSE_SECS = 0.002
_LONGEST_POLL_SECS = 0.5
_LONGEST_PUSHED_POLL_SECS = 5.0
_LONGEST_BUSY_PAUSE_SECS = 1.0
_LONGEST_PAUSE_SECS = 10.0
_CHAIN_POLL_SECS = 2.0
_NOTE_RUNNING_AFTER_SECS = 0.25  # A task that ends sooner is not worth a sync to say that it runs.


@define
class _Pursuit:
    order: Order  # As it last changed.
    answered_at: float = Factory(trio.current_time)
    changed: trio.Event = Factory(trio.Event)
    has_news: bool = False  # Its provider has said so since the last step began.
    pause: trio.CancelScope | None = None

    def cut_pause(self) -> None:
        if self.pause is not None:
            self.pause.cancel()


class OrderDriver:
    def __init__(
        self,
        nursery: trio.Nursery,
        book: OrderStore,
        preparer: Preparer,
        steps: Steps,
        referee: Reconciler,
    ) -> None:
        self._nursery = nursery
        self._book = book
        self._preparer = preparer
        self._steps = steps
        self._referee = referee
        self._pursuits: dict[Key, _Pursuit] = {}
        self._unwatched: set[Key] = set()  # Their `buy` waits only until they are accepted.

    def resume(self) -> None:
        for order in self._book.read(orders.unfinished):
            self.notice(order)

    def notice(self, order: Order) -> None:
        """Call with every order that has changed."""
        if order.refund_claim is not None:
            self._referee.notice(order)
        if (pursuit := self._pursuits.get(order.key)) is not None:
            pursuit.order = order
            pursuit.changed.set()
            pursuit.changed = trio.Event()
            pursuit.cut_pause()
        elif self._next_step(order) is not None:
            self._pursuits[order.key] = pursuit = _Pursuit(order)
            self._nursery.start_soon(self._pursue, order.key, pursuit)

    async def handle_ended(self, request: Request) -> Response:
        try:
            key = request.peer, extensions.read_task(request.body)
        except Malformed:
            return Response(BAD_REQUEST, b"the body is not a task id")
        if (pursuit := self._pursuits.get(key)) is not None:
            pursuit.has_news = True
            pursuit.cut_pause()
        return Response(OK, b"")

    async def buy(
        self, provider: int, wanted: Brief, *, wait: bool, max_price: str | None = None
    ) -> Order:
        """Begin or resume an order, and watch it. Cancelling this stops only the watching."""
        key = provider, wanted.task_id
        if not wait:
            self._unwatched.add(key)
        try:
            begin = partial(self._begin, provider, wanted, on.Drive(max_price))
            return await self._watch(await detached(self._nursery, begin), wait)
        finally:
            self._unwatched.discard(key)

    async def _watch(self, order: Order, wait: bool) -> Order:
        key, leave_at = order.key, trio.current_time() + LONGEST_WATCH_SECS
        while (pursuit := self._pursuits.get(key)) is not None:
            order, until = pursuit.order, min(pursuit.answered_at + SILENCE_SECS, leave_at)
            if order.phase is OrderPhase.INTERRUPTED or (order.accepted and not wait):
                return order
            if trio.current_time() >= until:
                return order
            with trio.move_on_at(until):
                await pursuit.changed.wait()
        return self._book.find(key) or order

    async def purchase(self, key: Key) -> Order:
        """The one step, for an operator. An approval outlives its quote, so that is renewed."""
        order = self._book.require(key)
        if order.approval is not None and order.phase in lifecycle.UNPAID:
            await self._preparer.prepare(order.provider, order.brief)
        return await self._steps.purchase(key)

    def require_room(self) -> None:
        if len(self._pursuits) >= MAX_FOLLOWED:
            raise Refused("too_many_orders", f"{MAX_FOLLOWED} orders are already under way")

    async def _begin(self, provider: int, wanted: Brief, drive: on.Drive) -> Order:
        key = provider, wanted.task_id
        give_up_at = trio.current_time() + PATIENCE_SECS
        pauses = backoff(0.01, _LONGEST_BUSY_PAUSE_SECS)
        while (order := self._book.find(key)) is None:
            self.require_room()
            order = await self._preparer.prepare(provider, wanted, drive)
            if order.driven:
                return order
            if order.refusal is not None:
                if not order.refusal.retryable or trio.current_time() >= give_up_at:
                    return order
                await trio.sleep(next(pauses))
        require_same_work(order, wanted)
        if (pursuit := self._pursuits.get(key)) is not None:
            pursuit.answered_at = trio.current_time()
        return await self._book.apply(key, drive)

    async def _pursue(self, key: Key, pursuit: _Pursuit) -> None:
        phase, since, busy_since = None, 0.0, None
        pauses = backoff(_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS)
        while True:
            try:
                order, pursuit.has_news = self._book.require(key), False
                if (step := self._next_step(order)) is None:
                    break
                if order.phase is not phase:
                    phase, since = order.phase, trio.current_time()
                    if phase not in (*lifecycle.UNPAID, OrderPhase.SUBMITTING):
                        pauses = backoff(_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS)
                order = await self._take(step, order, trio.current_time() - since)
                now, refusal = trio.current_time(), order.refusal
                unheard = self._is_overdue(order) and (step == "decide" or self._is_stuck(order))
                if not unheard and (refusal is None or refusal.reason != UNREACHABLE):
                    pursuit.answered_at = now
                if refusal and refusal.reason in _BRIEF and order.phase in lifecycle.UNPAID:
                    busy_since = busy_since or now
                    if now - busy_since >= PATIENCE_SECS:
                        await self._book.apply(
                            key, on.TurnedDown(replace(refusal, retryable=False))
                        )
            except (JournalUnavailable, Refused):  # Refused: an operator's command came first.
                await trio.sleep(next(pauses))
                continue
            if order is pursuit.order and self._next_step(order) is None:
                break
            waits = refusal or order.accepted or order.phase is phase
            if waits and (step := self._next_step(order)) is not None:
                pause = min(next(pauses), _longest_pause(order))
                if step == "decide":
                    pause = _LONGEST_PAUSE_SECS if self._is_overdue(order) else _CHAIN_POLL_SECS
                elif step == "status" and refusal is None:
                    pause = self._poll_pause(order, pause, now - since, pursuit.has_news)
                with trio.move_on_after(pause) as pursuit.pause:
                    await trio.sleep_forever()
        del self._pursuits[key]
        pursuit.changed.set()

    def _poll_pause(self, order: Order, usual: float, waited: float, has_news: bool) -> float:
        """A provider that pushes is polled only in case it has restarted, and forgotten to."""
        if not self._steps.is_pushed(order):
            return usual
        if has_news:
            return _FIRST_PAUSE_SECS
        return max(usual, min(max(waited, _NOTE_RUNNING_AFTER_SECS), _LONGEST_PUSHED_POLL_SECS))

    def _next_step(self, order: Order) -> lifecycle.Step | None:
        step = lifecycle.next_step(order)
        return None if step == "decide" and not self._referee.can_decide(order) else step

    def _is_overdue(self, order: Order) -> bool:
        return order.queue_from is not None and order.queue_from <= self._book.now()

    def _is_stuck(self, order: Order) -> bool:
        """Its provider is still settling a payment that has ended. That may take its operator."""
        settling = order.refusal is not None and order.refusal.reason in (PENDING, "not_settled")
        signed = lifecycle.authorization(order) if settling else None
        return signed is not None and self._book.now() >= signed.valid_before * SECOND

    async def _take(self, step: lifecycle.Step, order: Order, in_phase_secs: float) -> Order:
        onward = Onward.TO_START if order.key in self._unwatched else Onward.TO_END
        match step:
            case "prepare":
                drive = on.Drive(order.max_price)
                return await self._preparer.prepare(order.provider, order.brief, drive)
            case "purchase":
                return await self._steps.purchase(order.key, onward)
            case "decide":
                return await self._referee.decide(order.key)
            case "submit":
                return await self._steps.submit(order.key, onward)
            case "status":
                note_running = in_phase_secs >= _NOTE_RUNNING_AFTER_SECS
                return await self._steps.status(order.key, note_running=note_running)


def _longest_pause(order: Order) -> float:
    if order.refusal is None:
        return _LONGEST_POLL_SECS if order.phase is OrderPhase.SUBMITTED else _LONGEST_PAUSE_SECS
    return _LONGEST_BUSY_PAUSE_SECS if order.refusal.reason in _BRIEF else _LONGEST_PAUSE_SECS

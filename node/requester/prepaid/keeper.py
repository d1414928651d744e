"""Looks after one prepaid account, for as long as the account is in use or holds money.

A purchase that lacks funds has the account topped up, and waits. Between purchases, `run` fills the
balance before it runs out, compares the account with the provider's, and withdraws what is idle.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import trio

from tallynode.config.model import Config
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key, Order, OrderPhase
from tallynode.journal.prepaid import Account, AccountKey
from tallynode.journal.values import SECOND
from tallynode.node.requester import spend_policy
from tallynode.node.requester.prepaid import rules
from tallynode.node.requester.prepaid.steps import AccountSteps
from tallynode.node.requester.refusals import BALANCE_REFUSED, NOT_NEEDED, StepError
from tallynode.node.support.aio import backoff
from tallynode.node.support.errors import Refused

log = logging.getLogger(__name__)

TOP_UP_WAIT_SECS = 30.0  # After waiting this long for a top-up, a purchase is paid for by itself.
REST_SECS = 2.0  # An account that has not been used for this long is at rest.
COMPARE_EVERY_SECS = 30.0
_LOOK_SECS = 1.0  # This is the time between two looks at an account that is in use.
_SOON_SECS = 0.05


def _failure_pauses() -> Iterator[float]:
    return backoff(10.0, 3600.0)


class AccountKeeper:
    """The part of one account's state that is only in memory, and the actions that depend on it."""

    def __init__(
        self,
        key: AccountKey,
        config: Callable[[], Config],
        steps: AccountSteps,
        now_ns: Callable[[], int],
    ) -> None:
        self._key = key
        self._config = config
        self._steps = steps
        self._now = now_ns
        self._lock = trio.Lock()  # Purchases that lack funds take turns, oldest first.
        self._changed = trio.Event()
        self._pause = trio.CancelScope()
        self._promised = 0  # The sum of the signed vouchers whose orders are not stored yet.
        self._used_at = -math.inf
        self._wants_top_up = False
        self._is_doubted = False  # The provider has refused a voucher because of the balance.
        self._compare_at = -math.inf
        self._is_urgent = False  # The next comparison does not wait until the account is at rest.
        self._compared_version: int | None = None
        self._waits_until: float | None = None  # Purchases then stop waiting for a top-up.
        self._retry_at = -math.inf  # After a failure, no top-up or withdrawal begins before this.
        self._pauses = _failure_pauses()

    # For purchases.

    async def promise(self, amount: int, pay_to: str) -> Account | None:
        """Hold back an amount for a voucher, or return None if the balance cannot pay the amount.

        The caller must `release` the amount later. Raises StepError.
        """
        self._used_at = trio.current_time()
        if not self._covers(account := self._steps.read(self._key), amount, pay_to):
            with trio.move_on_after(TOP_UP_WAIT_SECS):
                async with self._lock:
                    await self._fund(amount, pay_to)
            if not self._covers(account := self._steps.read(self._key), amount, pay_to):
                return None
        self._promised += amount
        self._wants_top_up |= amount > 0
        limit = spend_policy.prepay_limit(self._config(), self._key)
        is_low = limit is not None and rules.top_up_amount(account, limit, limit.prepay) > 0
        self._look_within(_SOON_SECS if is_low else _LOOK_SECS)
        return account

    def release(self, amount: int) -> None:
        self._promised -= amount
        self._wake_waiter()

    def _covers(self, account: Account, amount: int, pay_to: str) -> bool:
        is_usable = rules.payee(account) == pay_to and not self._is_doubted
        return is_usable and account.balance - self._promised >= amount

    async def _fund(self, amount: int, pay_to: str) -> None:
        """Return once the balance covers the amount, or once waiting for that is useless."""
        is_unusable = self._is_doubted or rules.payee(self._steps.read(self._key)) is None
        if is_unusable and trio.current_time() >= self._compare_at:
            try:
                await self._compare()
            except StepError as error:
                if error.refusal.retryable:
                    raise
        while not self._covers(account := self._steps.read(self._key), amount, pay_to):
            now, changed = trio.current_time(), self._changed
            if self._is_doubted or rules.payee(account) != pay_to or now < self._retry_at:
                return
            if not account.figures.in_transit:
                needed = amount + self._promised - account.balance
                if await self._steps.top_up(self._key, needed) or changed.is_set():
                    continue
                if not self._promised:  # Otherwise there is more room once those are debited.
                    return
            else:
                self._waits_until = self._waits_until or now + TOP_UP_WAIT_SECS
            with trio.move_on_at(self._waits_until or math.inf) as waiting:
                await changed.wait()
            if waiting.cancelled_caught:
                return

    def _wake_waiter(self) -> None:
        if self._lock.locked():
            self._changed.set()
            self._changed = trio.Event()

    def order_changed(self, old: Order | None, new: Order) -> None:
        """Call this with each change of an order that uses the account, once it is on disk."""
        refusal = new.refusal
        if refusal and refusal.reason == BALANCE_REFUSED and not (old and old.refusal == refusal):
            self._is_doubted = True
            self.compare_soon()
        if new.is_top_up or new.is_withdrawal:
            self._transfer_changed(old, new)
        elif new.phase is OrderPhase.REFUNDED or new.remainder:
            self._look_within(_LOOK_SECS)
        self._wake_waiter()

    def _transfer_changed(self, old: Order | None, new: Order) -> None:
        self._look_within(_LOOK_SECS)
        if rules.has_succeeded(new):
            self._waits_until, self._pauses = None, _failure_pauses()
        elif rules.has_failed(new) and not (old and rules.has_failed(old)):
            self._waits_until = None
            if new.refusal is None or new.refusal.reason != NOT_NEEDED:
                self._retry_at = trio.current_time() + next(self._pauses)
                what = "top-up" if new.is_top_up else "withdrawal"
                why = new.refusal.message if new.refusal else f"its order is {new.phase}"
                log.warning("a prepaid %s at node %d has failed: %s", what, new.provider, why)

    # For the operator.

    def compare_soon(self) -> None:
        self._compare_at, self._is_urgent = -math.inf, True
        self._look_within(0)

    async def withdraw_all(self) -> Key | None:
        """Store the withdrawal of the whole balance, once no entry is in flight. Raises Refused."""
        self._used_at = trio.current_time()
        async with self._lock:
            self._wants_top_up = False
            try:
                while not await self._compare():
                    with trio.move_on_after(_LOOK_SECS / 4):
                        await self._changed.wait()
            except StepError as error:
                raise Refused(error.refusal.reason, error.refusal.message) from None
            account = self._steps.read(self._key)
            if account.details.terms and account.details.terms.is_held:
                why = "the provider was restored from a backup, and its operator must first confirm"
                raise Refused("restored", f"{why} the balance with `prepaid resolve`")
            order_key = await self._steps.withdraw(self._key, lambda current: current.balance)
        if order_key is None and account.is_disputed:
            raise Refused("disputed", "the provider disagrees about the balance; see `unresolved`")
        return order_key

    # In the background.

    async def run(self) -> None:
        """Do what is due from time to time. Return when the account is empty and out of use."""
        while True:
            self._pause, pause_secs = trio.CancelScope(), _LOOK_SECS
            with suppress(JournalUnavailable):
                async with self._lock:
                    pause_secs = await self._tend()
                if self._is_finished():
                    return
            self._look_within(pause_secs)
            with self._pause:
                await trio.sleep_forever()

    def _look_within(self, secs: float) -> None:
        if (deadline := trio.current_time() + secs) < self._pause.deadline:
            self._pause.deadline = deadline

    def _is_finished(self) -> bool:
        account = self._steps.read(self._key)
        if self._lock.locked() or self._promised or self._compared_version != account.version:
            return False
        quiet_at = max(self._used_at + 2 * TOP_UP_WAIT_SECS, self._retry_at)
        return account.is_empty and trio.current_time() >= quiet_at

    async def _tend(self) -> float:
        """Do what is due for the account, and return the seconds until the next look."""
        key, now = self._key, trio.current_time()
        if self._wants_top_up and not self._is_doubted and now >= self._retry_at:
            await self._steps.top_up(key)
        is_at_rest = now >= self._used_at + REST_SECS
        account, limit = self._steps.read(key), spend_policy.prepay_limit(self._config(), key)
        self._wants_top_up &= not is_at_rest or account.figures.running > 0
        excess = partial(rules.excess, limit=limit, now=self._now())
        may_withdraw = is_at_rest and now >= self._retry_at
        is_comparison_due = now >= self._compare_at and (is_at_rest or self._is_urgent)
        if is_comparison_due or (may_withdraw and excess(account)):
            is_open = False
            with suppress(StepError):
                is_open = await self._compare()
            account = self._steps.read(key)
            is_open &= not (account.details.terms and account.details.terms.is_held)
            is_due = may_withdraw and excess(account) > 0
            if is_due and not (is_open and await self._steps.withdraw(key, excess)):
                self._retry_at = self._compare_at
            is_overdue = rules.is_return_overdue(account, limit, self._now())
            await self._steps.note_unreturned(key, is_overdue=is_overdue and not is_open)
        pause_secs = self._compare_at - trio.current_time() if is_at_rest else 0
        if (idle_in_ns := rules.idle_at(account, limit) - self._now()) > 0:
            pause_secs = min(pause_secs, idle_in_ns / SECOND)
        return max(pause_secs, _LOOK_SECS)

    async def _compare(self) -> bool:
        """Do what `AccountSteps.compare` does, and note when the next comparison is due."""
        account = self._steps.read(self._key)
        try:
            is_compared = await self._steps.compare(self._key)
        except StepError as error:
            # A purchase must not wait long for a first comparison that a lost link has spoiled.
            is_first = error.refusal.retryable and account.details.terms is None
            pause_secs = 0 if is_first and self._is_in_use() else COMPARE_EVERY_SECS
            self._compare_at = trio.current_time() + pause_secs
            raise
        if is_compared:
            self._is_doubted = self._is_urgent = False
            self._compared_version = account.version
        self._compare_at = trio.current_time() + (COMPARE_EVERY_SECS if is_compared else REST_SECS)
        return is_compared

    def _is_in_use(self) -> bool:
        return trio.current_time() < self._used_at + TOP_UP_WAIT_SECS

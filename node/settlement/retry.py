"""The retry loop for transfers that the journal says are owed: payments, refunds and payouts.

A transfer is attempted until it is decided, for as long as the daemon runs. The journal, and not
this loop, remembers what is owed, so the next start takes up whatever a stop leaves undecided.
A transfer that needs the operator is set aside: its task ends, until the transfer is started again.
"""

import logging
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

import trio
from attrs import Factory, define

from tallynode.journal.errors import JournalUnavailable
from tallynode.node.settlement.settler import (
    AlreadyDecided,
    Confirming,
    Declined,
    NeedsOperator,
    Undecided,
)
from tallynode.node.support.aio import backoff, retry_on

log = logging.getLogger(__name__)

# An attempt may make several calls, each with its own timeout, and search the chain.
ATTEMPT_TIMEOUT_SECS = 600
FIRST_PAUSE_SECS = 1
LONGEST_PAUSE_SECS = 60
POLL_CHAIN_SECS = 2.0  # The pause while a transfer only waits for the chain.


class OwedTransfer(Protocol):
    """One transfer that is owed: how to attempt it, and how to journal what came of that."""

    name: str  # Identifies the transfer among those of one runner, and in the log.

    async def attempt(self) -> str:
        """Try once, and return the transaction. Raises Declined, Undecided or AlreadyDecided."""

    async def record_outcome(self, outcome: str | Declined) -> None:
        """Journal the transaction or the refusal. This is repeated after JournalUnavailable."""

    async def record_doubt(self, error: Undecided) -> None:
        """Journal why the last attempt left the transfer undecided, for the operator to read."""

    def max_pause_secs(self) -> float:
        """Return the longest time that may pass before the next attempt."""


T = TypeVar("T", bound=OwedTransfer)


@define
class _UnderWay(Generic[T]):
    transfer: T
    done: trio.Event = Factory(trio.Event)
    pause: trio.CancelScope | None = None  # Cancelling this skips the pause after the attempt.
    was_asked_again: bool = False  # The transfer is tried once more before it is set aside.


class TransferRunner(Generic[T]):
    """Retries each transfer in a task of its own, with at most `max_at_once` attempts at a time."""

    def __init__(self, nursery: trio.Nursery, max_at_once: int) -> None:
        self.has_set_aside = False  # Whoever starts those transfers again clears this.
        self._nursery = nursery
        self._slots = trio.Semaphore(max_at_once)
        self._under_way: dict[str, _UnderWay[T]] = {}

    def start(self, transfer: T) -> None:
        """Start a transfer, unless one with the same name is under way."""
        if transfer.name in self._under_way:
            self._under_way[transfer.name].was_asked_again = True
        else:
            self._under_way[transfer.name] = under_way = _UnderWay(transfer)
            self._nursery.start_soon(self._run, under_way)

    def under_way(self) -> list[T]:
        return [under_way.transfer for under_way in self._under_way.values()]

    def get(self, name: str) -> T | None:
        return under_way.transfer if (under_way := self._under_way.get(name)) else None

    def wake(self, name: str | None = None) -> None:
        """Retry one transfer, or all of them, at once, because the obstacle may be gone."""
        for other, under_way in self._under_way.items():
            if name in (None, other) and under_way.pause is not None:
                under_way.pause.cancel()

    async def wait(self, name: str) -> None:
        """Wait until a transfer is decided or set aside, if it is under way."""
        if (under_way := self._under_way.get(name)) is not None:
            await under_way.done.wait()

    async def _run(self, under_way: _UnderWay[T]) -> None:
        transfer = under_way.transfer
        with suppress(AlreadyDecided, NeedsOperator):
            outcome = await self._attempt_until_decided(under_way)
            await retry_on(JournalUnavailable, lambda: transfer.record_outcome(outcome))
        del self._under_way[transfer.name]
        under_way.done.set()

    async def _attempt_until_decided(self, under_way: _UnderWay[T]) -> str | Declined:
        transfer, logged = under_way.transfer, ""
        pauses = backoff(FIRST_PAUSE_SECS, LONGEST_PAUSE_SECS)
        while True:
            under_way.pause = trio.CancelScope()
            try:
                return await self._attempt(transfer)
            except Declined as refusal:
                return refusal
            except (Undecided, JournalUnavailable) as error:
                least_pause, is_recorded = 0.0, False
                if isinstance(error, Undecided):
                    least_pause = error.wait_secs
                    with suppress(JournalUnavailable):
                        await transfer.record_doubt(error)
                        is_recorded = True
                if isinstance(error, Confirming):
                    pause = max(POLL_CHAIN_SECS, least_pause)
                else:
                    pause = min(max(next(pauses), least_pause), transfer.max_pause_secs())
                    if str(error) != logged:
                        logged = str(error)
                        log.warning("%s is still undecided: %s", transfer.name, logged)
                if isinstance(error, NeedsOperator) and is_recorded:
                    if not (under_way.was_asked_again or under_way.pause.cancel_called):
                        self.has_set_aside = True
                        raise
                    under_way.was_asked_again, pause = False, 0
            with under_way.pause:
                await trio.sleep(pause)

    async def _attempt(self, transfer: T) -> str:
        try:
            self._slots.acquire_nowait()  # Unlike `acquire`, this costs a sale no task switch.
        except trio.WouldBlock:
            await self._slots.acquire()
        try:
            with trio.move_on_after(ATTEMPT_TIMEOUT_SECS):
                return await transfer.attempt()
        finally:
            self._slots.release()
        raise Undecided(f"the attempt did not finish within {ATTEMPT_TIMEOUT_SECS} s")

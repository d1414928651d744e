"""Keeps what is known about a transfer that is under way, so that the next attempt goes on."""

from collections.abc import Awaitable, Callable

from tallynode.journal.values import Tracking
from tallynode.node.chain.reader import SearchCursor
from tallynode.wire.payments import evm

MAX_REPORTED = 4

# Journals a transfer's `Tracking`, with a note for the history of the transfer.
SaveTracking = Callable[[str, Tracking], Awaitable[object]]


class Tracker:
    """The working copy of one transfer's `Tracking`. Without `save`, nothing is journaled."""

    def __init__(self, stored: Tracking | None = None, save: SaveTracking | None = None) -> None:
        self._stored = stored = stored or Tracking()
        self._save = save
        self.reported = stored.reported
        self.cursor = SearchCursor(stored.next_block, stored.found)
        self.valid_before = stored.valid_before

    @property
    def tracking(self) -> Tracking:
        return Tracking(
            self.reported, self.cursor.transaction, self.cursor.next_block, self.valid_before
        )

    def was_reported(self, transaction: str) -> bool:
        return any(evm.same(transaction, other) for other in self.reported)

    async def report(self, transaction: str | None) -> None:
        """Journal a transaction that the facilitator has named for this transfer."""
        if transaction is not None and not self.was_reported(transaction):
            self.reported = (*self.reported, transaction)[-MAX_REPORTED:]
            await self.save(f"the facilitator reports the transaction {transaction}")

    async def save(self, note: str) -> None:
        if self._save is not None and (tracking := self.tracking) != self._stored:
            await self._save(note, tracking)
            self._stored = tracking

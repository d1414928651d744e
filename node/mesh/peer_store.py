"""What outlives a restart: pins, and the way back to each peer. It is written behind the mesh."""

import logging
from collections import Counter
from typing import NoReturn

import trio

from tallynode.journal import peers
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.peers import Contact
from tallynode.journal.writer import Journal
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

MAX_PINS = 50_000  # Beyond this, only configured peers get one. None is ever evicted.
SAVE_WITHIN_SECS = 0.5  # Or sooner, in the sync of the first task that the peer brings.
RETRY_SECS = 1.0


class PeerStore:
    def __init__(self, counters: Counter[str]) -> None:
        self.epoch = 0  # Rises with each start. It is 0 if that could not be recorded.
        self.pins: dict[int, Trust] = {}  # The best that each peer has proved, and now must.
        self.contacts: dict[int, Contact] = {}
        self._counters = counters
        self._unsaved: set[int] = set()
        self._changed = trio.Event()

    def pin(self, node_id: int, trust: Trust, *, configured: bool) -> None:
        if trust <= self.pins.get(node_id, Trust.ANNOUNCED):
            return
        if len(self.pins) >= MAX_PINS and node_id not in self.pins and not configured:
            self._counters["pins_refused"] += 1
            return
        self.pins[node_id] = trust
        self._touch(node_id)

    def unpin(self, node_id: int) -> Trust | None:
        self._touch(node_id)
        return self.pins.pop(node_id, None)

    def note(self, node_id: int, contact: Contact | None) -> None:
        if contact == self.contacts.get(node_id):
            return
        if contact is None:
            del self.contacts[node_id]
        else:
            self.contacts[node_id] = contact
        self._touch(node_id)

    async def load(self, journal: Journal, now_ns: int) -> None:
        """Before the mesh runs. Raises JournalUnavailable rather than start without the pins."""
        self.pins = {key: Trust(trust) for key, trust in journal.read(peers.pins).items()}
        try:
            self.contacts = journal.read(peers.contacts)
            self.epoch = await journal.write(lambda db: peers.next_epoch(db, now_ns))
        except JournalUnavailable as error:
            log.warning("sessions with Net peers are not resumed: %s", error)

    async def save(self, journal: Journal, within_secs: float = 0) -> None:
        batch: set[int] = set()

        def write(db: Db) -> None:
            batch.update(self._unsaved)
            self._unsaved.clear()
            for node_id in sorted(batch):
                peers.save(db, node_id, self.pins.get(node_id), self.contacts.get(node_id))

        try:
            await journal.write(write, within_secs=within_secs)
        except JournalUnavailable:
            self._unsaved |= batch
            self._changed.set()
            raise

    async def keep_saved(self, journal: Journal) -> NoReturn:
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            try:
                await self.save(journal, SAVE_WITHIN_SECS)
            except JournalUnavailable:
                self._counters["pin_save_failures"] += 1
                await trio.sleep(RETRY_SECS)

    def _touch(self, node_id: int) -> None:
        self._unsaved.add(node_id)
        self._changed.set()

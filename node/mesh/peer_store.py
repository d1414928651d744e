"""What the mesh remembers about peers across a restart.

A *pin* is the highest trust level that a peer has ever proved. Later sessions in that peer's name
must prove as much. A *contact* says how to get the link to a peer back right after our restart.

A sealed session is never stored, because a tallynode can simply be dialed again. A Net node does
not dial again, and refuses our dial for as long as it is calling us on the old session. So the
secret of a session with a Net node is stored, and the session resumes with a higher packet counter.

The mesh changes the copies in memory and never waits. `keep_saved` writes them in the background.
"""

import logging
from collections import Counter
from typing import NoReturn

import trio
from attrs import evolve
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from tallynode.journal import peers
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.peers import Contact
from tallynode.journal.values import node_bytes
from tallynode.journal.writer import Journal
from tallynode.wire.identity import Identity
from tallynode.wire.transport.noise import SessionKeys
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

MAX_PINS = 50_000  # Beyond this number, only configured peers get a pin. No pin is ever evicted.
SAVE_WITHIN_SECS = 0.5  # A change is saved sooner if another write, such as a task's, syncs first.
RETRY_SECS = 1.0

_KEY_CONTEXT = "tallynode stored session v1"


class PeerStore:
    """The pins and contacts of all peers, by node id."""

    def __init__(self, identity: Identity, psk: bytes, counters: Counter[str]) -> None:
        self.epoch = 0  # The epoch rises with each start. It stays 0 if it could not be recorded.
        self.pins: dict[int, Trust] = {}
        self.contacts: dict[int, Contact] = {}
        self._identity = identity
        self.set_mesh_key(psk)
        self._counters = counters
        self._unsaved: set[int] = set()
        self._changed = trio.Event()

    def set_mesh_key(self, psk: bytes) -> None:
        """A session that was stored under another mesh key can then not be resumed."""
        # The key depends on both key files, so a journal or a backup alone reveals no session.
        secret = self._identity.noise_secret + psk
        self._cipher = AESSIV(blake3(secret, derive_key_context=_KEY_CONTEXT).digest(64))
        self._psk = psk

    def pin(self, node_id: int, trust: Trust, *, configured: bool) -> None:
        if trust <= self.pins.get(node_id, Trust.ANNOUNCED):
            return
        if len(self.pins) >= MAX_PINS and node_id not in self.pins and not configured:
            self._counters["pins_refused"] += 1
            return
        self.pins[node_id] = trust
        self._mark_unsaved(node_id)

    def unpin(self, node_id: int) -> Trust | None:
        self._mark_unsaved(node_id)
        return self.pins.pop(node_id, None)

    def set_contact(self, node_id: int, contact: Contact | None) -> None:
        if contact == self.contacts.get(node_id):
            return
        if contact is None:
            del self.contacts[node_id]
        else:
            self.contacts[node_id] = contact
        self._mark_unsaved(node_id)

    def encrypt_session(self, node_id: int, keys: SessionKeys) -> bytes:
        """Return the value for `Contact.session`."""
        return self._cipher.encrypt(keys.digest, [node_bytes(node_id)])

    def resumed_keys(self, node_id: int, contact: Contact) -> SessionKeys | None:
        """Return the keys of a contact's stored session, or None if it cannot be resumed."""
        if contact.session is None or not self.epoch:
            return None
        try:
            digest = self._cipher.decrypt(contact.session, [node_bytes(node_id)])
        except InvalidTag:
            return None  # A key file has changed.
        keys = SessionKeys.from_handshake_hash(digest, initiator=contact.dialed)
        return evolve(keys, epoch=self.epoch, mesh_key=self._psk)

    async def load(self, journal: Journal, now_ns: int) -> None:
        """Call this before the mesh runs. Raises JournalUnavailable if the pins cannot be read."""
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

    def _mark_unsaved(self, node_id: int) -> None:
        self._unsaved.add(node_id)
        self._changed.set()

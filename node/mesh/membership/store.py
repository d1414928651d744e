"""Holds the node's membership state, keeps that state on disk, and applies it to the mesh."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import trio

from tallynode.config.errors import ConfigError
from tallynode.config.keys import write_mesh_key
from tallynode.config.roster_file import read_state, write_state
from tallynode.journal.writer import RunBlocking
from tallynode.node.mesh.membership.sessions import MemberSessions
from tallynode.node.support.errors import Refused
from tallynode.wire.members.state import MemberState

log = logging.getLogger(__name__)

Change = Callable[[MemberState], MemberState]


class MemberStore:
    """Makes one change to the state at a time. `on_change` is called after each change.

    mesh.roster is written before the key file. After a crash between the two, the key file holds
    one of the roster's old keys, and the next start writes the key file again.
    """

    def __init__(
        self,
        directory: Path,
        key: bytes,
        sessions: MemberSessions,
        offload: RunBlocking,
        on_change: Callable[[], None],
    ) -> None:
        self.state = self._saved = MemberState(key)
        self._directory = directory
        self._saved_key = key
        self._sessions = sessions
        self._offload = offload
        self._on_change = on_change
        self._lock = trio.Lock()
        self._is_failing = False

    @property
    def is_saved(self) -> bool:
        return self._saved is self.state and self._saved_key == self.state.key

    def load(self, key: bytes) -> None:
        """Read the state that belongs to the key file's `key`. Raises ConfigError."""
        self._saved, self._saved_key = read_state(self._directory, key), key
        self._apply(self._saved)

    async def reload(self, key: bytes) -> None:
        """Follow a key that the operator has written, or an owner that `join` has written."""
        async with self._lock:
            if key in self.state.keys and self.state.owner is not None:
                self._saved_key = key  # If this is an old key, the current key is written back.
                await self._save()
                return
            try:
                self.load(key)
            except ConfigError as error:
                log.error("the mesh key and the roster stay as they were: %s", error)

    async def commit(self, change: Change) -> None:
        """Make a change that must be on disk before anybody learns of it. Raises Refused."""
        async with self._lock:
            if (state := change(self.state)) is self.state:
                return
            try:
                await self._offload(partial(write_state, self._directory, state))
            except OSError as error:
                cause = f"the roster cannot be written: {error.strerror}\nNothing was changed."
                raise Refused("cannot_write", cause) from None
            self._saved = state
            self._apply(state)
            await self._save()

    async def adopt(self, change: Change) -> None:
        """Make a change that can be learned again, and then write whatever is not on disk yet.

        The change takes effect even if the disk is full, so that a removed node is shut out.
        """
        async with self._lock:
            if (state := change(self.state)) is not self.state:
                self._apply(state)
            await self._save()

    def _apply(self, state: MemberState) -> None:
        old, self.state = self.state, state
        self._sessions.set_last_addresses(state.addresses)
        if state.key != old.key:
            log.info("the mesh key has changed")
        if (state.key, state.signed) != (old.key, old.signed):
            self._sessions.set_keyring(state.keyring())
        self._on_change()

    async def _save(self) -> None:
        state = self.state
        try:
            if self._saved is not state:
                await self._offload(partial(write_state, self._directory, state))
                self._saved = state
            if self._saved_key != state.key:
                await self._offload(partial(write_mesh_key, self._directory, state.key))
                self._saved_key = state.key
        except OSError as error:
            if not self._is_failing:
                log.error("the roster or the mesh key cannot be written, so far: %s", error)
        self._is_failing = not self.is_saved

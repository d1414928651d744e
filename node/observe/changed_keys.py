"""Remembers which records have changed, for a reader that catches up now and then."""

from typing import Generic, TypeVar

K = TypeVar("K")

MAX_KEYS = 20_000


class ChangedKeys(Generic[K]):
    """The keys of the records that have changed since `start`, and have not been taken yet.

    Nothing is kept before `start`. A reader that falls too far behind finds `is_complete` false,
    and must start again from the journal.
    """

    def __init__(self) -> None:
        self.is_complete = False
        self._keys: dict[K, None] = {}

    def start(self) -> None:
        self.is_complete, self._keys = True, {}

    def stop(self) -> None:
        self.is_complete, self._keys = False, {}

    def add(self, key: K) -> None:
        if self.is_complete:
            self._keys[key] = None
            if len(self._keys) > MAX_KEYS:
                self.stop()

    def take(self) -> K | None:
        """Return the key that was added last, or None if there is none."""
        return self._keys.popitem()[0] if self._keys else None

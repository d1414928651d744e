"""The newest announcement of each node that we have heard of."""

from collections import Counter
from collections.abc import Iterator

from attrs import frozen

from tallynode.config.addresses import remote_address
from tallynode.config.model import HostPort
from tallynode.wire.transport.announcement import Announcement
from tallynode.wire.transport.packet import Dropped

MAX_ENTRIES = 4096
MAX_BYTES = 8 << 20


@frozen
class Entry:
    said: Announcement
    address: HostPort | None
    born_at: float
    sponsor: int  # The peer that brought it.
    is_local: bool  # That peer is on this host, so a loopback address may mean this host too.

    @property
    def expires_at(self) -> float:
        return self.born_at + self.said.ttl_secs


def _address(said: Announcement) -> HostPort | None:
    try:
        return remote_address(said.address) if said.address else None
    except ValueError:
        return None


class Directory:
    """Identities cost nothing. So when it is full, the peer that has brought the most loses one."""

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self._bytes = 0
        self._brought: Counter[int] = Counter()

    def get(self, node_id: int, now: float) -> Entry | None:
        entry = self._entries.get(node_id)
        return entry if entry is not None and now < entry.expires_at else None

    def entries(self, now: float) -> Iterator[Entry]:
        return (entry for entry in self._entries.values() if now < entry.expires_at)

    def add(
        self,
        said: Announcement,
        sponsor: int,
        born_at: float,
        now: float,
        *,
        live: bool,
        local: bool,
    ) -> bool:
        """Whether it is news. One that is `live` cannot be a replay, whatever its version."""
        held = self.get(said.node_id, now)
        if held and not (said.body != held.said.body if live else said.replaces(held.said)):
            return False
        if now >= born_at + said.ttl_secs:
            raise Dropped("dropped_expired_announcement")
        self.remove(said.node_id)
        while len(self._entries) >= MAX_ENTRIES or self._bytes + len(said.body) > MAX_BYTES:
            self._make_room(sponsor, is_newcomer=held is None and sponsor != said.node_id)
        self._entries[said.node_id] = Entry(said, _address(said), born_at, sponsor, local)
        self._bytes += len(said.body)
        self._brought[sponsor] += 1
        return True

    def remove(self, node_id: int) -> None:
        if entry := self._entries.pop(node_id, None):
            self._bytes -= len(entry.said.body)
            self._brought[entry.sponsor] -= 1
            if not self._brought[entry.sponsor]:
                del self._brought[entry.sponsor]

    def sweep(self, now: float) -> None:
        for entry in [entry for entry in self._entries.values() if now >= entry.expires_at]:
            self.remove(entry.said.node_id)

    def _make_room(self, sponsor: int, *, is_newcomer: bool) -> None:
        ((greediest, most),) = self._brought.most_common(1)
        if is_newcomer and self._brought[sponsor] + 1 >= most:
            raise Dropped("dropped_directory_limit")
        latest = next(it for it in reversed(self._entries.values()) if it.sponsor == greediest)
        self.remove(latest.said.node_id)

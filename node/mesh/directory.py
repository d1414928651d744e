"""The newest announcement of each node that we have heard of."""

from collections import Counter
from collections.abc import Iterator

from attrs import frozen

from tallynode.config import values
from tallynode.config.addresses import remote_address
from tallynode.config.model import HostPort
from tallynode.wire.transport.announcement import NAME_KEY, Announcement
from tallynode.wire.transport.packet import Dropped

MAX_ENTRIES = 4096
MAX_BYTES = 8 << 20


@frozen
class DirectoryEntry:
    """One node's announcement, and how the announcement reached us."""

    announcement: Announcement
    address: HostPort | None
    expires_at: float
    created_at: float  # When the announcement was signed, estimated on our clock.
    sender: int  # The peer that sent us the announcement, which need not be its author.
    # The sender is on this host, so a loopback address in the announcement may mean this host.
    is_local: bool

    @property
    def name(self) -> str | None:
        """The name that the node has given itself, unless `[node] name` could not be that name."""
        try:
            return values.name(self.announcement.metadata.get(NAME_KEY))
        except ValueError:
            return None


def _address(announcement: Announcement) -> HostPort | None:
    try:
        return remote_address(announcement.address) if announcement.address else None
    except ValueError:
        return None


class Directory:
    """A bounded table of announcements by node id.

    Anyone can make identities at no cost. So when the table is full, the entry that is evicted
    comes from the peer that has sent the most entries.
    """

    def __init__(self) -> None:
        self._entries: dict[int, DirectoryEntry] = {}
        self._bytes = 0
        self._count_by_sender: Counter[int] = Counter()

    def get(self, node_id: int, now: float) -> DirectoryEntry | None:
        entry = self._entries.get(node_id)
        return entry if entry is not None and now < entry.expires_at else None

    def entries(self, now: float) -> Iterator[DirectoryEntry]:
        return (entry for entry in self._entries.values() if now < entry.expires_at)

    def add(
        self,
        announcement: Announcement,
        sender: int,
        created_at: float,
        now: float,
        *,
        live: bool,
        local: bool,
    ) -> bool:
        """Store the announcement if it is newer than the stored one, and return whether it was.

        `live` means that the author has just sent the announcement on a sealed session. Such an
        announcement cannot be a replay, so it counts as newer whatever its version is.
        """
        node_id, size = announcement.node_id, len(announcement.body)
        if known := self.get(node_id, now):
            stored = known.announcement
            if not (announcement.body != stored.body if live else announcement.replaces(stored)):
                return False
        expires_at = created_at + announcement.ttl_secs
        if now >= expires_at:
            raise Dropped("dropped_expired_announcement")
        self.remove(node_id)
        while len(self._entries) >= MAX_ENTRIES or self._bytes + size > MAX_BYTES:
            self._evict_one(sender, is_new_node=known is None and sender != node_id)
        self._entries[node_id] = DirectoryEntry(
            announcement, _address(announcement), expires_at, created_at, sender, local
        )
        self._bytes += size
        self._count_by_sender[sender] += 1
        return True

    def remove(self, node_id: int) -> None:
        if entry := self._entries.pop(node_id, None):
            self._bytes -= len(entry.announcement.body)
            self._count_by_sender[entry.sender] -= 1
            if not self._count_by_sender[entry.sender]:
                del self._count_by_sender[entry.sender]

    def remove_expired(self, now: float) -> None:
        for entry in [entry for entry in self._entries.values() if now >= entry.expires_at]:
            self.remove(entry.announcement.node_id)

    def _evict_one(self, sender: int, *, is_new_node: bool) -> None:
        ((top_sender, most),) = self._count_by_sender.most_common(1)
        if is_new_node and self._count_by_sender[sender] + 1 >= most:
            raise Dropped("dropped_directory_limit")
        newest_first = reversed(self._entries.values())
        evicted = next(entry for entry in newest_first if entry.sender == top_sender)
        self.remove(evicted.announcement.node_id)

"""Reassembles requests from their parts, within limits on memory and time."""

from collections import Counter

from attrs import Factory, frozen

from tallynode.node.support.errors import Refused
from tallynode.wire.market import PART_BYTES, RequestPart

STAGING_SECS = 60.0
MAX_STAGED_BYTES_PER_PEER = 4 << 20
MAX_STAGED_BYTES = 64 << 20


@frozen
class _Upload:
    peer: int
    deadline: float
    parts: dict[int, bytes] = Factory(dict)


class Staging:
    """Holds the earlier parts of each request until its last part arrives."""

    def __init__(self) -> None:
        self._uploads: dict[tuple[int, bytes], _Upload] = {}  # The oldest upload comes first.
        self._bytes_by_peer: Counter[int] = Counter()
        self._total_bytes = 0

    def add(self, peer: int, part: RequestPart, now: float) -> bytes | None:
        """Store a part. Return the whole body if this part completes it. Raises Refused."""
        while self._uploads and self._uploads[old := next(iter(self._uploads))].deadline <= now:
            self._drop(old)
        if part.header.parts == 1:
            return part.data
        name = peer, part.header.signature
        upload = self._uploads.get(name) or _Upload(peer, now + STAGING_SECS)
        if part.is_last:
            if len(upload.parts) < part.index:
                return None
            self._drop(name)
            return b"".join(upload.parts[index] for index in range(part.index)) + part.data
        if part.index not in upload.parts:
            if (
                self._bytes_by_peer[peer] + PART_BYTES > MAX_STAGED_BYTES_PER_PEER
                or self._total_bytes + PART_BYTES > MAX_STAGED_BYTES
            ):
                raise Refused("busy", "the market is receiving too many large requests; try again")
            self._bytes_by_peer[peer] += PART_BYTES
            self._total_bytes += PART_BYTES
            self._uploads[name] = upload
            upload.parts[part.index] = part.data
        return None

    def _drop(self, name: tuple[int, bytes]) -> None:
        upload = self._uploads.pop(name)
        size = len(upload.parts) * PART_BYTES
        self._total_bytes -= size
        self._bytes_by_peer[upload.peer] -= size
        if not self._bytes_by_peer[upload.peer]:
            del self._bytes_by_peer[upload.peer]

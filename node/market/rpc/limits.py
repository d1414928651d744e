"""What one peer may cost a market. Pure: the time comes in."""

from collections import Counter

from attrs import Factory, frozen

from tallynode.node.support.errors import Refused
from tallynode.wire.market import PART_BYTES, Part

STAGING_SECS = 60.0
MAX_STAGED_BYTES_PER_PEER = 4 << 20
MAX_STAGED_BYTES = 64 << 20
WRITES_PER_SEC = 50
WRITE_BURST = 1000


@frozen
class _Upload:
    peer: int
    deadline: float
    parts: dict[int, bytes] = Factory(dict)


class Staging:
    """The earlier parts of requests whose last part has not come."""

    def __init__(self) -> None:
        self._uploads: dict[tuple[int, bytes], _Upload] = {}  # Oldest first.
        self._held: Counter[int] = Counter()
        self._total = 0

    def add(self, peer: int, part: Part, now: float) -> bytes | None:
        """The whole body, if this is its last part and the others are here. Raises Refused."""
        while self._uploads and self._uploads[old := next(iter(self._uploads))].deadline <= now:
            self._drop(old)
        if part.seal.parts == 1:
            return part.data
        name = peer, part.seal.signature
        upload = self._uploads.get(name) or _Upload(peer, now + STAGING_SECS)
        if part.is_last:
            if len(upload.parts) < part.index:
                return None
            self._drop(name)
            return b"".join(upload.parts[index] for index in range(part.index)) + part.data
        if part.index not in upload.parts:
            if (
                self._held[peer] + PART_BYTES > MAX_STAGED_BYTES_PER_PEER
                or self._total + PART_BYTES > MAX_STAGED_BYTES
            ):
                raise Refused("busy", "the market is receiving too many large requests; try again")
            self._held[peer] += PART_BYTES
            self._total += PART_BYTES
            self._uploads[name] = upload
            upload.parts[part.index] = part.data
        return None

    def _drop(self, name: tuple[int, bytes]) -> None:
        upload = self._uploads.pop(name)
        size = len(upload.parts) * PART_BYTES
        self._total -= size
        self._held[upload.peer] -= size
        if not self._held[upload.peer]:
            del self._held[upload.peer]

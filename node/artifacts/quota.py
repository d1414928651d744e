"""The quotas of the artifact store, and the eviction of artifacts that no task needs."""

from collections.abc import Callable

from attrs import evolve

from tallynode.config.model import ArtifactSettings
from tallynode.journal import artifacts
from tallynode.journal.artifacts import Usage
from tallynode.journal.database import Db
from tallynode.journal.values import Owner
from tallynode.node.support.errors import Refused

MAX_FILES_PER_PEER = 4096
MAX_FILES = 32_768  # For all peers together. Bought results are limited only by their size.
_EVICTED_AT_ONCE = 64

# The code of a refusal that is temporary: there will be room once some of the owner's tasks end.
CROWDED = "crowded"


def make_room(
    db: Db, owner: Owner, size: int, limits: ArtifactSettings, free_bytes: int, now: int
) -> None:
    """Evict spare artifacts until one more of `size` bytes fits within every limit.

    If that is not possible, this raises Refused. Some artifacts may have been dropped by then, so
    the caller must roll the transaction back.
    """

    def over_own(used: Usage) -> bool:
        return used.files >= MAX_FILES_PER_PEER or used.bytes + size > limits.max_bytes_per_peer

    def over_total(used: Usage) -> bool:
        return used.files - used.local_files >= MAX_FILES or used.bytes + size > limits.max_bytes

    def over_disk(used: Usage) -> bool:
        return free_bytes - used.unwritten - size < limits.min_free_bytes

    def refusal(code: str, cause: str) -> Refused:
        crowded = artifacts.usage(db, owner).awaited > 0
        return Refused(CROWDED if crowded else code, f"no room for {size} more bytes: {cause}")

    if owner.kind != "local" and not _evict(db, owner, over_own, now):
        used = artifacts.usage(db, owner)
        raise refusal(
            "over_quota",
            f"one peer may keep {limits.max_bytes_per_peer} bytes (artifacts.max_bytes_per_peer)"
            f" in {MAX_FILES_PER_PEER} files, and this one needs {used.bytes} in {used.files}",
        )
    if not _evict(db, None, over_total, now):
        raise refusal("over_quota", "the node's store is full (artifacts.max_bytes)")
    if not _evict(db, None, over_disk, now):
        raise refusal("disk_full", "the node's disk is too full (artifacts.min_free_bytes)")


def _evict(db: Db, owner: Owner | None, is_over: Callable[[Usage], bool], now: int) -> bool:
    """Drop spare artifacts while `is_over` holds. Return False if too few are spare."""
    used = artifacts.usage(db, owner)
    while is_over(used):
        if not (spare := artifacts.spare(db, owner, now, _EVICTED_AT_ONCE)):
            return False
        for artifact in spare:
            if not is_over(used):
                break
            artifacts.drop(db, artifact)
            used = evolve(
                used,
                files=used.files - 1,
                bytes=used.bytes - artifact.size,
                unwritten=used.unwritten - artifact.size,
            )
        used = artifacts.usage(db, owner)
    return True

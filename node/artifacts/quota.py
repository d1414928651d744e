"""Quotas: whether there is room for one more artifact, once spare ones have made way."""

from collections.abc import Callable

from tallynode.config.model import ArtifactSettings
from tallynode.journal import artifacts
from tallynode.journal.artifacts import Usage
from tallynode.journal.database import Db
from tallynode.journal.values import Owner
from tallynode.node.support.errors import Refused

MAX_FILES_PER_PEER = 4096
MAX_FILES = 32_768
_EVICTED_AT_ONCE = 64

CROWDED = "crowded"  # No room until some of the owner's own tasks have ended.


def make_room(
    db: Db, owner: Owner, size: int, limits: ArtifactSettings, free_bytes: int, now: int
) -> None:
    """Raises Refused, and may by then have dropped artifacts: the caller must roll back."""

    def over_own(used: Usage) -> bool:
        return used.files >= MAX_FILES_PER_PEER or used.bytes + size > limits.max_bytes_per_peer

    def over_total(used: Usage) -> bool:
        return used.files >= MAX_FILES or used.bytes + size > limits.max_bytes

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
    used = artifacts.usage(db, owner)
    while is_over(used):
        if not (spare := artifacts.spare(db, owner, now, _EVICTED_AT_ONCE)):
            return False
        for it in spare:
            if not is_over(used):
                break
            artifacts.drop(db, it)
            used = Usage(used.files - 1, used.bytes - it.size, used.unwritten - it.size, 0)
    return True

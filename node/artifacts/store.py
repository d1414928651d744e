"""The artifact store: files named in the journal by their owner and their BLAKE3 hash.

An artifact arrives in three steps. `claim` reserves room for it within the quotas, `write` stores
its pieces in any order, and `seal` syncs the file and checks its hash. A lease protects a new
artifact from eviction until a task holds it. A background task deletes artifacts that have been
dropped or have expired.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio
from attrs import Factory, define, frozen
from blake3 import blake3

from tallynode.config import layout
from tallynode.config.model import ArtifactSettings
from tallynode.config.sandbox import directory_name
from tallynode.journal import artifacts
from tallynode.journal.artifacts import Artifact
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import LOCAL, NEVER, SECOND, Owner
from tallynode.journal.writer import Journal, RunBlocking
from tallynode.node.artifacts import disk
from tallynode.node.artifacts.quota import make_room
from tallynode.node.support.aio import detached
from tallynode.node.support.errors import Refused
from tallynode.wire.artifacts import MAX_BYTES, UploadProgress

log = logging.getLogger(__name__)

T = TypeVar("T")

LEASE_NS = 900 * SECOND  # How long an artifact is safe from eviction before a task needs it.
SYNC_EVERY_BYTES = 16 << 20  # A transfer repeats at most this much after a restart.
SWEEP_EVERY_SECS = 5.0
SPARE_HOLDS = 1024  # How many of an owner's inputs are remembered for tasks that are not live.
MAX_GAPS = 64  # How many gaps the pieces of one upload may leave between them.
PIECES_AT_ONCE = 4
HASHES_AT_ONCE = 2

RESYNC = "resync"  # This refusal tells the sender to ask again how much has arrived.


@frozen
class Content:
    """Bytes that can be read in pieces, from a file or from memory."""

    size: int
    # Takes an offset and a length, and returns fewer bytes than that only at the end.
    read: Callable[[int, int], Awaitable[bytes]]
    path: Path | None = None

    @classmethod
    def of(cls, data: bytes) -> "Content":
        async def read(offset: int, length: int) -> bytes:
            return data[offset : offset + length]

        return cls(len(data), read)


class Extents:
    """Which bytes of an artifact have arrived, when its pieces arrive in any order."""

    def __init__(self, have: int) -> None:
        self._runs = [(0, have)]  # Ranges of bytes in order, with a gap after each.

    @property
    def have(self) -> int:
        """The number of bytes that have arrived before the first gap."""
        return self._runs[0][1]

    def takes(self, start: int) -> bool:
        """Whether a piece may start here without leaving too many gaps."""
        return len(self._runs) <= MAX_GAPS or any(low <= start <= high for low, high in self._runs)

    def add(self, start: int, end: int) -> None:
        runs: list[tuple[int, int]] = []
        for low, high in sorted([*self._runs, (start, end)]):
            if runs and low <= runs[-1][1]:
                runs[-1] = runs[-1][0], max(runs[-1][1], high)
            else:
                runs.append((low, high))
        self._runs = runs


@define
class _Upload:
    """An artifact whose pieces are arriving."""

    extents: Extents
    lock: trio.Lock = Factory(trio.Lock)
    synced_at: int = 0


class ArtifactStore:
    """Keeps the files of artifacts in step with their rows in the journal."""

    def __init__(
        self,
        root: Path,
        journal: Journal,
        nursery: trio.Nursery,
        *,
        limits: Callable[[], ArtifactSettings],
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        offload: RunBlocking,
    ) -> None:
        self.journal, self.now = journal, now_ns
        self._root, self._nursery = root, nursery
        self._limits, self._random, self._offload = limits, random, offload
        self._uploads: dict[str, _Upload] = {}  # The partial artifacts, by file name.
        self._pieces = trio.CapacityLimiter(PIECES_AT_ONCE)
        self._hashes = trio.CapacityLimiter(HASHES_AT_ONCE)
        self._has_directories = False
        self._sweep_now: trio.Event | None = None  # This is None while no sweeper is running.

    def path(self, artifact: Artifact) -> Path:
        return self._root / layout.STORE / artifact.file

    def new_workspace(self, service_id: str) -> disk.Workspace:
        name = Path(directory_name(service_id), self._random(16).hex())
        return disk.Workspace(self._root / layout.WORK / name, self._root / layout.RESULTS / name)

    async def on_disk(self, call: Callable[[], T], *, long: bool = False) -> T:
        """Run a blocking call off the event loop. Raises Refused if the disk fails.

        A `long` call reads a whole file. Such calls have a limit of their own, so that they do not
        delay the pieces of other transfers.
        """
        try:
            if not self._has_directories:
                await self._offload(partial(disk.make_directories, self._root))
                self._has_directories = True
            async with self._hashes if long else self._pieces:
                result: T = await self._offload(call)
        except OSError as error:
            self._has_directories = False
            log.warning("artifacts: %s", error)
            cause = f"the node's disk failed at {error.filename or self._root}: {error.strerror}"
            raise Refused("disk_failed", cause) from None
        return result

    def find(self, owner: Owner, digest: str) -> Artifact | None:
        return self.journal.read(lambda db: artifacts.find(db, owner, digest))

    def progress(self, artifact: Artifact) -> UploadProgress:
        upload = self._uploads.get(artifact.file)
        return UploadProgress(
            upload.extents.have if upload else artifact.synced, artifact.state == "whole"
        )

    def content(self, artifact: Artifact) -> Content:
        async def read(offset: int, length: int) -> bytes:
            length = max(0, min(length, artifact.size - offset))
            return await self.on_disk(partial(disk.read, self.path(artifact), offset, length))

        return Content(artifact.size, read, self.path(artifact))

    def add(self, db: Db, owner: Owner, digest: str | None, size: int) -> Artifact:
        """Reserve room for a new artifact. If this raises Refused, the caller must roll back."""
        if size > MAX_BYTES:
            raise Refused("too_large", f"an artifact has at most {MAX_BYTES} bytes, not {size}")
        make_room(db, owner, size, self._limits(), disk.free_bytes(self._root), self.now())
        self._wake_sweeper()
        return artifacts.add(db, owner, self._random(16).hex(), digest, size, self.now())

    def claim(self, db: Db, owner: Owner, digest: str, size: int) -> Artifact:
        """Do what `add` does, unless the owner has already sent all or part of this artifact."""
        artifact = artifacts.find(db, owner, digest)
        if artifact is not None and artifact.size != size:
            if artifact.state == "whole":
                raise Refused("wrong_size", f"blob:{digest} has {artifact.size} bytes, not {size}")
            artifacts.drop(db, artifact)
            artifact = None
        artifact = artifact or self.add(db, owner, digest, size)
        self.renew(db, artifact)
        return artifact

    def renew(self, db: Db, artifact: Artifact) -> None:
        artifacts.extend_lease(db, artifact, self.now(), self.now() + LEASE_NS)

    async def retain_result(self, artifact: Artifact) -> None:
        """Protect a bought result from eviction and expiry for `result_retention_secs`."""
        now = self.now()
        until = min(now + self._limits().result_retention_secs * SECOND, NEVER)
        await self.journal.write(lambda db: artifacts.extend_lease(db, artifact, now, until))

    async def keep_leased(self, artifact: Artifact, offset: int, length: int) -> None:
        """Renew the lease now and then. Call this for each piece read of a file no task holds."""
        if offset // SYNC_EVERY_BYTES != (offset + length) // SYNC_EVERY_BYTES:
            await self.journal.write(lambda db: self.renew(db, artifact))

    async def begin(self, digest: str, size: int) -> UploadProgress:
        """Claim room for an artifact of this node's own."""
        return self.progress(
            await self.journal.write(lambda db: self.claim(db, LOCAL, digest, size))
        )

    async def keep(self, data: bytes) -> str:
        """Store bytes of this node's own, and return their digest."""
        digest: str = await self._offload(lambda: blake3(data).hexdigest())
        if not (await self.begin(digest, len(data))).whole:
            await self.write(LOCAL, digest, 0, data)
            await self.seal(LOCAL, digest)
        return digest

    def _require(self, owner: Owner, digest: str) -> Artifact:
        if (artifact := self.find(owner, digest)) is None:
            raise Refused(RESYNC, f"there is no room claimed for blob:{digest}")
        return artifact

    def _upload(self, artifact: Artifact) -> _Upload:
        if artifact.file not in self._uploads:
            self._uploads[artifact.file] = _Upload(Extents(artifact.synced), synced_at=self.now())
        return self._uploads[artifact.file]

    async def write(self, owner: Owner, digest: str, offset: int, data: bytes) -> UploadProgress:
        """Store one piece. Pieces may repeat, but the bytes before the first gap never change."""
        artifact = self._require(owner, digest)
        if offset + len(data) > artifact.size:
            raise Refused("wrong_size", f"this piece ends beyond the {artifact.size} bytes claimed")
        if artifact.state == "whole":
            return self.progress(artifact)
        upload = self._upload(artifact)
        async with upload.lock:
            start, end = max(offset, upload.extents.have), offset + len(data)
            current = self._require(owner, digest)
            if current.file != artifact.file or not upload.extents.takes(start):
                raise Refused(RESYNC, "this piece does not follow what has come")
            if start < end:
                await self.on_disk(
                    partial(disk.write, self.path(artifact), start, data[start - offset :])
                )
                upload.extents.add(start, end)
            have = upload.extents.have
            overdue = have > current.synced and self.now() - upload.synced_at >= LEASE_NS // 16
            if overdue or have - current.synced >= SYNC_EVERY_BYTES:
                await self.on_disk(partial(disk.sync, self.path(artifact)))
                await self.journal.write(lambda db: self._mark_synced(db, artifact, have))
                upload.synced_at = self.now()
        return UploadProgress(have, whole=False)

    def _mark_synced(self, db: Db, artifact: Artifact, synced: int) -> None:
        artifacts.mark_synced(db, artifact, synced)
        self.renew(db, artifact)

    async def seal(self, owner: Owner, digest: str) -> UploadProgress:
        """Sync a complete upload and check its hash. This goes on if the caller is cancelled."""
        return await detached(self._nursery, partial(self._seal, owner, digest))

    async def _seal(self, owner: Owner, digest: str) -> UploadProgress:
        artifact = self._require(owner, digest)
        if artifact.state == "whole" or self.progress(artifact).have < artifact.size:
            return self.progress(artifact)
        async with self._upload(artifact).lock:
            if (
                current := self._require(owner, digest)
            ).file != artifact.file or current.state == "whole":
                return self.progress(current)
            found = await self.on_disk(partial(disk.finish, self.path(artifact)), long=True)
            if (found.digest, found.size) != (digest, artifact.size):
                await self.discard(artifact)
                raise Refused("corrupt", f"the bytes that came are not those of blob:{digest}")

            def record(db: Db) -> None:
                artifacts.mark_whole(db, artifact, digest, artifact.size, found.is_text)
                self.renew(db, artifact)

            await self.journal.write(record)
            self._uploads.pop(artifact.file, None)
        return self.progress(self._require(owner, digest))

    async def discard(self, artifact: Artifact) -> None:
        await self.journal.write(lambda db: artifacts.drop(db, artifact))
        self._wake_sweeper()

    async def is_intact(self, artifact: Artifact) -> bool:
        """Check the hash of a whole artifact again, and discard the artifact if it is damaged."""
        with suppress(Refused):
            found = await self.on_disk(partial(disk.summarize, self.path(artifact)), long=True)
            if found.digest == artifact.digest:
                return True
        await self.discard(artifact)
        return False

    async def recover(self) -> None:
        """Reconcile the directory with the journal. Call this once, before any request is taken."""
        known = self.journal.read(artifacts.everything)
        if not known and not self._root.exists():
            return
        cutoff = self.now() - self._limits().retention_secs * SECOND
        with suppress(Refused):  # A disk failure is reported by whatever needs the files later.
            clean_up = partial(
                disk.clean_up, self._root, {artifact.file for artifact in known}, cutoff
            )
            present = await self.on_disk(clean_up)
            for artifact in known:
                if artifact.synced and artifact.state != "dropped" and artifact.file not in present:
                    log.warning("the file of blob:%s is gone", artifact.digest)
                    await self.discard(artifact)
        self._wake_sweeper()

    def _wake_sweeper(self) -> None:
        if self._sweep_now is None:
            self._sweep_now = trio.Event()
            self._nursery.start_soon(self._sweep)
        self._sweep_now.set()

    async def _sweep(self) -> None:
        """Remove dropped files at once, and look for expired ones every few seconds."""
        next_check = 0.0
        while True:
            self._sweep_now = woken = trio.Event()
            with suppress(JournalUnavailable, Refused):
                if check_expiry := trio.current_time() >= next_check:
                    next_check = trio.current_time() + SWEEP_EVERY_SECS
                # This is a write, so that it is queued after the transaction that woke the sweeper.
                if gone := await self.journal.write(
                    partial(self._drop_expired, check_expiry=check_expiry)
                ):
                    await self._remove(gone)
                if not woken.is_set() and not self.journal.read(artifacts.any_at_all):
                    self._sweep_now = None
                    return
            with trio.move_on_at(next_check):
                await woken.wait()

    def _drop_expired(self, db: Db, *, check_expiry: bool) -> list[Artifact]:
        if check_expiry:
            since = self.now() - self._limits().retention_secs * SECOND
            for artifact in artifacts.expired(db, self.now(), since):
                artifacts.drop(db, artifact)
        return artifacts.dropped(db)

    async def _remove(self, gone: list[Artifact]) -> None:
        for artifact in gone:
            # Without the lock, a write in progress would create the file again.
            async with self._upload(artifact).lock:
                await self.on_disk(partial(disk.remove, self.path(artifact)))
            self._uploads.pop(artifact.file, None)

        def delete(db: Db) -> None:
            for artifact in gone:
                artifacts.delete(db, artifact)

        await self.journal.write(delete)

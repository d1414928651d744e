"""A node's artifacts: room is claimed, pieces are written, and the whole is verified and synced."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import trio
from attrs import Factory, define, frozen
from blake3 import blake3

from tallynode.config.model import ArtifactSettings
from tallynode.journal import artifacts
from tallynode.journal.artifacts import Artifact
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND, Owner
from tallynode.journal.writer import Journal
from tallynode.node.artifacts import disk
from tallynode.node.artifacts.extents import Extents
from tallynode.node.artifacts.quota import make_room
from tallynode.node.support.aio import detached
from tallynode.node.support.errors import Refused
from tallynode.wire.artifacts import MAX_BYTES, UploadProgress

log = logging.getLogger(__name__)

T = TypeVar("T")
Offload = Callable[[Callable[[], Any]], Awaitable[Any]]

LOCAL = Owner("local", b"")  # Of what this node sends and fetches as a buyer.
LEASE_NS = 900 * SECOND  # How long an artifact is safe from eviction before a task needs it.
SYNC_EVERY_BYTES = 16 << 20  # The most that a restart makes a transfer repeat.
SWEEP_EVERY_SECS = 5.0
SPARE_HOLDS = 1024
PIECES_AT_ONCE = 4
SURVEYS_AT_ONCE = 2

RESYNC = "resync"  # The sender must ask again what has come.


@frozen
class Content:
    size: int
    read: Callable[[int, int], Awaitable[bytes]]  # Offset and length. Less comes at the end.
    path: Path | None = None

    @classmethod
    def of(cls, data: bytes) -> "Content":
        async def read(offset: int, length: int) -> bytes:
            return data[offset : offset + length]

        return cls(len(data), read)


@define
class _Intake:
    extents: Extents
    lock: trio.Lock = Factory(trio.Lock)
    noted_at: int = 0


class ArtifactStore:
    def __init__(
        self,
        root: Path,
        journal: Journal,
        nursery: trio.Nursery,
        *,
        limits: Callable[[], ArtifactSettings],
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        offload: Offload,
    ) -> None:
        self.journal, self.now = journal, now_ns
        self._root, self._nursery = root, nursery
        self._limits, self._random, self._offload = limits, random, offload
        self._intakes: dict[str, _Intake] = {}  # By file, for partial artifacts.
        self._pieces = trio.CapacityLimiter(PIECES_AT_ONCE)
        self._surveys = trio.CapacityLimiter(SURVEYS_AT_ONCE)
        self._laid_out = False
        self._sweep_now: trio.Event | None = None  # None while nothing is there to sweep.

    def path(self, it: Artifact) -> Path:
        return self._root / disk.STORE / it.file

    def new_workspace(self) -> Path:
        return self._root / disk.WORK / self._random(16).hex()

    async def on_disk(self, call: Callable[[], T], *, long: bool = False) -> T:
        """Raises Refused. Long calls have their own turns, and keep no piece waiting."""
        try:
            if not self._laid_out:
                await self._offload(partial(disk.lay_out, self._root))
                self._laid_out = True
            async with self._surveys if long else self._pieces:
                result: T = await self._offload(call)
        except OSError as error:
            self._laid_out = False
            log.warning("artifacts: %s", error)
            raise Refused("disk_failed", f"the node's disk failed: {error.strerror}") from None
        return result

    def find(self, owner: Owner, digest: str) -> Artifact | None:
        return self.journal.read(lambda db: artifacts.find(db, owner, digest))

    def progress(self, it: Artifact) -> UploadProgress:
        intake = self._intakes.get(it.file)
        return UploadProgress(intake.extents.have if intake else it.synced, it.state == "whole")

    def content(self, it: Artifact) -> Content:
        async def read(offset: int, length: int) -> bytes:
            length = max(0, min(length, it.size - offset))
            return await self.on_disk(partial(disk.read, self.path(it), offset, length))

        return Content(it.size, read, self.path(it))

    def add(self, db: Db, owner: Owner, digest: str | None, size: int) -> Artifact:
        """In a transaction, which must be rolled back if this raises Refused."""
        if size > MAX_BYTES:
            raise Refused("too_large", f"an artifact has at most {MAX_BYTES} bytes, not {size}")
        make_room(db, owner, size, self._limits(), disk.free_bytes(self._root), self.now())
        self._wake_sweeper()
        return artifacts.add(db, owner, self._random(16).hex(), digest, size, self.now())

    def claim(self, db: Db, owner: Owner, digest: str, size: int) -> Artifact:
        """As `add`, but takes up what the owner has already sent."""
        it = artifacts.find(db, owner, digest)
        if it is not None and it.size != size:
            if it.state == "whole":
                raise Refused("wrong_size", f"blob:{digest} has {it.size} bytes, not {size}")
            artifacts.drop(db, it)
            it = None
        it = it or self.add(db, owner, digest, size)
        self.renew(db, it)
        return it

    def renew(self, db: Db, it: Artifact) -> None:
        artifacts.lease(db, it, self.now(), self.now() + LEASE_NS)

    async def keep_leased(self, it: Artifact, offset: int, length: int) -> None:
        """Call for each piece that is read of an artifact which no task holds yet."""
        if offset // SYNC_EVERY_BYTES != (offset + length) // SYNC_EVERY_BYTES:
            await self.journal.write(lambda db: self.renew(db, it))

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
        if (it := self.find(owner, digest)) is None:
            raise Refused(RESYNC, f"there is no room claimed for blob:{digest}")
        return it

    def _intake(self, it: Artifact) -> _Intake:
        if it.file not in self._intakes:
            self._intakes[it.file] = _Intake(Extents(it.synced), noted_at=self.now())
        return self._intakes[it.file]

    async def write(self, owner: Owner, digest: str, offset: int, data: bytes) -> UploadProgress:
        """Pieces may come twice, and in any order. What has come without a gap never changes."""
        it = self._require(owner, digest)
        if offset + len(data) > it.size:
            raise Refused("wrong_size", f"this piece ends beyond the {it.size} bytes claimed")
        if it.state == "whole":
            return self.progress(it)
        intake = self._intake(it)
        async with intake.lock:
            start, end = max(offset, intake.extents.have), offset + len(data)
            now = self._require(owner, digest)
            if now.file != it.file or not intake.extents.takes(start):
                raise Refused(RESYNC, "this piece does not follow what has come")
            if start < end:
                await self.on_disk(
                    partial(disk.write, self.path(it), start, data[start - offset :])
                )
                intake.extents.add(start, end)
            have = intake.extents.have
            overdue = have > now.synced and self.now() - intake.noted_at >= LEASE_NS // 16
            if overdue or have - now.synced >= SYNC_EVERY_BYTES:
                await self.on_disk(partial(disk.sync, self.path(it)))
                await self.journal.write(lambda db: self._note_synced(db, it, have))
                intake.noted_at = self.now()
        return UploadProgress(have, whole=False)

    def _note_synced(self, db: Db, it: Artifact, synced: int) -> None:
        artifacts.note_synced(db, it, synced)
        self.renew(db, it)

    async def seal(self, owner: Owner, digest: str) -> UploadProgress:
        """If all has come, sync it and check its hash. A caller's timeout does not undo that."""
        return await detached(self._nursery, partial(self._seal, owner, digest))

    async def _seal(self, owner: Owner, digest: str) -> UploadProgress:
        it = self._require(owner, digest)
        if it.state == "whole" or self.progress(it).have < it.size:
            return self.progress(it)
        async with self._intake(it).lock:
            if (now := self._require(owner, digest)).file != it.file or now.state == "whole":
                return self.progress(now)
            found = await self.on_disk(partial(disk.seal, self.path(it)), long=True)
            if (found.digest, found.size) != (digest, it.size):
                await self.discard(it)
                raise Refused("corrupt", f"the bytes that came are not those of blob:{digest}")

            def note(db: Db) -> None:
                artifacts.note_whole(db, it, digest, it.size, found.is_text)
                self.renew(db, it)

            await self.journal.write(note)
            self._intakes.pop(it.file, None)
        return self.progress(self._require(owner, digest))

    async def discard(self, it: Artifact) -> None:
        await self.journal.write(lambda db: artifacts.drop(db, it))
        self._wake_sweeper()

    async def is_intact(self, it: Artifact) -> bool:
        """Read a whole artifact again. One that is damaged or gone is discarded."""
        with suppress(Refused):
            found = await self.on_disk(partial(disk.survey, self.path(it)), long=True)
            if found.digest == it.digest:
                return True
        await self.discard(it)
        return False

    async def recover(self) -> None:
        """Once, before any request. It costs a node that has never had an artifact one `stat`."""
        known = self.journal.read(artifacts.everything)
        if not known and not self._root.exists():
            return
        cutoff = self.now() - self._limits().retention_secs * SECOND
        with suppress(Refused):  # Whatever needs the files will say so.
            stock = partial(disk.take_stock, self._root, {it.file for it in known}, cutoff)
            there = await self.on_disk(stock)
            for it in known:
                if it.synced and it.state != "dropped" and it.file not in there:
                    log.warning("the file of blob:%s is gone", it.digest)
                    await self.discard(it)
        self._wake_sweeper()

    def _wake_sweeper(self) -> None:
        if self._sweep_now is None:
            self._sweep_now = trio.Event()
            self._nursery.start_soon(self._sweep)
        self._sweep_now.set()

    async def _sweep(self) -> None:
        """Removes dropped files at once, and looks for expired ones every few seconds."""
        look_at = 0.0
        while True:
            self._sweep_now = woken = trio.Event()
            with suppress(JournalUnavailable, Refused):
                if looks := trio.current_time() >= look_at:
                    look_at = trio.current_time() + SWEEP_EVERY_SECS
                # As a write, so that it comes after the transaction that woke it.
                if gone := await self.journal.write(partial(self._drop_expired, looks=looks)):
                    await self._remove(gone)
                if not woken.is_set() and not self.journal.read(artifacts.any_at_all):
                    self._sweep_now = None
                    return
            with trio.move_on_at(look_at):
                await woken.wait()

    def _drop_expired(self, db: Db, *, looks: bool) -> list[Artifact]:
        if looks:
            since = self.now() - self._limits().retention_secs * SECOND
            for it in artifacts.expired(db, self.now(), since):
                artifacts.drop(db, it)
        return artifacts.dropped(db)

    async def _remove(self, gone: list[Artifact]) -> None:
        for it in gone:
            async with self._intake(it).lock:  # A write in progress would make the file anew.
                await self.on_disk(partial(disk.remove, self.path(it)))
            self._intakes.pop(it.file, None)

        def delete(db: Db) -> None:
            for it in gone:
                artifacts.delete(db, it)

        await self.journal.write(delete)

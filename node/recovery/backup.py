"""Puts the artifacts that are still needed into a backup, and takes them out again in a restore.

A backup is one SQLite file: a copy of the journal, with one more table for the artifacts' contents.
Every function here blocks.
"""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from tallynode.config import layout
from tallynode.config.sandbox import BACKUP_DIRECTORIES
from tallynode.journal import artifacts, backup, backup_files
from tallynode.journal.artifacts import Artifact
from tallynode.journal.database import Db
from tallynode.node.artifacts import disk
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.maintenance import BackupReply
from tallynode.wire.artifacts import ref_of
from tallynode.wire.errors import Malformed

PIECE_BYTES = 1 << 20
# The backup may be on the journal's own disk, so its artifacts must leave this much room.
MIN_FREE_BYTES = 256 << 20


def require_safe_destination(directory: Path, file: Path) -> None:
    """Refuse a file that exists, or that the tasks of the node in `directory` could read.

    A program that may read a subdirectory of the node's may also read every file that is added
    there while the program runs. The sandbox cannot take that right away again.
    """
    if os.path.lexists(file):
        raise Refused("already_exists", f"{file} already exists; a backup overwrites nothing")
    if not file.parent.is_dir():
        raise Refused("no_such_directory", f"{file.parent} is not a directory; make it first")
    node, parent = directory.resolve(), file.parent.resolve()
    if node in parent.parents and parent.relative_to(node).parts[0] not in BACKUP_DIRECTORIES:
        why = f"this node's tasks may be able to read a new file in {file.parent}"
        advice = f"Write the backup to {directory / 'backups'}, or directly to {directory}."
        raise Refused("readable_by_tasks", f"{why}\n{advice}")


def _store(directory: Path) -> Path:
    return directory / layout.ARTIFACTS / layout.STORE


def write_backup(
    db: Db, directory: Path, file: Path, now: int, *, with_artifacts: bool = True
) -> BackupReply:
    """Back up the node in `directory`, whose journal is open as `db`."""
    needed = artifacts.worth_keeping(db, now) if with_artifacts else []
    size, free = sum(artifact.size for artifact in needed), shutil.disk_usage(file.parent).free
    if needed and size + MIN_FREE_BYTES > free:
        why = f"the artifacts need {size:,} bytes, and {file.parent} has only {free:,} free"
        advice = f"A backup leaves {MIN_FREE_BYTES >> 20} MiB free. Choose another disk"
        raise Refused("disk_full", f"{why}\n{advice}, or add --journal-only.")
    missing: list[str] = []

    def add_artifacts(copy: Db) -> None:
        for artifact in needed:
            if not _copy_in(copy, _store(directory) / artifact.file, artifact):
                missing.append(ref_of(artifact.digest or ""))

    written = backup.backup(db, file, now, add_artifacts)
    return BackupReply(str(file), written, len(needed) - len(missing), missing)


def _copy_in(copy: Db, path: Path, artifact: Artifact) -> bool:
    """Add one artifact to a backup, or return False if its file is gone or damaged."""
    try:
        source = path.open("rb")
    except FileNotFoundError:
        return False
    hasher = blake3()

    def read_pieces() -> Iterator[bytes]:
        for _ in range(0, max(artifact.size, 1), PIECE_BYTES):
            hasher.update(piece := source.read(PIECE_BYTES))
            yield piece

    with source:
        backup_files.add(copy, artifact.file, read_pieces())
    if hasher.hexdigest() != artifact.digest:
        backup_files.remove(copy, artifact.file)
        return False
    return True


def restore_artifacts(source: Db, directory: Path) -> None:
    """Write a backup's artifacts to the node's store.

    Raises Malformed if an artifact does not have its hash. A file that is already in the store is
    replaced only by one that has passed that check.
    """
    if not (names := backup_files.names(source)):
        return
    disk.make_directories(directory / layout.ARTIFACTS)
    digests = {artifact.file: artifact.digest for artifact in artifacts.everything(source)}
    for name in sorted(names, key=str):
        if name not in digests or not re.fullmatch("[0-9a-f]+", name):
            raise Malformed(f"it holds a file {name!r} that is not an artifact")
        temporary = _store(directory) / f"{name}.restoring"
        try:
            offset = 0
            disk.remove(temporary)
            for piece in backup_files.pieces(source, name):
                disk.write(temporary, offset, piece)
                offset += len(piece)
            if disk.finish(temporary).digest != digests[name]:
                raise Malformed(f"its copy of {ref_of(digests[name] or '')} has the wrong hash")
            temporary.replace(_store(directory) / name)
        finally:
            disk.remove(temporary)
        disk.sync(_store(directory) / name)


def damaged_artifacts(db: Db, directory: Path, now: int) -> list[Artifact]:
    """Return, for `verify`, the artifacts that are still needed and are gone or damaged."""

    def is_intact(artifact: Artifact) -> bool:
        try:
            return disk.summarize(_store(directory) / artifact.file).digest == artifact.digest
        except OSError:
            return False

    return [artifact for artifact in artifacts.worth_keeping(db, now) if not is_intact(artifact)]

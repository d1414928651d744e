"""Writes a backup of the journal, and restores the journal from a backup."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tallynode.journal import backup_files, database, high_water, lock, meta, schema
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnusable
from tallynode.wire.errors import Malformed

T = TypeVar("T")

_APPLICATION_ID_BYTES = slice(68, 72)  # This place in the header is fixed by SQLite.


@contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    """Yield a private empty file beside `path`. The file is deleted unless the caller moves it."""
    # The sandbox hides a directory with the journal's name from a program that starts meanwhile.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".journal.db.") as directory:
        temporary = Path(directory, path.name)
        temporary.touch(0o600)
        yield temporary


@contextmanager
def _copy(source: Db, temporary: Path) -> Iterator[Db]:
    with closing(database.connect(temporary)) as copy:
        source.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")  # So that the copy is a single file.
        yield copy


def integrity_problems(db: Db) -> list[str]:
    """Read the whole database, and return the problems that SQLite's own checks find."""
    found = [text for (text,) in db.execute("PRAGMA integrity_check(20)") if text != "ok"]
    orphans = db.execute('SELECT DISTINCT "table" FROM pragma_foreign_key_check')
    return found + [f"table {table} has rows that belong to no task" for (table,) in orphans]


def backup(
    db: Db, file: Path, now_ns: int, add_files: Callable[[Db], None] = lambda copy: None
) -> int:
    """Write a copy that is marked as a backup, and return its size in bytes.

    `add_files` adds the contents of artifacts to the copy. The file appears complete or not at all,
    and an existing file is never overwritten.
    """
    with database.explained(file), _temporary_beside(file) as temporary:
        with _copy(db, temporary) as copy:
            # An open snapshot would keep the journal's log growing while the artifacts are copied.
            db.rollback()
            copy.execute("BEGIN IMMEDIATE")
            meta.put(copy, meta.BACKUP_AT, now_ns)
            add_files(copy)
            copy.commit()
        file.touch(0o600, exist_ok=False)
        temporary.replace(file)
        database.sync(file.parent)
        return file.stat().st_size


def is_backup(path: str) -> bool:
    """Whether the file is a backup, or another copy of a journal, whatever its name is.

    Never pass an open journal, because closing any descriptor of a file releases SQLite's locks.
    """
    try:
        with open(path, "rb", buffering=0, opener=_open_without_waiting) as file:
            header = file.read(_APPLICATION_ID_BYTES.stop)
    except OSError:
        return False
    application = int.from_bytes(header[_APPLICATION_ID_BYTES])
    return header.startswith(b"SQLite format 3\0") and application == schema.APPLICATION_ID


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _set_aside(path: Path, now_ns: int) -> Path | None:
    """Rename the journal that a restore replaces, since it may hold newer records."""
    # Opening the journal raises JournalLocked if a daemon is still running although its lock file
    # was deleted. A damaged journal is no obstacle, because damage is the usual reason to restore.
    with suppress(JournalUnusable), database.explained(path):
        database.require_contents(path)
        database.close_untouched(database.connect(path), path)
    aside = path.with_name(f"{path.name}.replaced-{now_ns}")
    for old, new in ((path, aside), (database.log_of(path), database.log_of(aside))):
        with suppress(FileNotFoundError):
            os.rename(old, new)
    return aside if aside.exists() else None


def _drop_files(copy: Db, temporary: Path) -> None:
    """Rewrite a copy of a backup without the artifacts' contents, and so shrink the file."""
    compact = temporary.with_name(f"{temporary.name}.compact")
    compact.touch(0o600)
    copy.execute("PRAGMA secure_delete = OFF")
    copy.execute(f"DROP TABLE {backup_files.TABLE}")
    copy.execute("VACUUM INTO ?", (str(compact),))
    database.sync(compact)
    compact.replace(temporary)


def restore(
    file: Path,
    path: Path,
    quarantine: Callable[[Db], T],
    now_ns: int,
    take_files: Callable[[Db], None] = lambda source: None,
) -> tuple[T, Path | None]:
    """Replace the journal at `path` with a copy of the backup `file`.

    `quarantine` changes the copy before it becomes the journal, and `take_files` reads the contents
    of artifacts from the backup. Returns the result of `quarantine` and the new path of the
    previous journal, if there was one.
    """
    if not file.is_file() or not file.stat().st_size:
        raise JournalUnusable(f"backup {file} is missing or empty\nNothing was changed.")
    lock.refuse_network_file_system(path)
    with lock.own(path), database.explained(file), _temporary_beside(path) as temporary:
        with closing(database.connect(file, "mode=ro")) as source:
            database.check_format(source, file)
            try:
                with _copy(source, temporary) as copy:
                    if found := integrity_problems(copy):
                        raise Malformed(found[0])
                    schema.migrate(copy)
                    copy.execute("BEGIN IMMEDIATE")
                    result = quarantine(copy)
                    meta.drop(copy, meta.BACKUP_AT)
                    latest = max(high_water.count(copy), high_water.read_mark(path))
                    high_water.set_count(copy, number := latest + high_water.RESTORE_STEP)
                    copy.commit()
                    if backup_files.are_in(copy):
                        _drop_files(copy, temporary)
                take_files(source)
            except Malformed as error:
                raise JournalUnusable(f"backup {file} is damaged: {error}") from None
        previous = _set_aside(path, now_ns)
        temporary.rename(path)
        database.sync(path.parent)
        with closing(high_water.MarkWriter(path)) as mark:
            mark.write(number)
        return result, previous

"""Creating and opening the database file, and refusing one that cannot be trusted."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from tallynode.journal import lock, meta, schema, wal
from tallynode.journal.errors import JournalUnavailable, JournalUnusable

Db: TypeAlias = sqlite3.Connection  # What the layers above hand back to us, and never look into.

_PRAGMAS = (
    "synchronous = FULL",
    "foreign_keys = ON",
    "temp_store = MEMORY",
    # A checkpoint costs three syncs. At 16 MiB of log that is one for every 100 commits or more.
    "wal_autocheckpoint = 4096",
    "journal_size_limit = 33554432",
)
_SMALLEST_PAGE_BYTES = 512
_RESTORE_HINT = "It was left as it is. To go back to a backup:  tallynode restore FILE"


def _open(path: Path, query: str) -> Db:
    uri = f"{path.absolute().as_uri()}?{query}"
    return sqlite3.connect(
        uri, uri=True, isolation_level=None, check_same_thread=False, timeout=0.2
    )


def connect(path: Path, query: str = "mode=rw&vfs=unix-excl") -> Db:
    """`unix-excl` locks other processes out, yet lets ours have several connections.

    Nothing but SQLite may open the file in this process: any other `close` drops that lock.
    """
    db = _open(path, query)
    try:
        for pragma in _PRAGMAS:
            db.execute(f"PRAGMA {pragma}")
    except (sqlite3.Error, UnicodeDecodeError):
        close_untouched(db, path)
        raise
    return db


def sync(path: Path) -> None:
    """For a directory, a log or a finished copy; never for the open database."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def log_of(path: Path) -> Path:
    return path.with_name(path.name + "-wal")


def create(path: Path) -> None:
    lock.refuse_network_file_system(path)
    path.touch(0o600, exist_ok=False)
    with explained(path), closing(connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        schema.migrate(db)
    sync(path.parent)


def damaged(path: Path, cause: object) -> JournalUnusable:
    return JournalUnusable(f"journal {path} is damaged: {cause}\n{_RESTORE_HINT}")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn what goes wrong while opening or copying into an error that an operator can act on."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            raise lock.locked(path, lock.holder_of(path)) from None
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            raise JournalUnusable(f"cannot use {path}: {error}; check its owner and mode") from None
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise JournalUnavailable(f"{path}: {error}") from None
        raise damaged(path, error) from None
    except UnicodeDecodeError:  # SQLite's own message quoted the garbage that it found.
        raise damaged(path, "its schema cannot be read") from None
    except OSError as error:
        raise JournalUnavailable(f"{error.filename or path}: {error.strerror}") from None


def require_contents(path: Path) -> None:
    """SQLite would take an empty file for a new database, and delete the log beside it."""
    if not path.is_file() or path.stat().st_size == 0:
        raise JournalUnusable(
            f"journal {path} is {'empty' if path.is_file() else 'missing'}\n"
            "A new one is never made in its place: it would forget what ran and what was paid.\n"
            "To go back to a backup:  tallynode restore FILE\n"
            "For a new node:  tallynode init DIR\n"
            "To keep this one's name on the mesh, add:  --identity-key FILE --mesh-key FILE"
        )
    if path.stat().st_size < _SMALLEST_PAGE_BYTES:
        raise damaged(path, "it is cut short")


def require_whole_log(path: Path) -> None:
    """Reads the whole log, which is there only after a crash and is at most a checkpoint long."""
    with explained(path):
        if wal.has_lost_commits(log := log_of(path.resolve())):
            raise damaged(path, f"its log, {log.name}, holds commits that cannot be read")


def check_format(db: Db, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
        raise JournalUnusable(f"{path} is not a tallynode journal\nIt was left as it is.")
    found = schema.format_of(db)
    if found > schema.FORMAT:
        raise JournalUnusable(
            f"journal {path} has format {found}, newer than this version's {schema.FORMAT}\n"
            "It was left as it is. Install the tallynode that wrote it, or a later one."
        )
    if found < 1:
        raise damaged(path, "it has no format version")
    if found < schema.OLDEST_FORMAT:
        raise JournalUnusable(
            f"journal {path} has format {found}, which no released version of tallynode wrote\n"
            f"The file was not changed. The oldest format that can be opened is "
            f"{schema.OLDEST_FORMAT}.\n"
            "Run tallynode 0.1.0 on this journal once to upgrade it."
        )
    if missing := schema.missing_parts(db):
        raise damaged(path, f"its schema lacks {', '.join(missing)}")


def close_untouched(db: Db, path: Path) -> None:
    """Close with no checkpoint: only the last connection makes one, and only if it may write."""
    log = log_of(path.resolve())
    with ExitStack() as later:
        # Even a read that fails on damage leaves its connection attached to the log.
        with suppress(sqlite3.Error, OSError, UnicodeDecodeError):
            if log.stat().st_size:
                later.enter_context(closing(_open(path, "mode=ro"))).execute("PRAGMA user_version")
        db.close()


def open_checked(path: Path) -> Db:
    """A connection to a current journal whose every visible commit is on disk."""
    with explained(path):
        require_contents(path)
        lock.refuse_network_file_system(path)
        db = connect(path)
        try:
            check_format(db, path)
            if meta.get(db, meta.BACKUP_AT) is not None:
                raise JournalUnusable(
                    f"journal {path} is a backup, and does not know what happened since\n"
                    f"To run from it safely:  tallynode restore {path}"
                )
            db.execute("PRAGMA journal_mode = WAL")
            schema.migrate(db)
            # A writer that died, or whose sync failed, may have left a commit in the page cache.
            with suppress(FileNotFoundError):
                sync(log_of(path.resolve()))
        except BaseException:
            close_untouched(db, path)
            raise
        return db

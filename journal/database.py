"""Creating and opening the database file, and refusing one that cannot be trusted."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from tallynode.journal import high_water, lock, meta, recent, schema, wal
from tallynode.journal.errors import JournalUnavailable, JournalUnusable

# Other packages pass a connection to this package's functions, and never call it themselves.
Db: TypeAlias = sqlite3.Connection

OLDEST_SQLITE = (3, 30)  # The first version that allows FILTER on an aggregate function.

_PRAGMAS = (
    "synchronous = FULL",
    "foreign_keys = ON",
    "temp_store = MEMORY",
    # A checkpoint costs three syncs. With a log of 16 MiB, 100 or more commits share each one.
    "wal_autocheckpoint = 4096",
    "journal_size_limit = 33554432",
)
_SMALLEST_PAGE_BYTES = 512
_RESTORE_HINT = "The file was not changed. To go back to a backup:  tallynode restore FILE"


def _require_recent_sqlite() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise JournalUnusable(
            f"the journal needs SQLite {OLDEST_SQLITE[0]}.{OLDEST_SQLITE[1]} or later, "
            f"and this Python has SQLite {sqlite3.sqlite_version}\n"
            "Install tallynode under a Python that has a newer SQLite."
        )


def _open(path: Path, query: str) -> recent.Connection:
    _require_recent_sqlite()
    uri = f"{path.absolute().as_uri()}?{query}"
    return sqlite3.connect(
        uri,
        uri=True,
        isolation_level=None,
        check_same_thread=False,
        timeout=0.2,
        factory=recent.Connection,
    )


def connect(path: Path, query: str = "mode=rw&vfs=unix-excl") -> recent.Connection:
    """Open a connection, by default with SQLite's `unix-excl` file layer.

    That layer locks other processes out, but lets this process have several connections. Nothing
    except SQLite may open the file in this process, because POSIX drops the lock whenever any
    descriptor of the file is closed.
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
    """Sync a directory, a log or a finished copy. Never pass the open database; see `connect`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def log_of(path: Path) -> Path:
    return path.with_name(path.name + "-wal")


def create(path: Path) -> None:
    _require_recent_sqlite()
    lock.refuse_network_file_system(path)
    path.touch(0o600, exist_ok=False)
    high_water.mark_of(path).unlink(missing_ok=True)
    with explained(path), closing(connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        schema.migrate(db)
    sync(path.parent)


def damaged(path: Path, cause: object) -> JournalUnusable:
    return JournalUnusable(f"journal {path} is damaged: {cause}\n{_RESTORE_HINT}")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a failure to open or copy a journal into an error that an operator can act on."""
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
    except UnicodeDecodeError:  # SQLite's error message quoted the damaged bytes.
        raise damaged(path, "its schema cannot be read") from None
    except OSError as error:
        raise JournalUnavailable(f"{error.filename or path}: {error.strerror}") from None


def require_contents(path: Path) -> None:
    """Refuse an empty file, which SQLite would treat as a new database, deleting its log."""
    if not path.is_file() or path.stat().st_size == 0:
        raise JournalUnusable(
            f"journal {path} is {'empty' if path.is_file() else 'missing'}\n"
            "A new journal is never created in its place, because the node would forget "
            "which tasks ran and which were paid.\n"
            "To go back to a backup:  tallynode restore FILE\n"
            "For a new node:  tallynode init DIR\n"
            "To keep this node's identity on the mesh, add:  --identity-key FILE --mesh-key FILE"
        )
    if path.stat().st_size < _SMALLEST_PAGE_BYTES:
        raise damaged(path, "the file is truncated")


def require_whole_log(path: Path) -> None:
    """Refuse a write-ahead log from which SQLite would silently drop commits.

    This reads the whole log. A log exists only after a crash, and checkpoints bound its size.
    """
    with explained(path):
        if wal.has_lost_commits(log := log_of(path.resolve())):
            raise damaged(path, f"its log, {log.name}, holds commits that cannot be read")


def count_without_log(path: Path) -> int | None:
    """Return the commit count in the database file itself, if that file has a log and can be read.

    Call this only while this process has no connection to the journal, or SQLite's lock is dropped.
    """
    with suppress(sqlite3.Error, OSError, UnicodeDecodeError):
        if wal.has_frames(log_of(path.resolve())) and path.stat().st_size:
            with closing(_open(path, "mode=ro&immutable=1")) as db:
                return high_water.count(db)
    return None


def _require_latest(db: Db, path: Path, without_log: int | None) -> None:
    """Refuse a journal that lacks commits which this node has made."""
    log = log_of(path.resolve())
    if high_water.count(db) < high_water.read_mark(path):
        cause = f"it is an earlier copy, or its write-ahead log, {log.name}, was lost"
        advice = f"To go on safely from this file:  tallynode restore {path}"
    elif without_log is not None and without_log + 1 < high_water.first_count_in_log(db, log):
        # SQLite would apply the log to the earlier file, and skip all commits between the two.
        cause = f"it is an earlier copy than the one that its log, {log.name}, belongs to"
        advice = f"To go on from this file, move the log away and run:  tallynode restore {path}"
    else:
        return
    raise JournalUnusable(
        f"journal {path} has gone back in time: {cause}\n"
        "The node could run or pay for a task twice. Put the latest files back if you have them.\n"
        f"{_RESTORE_HINT}\n{advice}"
    )


def check_format(db: Db, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
        raise JournalUnusable(f"{path} is not a tallynode journal\nThe file was not changed.")
    found = schema.format_of(db)
    if found > schema.FORMAT:
        raise JournalUnusable(
            f"journal {path} has format {found}, newer than this version's {schema.FORMAT}\n"
            "The file was not changed. Install the version of tallynode that wrote it, "
            "or a later version."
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
    """Close the connection without a checkpoint, so that the files stay exactly as they are.

    SQLite checkpoints when the last connection closes, and only if that connection may write. So a
    read-only connection is opened here, and closed last.
    """
    log = log_of(path.resolve())
    with ExitStack() as later:
        # The read attaches the new connection to the log, even if it fails because of damage.
        with suppress(sqlite3.Error, OSError, UnicodeDecodeError):
            if log.stat().st_size:
                later.enter_context(closing(_open(path, "mode=ro"))).execute("PRAGMA user_version")
        db.close()


def open_checked(path: Path, without_log: int | None = None) -> recent.Connection:
    """Open a journal, upgrade it to the current format, and sync every commit that it shows.

    `without_log` is the result of `count_without_log`.
    """
    with explained(path):
        require_contents(path)
        lock.refuse_network_file_system(path)
        db = connect(path)
        try:
            check_format(db, path)
            if meta.get(db, meta.BACKUP_AT) is not None:
                raise JournalUnusable(
                    f"journal {path} is a backup, and lacks what happened after it was made\n"
                    f"To run from it safely:  tallynode restore {path}"
                )
            _require_latest(db, path, without_log)
            db.execute("PRAGMA journal_mode = WAL")
            schema.migrate(db)
            # A writer that died, or whose sync failed, may have left a commit in the page cache.
            with suppress(FileNotFoundError):
                sync(log_of(path.resolve()))
        except BaseException:
            close_untouched(db, path)
            raise
        return db

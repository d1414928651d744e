"""Backups, and going back to one."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tallynode.journal import database, lock, meta, schema
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnusable
from tallynode.wire.errors import Malformed

T = TypeVar("T")


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A private file beside `path`, gone afterwards unless it was given a name."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as directory:
        draft = Path(directory, path.name)
        draft.touch(0o600)
        yield draft


@contextmanager
def _copy(source: Db, draft: Path) -> Iterator[Db]:
    with closing(database.connect(draft)) as copy:
        source.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")  # One file, with no log beside it.
        yield copy


def flaws(db: Db) -> list[str]:
    """What SQLite itself finds wrong, after reading everything."""
    found = [text for (text,) in db.execute("PRAGMA integrity_check(20)") if text != "ok"]
    orphans = db.execute('SELECT DISTINCT "table" FROM pragma_foreign_key_check')
    return found + [f"table {table} has rows that belong to no task" for (table,) in orphans]


def backup(db: Db, file: Path, now_ns: int) -> int:
    """Write a marked copy, whole or not at all, and return its size. Overwrites nothing."""
    with database.explained(file), _draft_of(file) as draft:
        with _copy(db, draft) as copy:
            meta.put(copy, meta.BACKUP_AT, now_ns)
        file.touch(0o600, exist_ok=False)
        draft.replace(file)
        database.sync(file.parent)
        return file.stat().st_size


def _set_aside(path: Path, now_ns: int) -> Path | None:
    """Keep the journal that a restore replaces: it may know what the backup does not."""
    # Raises JournalLocked if a daemon runs whose sidecar was deleted. Damage is expected.
    with suppress(JournalUnusable), database.explained(path):
        database.require_contents(path)
        database.close_untouched(database.connect(path), path)
    aside = path.with_name(f"{path.name}.replaced-{now_ns}")
    for old, new in ((path, aside), (database.log_of(path), database.log_of(aside))):
        with suppress(FileNotFoundError):
            os.rename(old, new)
    return aside if aside.exists() else None


def restore(
    file: Path, path: Path, quarantine: Callable[[Db], T], now_ns: int
) -> tuple[T, Path | None]:
    """Put a copy of `file`, changed by `quarantine`, in the journal's place."""
    if not file.is_file() or not file.stat().st_size:
        raise JournalUnusable(f"backup {file} is missing or empty\nNothing was changed.")
    lock.refuse_network_file_system(path)
    with lock.own(path), database.explained(file), _draft_of(path) as draft:
        with closing(database.connect(file, "mode=ro")) as source:
            database.check_format(source, file)
            with _copy(source, draft) as copy:
                try:
                    if found := flaws(copy):
                        raise Malformed(found[0])
                    schema.migrate(copy)
                    copy.execute("BEGIN IMMEDIATE")
                    result = quarantine(copy)
                except Malformed as error:
                    raise JournalUnusable(f"backup {file} is damaged: {error}") from None
                meta.drop(copy, meta.BACKUP_AT)
                copy.commit()
        previous = _set_aside(path, now_ns)
        draft.rename(path)
        database.sync(path.parent)
        return result, previous

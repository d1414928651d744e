"""Recognizes Net's stores by their contents, and reads them. Net's files are never changed."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from attrs import Factory, define, frozen

from tallynode.journal.database import log_of
from tallynode.journal.errors import JournalLocked
from tallynode.node.support.errors import Refused
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed

T = TypeVar("T")
Kind = Literal["journal", "engine", "billing", "purchases", "policy"]

# Net rewrites a whole store on every change, so it cannot use a store anywhere near this size.
MAX_STORE_BYTES = 256 << 20
MAX_FILES = 1000

_TABLES: dict[Kind, set[str]] = {
    "journal": {"records", "ledger", "detached", "next_generation"},
    "engine": {"quotes", "consumed", "consumed_transactions", "redemptions"},
    "purchases": {"attempts", "superseded"},
    "policy": {"per_capability", "counters", "approvals", "reservations"},
}
_HEAD_BYTES = 4096
# The bytes that may come before a store's opening brace. UTF-16's byte order mark is among them,
# so that a store in that encoding is refused instead of being ignored.
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"


def refusal(path: Path, cause: object, code: str = "bad_store") -> Refused:
    return Refused(code, f"{path}: {cause}\nNothing was imported.")


@frozen
class Location:
    """The file and the position of a record, for error messages."""

    path: Path
    record: str

    def refusal(self, cause: object, code: str = "bad_store") -> Refused:
        return refusal(self.path, f"{self.record}: {cause}", code)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turn `Malformed` into a refusal that names this location."""
        try:
            yield
        except Malformed as error:
            raise self.refusal(error) from None


@frozen
class NetStore:
    """One of Net's files, parsed as JSON. A billing log has one table entry for each line."""

    kind: Kind
    path: Path
    tables: dict[str, Any]

    def _read(self, record: str, value: Any, kind: type[T]) -> tuple[Location, T]:
        with (location := Location(self.path, record)).naming_errors():
            return location, json_codec.convert(value, kind)

    def rows(self, table: str, kind: type[T]) -> Iterator[tuple[Location, T]]:
        for index, value in enumerate(self._read(table, self.tables.get(table, []), list[Any])[1]):
            yield self._read(f"{table}[{index}]", value, kind)

    def entries(self, table: str, kind: type[T]) -> Iterator[tuple[str, Location, T]]:
        for key, value in self._read(table, self.tables.get(table, {}), dict[str, Any])[1].items():
            yield key, *self._read(f"{table}[{key[:200]!r}]", value, kind)


@define
class FoundStores:
    """The stores among the files that the operator named, and the other files."""

    stores: list[NetStore] = Factory(list)
    ignored: list[Path] = Factory(list)

    def one(self, kind: Kind) -> NetStore | None:
        """Return the store of this kind. Two are refused, because one may be an outdated copy."""
        stores = [store for store in self.stores if store.kind == kind]
        if len(stores) > 1:
            cause = f"{stores[1].path} is a store of the same kind; name the files that you mean"
            raise refusal(stores[0].path, cause)
        return stores[0] if stores else None


def _parse(path: Path) -> NetStore | None:
    """Parse a store. Return None if the file is valid JSON but is not one of Net's stores."""
    if (size := path.stat().st_size) > MAX_STORE_BYTES:
        raise Malformed(f"has {size:,} bytes, over the limit of {MAX_STORE_BYTES:,}")
    try:
        text = path.read_text(encoding="utf-8-sig")
        first = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[0]
    except UnicodeDecodeError:
        raise Malformed("is not UTF-8, as Net writes it") from None
    except (ValueError, RecursionError) as error:
        raise Malformed(f"is not JSON: {error}") from None
    if not isinstance(first, dict):
        return None
    if first.get("object") == "net.billing.event@1":
        lines = enumerate(text.split("\n"), 1)
        return NetStore("billing", path, {f"line {n}": line for n, line in lines if line.strip()})
    kind = next((kind for kind, tables in _TABLES.items() if tables & first.keys()), None)
    del first
    return kind and NetStore(kind, path, json_codec.parse(text.encode()))


def _may_be_store(path: Path) -> bool:
    """Err towards True, so that a damaged store stops the import instead of being ignored."""
    if path.suffix == ".json" or _lock_file_of(path).exists():
        return True
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return bool(head) and (path.suffix == ".jsonl" or head.lstrip(_BEFORE_JSON)[:1] in b"{")


def _lock_file_of(path: Path) -> Path:
    return Path(f"{path}.owner")


def _lock(lock_file: Path, stack: ExitStack) -> None:
    """Take the lock that a running Net node holds, and keep it until `stack` closes."""
    if not lock_file.is_file():
        return
    descriptor = os.open(lock_file, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise JournalLocked(
            f"{lock_file} is locked, so Net is still running\n"
            "Nothing was imported. Stop Net first, or its later work would be missing here."
        ) from None


def _files(sources: Sequence[Path], journal: Path) -> dict[Path, bool]:
    """Map each file to whether the operator named it directly, rather than its directory."""
    files: dict[Path, bool] = {}
    own_files = (journal, _lock_file_of(journal), log_of(journal))
    for source in sources:
        if source.is_dir():
            for path in sorted(source.iterdir()):
                # If this node was created in Net's directory, skip its own journal and lock file.
                if path.is_file() and path.parent.resolve() / path.name not in own_files:
                    files.setdefault(path.resolve(), False)
        elif source.is_file():
            files[source.resolve()] = True
        else:
            raise refusal(source, "is not a file or a directory")
        if len(files) > MAX_FILES:
            raise refusal(
                source, f"brings the total over {MAX_FILES} files; name each store instead"
            )
    return files


def _read(files: dict[Path, bool]) -> FoundStores:
    found = FoundStores()
    for path, named in files.items():
        if path.suffix in (".lock", ".owner") or (".tmp." in path.name and not named):
            continue
        try:
            store = _parse(path) if _may_be_store(path) else None
        except Malformed as error:
            hint = "" if named else "\nIf this file is not a store, name the stores one by one."
            raise refusal(path, f"{error}{hint}") from None
        if store is not None:
            found.stores.append(store)
        elif named and path.stat().st_size:
            raise refusal(path, "is not one of Net's stores")
        else:
            found.ignored.append(path)
    return found


@contextmanager
def open_stores(sources: Sequence[Path], journal: Path) -> Iterator[FoundStores]:
    """Read the stores, and hold Net's locks so that Net cannot start until the block ends."""
    with ExitStack() as stack:
        try:
            files = _files(sources, journal)
            lock_files = {
                path if path.suffix == ".owner" else _lock_file_of(path) for path in files
            }
            for lock_file in {
                path.resolve() for path in (*lock_files, *map(_lock_file_of, sources))
            }:
                _lock(lock_file, stack)
            found = _read(files)
        except OSError as error:
            raise refusal(Path(error.filename or sources[0]), error.strerror) from None
        yield found

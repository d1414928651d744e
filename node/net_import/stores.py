"""Finding Net's stores by their contents, and reading them. Nothing here writes."""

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

# Net rewrites a whole store at each change, so one of this size has long been unusable there.
MAX_STORE_BYTES = 256 << 20
MAX_FILES = 1000

_TABLES: dict[Kind, set[str]] = {
    "journal": {"records", "ledger", "detached", "next_generation"},
    "engine": {"quotes", "consumed", "consumed_transactions", "redemptions"},
    "purchases": {"attempts", "superseded"},
    "policy": {"per_capability", "counters", "approvals", "reservations"},
}
_HEAD_BYTES = 4096
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # With UTF-16's mark, to refuse and not skip it.


def refusal(path: Path, cause: object, code: str = "bad_store") -> Refused:
    return Refused(code, f"{path}: {cause}\nNothing was imported.")


@frozen
class Place:
    """Where a record stands, for an error to name."""

    path: Path
    record: str

    def refusal(self, cause: object, code: str = "bad_store") -> Refused:
        return refusal(self.path, f"{self.record}: {cause}", code)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Malformed as error:
            raise self.refusal(error) from None


@frozen
class Store:
    kind: Kind
    path: Path
    tables: dict[str, Any]

    def _read(self, record: str, value: Any, kind: type[T]) -> tuple[Place, T]:
        with (place := Place(self.path, record)).blamed():
            return place, json_codec.convert(value, kind)

    def rows(self, table: str, kind: type[T]) -> Iterator[tuple[Place, T]]:
        for index, value in enumerate(self._read(table, self.tables.get(table, []), list[Any])[1]):
            yield self._read(f"{table}[{index}]", value, kind)

    def entries(self, table: str, kind: type[T]) -> Iterator[tuple[str, Place, T]]:
        for key, value in self._read(table, self.tables.get(table, {}), dict[str, Any])[1].items():
            yield key, *self._read(f"{table}[{key[:200]!r}]", value, kind)


@define
class Found:
    stores: list[Store] = Factory(list)
    ignored: list[Path] = Factory(list)

    def one(self, kind: Kind) -> Store | None:
        """Only billing logs add up. Of two other stores of a kind, one may be an old copy."""
        stores = [store for store in self.stores if store.kind == kind]
        if len(stores) > 1:
            cause = f"{stores[1].path} is a store of the same kind; name the files that you mean"
            raise refusal(stores[0].path, cause)
        return stores[0] if stores else None


def _parse(path: Path) -> Store | None:
    """None for JSON of some other kind."""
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
        return Store("billing", path, {f"line {n}": line for n, line in lines if line.strip()})
    kind = next((kind for kind, tables in _TABLES.items() if tables & first.keys()), None)
    del first
    return kind and Store(kind, path, json_codec.parse(text.encode()))


def _may_be_store(path: Path) -> bool:
    """Generous, so that a damaged store stops the import and is not passed over."""
    if path.suffix == ".json" or _sidecar(path).exists():
        return True
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return bool(head) and (path.suffix == ".jsonl" or head.lstrip(_BEFORE_JSON)[:1] in b"{")


def _sidecar(path: Path) -> Path:
    return Path(f"{path}.owner")


def _hold(sidecar: Path, stack: ExitStack) -> None:
    if not sidecar.is_file():
        return
    descriptor = os.open(sidecar, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise JournalLocked(
            f"{sidecar} is locked, so Net is still running\n"
            "Nothing was imported. Stop it first: what it did from now on would be missing here."
        ) from None


def _files(sources: Sequence[Path], journal: Path) -> dict[Path, bool]:
    """Each file, and whether the operator named it."""
    files: dict[Path, bool] = {}
    ours = (journal, _sidecar(journal), log_of(journal))
    for source in sources:
        if source.is_dir():
            for path in sorted(source.iterdir()):
                # The node may have been made in Net's directory, and locks its own journal.
                if path.is_file() and path.parent.resolve() / path.name not in ours:
                    files.setdefault(path.resolve(), False)
        elif source.is_file():
            files[source.resolve()] = True
        else:
            raise refusal(source, "is no file or directory")
        if len(files) > MAX_FILES:
            raise refusal(source, f"makes more than {MAX_FILES} files; name the stores one by one")
    return files


def _read(files: dict[Path, bool]) -> Found:
    found = Found()
    for path, named in files.items():
        if path.suffix in (".lock", ".owner") or (".tmp." in path.name and not named):
            continue
        try:
            store = _parse(path) if _may_be_store(path) else None
        except Malformed as error:
            hint = "" if named else "\nIf it is no store, name the stores one by one."
            raise refusal(path, f"{error}{hint}") from None
        if store is not None:
            found.stores.append(store)
        elif named and path.stat().st_size:
            raise refusal(path, "is none of Net's stores")
        else:
            found.ignored.append(path)
    return found


@contextmanager
def open_stores(sources: Sequence[Path], journal: Path) -> Iterator[Found]:
    """Net cannot start on its admission journal until the block ends."""
    with ExitStack() as stack:
        try:
            files = _files(sources, journal)
            owners = {path if path.suffix == ".owner" else _sidecar(path) for path in files}
            for sidecar in {path.resolve() for path in (*owners, *map(_sidecar, sources))}:
                _hold(sidecar, stack)
            found = _read(files)
        except OSError as error:
            raise refusal(Path(error.filename or sources[0]), error.strerror) from None
        yield found

"""The records of artifacts: which files exist, who owns them, and which tasks need them.

An artifact belongs to one owner, so two peers that send the same bytes have a file each. The owner
`local` has what this node uploads and downloads as a requester. A *hold* ties an artifact to one
of its owner's tasks. An artifact is *spare*, and may be evicted, when its lease has ended and no
task that holds it still needs it. A market task keeps its files through journal/market/files.py.
"""

from sqlite3 import Connection
from typing import Literal

from attrs import frozen

from tallynode.journal.values import SECOND, Owner

TABLES = """
CREATE TABLE artifact (
    id INTEGER PRIMARY KEY,
    file TEXT NOT NULL UNIQUE,
    owner_kind TEXT NOT NULL,
    owner_id BLOB NOT NULL,
    digest TEXT,
    size INTEGER NOT NULL,
    synced INTEGER NOT NULL CHECK (synced BETWEEN 0 AND size),
    state TEXT NOT NULL CHECK (state IN ('partial', 'whole', 'awaited', 'dropped')),
    is_text INTEGER NOT NULL,
    used_at INTEGER NOT NULL,
    leased_until INTEGER NOT NULL
);
CREATE INDEX artifact_digest ON artifact (owner_kind, owner_id, digest);
CREATE INDEX artifact_use ON artifact (used_at);

CREATE TABLE artifact_hold (
    artifact INTEGER NOT NULL REFERENCES artifact ON DELETE CASCADE,
    task_id TEXT NOT NULL,
    slot INTEGER NOT NULL,
    name TEXT NOT NULL,
    fetched INTEGER NOT NULL DEFAULT 0,
    UNIQUE (artifact, task_id, slot)
);
CREATE INDEX artifact_hold_task ON artifact_hold (task_id, slot);
"""

RESULT = -1  # The slot of a result's hold. Any other slot is an index into `context_refs`.

_FIELDS = "a.id, a.file, a.digest, a.size, a.synced, a.state, a.is_text"
_OWNED = "a.owner_kind = :kind AND a.owner_id = :owner AND a.state != 'dropped'"
_TASK = (
    "LEFT JOIN admission t ON t.owner_kind = a.owner_kind AND t.owner_id = a.owner_id"
    " AND t.task_id = h.task_id"
)
# A hold is live while its task has not ended, or while the task's result has not been fetched.
_LIVE = f"""coalesce(
    t.phase NOT IN ('finished', 'retired', 'interrupted', 'revoked')
    OR (h.slot = {RESULT} AND a.state = 'whole' AND t.phase = 'finished' AND NOT h.fetched)
    OR (a.owner_kind = 'local' AND h.task_id IN (SELECT task_id FROM purchase WHERE unfinished)),
    0)"""
# A lapsed reservation keeps its files this much longer, because its quote may still be paid.
_LAPSE_GRACE_NS = 900 * SECOND
_LAPSED = f"coalesce(t.phase = 'reserved' AND t.holds_until <= :now - {_LAPSE_GRACE_NS}, 0)"
_SPARE = f"""a.state != 'dropped' AND a.leased_until <= :now AND NOT EXISTS (
    SELECT 1 FROM artifact_hold h {_TASK}
    WHERE h.artifact = a.id AND {_LIVE} AND NOT {_LAPSED})
    AND NOT EXISTS (SELECT 1 FROM deal_file f WHERE f.file = a.file AND f.kept_until > :now)"""
_OUTPUT = (
    "SELECT id FROM admission JOIN output ON admission = id"
    " WHERE owner_kind = ? AND owner_id = ? AND task_id = ?"
)


@frozen
class Artifact:
    """One file of the artifact store."""

    id: int
    file: str  # The name in the store, which is random so that no name is ever used twice.
    digest: str | None  # None in the state `awaited`, which is room reserved for a task's result.
    size: int
    synced: int  # This many bytes from the start of the file are known to be on disk.
    state: Literal["partial", "whole", "awaited", "dropped"]
    is_text: bool


@frozen
class Usage:
    """How much of the store one owner uses, or all owners together."""

    files: int
    bytes: int
    unwritten: int  # Bytes reserved and not yet written, less the bytes of dropped files.
    awaited: int  # The number of results for which room is reserved.
    local_files: int  # The number of files that this node has uploaded or bought.


def _owner_values(owner: Owner) -> dict[str, object]:
    return {"kind": owner.kind, "owner": owner.id}


def _where(db: Connection, condition: str, **values: object) -> list[Artifact]:
    rows = db.execute(f"SELECT {_FIELDS} FROM artifact a WHERE {condition}", values)
    return [Artifact(*row) for row in rows]


def find(db: Connection, owner: Owner, digest: str) -> Artifact | None:
    condition = f"{_OWNED} AND digest = :digest ORDER BY state = 'whole' DESC"
    return next(iter(_where(db, condition, digest=digest, **_owner_values(owner))), None)


def whole_named(db: Connection, file: str) -> Artifact | None:
    return next(iter(_where(db, "file = :file AND state = 'whole'", file=file)), None)


def held(
    db: Connection, owner: Owner, task_id: str, slot: int, digest: str | None
) -> tuple[Artifact, str] | None:
    """Return the artifact that a task holds in one slot, and the task's file name for it."""
    rows = db.execute(
        f"SELECT {_FIELDS}, h.name FROM artifact_hold h CROSS JOIN artifact a ON a.id = h.artifact"
        f" WHERE h.task_id = :task AND h.slot = :slot AND {_OWNED} AND a.digest IS :digest"
        " ORDER BY a.state = 'whole' DESC",
        {"task": task_id, "slot": slot, "digest": digest, **_owner_values(owner)},
    ).fetchall()
    return (Artifact(*rows[0][:-1]), rows[0][-1]) if rows else None


def everything(db: Connection) -> list[Artifact]:
    return _where(db, "1")


def worth_keeping(db: Connection, now: int) -> list[Artifact]:
    """Return the whole artifacts that a backup needs.

    Those are all that are not spare, and results, sold or bought, that may be asked for again.
    """
    holds = "SELECT 1 FROM artifact_hold h WHERE h.artifact = a.id"
    is_result = (
        f"EXISTS ({holds} AND h.slot = {RESULT}) OR a.owner_kind = 'local' AND NOT EXISTS ({holds})"
    )
    return _where(db, f"state = 'whole' AND ({is_result} OR NOT ({_SPARE}))", now=now)


def whole_among(db: Connection, earlier: list[Artifact]) -> list[Artifact]:
    """Return those of the artifacts that have not been dropped since they were read."""
    return [artifact for artifact in earlier if whole_named(db, artifact.file)]


def any_at_all(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM artifact LIMIT 1").fetchall())


def dropped(db: Connection) -> list[Artifact]:
    return _where(db, "state = 'dropped'")


def usage(db: Connection, owner: Owner | None = None) -> Usage:
    kept = "FILTER (WHERE state != 'dropped')"
    row = db.execute(
        f"SELECT count(*) {kept}, total(size) {kept},"
        " total(CASE state WHEN 'dropped' THEN -synced ELSE size - synced END),"
        " count(*) FILTER (WHERE state = 'awaited'),"
        " count(*) FILTER (WHERE state != 'dropped' AND owner_kind = 'local')"
        f" FROM artifact a WHERE {'1' if owner is None else _OWNED}",
        {} if owner is None else _owner_values(owner),
    ).fetchall()[0]
    return Usage(*map(int, row))


def spare(db: Connection, owner: Owner | None, now: int, limit: int) -> list[Artifact]:
    """Return spare artifacts, the least recently used first."""
    owner_values = {} if owner is None else _owner_values(owner)
    condition = f"{_OWNED if owner_values else '1'} AND {_SPARE} ORDER BY used_at LIMIT :limit"
    return _where(db, condition, now=now, limit=limit, **owner_values)


def expired(db: Connection, now: int, unused_since: int) -> list[Artifact]:
    """Return spare artifacts that are past their retention, or whose result will never be read."""
    retired = (
        f"SELECT 1 FROM artifact_hold h {_TASK}"
        f" WHERE h.artifact = a.id AND h.slot = {RESULT} AND t.phase = 'retired'"
    )
    condition = f"{_SPARE} AND (used_at <= :since OR state = 'awaited' OR EXISTS ({retired}))"
    return _where(db, condition, now=now, since=unused_since)


def add(
    db: Connection, owner: Owner, file: str, digest: str | None, size: int, now: int
) -> Artifact:
    state: Literal["awaited", "partial"] = "awaited" if digest is None else "partial"
    added = db.execute(
        "INSERT INTO artifact VALUES (NULL, ?, ?, ?, ?, ?, 0, ?, 0, ?, 0)",
        (file, owner.kind, owner.id, digest, size, state, now),
    )
    return Artifact(added.lastrowid or 0, file, digest, size, 0, state, False)


# The updates below select by `file`, because SQLite may reuse the id of a deleted row.


def lease(db: Connection, artifact: Artifact, now: int, until: int) -> None:
    query = "UPDATE artifact SET used_at = ?, leased_until = ? WHERE file = ?"
    db.execute(query, (now, until, artifact.file))


def extend_lease(db: Connection, artifact: Artifact, now: int, until: int) -> None:
    """Do what `lease` does, except that a longer lease is left as it is."""
    query = "UPDATE artifact SET used_at = ?, leased_until = max(leased_until, ?) WHERE file = ?"
    db.execute(query, (now, until, artifact.file))


def mark_synced(db: Connection, artifact: Artifact, synced: int) -> None:
    query = "UPDATE artifact SET synced = ? WHERE file = ? AND state = 'partial'"
    db.execute(query, (synced, artifact.file))


def mark_whole(db: Connection, artifact: Artifact, digest: str, size: int, is_text: bool) -> None:
    db.execute(
        "UPDATE artifact SET state = 'whole', digest = ?, size = ?, synced = ?, is_text = ?"
        " WHERE file = ? AND state != 'dropped'",
        (digest, size, size, is_text, artifact.file),
    )


def drop(db: Connection, artifact: Artifact) -> None:
    """Mark an artifact for removal. The row stays until the file is gone, in case of a crash."""
    db.execute("UPDATE artifact SET state = 'dropped' WHERE file = ?", (artifact.file,))


def delete(db: Connection, artifact: Artifact) -> None:
    db.execute("DELETE FROM artifact WHERE file = ?", (artifact.file,))


def hold(db: Connection, artifact: Artifact, task_id: str, slot: int, name: str) -> None:
    query = "INSERT OR IGNORE INTO artifact_hold VALUES (?, ?, ?, ?, 0)"
    db.execute(query, (artifact.id, task_id, slot, name))


def mark_fetched(db: Connection, artifact: Artifact) -> None:
    query = f"UPDATE artifact_hold SET fetched = 1 WHERE artifact = ? AND slot = {RESULT}"
    db.execute(query, (artifact.id,))


def trim_holds(db: Connection, owner: Owner, keep: int) -> None:
    """Forget all but the newest of an owner's holds on inputs that no task needs."""
    db.execute(
        "DELETE FROM artifact_hold WHERE rowid IN (SELECT h.rowid FROM artifact a"
        f" JOIN artifact_hold h ON h.artifact = a.id {_TASK}"
        f" WHERE {_OWNED} AND h.slot != {RESULT} AND NOT {_LIVE}"
        " ORDER BY h.rowid DESC LIMIT -1 OFFSET :keep)",
        {"keep": keep, **_owner_values(owner)},
    )


def output_piece(
    db: Connection, owner: Owner, task_id: str, offset: int, length: int
) -> tuple[int, bytes] | None:
    """Return the size of an output that is kept in the journal, and one piece of that output."""
    rows = db.execute(_OUTPUT, (owner.kind, owner.id, task_id)).fetchall()
    if not rows:
        return None
    with db.blobopen("output", "data", rows[0][0], readonly=True) as blob:
        blob.seek(min(offset, len(blob)))
        return len(blob), blob.read(length)

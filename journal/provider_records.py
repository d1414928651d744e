"""The requester's own record of how each provider has served it, for each service."""

from sqlite3 import Connection

from attrs import frozen

from tallynode.journal.values import node_bytes

FORMAT_4 = """
CREATE TABLE provider_record (
    provider BLOB NOT NULL,
    service TEXT NOT NULL,
    tasks INTEGER NOT NULL,
    failures INTEGER NOT NULL CHECK (failures BETWEEN 0 AND tasks),
    refunds INTEGER NOT NULL,
    completed_ms INTEGER NOT NULL,
    recent TEXT NOT NULL,
    failed_at INTEGER,
    PRIMARY KEY (provider, service)
) WITHOUT ROWID;
"""

COMPLETED, FAILED = "c", "f"


@frozen
class ProviderRecord:
    """Totals over the tasks that completed or failed. A cancelled task counts as neither."""

    tasks: int = 0
    failures: int = 0
    refunds: int = 0
    completed_ms: int = 0  # The time that all completed tasks took together.
    recent: str = ""  # One letter, COMPLETED or FAILED, for each of the last tasks, oldest first.
    failed_at: int | None = None  # The time of the last failure.


def get(db: Connection, provider: int, service: str) -> ProviderRecord:
    rows = db.execute(
        "SELECT tasks, failures, refunds, completed_ms, recent, failed_at FROM provider_record"
        " WHERE provider = ? AND service = ?",
        (node_bytes(provider), service),
    ).fetchall()
    return ProviderRecord(*rows[0]) if rows else ProviderRecord()


def put(db: Connection, provider: int, service: str, record: ProviderRecord) -> None:
    totals = record.tasks, record.failures, record.refunds, record.completed_ms
    db.execute(
        "INSERT OR REPLACE INTO provider_record VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (node_bytes(provider), service, *totals, record.recent, record.failed_at),
    )

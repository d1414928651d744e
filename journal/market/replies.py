"""The replies to requests that had an idempotency key. The first reply is kept for ever."""

from sqlite3 import Connection

TABLES = """
CREATE TABLE market_request (
    caller TEXT NOT NULL,
    key TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    reply BLOB NOT NULL,
    PRIMARY KEY (caller, key)
);
"""


def get(db: Connection, caller: str, key: str) -> tuple[bytes, bytes] | None:
    """Return the fingerprint of the request that used this key, and the reply to that request."""
    query = "SELECT fingerprint, reply FROM market_request WHERE caller = ? AND key = ?"
    return next(iter(db.execute(query, (caller, key)).fetchall()), None)


def put(db: Connection, caller: str, key: str, fingerprint: bytes, reply: bytes) -> None:
    db.execute("INSERT INTO market_request VALUES (?, ?, ?, ?)", (caller, key, fingerprint, reply))

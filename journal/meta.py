"""The `meta` table: single named values that belong to the journal as a whole."""

import sqlite3

TABLES = """
CREATE TABLE meta (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
"""

# The public key of the identity under which the journal's payments and proofs were made.
ENTITY = "entity"
# The unit of the market's balances: `credits`, or a network and an asset with a space between.
MARKET_UNIT = "market_unit"
# The current day, and the number of bytes that the market's users have stored during that day.
MARKET_QUOTA = "market_quota"
# The markets that this node uses; see journal/market/memberships.py.
MARKET_MEMBERSHIPS = "market_memberships"
# The recent tasks that were refunded after output was read; see node/provider/read_output.py.
REFUNDED_READS = "refunded_reads"
# The time of the latest restore from a backup. It is also the epoch of prepaid vouchers.
RESTORED_AT = "restored_at"
# Set by a restore, which may have undone withdrawals that were already paid out. While this value
# is set, only the operator can withdraw.
PAYOUTS_HELD = "payouts_held"
# The time at which a backup was made. A daemon refuses to run from a file that has this value.
BACKUP_AT = "backup_at"
# Written and deleted in one transaction, to find out whether a disk that failed works again.
PROBE = "probe"


def get(db: sqlite3.Connection, name: str) -> bytes | int | None:
    row = db.execute("SELECT value FROM meta WHERE name = ?", (name,)).fetchone()
    return None if row is None else row[0]


def put(db: sqlite3.Connection, name: str, value: bytes | int) -> None:
    db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (name, value))


def drop(db: sqlite3.Connection, name: str) -> None:
    db.execute("DELETE FROM meta WHERE name = ?", (name,))

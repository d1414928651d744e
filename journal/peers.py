"""What the mesh keeps across restarts: how well each peer has proved itself, and our last links."""

from contextlib import suppress
from sqlite3 import Connection

from msgspec import Struct, field

from tallynode.journal import meta
from tallynode.journal.values import SECOND, node_bytes
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import dump, load

TABLES = """
CREATE TABLE peer_pin (
    node_id BLOB PRIMARY KEY,
    trust INTEGER NOT NULL CHECK (trust IN (2, 3))
) WITHOUT ROWID;

CREATE TABLE peer_contact (node_id BLOB PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
"""

_EPOCH = "mesh_epoch"
_LATEST_SECS = 2**32 - 2**24  # An epoch must fit in 32 bits, however wrong the clock is.


class Contact(Struct, frozen=True):
    """What is needed to restore the link to a peer that was connected when the node stopped."""

    host: str
    port: int
    noise_key: bytes | None = None  # This is set for a tallynode, which is simply dialed again.
    # A Net node never dials again, so its session is resumed. This is the encrypted secret.
    session: bytes | None = None
    dialed: bool = field(default=False, name="dialled")
    relayed: bool = False
    trust: int = 0


def next_epoch(db: Connection, now_ns: int) -> int:
    """Record and return a number that rises with each start, even if the clock was set back."""
    last = meta.get(db, _EPOCH)
    epoch = max(last if isinstance(last, int) else 0, min(now_ns // SECOND, _LATEST_SECS)) + 1
    meta.put(db, _EPOCH, epoch)
    return epoch


def pins(db: Connection) -> dict[int, int]:
    rows = db.execute("SELECT node_id, trust FROM peer_pin")
    return {int.from_bytes(node_id, "big"): trust for node_id, trust in rows}


def contacts(db: Connection) -> dict[int, Contact]:
    found = {}
    for key, body in db.execute("SELECT node_id, body FROM peer_contact"):
        with suppress(Malformed):  # Without the contact, the link merely takes longer to return.
            found[int.from_bytes(key, "big")] = load(body, Contact)
    return found


def drop_contacts(db: Connection) -> None:
    """Delete all contacts of a restored backup, whose sessions would reuse packet counters."""
    db.execute("DELETE FROM peer_contact")


def save(db: Connection, node_id: int, pin: int | None, contact: Contact | None) -> None:
    key = node_bytes(node_id)
    if pin is None:
        db.execute("DELETE FROM peer_pin WHERE node_id = ?", (key,))
    else:
        db.execute("INSERT OR REPLACE INTO peer_pin VALUES (?, ?)", (key, pin))
    if contact is None:
        db.execute("DELETE FROM peer_contact WHERE node_id = ?", (key,))
    else:
        body = dump(contact)
        db.execute("INSERT OR REPLACE INTO peer_contact VALUES (?, ?)", (key, body))

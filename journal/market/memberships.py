"""What this node remembers about the markets that it uses. The values are in the `meta` table."""

from sqlite3 import Connection

from msgspec import Struct

from tallynode.journal import meta
from tallynode.wire.msgpack_codec import dump, load

MAX_PEERS = 16


class Memberships(Struct, frozen=True):
    """The choice of `market use`, and the peers at whose markets this node has acted."""

    peer: int | None = None  # The market in use. None stands for this node's own market.
    profile: str | None = None
    peers: tuple[int, ...] = ()  # The latest `MAX_PEERS` of them, oldest first.


def get(db: Connection) -> Memberships:
    stored = meta.get(db, meta.MARKET_MEMBERSHIPS)
    return load(stored, Memberships) if isinstance(stored, bytes) else Memberships()


def put(db: Connection, memberships: Memberships) -> None:
    meta.put(db, meta.MARKET_MEMBERSHIPS, dump(memberships))

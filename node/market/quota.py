"""How much the market's users may add to the journal in a day. Prepaid tasks share that disk."""

from tallynode.journal import meta
from tallynode.journal.values import day_of
from tallynode.node.market.context import Visit
from tallynode.node.support.errors import Refused
from tallynode.wire.msgpack_codec import dump, load

MAX_BYTES_PER_DAY = 1 << 30  # For all of them together, since a new key costs nothing to make.
ROW_BYTES = 1024  # About what a write stores besides its own text.


def charge(visit: Visit, size: int, *, on_a_task: bool) -> None:
    """Past the quota only short actions on tasks are taken, so that open work can still end."""
    stored = meta.get(visit.db, meta.MARKET_QUOTA)
    day, used = load(stored, tuple[int, int]) if isinstance(stored, bytes) else (0, 0)
    today = day_of(visit.now)
    used = (used if day == today else 0) + ROW_BYTES + size
    if used > MAX_BYTES_PER_DAY and not (on_a_task and size <= ROW_BYTES):
        raise Refused("quota", "the market has stored all that it takes in one day (UTC)")
    meta.put(visit.db, meta.MARKET_QUOTA, dump((today, used)))

"""The RPC service `tally.queue`, with which a requester waits for slots of a busy service.

The provider decides which requester gets each free slot. The requester decides which of its own
purchases uses that slot, so one call stands for all the purchases that wait for one service.
"""

from typing import Annotated

from msgspec import Meta, Struct

SERVICE = "tally.queue"

MAX_WAIT_SECS = 365 * 86_400  # The highest limit that a buyer can put on its wait.
MAX_WAITING = 1_000_000
MAX_OTHERS = 256
MAX_REASON_CHARS = 512

_Count = Annotated[int, Meta(ge=0, le=MAX_WAITING)]


class QueueRequest(Struct, frozen=True):
    """Says how many purchases wait. A requester leaves the queue by saying that none does."""

    service: str
    waiting: _Count
    hold: bool = False  # The provider may delay its reply for a few seconds, until a slot is free.


class QueueReply(Struct, frozen=True):
    """Says how many of the requester's purchases may try now, and where the others stand."""

    granted: _Count
    ahead: _Count = 0  # This many other requesters get a slot before this requester does.
    # How many more purchases each other requester has waiting after that.
    others: Annotated[tuple[_Count, ...], Meta(max_length=MAX_OTHERS)] = ()
    reason: Annotated[str, Meta(max_length=MAX_REASON_CHARS)] | None = None

    def place(self, index: int) -> int:
        """Estimate the place of the requester's purchase that has `index` of its own before it.

        The first place is 1. Requesters take turns, so each of the others adds at most `index`.
        """
        return 1 + self.ahead + index + sum(min(waiting, index) for waiting in self.others)

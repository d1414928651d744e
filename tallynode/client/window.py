"""The purchases of a `map` that have been begun and have not been reported yet."""

from collections import deque
from collections.abc import Awaitable, Callable

from tallynode.client import purchases
from tallynode.client.connection import PendingCall
from tallynode.client.failure import Failure
from tallynode.client.pool import Lease
from tallynode.wire.admin.orders import BUY, BuyReply, BuyRequest

# While the first task is slow, this many later tasks for each job may be bought.
AHEAD_PER_JOB = 8

Outcome = BuyReply | Failure
# This is given a purchase's first outcome, and may return another request to send in its place.
Correction = Callable[[Outcome], Awaitable[BuyRequest | None]]


class _Purchase:
    def __init__(self, request: BuyRequest, correct: Correction | None = None) -> None:
        self.request = request
        self.outcome: Outcome | None = None
        self.call: PendingCall[BuyReply] | None = None
        self._correct = correct

    async def take_reply(self) -> None:
        if self.call is None or not self.call.ended:
            return
        call, self.call = self.call, None
        try:
            self.outcome = None if purchases.is_under_way(reply := call.result()) else reply
        except Failure as failure:
            self.outcome = failure
        if self.outcome is not None and self._correct is not None:
            correct, self._correct = self._correct, None
            try:
                if corrected := await correct(self.outcome):
                    self.request, self.outcome = corrected, None
            except Failure as failure:
                self.outcome = failure


class PurchaseWindow:
    """Keeps up to `jobs` purchases open, and gives their outcomes back in the original order."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._unreported: deque[_Purchase] = deque()
        self._open: list[_Purchase] = []

    def __bool__(self) -> bool:
        return bool(self._unreported)

    def has_room(self) -> bool:
        return len(self._open) < self._jobs and len(self._unreported) < AHEAD_PER_JOB * self._jobs

    def add(self, request: BuyRequest, correct: Correction) -> None:
        self._unreported.append(purchase := _Purchase(request, correct))
        self._open.append(purchase)

    def add_refused(self, request: BuyRequest, refusal: Failure) -> None:
        """Report a request that could not be sent, in its place among the others."""
        self._unreported.append(purchase := _Purchase(request))
        purchase.outcome = refusal

    async def step(self, lease: Lease) -> tuple[BuyRequest, Outcome] | None:
        """Return the first purchase if it is over, and otherwise wait for the daemon's next bytes.

        If this raises Failure, the next step sends the open requests again, on its new lease.
        """
        try:
            for purchase in self._open:
                if purchase.call is None:
                    purchase.call = lease.begin(BUY, purchase.request)
            is_ready = any(purchase.call and purchase.call.ended for purchase in self._open)
            lease.flush()
            if self._unreported[0].outcome is None and not is_ready:
                await lease.advance()
        except Failure:
            for purchase in self._open:
                purchase.call = None
            raise
        for purchase in self._open:
            await purchase.take_reply()
        self._open = [purchase for purchase in self._open if purchase.outcome is None]
        if (outcome := self._unreported[0].outcome) is None:
            return None
        return self._unreported.popleft().request, outcome

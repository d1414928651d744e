"""Follows the purchases whose pages are open, and holds what their tasks have reported so far."""

from contextlib import suppress

import trio
from attrs import Factory, define

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key
from tallynode.node.requester.requester import Requester
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.follow import OutputEvent, ProgressEvent

MAX_FOLLOWED = 32
MAX_OUTPUT_BYTES = 64 << 10  # Only the end of a longer output is shown.
FORGET_AFTER_SECS = 15.0


@define
class Reports:
    """A running task's latest progress, and the end of its output and of its log."""

    fraction: float | None = None
    text: str = ""
    output: bytes = b""
    log: str = ""


@define
class _Followed:
    reports: Reports = Factory(Reports)
    scope: trio.CancelScope = Factory(trio.CancelScope)


class FollowedOrders:
    """Follows an order for as long as a page keeps asking for its reports."""

    def __init__(self, nursery: trio.Nursery, requester: Requester) -> None:
        self._nursery = nursery
        self._requester = requester
        self._followed: dict[tuple[Key, bool], _Followed] = {}

    def reports(self, key: Key, *, with_output: bool) -> Reports:
        if (followed := self._followed.get((key, with_output))) is None:
            if len(self._followed) >= MAX_FOLLOWED:
                return Reports()
            followed = self._followed[key, with_output] = _Followed()
            self._nursery.start_soon(self._follow, key, with_output, followed)
        followed.scope.deadline = trio.current_time() + FORGET_AFTER_SECS
        return followed.reports

    async def _follow(self, key: Key, with_output: bool, followed: _Followed) -> None:
        reports = followed.reports
        with followed.scope:
            with suppress(Refused, JournalUnavailable):
                follower = self._requester.follow(key, output=with_output)
                while events := await follower.next():
                    for event in events:
                        if isinstance(event, ProgressEvent):
                            reports.fraction, reports.text = event.fraction, event.text
                        elif isinstance(event, OutputEvent):
                            reports.output = (reports.output + event.data)[-MAX_OUTPUT_BYTES:]
            # The order has stopped moving. If it moves again, a page follows it afresh.
            await trio.sleep(FORGET_AFTER_SECS)
        del self._followed[key, with_output]

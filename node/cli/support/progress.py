"""Progress lines for the transfer of attachments and results, and for a wait in a queue."""

import time
from typing import TYPE_CHECKING, Generic

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.wire.admin.artifacts import USAGE
from tallynode.wire.admin.endpoint import Endpoint, NoFields, ReplyT, RequestT
from tallynode.wire.admin.orders import SHOW, OrderKey

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient, PendingCall

REDRAW_SECS = 0.5  # The progress line is redrawn this often while nothing happens.
_BAR_WIDTH = 24


def filled_bar(done: int, size: int) -> str:
    filled = _BAR_WIDTH * done // size if size else _BAR_WIDTH
    percent = 100 * done // size if size else 100
    return f"[{'#' * filled:-<{_BAR_WIDTH}}] {percent:3}%"


def bar(label: str, done: int, size: int) -> str:
    amounts = f"{done / 2**20:.1f}/{size / 2**20:.1f} MiB"
    return f"{filled_bar(done, size)} {amounts} {label}"


class _Poller(Generic[RequestT, ReplyT]):
    """Repeats one request to the daemon in the background, and keeps the latest reply."""

    def __init__(
        self, daemon: "AdminClient", endpoint: Endpoint[RequestT, ReplyT], request: RequestT
    ) -> None:
        self._daemon, self._endpoint, self._request = daemon, endpoint, request
        self._pending: PendingCall[ReplyT] | None = None
        self._next_poll_at = 0.0
        self._reply: ReplyT | None = None

    def latest(self) -> ReplyT | None:
        """Return the latest reply, or None if the request failed. This never waits."""
        if self._pending is not None and self._pending.ended:
            try:
                self._reply = self._pending.result()
            except Failure:  # A missing progress line must not stop the command.
                self._reply = None
            self._pending = None
        if self._pending is None and time.monotonic() >= self._next_poll_at:
            self._pending = self._daemon.begin(self._endpoint, self._request)
            self._next_poll_at = time.monotonic() + REDRAW_SECS / 2
        return self._reply


class TransferPoller:
    """Asks the daemon how far it has come with sending or fetching one task's artifacts."""

    def __init__(self, daemon: "AdminClient", task_id: str) -> None:
        self._usage, self._task_id = _Poller(daemon, USAGE, NoFields()), task_id

    def line(self) -> str | None:
        """Return the latest progress bar, or None if nothing is in transfer."""
        usage = self._usage.latest()
        for transfer in usage.transfers if usage else ():
            if transfer.task_id == self._task_id and transfer.size:
                return bar(f"{transfer.direction}ing", transfer.done, transfer.size)
        return None


class PlacePoller:
    """Asks the daemon where one order stands in its provider's queue."""

    def __init__(self, daemon: "AdminClient", peer: str, task_id: str) -> None:
        self._order = _Poller(daemon, SHOW, OrderKey(peer, task_id))

    def line(self) -> str | None:
        order = self._order.latest()
        return f"waiting, unpaid, at place {order.place}" if order and order.place else None


def call_with_progress(
    daemon: "AdminClient", endpoint: Endpoint[RequestT, ReplyT], request: RequestT, task_id: str
) -> ReplyT:
    """Make a request, and show the transfers of the task until the reply comes."""
    call, progress = daemon.begin(endpoint, request), terminal.ProgressLine()
    poller = TransferPoller(daemon, task_id)
    try:
        while not call.ended:
            if progress.is_visible:
                progress.show(poller.line() or "")
            daemon.advance(REDRAW_SECS)
    finally:
        progress.clear()
    return call.result()

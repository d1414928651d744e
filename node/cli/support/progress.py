"""Progress bars for the transfer of attachments and results."""

import time
from typing import TYPE_CHECKING

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.wire.admin.artifacts import USAGE, StoreUsage
from tallynode.wire.admin.endpoint import Endpoint, NoFields, ReplyT, RequestT

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient, PendingCall

# A file travels between the command and the daemon in pieces, several at a time.
PIECE_BYTES = 1 << 20
PIECES_AT_ONCE = 4

REDRAW_SECS = 0.5  # The progress line is redrawn this often while nothing happens.
_BAR_WIDTH = 24


def bar(label: str, done: int, size: int) -> str:
    filled = _BAR_WIDTH * done // size if size else _BAR_WIDTH
    percent = 100 * done // size if size else 100
    amounts = f"{done / 2**20:.1f}/{size / 2**20:.1f} MiB"
    return f"[{'#' * filled:-<{_BAR_WIDTH}}] {percent:3}% {amounts} {label}"


class TransferPoller:
    """Asks the daemon how far it has come with sending or fetching one task's artifacts."""

    def __init__(self, daemon: "AdminClient", task_id: str) -> None:
        self._daemon, self._task_id = daemon, task_id
        self._pending: PendingCall[StoreUsage] | None = None
        self._next_poll_at = 0.0
        self._line: str | None = None

    def line(self) -> str | None:
        """Return the latest progress bar, or None if nothing is in transfer. This never waits."""
        if self._pending is not None and self._pending.ended:
            try:
                transfers = self._pending.result().transfers
            except Failure:  # A missing progress bar must not stop the command.
                transfers = []
            self._pending = self._line = None
            for transfer in transfers:
                if transfer.task_id == self._task_id and transfer.size:
                    self._line = bar(f"{transfer.direction}ing", transfer.done, transfer.size)
        if self._pending is None and time.monotonic() >= self._next_poll_at:
            self._pending = self._daemon.begin(USAGE, NoFields())
            self._next_poll_at = time.monotonic() + REDRAW_SECS / 2
        return self._line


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

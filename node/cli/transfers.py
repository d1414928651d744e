"""Showing how far a transfer has come."""

import time
from typing import TYPE_CHECKING

from tallynode.node.cli import terminal
from tallynode.node.cli.format import Record
from tallynode.node.cli.purchase import TICK_SECS

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient, Exchange

PIECE_BYTES = 1 << 20
PIECES_AT_ONCE = 4
_BAR_WIDTH = 24


def bar(label: str, done: int, size: int) -> str:
    filled = _BAR_WIDTH * done // size if size else _BAR_WIDTH
    percent = 100 * done // size if size else 100
    amounts = f"{done / 2**20:.1f}/{size / 2**20:.1f} MiB"
    return f"[{'#' * filled:-<{_BAR_WIDTH}}] {percent:3}% {amounts} {label}"


class TransferWatch:
    """How far the daemon is with moving a task's artifacts."""

    def __init__(self, daemon: "AdminClient", task_id: str) -> None:
        self._daemon, self._task_id = daemon, task_id
        self._asked: Exchange | None = None
        self._ask_at = 0.0
        self._line: str | None = None

    def line(self) -> str | None:
        if self._asked is not None and self._asked.ended:
            transfers = self._asked.value()["transfers"] if self._asked.status == b"200" else []
            self._asked = self._line = None
            for it in transfers:
                if it["task_id"] == self._task_id and it["size"]:
                    self._line = bar(f"{it['direction']}ing", it["done"], it["size"])
        if self._asked is None and time.monotonic() >= self._ask_at:
            self._asked = self._daemon.begin_get("/v1/artifacts")
            self._ask_at = time.monotonic() + TICK_SECS / 2
        return self._line


def post_watching(daemon: "AdminClient", path: str, request: Record) -> Record:
    exchange, progress = daemon.begin_post(path, **request), terminal.ProgressLine()
    watch = TransferWatch(daemon, request["task_id"])
    try:
        while not exchange.ended:
            if progress.is_visible:
                progress.show(watch.line() or "")
            daemon.advance(TICK_SECS)
    finally:
        progress.clear()
    return dict(exchange.value())

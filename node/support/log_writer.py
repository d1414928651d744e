"""Writes the log from a thread, so that a reader who stops reading cannot stop the daemon."""

import os
import select
import threading

MAX_WAITING_BYTES = 1 << 18
EXIT_WAIT_SECS = 1.0


class BackgroundWriter:
    """A stream of log lines whose `write` never blocks. A line that finds no room is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._reported_lines = 0
        self._waiting = bytearray()
        self._changed = threading.Condition()
        threading.Thread(target=self._write_for_ever, name="log", daemon=True).start()

    def write(self, line: str) -> None:
        data = line.encode(errors="backslashreplace")
        with self._changed:
            if len(self._waiting) + len(data) > MAX_WAITING_BYTES:
                self.dropped_lines += 1
            else:
                self._waiting += data
                self._changed.notify_all()

    def take_unreported(self) -> int:
        """Return how many lines were dropped since the last report, if the log is moving again."""
        if self._waiting:
            return 0
        count, self._reported_lines = self.dropped_lines - self._reported_lines, self.dropped_lines
        return count

    def wait_until_written(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, EXIT_WAIT_SECS)

    def _write_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                # A pipe keeps a write of this size whole, even if other processes write to it too.
                end = self._waiting.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
                data = self._waiting[:end]
            written = self._write(data)
            with self._changed:
                if not written:
                    self.dropped_lines += data.count(b"\n")
                del self._waiting[: written or len(data)]
                self._changed.notify_all()

    def _write(self, data: bytearray) -> int:
        """Return how many bytes were written, which is 0 if the reader has gone for good."""
        while True:
            try:
                return os.write(self._descriptor, data)
            except BlockingIOError:  # Another process has made the shared descriptor non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:
                return 0

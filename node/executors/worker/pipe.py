"""A worker's standard input, through which the daemon learns how far the worker has read.

A worker need not say that it has loaded, or that it has begun a job. Both show in the pipe. Linux
tells how many bytes lie unread there, and a pipe of one page is writable only while it is empty.
"""

import fcntl
import os
import resource
import select
import sys
import termios
from contextlib import suppress

import trio

_SMALL_PIPE_BYTES = resource.getpagesize()
# A long line would pass slowly through one page, so the pipe is enlarged for that line.
_LONG_LINE_BYTES = 1 << 16
_LARGE_PIPE_BYTES = 1 << 20  # The most that Linux lets an ordinary user's pipe hold.
_POLL_SECS = 0.02


class RequestPipe:
    """Writes lines without blocking. A position counts the bytes from the start of the stream."""

    def __init__(self, stream: trio.lowlevel.FdStream) -> None:
        self._descriptor = stream.fileno()
        self._poller = select.poll()
        self._poller.register(self._descriptor, select.POLLOUT)
        self._size = 0
        self._written = 0
        # Bytes that wait for room in the pipe: one request, and each job's cancel and results.
        self._unwritten = bytearray()

    @property
    def end(self) -> int:
        """The position after the last byte that was put."""
        return self._written + len(self._unwritten)

    @property
    def backlog(self) -> int:
        """The number of bytes that wait for room in the pipe."""
        return len(self._unwritten)

    def position(self) -> int:
        """Return the position up to which the worker has read."""
        unread = fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4))
        return self._written - int.from_bytes(unread, sys.byteorder)

    def put(self, data: bytes) -> None:
        self._unwritten += data
        size = _LARGE_PIPE_BYTES if len(self._unwritten) > _LONG_LINE_BYTES else _SMALL_PIPE_BYTES
        if size != self._size:
            # Linux refuses a size that is below the pipe's content or above the user's quota.
            with suppress(OSError):
                self._size = fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, size)
        self._flush()

    def take_back(self, start: int, end: int) -> bool:
        """Remove the bytes between two positions, unless the worker has read some of them.

        The daemon reads the pipe itself. Each byte goes to only one reader, so the worker cannot
        also get what is removed.
        """
        try:
            reader = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            unread = os.read(reader, _LARGE_PIPE_BYTES)
        except BlockingIOError:
            unread = b""
        finally:
            os.close(reader)
        self._written -= len(unread)
        self._unwritten[:0] = unread
        if is_removed := self._written <= start:
            del self._unwritten[start - self._written : end - self._written]
        self._flush()
        return is_removed

    async def wait_until_read(self) -> None:
        """Wait until the worker has read everything. Raises BrokenPipeError if it never will."""
        while self.position() < self.end:
            events = sum(events for _, events in self._poller.poll(0))
            if events & select.POLLERR and self.position() < self.end:
                raise BrokenPipeError
            if events and not self._unwritten and self._size != _SMALL_PIPE_BYTES:
                await trio.sleep(_POLL_SECS)  # A larger pipe is writable before it is empty.
            else:
                await trio.lowlevel.wait_writable(self._descriptor)
            self._flush()

    def _flush(self) -> None:
        if self._unwritten:
            with suppress(BlockingIOError, BrokenPipeError):
                count = os.write(self._descriptor, self._unwritten)
                self._written += count
                del self._unwritten[:count]

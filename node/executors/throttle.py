"""A log that a noisy program cannot flood."""

import logging

import trio

from tallynode.wire.rate_limit import RateLimiter

BURST_LINES = 100
LINES_PER_SEC = 10


class ThrottledLog:
    """Limits the lines from one source, such as one worker, and says how many were dropped.

    The log's handler has a limit too, but shares it among all the sources of one message. Without
    this class, one noisy worker would use that limit up and hide the lines of the others.
    """

    def __init__(self, log: logging.Logger, level: int) -> None:
        self._log = log
        self._level = level
        self._rate = RateLimiter(LINES_PER_SEC, BURST_LINES)
        self._dropped = 0

    def write(self, message: str, *arguments: object) -> None:
        if not self._rate.allows(trio.current_time()):
            self.drop(1)
            return
        note = f" ({self._dropped} lines before this were not logged)" if self._dropped else ""
        self._dropped = 0
        self._log.log(self._level, message + note, *arguments)

    def drop(self, lines: int) -> None:
        """Count lines that the caller has dropped without offering them."""
        self._dropped += lines

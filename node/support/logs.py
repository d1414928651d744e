"""The daemon's log: one line of key=value pairs for each record, on standard error.

The handler limits how often each message template is written, and it is the only such limit. Code
that may log very often therefore needs nothing but a fixed template for each of its messages.
"""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from typing import NoReturn, TextIO

import trio
from attrs import define

from tallynode.wire.rate_limit import RateLimiter

# Fixed by syslog, whose numbers journald reads from the start of a line.
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}

# Chosen by us. One message template may write BURST_LINES lines at once, and as many again in each
# WINDOW_SECS after that.
WINDOW_SECS = 10.0
BURST_LINES = 100
MAX_VALUE_CHARACTERS = 4000

_BARE = re.compile(r"[A-Za-z0-9_.:/@+-]+")


def fields(**values: object) -> dict[str, object]:
    """Make a log call's `extra`: pairs to write after the message. A value of None is left out."""
    return {"fields": values}


def _quoted(value: object) -> str:
    text = str(value)
    if len(text) > MAX_VALUE_CHARACTERS:  # Keep the end too, where a traceback names its cause.
        text = f"{text[: MAX_VALUE_CHARACTERS // 2]}...{text[-MAX_VALUE_CHARACTERS // 2 :]}"
    if _BARE.fullmatch(text):
        return text
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    if not text.isprintable():
        text = "".join(c if c.isprintable() else _escaped(c) for c in text)
    return f'"{text}"'


def _escaped(character: str) -> str:
    """Escape as JSON does, because that is how logfmt parsers read a quoted value."""
    return json.dumps(character)[1:-1]


class LogfmtFormatter(logging.Formatter):
    """Writes a record as one line. For journald, the line has a priority instead of a time."""

    def __init__(self, *, journald: bool) -> None:
        super().__init__()
        self._journald = journald

    def format(self, record: logging.LogRecord) -> str:
        level = record.levelname.lower()
        if self._journald:
            start = f"<{_PRIORITIES.get(level, _PRIORITIES['info'])}>"
        else:
            second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
            start = f"time={second}.{int(record.msecs):03}Z "
        pairs = {"level": level, "msg": record.getMessage(), **getattr(record, "fields", {})}
        if record.exc_info:
            pairs["exception"] = self.formatException(record.exc_info)
        return start + " ".join(f"{k}={_quoted(v)}" for k, v in pairs.items() if v is not None)


@define
class _DroppedLines:
    """The lines of one template that were dropped and have not been reported yet."""

    report_at: float
    level: int
    count: int = 0


class RateLimitedHandler(logging.StreamHandler[TextIO]):
    """Limits the lines of each message template, so that a flood of one message hides no other."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(stream)
        self._clock = clock
        self._limiter = RateLimiter(BURST_LINES / WINDOW_SECS, BURST_LINES)
        self._dropped: dict[str, _DroppedLines] = {}

    def emit(self, record: logging.LogRecord) -> None:
        template, now = str(record.msg), self._clock()
        if self._dropped:
            self._report_due(now)
        if self._limiter.allows(now, template):
            super().emit(record)
        else:
            first = _DroppedLines(now + WINDOW_SECS, record.levelno)
            self._dropped.setdefault(template, first).count += 1

    def report_dropped(self, ahead_secs: float = 0.0) -> None:
        self.acquire()
        try:
            self._report_due(self._clock() + ahead_secs)
        finally:
            self.release()

    def close(self) -> None:
        self.report_dropped(WINDOW_SECS)
        super().close()

    def _report_due(self, now: float) -> None:
        for template, dropped in list(self._dropped.items()):
            if dropped.report_at <= now:
                del self._dropped[template]
                record = logging.LogRecord(
                    __name__, dropped.level, "", 0, "log lines were dropped", None, None
                )
                vars(record).update(fields(dropped=dropped.count, like=template))
                super().emit(record)


def _is_journald(stream: TextIO) -> bool:
    """Child processes inherit $JOURNAL_STREAM, so check that the variable names this stream."""
    status = os.fstat(stream.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def configure(level: str = "info") -> None:
    if sys.stderr is None:  # The process was started with standard error closed.
        return
    handler = RateLimitedHandler(sys.stderr)
    handler.setFormatter(LogfmtFormatter(journald=_is_journald(sys.stderr)))
    # Libraries stay at warning: at debug, the HTTP/2 decoder logs every header.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    set_level(level)


def set_level(level: str) -> None:
    logging.getLogger("tallynode").setLevel(level.upper())


async def keep_reporting_dropped() -> NoReturn:
    """Report dropped lines regularly. Otherwise the report would wait for the next log line."""
    while True:
        await trio.sleep(WINDOW_SECS)
        for handler in logging.getLogger().handlers:
            if isinstance(handler, RateLimitedHandler):
                handler.report_dropped()

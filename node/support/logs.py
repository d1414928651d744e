"""The daemon's log: one line of key=value pairs for each record, on standard error.

The handler limits how often each message template is written, and it is the only such limit. Code
that may log very often therefore needs nothing but a fixed template for each of its messages.
"""

import json
import logging
import os
import re
import stat
import sys
import time
from collections.abc import Callable
from typing import NoReturn, TextIO

import trio
from attrs import define

from tallynode.node.support.log_writer import BackgroundWriter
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


class RateLimitedHandler(logging.StreamHandler[TextIO | BackgroundWriter]):
    """Limits the lines of each message template, so that a flood of one message hides no other."""

    def __init__(
        self, stream: TextIO | BackgroundWriter, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(stream)
        self._clock = clock
        self._limiter = RateLimiter(BURST_LINES / WINDOW_SECS, BURST_LINES)
        self._dropped: dict[str, _DroppedLines] = {}
        self.limited_lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        template, now = str(record.msg), self._clock()
        self._report_due(now)
        if self._limiter.allows(now, template):
            super().emit(record)
        else:
            first = _DroppedLines(now + WINDOW_SECS, record.levelno)
            self._dropped.setdefault(template, first).count += 1
            self.limited_lines += 1

    def report_dropped(self, ahead_secs: float = 0.0) -> None:
        self.acquire()
        try:
            self._report_due(self._clock() + ahead_secs)
        finally:
            self.release()

    def close(self) -> None:
        self.report_dropped(WINDOW_SECS)
        if isinstance(self.stream, BackgroundWriter):
            self.stream.wait_until_written()
        super().close()

    def _report_due(self, now: float) -> None:
        if isinstance(self.stream, BackgroundWriter) and (count := self.stream.take_unreported()):
            self._report(logging.WARNING, count, cause="standard error was not being read")
        for template, dropped in list(self._dropped.items()):
            if dropped.report_at <= now:
                del self._dropped[template]
                self._report(dropped.level, dropped.count, like=template)

    def _report(self, level: int, count: int, **details: str) -> None:
        record = logging.LogRecord(__name__, level, "", 0, "log lines were dropped", None, None)
        vars(record).update(fields(dropped=count, **details))
        super().emit(record)


def _is_journald(stream: TextIO) -> bool:
    """Child processes inherit $JOURNAL_STREAM, so check that the variable names this stream."""
    status = os.fstat(stream.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def configure(level: str = "info") -> None:
    if sys.stderr is None:  # The process was started with standard error closed.
        return
    # A file takes each line at once. A pipe, socket or terminal blocks while nobody reads it.
    descriptor = sys.stderr.fileno()
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    handler = RateLimitedHandler(sys.stderr if is_file else BackgroundWriter(descriptor))
    handler.setFormatter(LogfmtFormatter(journald=_is_journald(sys.stderr)))
    # Libraries stay at warning: at debug, the HTTP/2 decoder logs every header.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    # No line shows a source file, thread or process. The logging manual names these four settings.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    set_level(level)


def set_level(level: str) -> None:
    logging.getLogger("tallynode").setLevel(level.upper())


def _handlers() -> list[RateLimitedHandler]:
    handlers = logging.getLogger().handlers
    return [handler for handler in handlers if isinstance(handler, RateLimitedHandler)]


def dropped_lines() -> dict[str, int]:
    """Return how many lines this process has dropped, for each of the two causes."""
    writers = [handler.stream for handler in _handlers()]
    return {
        "rate_limit": sum(handler.limited_lines for handler in _handlers()),
        "blocked": sum(
            each.dropped_lines for each in writers if isinstance(each, BackgroundWriter)
        ),
    }


def finish() -> None:
    """Give waiting lines a moment to be written, so that they precede a command's last words."""
    for handler in _handlers():
        if isinstance(handler.stream, BackgroundWriter):
            handler.stream.wait_until_written()


async def keep_reporting_dropped() -> NoReturn:
    """Report dropped lines regularly. Otherwise the report would wait for the next log line."""
    while True:
        await trio.sleep(WINDOW_SECS)
        for handler in _handlers():
            handler.report_dropped()

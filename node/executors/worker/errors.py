"""A worker's standard error, which is logged and may say why the worker cannot start."""

import logging
import re
from collections.abc import Iterable

from tallynode.node.executors.worker.protocol import LineSplitter, OverlongLine

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 2048
_MAX_LINES_PER_READ = 100
# Node.js, Java and Go write a stack trace or a version after the line that names the error.
_NAMES_AN_ERROR = re.compile(r"\S*(error|exception|panic|fatal)", re.IGNORECASE)
_PYTHON_TRACEBACK = "Traceback (most recent call last):"


class ErrorLog:
    """Logs a worker's standard error, and keeps the line that best explains a failure."""

    def __init__(self, name: str, secrets: Iterable[str]) -> None:
        self._name = name
        self._secrets = tuple(secrets)
        self._lines = LineSplitter(MAX_LINE_BYTES)
        self._last_line = self._last_error_line = ""
        self._may_quote_a_prompt = False

    @property
    def cause(self) -> str:
        """The line that explains a failure. It is empty once a line could quote a prompt."""
        return "" if self._may_quote_a_prompt else self._last_error_line or self._last_line

    def note_prompt(self) -> None:
        self._may_quote_a_prompt = True

    def feed(self, chunk: bytes) -> str:
        """Log the lines that this chunk completes, and return them without the worker's secrets."""
        texts = []
        lines = list(self._lines.feed(chunk))
        # The log would drop most of a flood anyway, so no time is spent on offering every line.
        if (skipped := len(lines) - _MAX_LINES_PER_READ) > 0:
            log.debug("worker %s: %d lines of standard error were not logged", self._name, skipped)
        for line in lines[-_MAX_LINES_PER_READ:]:
            if data := line.head + b"..." if isinstance(line, OverlongLine) else line.rstrip():
                texts.append(self._add(data.decode(errors="replace")))
        return "".join(f"{text}\n" for text in texts)

    def _add(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        # Standard error may quote a prompt, so it is logged only at the level debug.
        log.debug("worker %s: %r", self._name, text)
        self._last_line = text
        if _NAMES_AN_ERROR.match(text):
            self._last_error_line = text
        elif text == _PYTHON_TRACEBACK:
            self._last_error_line = ""
        return text

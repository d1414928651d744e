"""Why a command failed, and the exit status that says so."""

from enum import IntEnum
from typing import Any


class Exit(IntEnum):
    """The exit statuses of commands. Scripts and the systemd units rely on these numbers."""

    FAILED = 1
    USAGE = 2
    JOURNAL_UNUSABLE = 65
    NO_DAEMON = 69
    JOURNAL_LOCKED = 75
    BAD_CONFIG = 78


class Failure(Exception):
    """An error to show to the user, with a stable `code` for scripts.

    The first line of `detail` says what happened. Further lines say what is safe and what to do.
    """

    def __init__(self, code: str, detail: str, exit_status: Exit = Exit.FAILED) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.exit_status = exit_status
        self.problem: dict[str, Any] = {"code": code, "detail": detail}  # --json prints this.

"""Why a command failed, and the exit status that says so."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any


class Exit(IntEnum):
    """Scripts and the systemd units rely on these."""

    FAILED = 1
    USAGE = 2
    JOURNAL_UNUSABLE = 65
    NO_DAEMON = 69
    JOURNAL_LOCKED = 75
    BAD_CONFIG = 78


class Failure(Exception):
    """The first line of `detail` says what happened; the rest, what is safe and what to do."""

    def __init__(self, code: str, detail: str, exit_status: Exit = Exit.FAILED) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.exit_status = exit_status
        self.problem: dict[str, Any] = {"code": code, "detail": detail}  # For --json.


@contextmanager
def local_failures() -> Iterator[None]:
    """For a command that opens the node's files itself."""
    from tallynode.config.errors import ConfigError
    from tallynode.journal.errors import JournalLocked, JournalUnavailable, JournalUnusable
    from tallynode.node.support.errors import Refused

    try:
        yield
    except ConfigError as error:
        raise Failure("bad_config", str(error), Exit.BAD_CONFIG) from None
    except JournalLocked as error:
        raise Failure("journal_locked", str(error), Exit.JOURNAL_LOCKED) from None
    except JournalUnusable as error:
        raise Failure("journal_unusable", str(error), Exit.JOURNAL_UNUSABLE) from None
    except JournalUnavailable as error:
        raise Failure("journal_unavailable", str(error)) from None
    except Refused as error:
        raise Failure(error.code, str(error)) from None

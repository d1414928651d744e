"""Writing an output that is too large for memory to its job's `result_file`."""

import os

import trio

from tallynode.node.executors.launcher import Outcome

SPILL_BYTES = 1 << 20

NO_RESULT_FILE = Outcome("failed", error="the worker named a result_file that is no regular file")


def unstored(cause: str) -> Outcome:
    return Outcome("failed", error=f"the result could not be stored: {cause}")


class Spool:
    def __init__(self, path: str) -> None:
        self.size = 0
        self.fault: str | None = None  # After one, what comes is dropped.
        self._path = path

    async def write(self, data: bytes | bytearray) -> None:
        """If this is cancelled, none of `data` was taken."""
        if self.fault is None:
            await trio.to_thread.run_sync(self._append, data)
        self.size += len(data)

    def _append(self, data: bytes | bytearray) -> None:
        # The first write makes the file, so nothing that a task has put there is followed.
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        flags |= os.O_APPEND if self.size else os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(self._path, flags, 0o600), "wb") as file:
                file.write(data)
        except OSError as error:
            self.fault = error.strerror or str(error)

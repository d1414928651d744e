"""Writing an output that is too large for memory to its job's `result_file`."""

import os

import trio

SPILL_BYTES = 1 << 20  # An output that grows past this size goes to the file.


class Spool:
    """A result file that is written in pieces. `size` counts the bytes given to `write`."""

    def __init__(self, path: str) -> None:
        self.size = 0
        self.error: str | None = None  # After a write has failed, later data is dropped.
        self._path = path

    async def write(self, data: bytes | bytearray) -> None:
        """Append `data` to the file. If this is cancelled, none of `data` was written."""
        if self.error is None:
            await trio.to_thread.run_sync(self._append, data)
        self.size += len(data)

    def _append(self, data: bytes | bytearray) -> None:
        # The first write must create the file, so that a link that a task put there is refused.
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        flags |= os.O_APPEND if self.size else os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(self._path, flags, 0o600), "wb") as file:
                file.write(data)
        except OSError as error:
            self.error = f"{self._path}: {error.strerror or error}"

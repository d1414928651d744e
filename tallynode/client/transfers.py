"""Moves files between a client and the daemon, in pieces, several of which travel at a time."""

import io
import os
import stat
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import BinaryIO, TypeVar

from msgspec.structs import replace

from tallynode.client.connection import PendingCall
from tallynode.client.failure import Failure
from tallynode.client.pool import Pool
from tallynode.wire.admin import artifacts
from tallynode.wire.admin.artifacts import ArtifactRef, BeginUpload, ByteRange, UploadPiece
from tallynode.wire.admin.endpoint import Endpoint
from tallynode.wire.artifacts import MAX_BYTES, UploadProgress, ref_of

RangeT = TypeVar("RangeT", bound=ByteRange)
File = str | os.PathLike[str]
# This is called with the name of a file, the bytes that the daemon has, and the file's size.
OnProgress = Callable[[str, int, int], None]

PIECE_BYTES = 1 << 20
PIECES_AT_ONCE = 4


def _cannot_attach(file: File, cause: object) -> Failure:
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in os.fspath(file))
    return Failure("bad_attachment", f"cannot attach {shown}: {cause}")


def open_attachment(source: File | bytes) -> BinaryIO:
    """Open a file that can be attached. Raises Failure."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        descriptor = os.open(source, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise _cannot_attach(source, error.strerror) from None
    except ValueError as error:
        raise _cannot_attach(source, error) from None
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES:
        return open(descriptor, "rb")
    os.close(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise _cannot_attach(source, "it is a directory; attach an archive of it")
    if not stat.S_ISREG(status.st_mode):
        raise _cannot_attach(source, "it is not a regular file; save its contents to a file first")
    raise _cannot_attach(source, f"it has {status.st_size} bytes, and the limit is {MAX_BYTES}")


async def upload(pool: Pool, file: BinaryIO, name: str, on_progress: OnProgress | None) -> str:
    """Send the part of a file that the daemon does not have yet, and return its reference."""
    from blake3 import blake3

    hasher, size = blake3(), 0
    file.seek(0)
    while size <= MAX_BYTES and (data := file.read(PIECE_BYTES)):
        hasher.update(data)
        size += len(data)
        await pool.sleep(0)  # Hashing a large file must not hold up an event loop.
    ref = ref_of(hasher.hexdigest())
    changed = _cannot_attach(name, "the file changed while it was being read")
    with pool.lease(PIECES_AT_ONCE) as lease:
        state = await lease.call(artifacts.BEGIN, BeginUpload(ref, size))
        if state.whole:
            return ref
        pending: deque[PendingCall[UploadProgress]] = deque()
        file.seek(state.have)
        for offset in range(state.have, size, PIECE_BYTES):
            data = file.read(min(PIECE_BYTES, size - offset))
            pending.append(lease.begin(artifacts.PIECE, UploadPiece(ref, offset, data)))
            while len(pending) >= PIECES_AT_ONCE or (pending and offset + PIECE_BYTES >= size):
                state = await lease.wait(pending.popleft())
                if on_progress is not None:
                    on_progress(name, state.have, size)
        try:
            if not (await lease.call(artifacts.SEAL, ArtifactRef(ref))).whole:
                raise changed
        except Failure as failure:
            raise changed if failure.code == "corrupt" else failure from None
    return ref


async def read_pieces(
    pool: Pool, endpoint: Endpoint[RangeT, bytes], request: RangeT, ref: str | None
) -> AsyncGenerator[bytes, None]:
    """Yield all the bytes that an endpoint gives one range at a time.

    If `ref` is given, this raises Failure at the end unless the bytes have that hash.
    """
    from blake3 import blake3

    pending: deque[PendingCall[bytes]] = deque()
    hasher, offset = blake3(), 0
    at_once = 1  # Most results fit in the first piece.
    with pool.lease(PIECES_AT_ONCE) as lease:
        while True:
            while len(pending) < at_once:
                piece = replace(request, offset=offset, length=PIECE_BYTES)
                pending.append(lease.begin(endpoint, piece))
                offset += PIECE_BYTES
            data = await lease.wait(pending.popleft())
            hasher.update(data)
            yield data
            if len(data) < PIECE_BYTES:
                break
            at_once = PIECES_AT_ONCE
    if ref not in (None, ref_of(hasher.hexdigest())):
        raise Failure("corrupt", "the daemon's copy of the result is damaged")

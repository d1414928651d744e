"""Uploads a task's attachments, and a prompt that is too long for a request, to the daemon."""

import io
import os
import stat
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, BinaryIO, TypeVar

import click
from msgspec.structs import replace

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import complete_file, read_prompt
from tallynode.node.cli.support.invocation import Invocation
from tallynode.node.cli.support.progress import PIECE_BYTES, PIECES_AT_ONCE, bar
from tallynode.wire.admin.artifacts import BEGIN, PIECE, SEAL, ArtifactRef, BeginUpload, UploadPiece
from tallynode.wire.admin.orders import Attachment, PrepareRequest
from tallynode.wire.artifacts import MAX_BYTES, MAX_PROMPT_BYTES, UploadProgress

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient, PendingCall

WorkT = TypeVar("WorkT", bound=PrepareRequest)

# A prompt of this size fits in one request, even if JSON has to escape every character.
INLINE_PROMPT_BYTES = 128 << 10

attach_option = click.option(
    "--attach",
    multiple=True,
    metavar="FILE",
    shell_complete=complete_file,
    help="Send FILE with the task. Repeat the option for more files.",
)


def _cannot_attach(path: str, cause: object) -> Failure:
    return Failure("bad_attachment", terminal.escape(f"cannot attach {path}: {cause}"))


def _open(path: str) -> BinaryIO:
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise _cannot_attach(path, error.strerror) from None
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES:
        return open(descriptor, "rb")
    os.close(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise _cannot_attach(path, "it is a directory; attach an archive of it")
    if not stat.S_ISREG(status.st_mode):
        raise _cannot_attach(path, "it is not a regular file; save its contents to a file first")
    raise _cannot_attach(path, f"it has {status.st_size} bytes, and the limit is {MAX_BYTES}")


def _upload(
    daemon: "AdminClient", file: BinaryIO, name: str, progress: terminal.ProgressLine
) -> str:
    """Send the part of a file that the daemon does not have yet, and return its reference."""
    from blake3 import blake3

    hasher, size = blake3(), 0
    while size <= MAX_BYTES and (data := file.read(PIECE_BYTES)):
        hasher.update(data)
        size += len(data)
    ref = f"blob:{hasher.hexdigest()}"
    state = daemon.call(BEGIN, BeginUpload(ref, size))
    if state.whole:
        return ref
    changed = _cannot_attach(name, "the file changed while it was being read")
    pending: deque[PendingCall[UploadProgress]] = deque()
    file.seek(state.have)
    for offset in range(state.have, size, PIECE_BYTES):
        data = file.read(min(PIECE_BYTES, size - offset))
        pending.append(daemon.begin(PIECE, UploadPiece(ref, offset, data)))
        while len(pending) >= PIECES_AT_ONCE or (pending and offset + PIECE_BYTES >= size):
            state = daemon.wait(pending.popleft())
            progress.show(bar(f"reading {name}", state.have, size))
    try:
        if not daemon.call(SEAL, ArtifactRef(ref)).whole:
            raise changed
    except Failure as failure:
        raise changed if failure.code == "corrupt" else failure from None
    return ref


def with_inputs(invocation: Invocation, request: WorkT, paths: Sequence[str]) -> WorkT:
    """Upload the files, and return the request with references to them.

    A prompt of `-` is read from standard input, and a long prompt is uploaded like a file.
    """
    prompt, prompt_ref = read_prompt(request.prompt, MAX_PROMPT_BYTES), None
    attachments = []
    progress = terminal.ProgressLine()
    with ExitStack() as stack:
        stack.callback(progress.clear)
        # Every file is opened first, so that a mistyped path is reported before a long upload.
        for path, file in [(path, stack.enter_context(_open(path))) for path in paths]:
            name = os.fsencode(os.path.basename(path)).decode(errors="replace")
            attachments.append(Attachment(_upload(invocation.daemon, file, name, progress), name))
        if len(data := prompt.encode()) > INLINE_PROMPT_BYTES:
            prompt = ""
            prompt_ref = _upload(invocation.daemon, io.BytesIO(data), "the prompt", progress)
    return replace(request, prompt=prompt, prompt_ref=prompt_ref, attachments=tuple(attachments))

"""Attachments and long prompts on their way to the daemon."""

import io
import os
import stat
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, BinaryIO

import click

from tallynode.client.failure import Failure
from tallynode.node.cli import completion, terminal
from tallynode.node.cli.format import Record
from tallynode.node.cli.invocation import Invocation, read_prompt
from tallynode.node.cli.transfers import PIECE_BYTES, PIECES_AT_ONCE, bar

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient, Exchange

# As the daemon has them.
MAX_BYTES = 1 << 30
MAX_PROMPT_BYTES = 32 << 20

INLINE_PROMPT_BYTES = 128 << 10  # Fits a request, however JSON escapes it.

attach_option = click.option(
    "--attach",
    multiple=True,
    metavar="FILE",
    shell_complete=completion.files,
    help="Send FILE with the task. Repeat it for more files.",
)


def _unattachable(path: str, cause: object) -> Failure:
    return Failure("bad_attachment", terminal.escape(f"cannot attach {path}: {cause}"))


def _open(path: str) -> BinaryIO:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not keep us waiting.
    except OSError as error:
        raise _unattachable(path, error.strerror) from None
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES:
        return open(descriptor, "rb")
    os.close(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise _unattachable(path, "it is a directory; attach an archive of it")
    if not stat.S_ISREG(status.st_mode):
        raise _unattachable(path, "it is not a regular file; save it to one first")
    raise _unattachable(path, f"it has {status.st_size} bytes, and the limit is {MAX_BYTES}")


def _upload(
    daemon: "AdminClient", file: BinaryIO, name: str, progress: terminal.ProgressLine
) -> str:
    """Sends only what the daemon does not have yet. Returns the reference."""
    from blake3 import blake3

    hasher, size = blake3(), 0
    while size <= MAX_BYTES and (data := file.read(PIECE_BYTES)):
        hasher.update(data)
        size += len(data)
    ref = f"blob:{hasher.hexdigest()}"
    state = daemon.post("/v1/artifacts/begin", ref=ref, size=size)
    if state["whole"]:
        return ref
    changed = _unattachable(name, "it changed while it was read")
    sent: deque[Exchange] = deque()
    file.seek(state["have"])
    for offset in range(state["have"], size, PIECE_BYTES):
        data = file.read(min(PIECE_BYTES, size - offset))
        sent.append(daemon.begin_put("/v1/artifacts/piece", data, ref=ref, offset=str(offset)))
        while len(sent) >= PIECES_AT_ONCE or (sent and offset + PIECE_BYTES >= size):
            progress.show(
                bar(f"reading {name}", daemon.finish(sent.popleft()).value()["have"], size)
            )
    try:
        if not daemon.post("/v1/artifacts/seal", ref=ref)["whole"]:
            raise changed
    except Failure as failure:
        raise changed if failure.code == "corrupt" else failure from None
    return ref


def inputs(invocation: Invocation, prompt: str, paths: Sequence[str]) -> Record:
    """The fields of a request that say what the work is, once the daemon has its files."""
    prompt = read_prompt(prompt, MAX_PROMPT_BYTES)
    fields: Record = {"prompt": prompt}
    progress = terminal.ProgressLine()
    with ExitStack() as stack:
        stack.callback(progress.clear)
        for path, file in [(path, stack.enter_context(_open(path))) for path in paths]:
            name = os.fsencode(os.path.basename(path)).decode(errors="replace")
            ref = _upload(invocation.daemon, file, name, progress)
            fields.setdefault("attachments", []).append({"ref": ref, "name": name})
        if len(data := prompt.encode()) > INLINE_PROMPT_BYTES:
            ref = _upload(invocation.daemon, io.BytesIO(data), "the prompt", progress)
            fields |= {"prompt": "", "prompt_ref": ref}
    return fields

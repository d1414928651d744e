"""Downloads a task's result from the daemon, to a file or to standard output."""

import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import click
from msgspec.structs import replace

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import complete_file
from tallynode.node.cli.support.invocation import Invocation
from tallynode.node.cli.support.progress import PIECE_BYTES, PIECES_AT_ONCE, bar
from tallynode.wire.admin.artifacts import ByteRange
from tallynode.wire.admin.endpoint import Endpoint
from tallynode.wire.admin.orders import RESULT, BuyReply, FetchedResult, ResultRange

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient, PendingCall

RangeT = TypeVar("RangeT", bound=ByteRange)

output_option = click.option(
    "--output", "-o", metavar="FILE", shell_complete=complete_file, help="Write the result to FILE."
)


def read_pieces(
    daemon: "AdminClient", endpoint: Endpoint[RangeT, bytes], request: RangeT
) -> Iterator[bytes]:
    """Yield all the bytes of a result, which the endpoint gives one range at a time."""
    pending: deque[PendingCall[bytes]] = deque()
    offset = 0
    at_once = 1  # Most results fit in the first piece.
    while True:
        while len(pending) < at_once:
            piece = replace(request, offset=offset, length=PIECE_BYTES)
            pending.append(daemon.begin(endpoint, piece))
            offset += PIECE_BYTES
        data = daemon.wait(pending.popleft())
        yield data
        if len(data) < PIECE_BYTES:
            return
        at_once = PIECES_AT_ONCE


def require_writable(output: str | None) -> None:
    """Check the path of --output before a purchase, so that a mistyped path costs no money."""
    if output is None:
        return
    place = output if os.path.exists(output) else os.path.dirname(output) or "."
    if not output or os.path.isdir(output):
        cause = "it is not the name of a file"
    elif place != output and not os.path.isdir(place):
        cause = "its directory does not exist"
    elif not os.access(place, os.W_OK):
        cause = "this user may not write there; redirect standard output instead"
    else:
        return
    raise Failure("bad_output", terminal.escape(f"cannot write {output}: {cause}"))


def _save(output: str, data: Iterable[bytes], size: int) -> None:
    """Write a regular file atomically. A special file, such as /dev/null, is written directly."""
    is_special = os.path.exists(output) and not os.path.isfile(output)
    target = os.path.realpath(output)
    temporary = (
        output if is_special else os.path.join(os.path.dirname(target), f".tallynode-{os.getpid()}")
    )
    progress, done = terminal.ProgressLine(), 0
    try:
        with open(temporary, "wb") as file:
            for piece in data:
                done += file.write(piece)
                progress.show(bar("saving", done, size))
        if not is_special:
            with suppress(FileNotFoundError):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            os.replace(temporary, target)
    except OSError as error:
        cause = terminal.escape(f"cannot write {output}: {error.strerror}")
        raise Failure("bad_output", cause) from None
    finally:
        progress.clear()
        if not is_special:
            with suppress(OSError):
                os.unlink(temporary)


def _verified(data: Iterable[bytes], ref: str | None) -> Iterator[bytes]:
    from blake3 import blake3

    hasher = blake3()
    for piece in data:
        hasher.update(piece)
        yield piece
    if f"blob:{hasher.hexdigest()}" != ref:
        raise Failure("corrupt", "the daemon's copy of the result is damaged")


def deliver(
    invocation: Invocation, peer: str, reply: BuyReply | FetchedResult, output: str | None
) -> None:
    """Write a result that the daemon has to the file `output`, or else to standard output."""
    data: Iterable[bytes]
    if reply.result is not None:
        data = [reply.result.encode()]
    else:
        data = read_pieces(invocation.daemon, RESULT, ResultRange(peer=peer, task_id=reply.task_id))
    if reply.result_file is not None:
        data = _verified(data, reply.result_ref)
    try:
        if output is not None:
            _save(output, data, reply.result_bytes or 0)
            reply.result_file = os.path.abspath(output)
        elif not invocation.as_json:
            terminal.print_pieces(data)
    finally:
        invocation.answer(reply)

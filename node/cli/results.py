"""Results on their way from the daemon."""

import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli import completion, terminal
from tallynode.node.cli.format import Record
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.node.cli.transfers import PIECE_BYTES, PIECES_AT_ONCE, bar, post_watching

if TYPE_CHECKING:
    from tallynode.client.connection import AdminClient, Exchange

output_option = click.option(
    "--output",
    "-o",
    metavar="FILE",
    shell_complete=completion.files,
    help="Write the result to FILE.",
)


def pieces(daemon: "AdminClient", path: str, **query: str) -> Iterator[bytes]:
    """All that a route with `offset` and `length` has to give."""
    asked: deque[Exchange] = deque()
    offset, ahead = 0, 1
    while True:
        while len(asked) < ahead:
            asked.append(
                daemon.begin_get(path, **query, offset=str(offset), length=str(PIECE_BYTES))
            )
            offset += PIECE_BYTES
        data = daemon.finish(asked.popleft()).body()
        yield data
        if len(data) < PIECE_BYTES:
            return
        ahead = PIECES_AT_ONCE


def require_writable(output: str | None) -> None:
    """Before a purchase, so that a mistyped path costs nothing."""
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
    """A regular file appears whole or not at all."""
    direct = os.path.exists(output) and not os.path.isfile(output)  # Such as /dev/null.
    target = os.path.realpath(output)
    draft = output if direct else os.path.join(os.path.dirname(target), f".tallynode-{os.getpid()}")
    progress, done = terminal.ProgressLine(), 0
    try:
        with open(draft, "wb") as file:
            for piece in data:
                done += file.write(piece)
                progress.show(bar("saving", done, size))
        if not direct:
            with suppress(FileNotFoundError):
                os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
            os.replace(draft, target)
    except OSError as error:
        cause = terminal.escape(f"cannot write {output}: {error.strerror}")
        raise Failure("bad_output", cause) from None
    finally:
        progress.clear()
        if not direct:
            with suppress(OSError):
                os.unlink(draft)


def _verified(data: Iterable[bytes], ref: str) -> Iterator[bytes]:
    from blake3 import blake3

    hasher = blake3()
    for piece in data:
        hasher.update(piece)
        yield piece
    if f"blob:{hasher.hexdigest()}" != ref:
        raise Failure("corrupt", "the daemon's copy of the result is damaged")


def deliver(invocation: Invocation, peer: str, answer: Record, output: str | None) -> None:
    """Answer with a result that the daemon has: to `output`, or else to standard output."""
    data: Iterable[bytes]
    if answer["result"] is not None:
        data = [answer["result"].encode()]
    else:
        data = pieces(invocation.daemon, "/v1/orders/result", peer=peer, task_id=answer["task_id"])
    if answer["result_file"] is not None:
        data = _verified(data, answer["result_ref"])
    try:
        if output is not None:
            _save(output, data, answer["result_bytes"])
            answer["result_file"] = os.path.abspath(output)
        elif not invocation.as_json:
            terminal.print_pieces(data)
    finally:
        invocation.answer(answer)


@command("fetch")
@click.argument("peer", type=text, shell_complete=completion.peers)
@click.argument("task_id", type=text)
@output_option
def fetch(invocation: Invocation, peer: str, task_id: str, output: str | None) -> None:
    """Print a completed order's whole result.

    A blob: result is fetched from the provider and verified. The same command again resumes.
    """
    require_writable(output)
    answer = post_watching(
        invocation.daemon, "/v1/orders/fetch", {"peer": peer, "task_id": task_id}
    )
    deliver(invocation, peer, answer, output)

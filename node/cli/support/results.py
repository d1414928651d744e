"""Downloads a task's result from the daemon, to a file or to standard output."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import complete_file
from tallynode.node.cli.support.invocation import Invocation
from tallynode.node.cli.support.progress import bar
from tallynode.wire.admin.orders import RESULT, BuyReply, FetchedResult, ResultRange

if TYPE_CHECKING:
    from tallynode.node.cli.support.following import LivePrinter

output_option = click.option(
    "--output", "-o", metavar="FILE", shell_complete=complete_file, help="Write the result to FILE."
)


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


def save(output: str, data: Iterable[bytes], size: int) -> None:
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


def pieces_of(
    invocation: Invocation, peer: str, reply: BuyReply | FetchedResult
) -> Iterable[bytes]:
    if reply.result is not None:
        return [reply.result.encode()]
    wanted = ResultRange(peer=peer, task_id=reply.task_id)
    return invocation.client.pieces(RESULT, wanted, reply.result_file and reply.result_ref)


def deliver(
    invocation: Invocation,
    peer: str,
    reply: BuyReply | FetchedResult,
    output: str | None,
    printer: "LivePrinter | None" = None,
) -> None:
    """Write a result that the daemon has to the file `output`, or else to standard output.

    What `printer` has printed of the result is not printed again.
    """
    data = pieces_of(invocation, peer, reply)
    try:
        if output is not None:
            save(output, data, reply.result_bytes or 0)
            reply.result_file = os.path.abspath(output)
        elif not invocation.as_json:
            (printer.print_rest if printer else terminal.print_pieces)(data)
    finally:
        invocation.answer(reply)

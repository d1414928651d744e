"""Writing the input of a command or a hook, and collecting its output."""

import codecs
from contextlib import closing, suppress
from typing import Literal

import trio
from attrs import frozen

from tallynode.node.executors.launcher import (
    MAX_LIVE_OUTPUT_BYTES,
    Log,
    Output,
    Report,
    ignore_event,
)
from tallynode.node.executors.process import (
    LINGER_SECS,
    ChildProcess,
    read_remaining,
    wait_for_exit,
)
from tallynode.node.executors.spool import SPILL_BYTES, Spool

STDERR_TAIL_BYTES = 2048


@frozen
class Captured:
    """What a process wrote, how it exited, and the limit that stopped it, if one did."""

    returncode: int | None
    output: bytes
    stderr_tail: str
    stopped_by: Literal["deadline", "overflow"] | None


async def capture(
    child: ChildProcess,
    document: bytes,
    *,
    deadline: float,
    max_output_bytes: int,
    on_overflow: Literal["stop", "truncate"],
    cancel: trio.Event,
    spool: Spool | None = None,
    report: Report = ignore_event,
) -> Captured:
    """Write `document` to the child, and collect the child's output until the child exits.

    When this returns or is cancelled, the child's whole process group has ended. With a `spool`,
    a large output is written to the spool, and only the part not yet written there is returned.
    `report` is given the child's output and standard error as they come.
    """
    output, error_tail = bytearray(), bytearray()
    stopped_by: Literal["deadline", "overflow"] | None = None
    running = trio.CancelScope(deadline=deadline)
    output_closed = trio.Event()
    error_text = codecs.getincrementaldecoder("utf-8")("replace")

    def add_output(chunk: bytes | bytearray) -> None:
        nonlocal stopped_by
        size = len(output) + (spool.size if spool else 0)
        room = max_output_bytes - size
        output.extend(chunk[:room])
        if size < MAX_LIVE_OUTPUT_BYTES and chunk and room:
            report(Output(bytes(chunk[:room])))
        if len(chunk) > room and on_overflow == "stop":
            stopped_by = stopped_by or "overflow"
            running.cancel()

    def add_errors(chunk: bytes | bytearray) -> None:
        error_tail.extend(chunk[-STDERR_TAIL_BYTES:])
        del error_tail[:-STDERR_TAIL_BYTES]
        if text := error_text.decode(chunk):
            report(Log(text))

    async def write_input() -> None:
        # A program is free to exit without reading its input.
        with closing(child.stdin), suppress(trio.BrokenResourceError):
            await child.stdin.send_all(document)

    async def read_output() -> None:
        async for chunk in child.stdout:
            add_output(chunk)
            if spool and len(output) > SPILL_BYTES:
                await spool.write(output)
                output.clear()
                if spool.error:
                    running.cancel()
        output_closed.set()

    async def read_errors() -> None:
        async for chunk in child.stderr:
            add_errors(chunk)

    async def watch_cancel() -> None:
        await cancel.wait()
        running.cancel()

    with closing(child):
        async with trio.open_nursery() as nursery:
            for task in (write_input, read_output, read_errors, watch_cancel):
                nursery.start_soon(task)
            try:
                with running:
                    await wait_for_exit(child.process)
                    if not output_closed.is_set():
                        running.deadline = trio.current_time() + LINGER_SECS
                        await output_closed.wait()
                if child.process.poll() is None:
                    stopped_by = stopped_by or "deadline"
            finally:
                await child.end()
            nursery.cancel_scope.cancel()
        add_output(read_remaining(child.stdout))
        add_errors(read_remaining(child.stderr))
    return Captured(
        child.process.returncode, bytes(output), error_tail.decode(errors="replace"), stopped_by
    )

"""Feeding one short-lived child and collecting what it writes."""

from contextlib import closing, suppress
from typing import Literal

import trio
from attrs import frozen

from tallynode.node.executors.process import LINGER_SECS, Child, remainder, wait_for_exit
from tallynode.node.executors.spool import SPILL_BYTES, Spool

STDERR_TAIL_BYTES = 2048


@frozen
class Captured:
    returncode: int | None
    output: bytes
    stderr_tail: str
    cut_short: Literal["deadline", "overflow"] | None


async def capture(
    child: Child,
    document: bytes,
    *,
    deadline: float,
    max_output_bytes: int,
    on_overflow: Literal["stop", "truncate"],
    cancel: trio.Event,
    spool: Spool | None = None,
) -> Captured:
    """However this returns or is cancelled, the child's group has ended.

    With a `spool`, the output returned is only what follows that which the spool has taken.
    """
    output, tail = bytearray(), bytearray()
    cut_short: Literal["deadline", "overflow"] | None = None
    running = trio.CancelScope(deadline=deadline)
    output_closed = trio.Event()

    def take_output(chunk: bytes | bytearray) -> None:
        nonlocal cut_short
        room = max_output_bytes - len(output) - (spool.size if spool else 0)
        output.extend(chunk[:room])
        if len(chunk) > room and on_overflow == "stop":
            cut_short = cut_short or "overflow"
            running.cancel()

    def take_errors(chunk: bytes | bytearray) -> None:
        tail.extend(chunk[-STDERR_TAIL_BYTES:])
        del tail[:-STDERR_TAIL_BYTES]

    async def feed() -> None:
        with closing(child.stdin), suppress(trio.BrokenResourceError):  # It need not read.
            await child.stdin.send_all(document)

    async def read_output() -> None:
        async for chunk in child.stdout:
            take_output(chunk)
            if spool and len(output) > SPILL_BYTES:
                await spool.write(output)
                output.clear()
                if spool.fault:
                    running.cancel()
        output_closed.set()

    async def read_errors() -> None:
        async for chunk in child.stderr:
            take_errors(chunk)

    async def watch_cancel() -> None:
        await cancel.wait()
        running.cancel()

    with closing(child):
        async with trio.open_nursery() as nursery:
            for task in (feed, read_output, read_errors, watch_cancel):
                nursery.start_soon(task)
            try:
                with running:
                    await wait_for_exit(child.process)
                    if not output_closed.is_set():
                        running.deadline = trio.current_time() + LINGER_SECS
                        await output_closed.wait()
                if child.process.poll() is None:
                    cut_short = cut_short or "deadline"
            finally:
                await child.end()
            nursery.cancel_scope.cancel()
        take_output(remainder(child.stdout))
        take_errors(remainder(child.stderr))
    return Captured(
        child.process.returncode, bytes(output), tail.decode(errors="replace"), cut_short
    )

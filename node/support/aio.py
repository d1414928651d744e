"""Small helpers for trio: retry pauses, interruptible waits, and work that outlives its caller."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.node.support.errors import Refused

log = logging.getLogger(__name__)

T = TypeVar("T")


def backoff(first: float, longest: float) -> Iterator[float]:
    """Yield the pauses between retries, in seconds. Each is twice the last, up to `longest`."""
    pause = first
    while True:
        yield pause
        pause = min(pause * 2, longest)


async def retry_on(error: type[Exception], call: Callable[[], Awaitable[T]]) -> T:
    """Repeat `call`, with growing pauses, for as long as it raises `error`."""
    pauses = backoff(0.1, 5)
    while True:
        try:
            return await call()
        except error:
            await trio.sleep(next(pauses))


@asynccontextmanager
async def move_on_when(event: trio.Event) -> AsyncIterator[None]:
    """Cancel the body when `event` is set, as `trio.move_on_after` does when a time has passed."""
    async with trio.open_nursery() as nursery:

        async def watch() -> None:
            await event.wait()
            nursery.cancel_scope.cancel()

        nursery.start_soon(watch)
        yield
        nursery.cancel_scope.cancel()


async def detached(nursery: trio.Nursery, work: Callable[[], Awaitable[T]]) -> T:
    """Run `work` in `nursery` and return its result. Cancelling the caller ends only the wait.

    An exception from `work` is raised in the caller, or is logged if the caller was cancelled.
    """
    done = trio.Event()
    results: list[T] = []
    errors: list[Exception] = []
    abandoned = False

    async def run() -> None:
        try:
            results.append(await work())
        except Exception as error:  # noqa: BLE001 - the error belongs to the caller.
            errors.append(error)
            if abandoned:
                _log_unclaimed(error)
        done.set()

    nursery.start_soon(run)
    try:
        await done.wait()
    except trio.Cancelled:
        abandoned = True
        if errors:  # The work failed after the cancellation, and before this task ran again.
            _log_unclaimed(errors[0])
        raise
    if errors:
        raise errors[0]
    return results[0]


def _log_unclaimed(error: Exception) -> None:
    if isinstance(error, Refused | JournalUnavailable):  # These are not bugs, so need no traceback.
        log.warning("a step was refused after its caller had stopped waiting: %s", error)
    else:
        log.error("a step failed after its caller had stopped waiting", exc_info=error)

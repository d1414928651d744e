"""Small helpers for trio: retry pauses, interruptible waits, and work that outlives its caller."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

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
    """Run `work` in `nursery` and return its result. Cancelling the caller ends only the wait."""
    done = trio.Event()
    results: list[T] = []
    errors: list[Exception] = []

    async def run() -> None:
        try:
            results.append(await work())
        except Exception as error:  # noqa: BLE001 - the error belongs to the caller.
            errors.append(error)
        done.set()

    nursery.start_soon(run)
    await done.wait()
    if errors:
        raise errors[0]
    return results[0]

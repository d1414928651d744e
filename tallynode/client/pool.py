"""The connections of one client, which it opens when needed and reuses.

The client's logic is written once, as coroutines that wait only through `Lease.advance` and
`Pool.sleep`. With an `AsyncPool`, these wait in the event loop of asyncio or trio. With a plain
`Pool`, they block the thread and never suspend, so the coroutines run with no event loop at all.
"""

import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tallynode.client.connection import AdminClient, PendingCall
from tallynode.client.failure import Failure
from tallynode.wire.admin.endpoint import Endpoint, ReplyT, RequestT

if TYPE_CHECKING:
    import anyio

# The daemon closes a connection that has been idle for 60 s, so an older one is not reused.
MAX_IDLE_SECS = 30.0
# Every task that waits on a shared connection wakes for each reply, so only this many share one.
SHARED_CALLS = 64
WRITE_WAIT_SECS = 0.05  # While the socket is full, replies are still read this often.


class _Connection:
    """A connection that one thread uses at a time."""

    def __init__(self, admin: AdminClient) -> None:
        self.admin = admin
        self.leased_calls = 0
        self._used_at = time.monotonic()
        self._process = os.getpid()

    def has_room_for(self, calls: int) -> bool:
        return not self.leased_calls

    def is_usable(self) -> bool:
        if not self.leased_calls:
            # A forked process must not use the socket that it shares with its parent.
            if self._process != os.getpid() or time.monotonic() > self._used_at + MAX_IDLE_SECS:
                return False
            with suppress(Failure):
                self.admin.advance(0)  # This notices that the daemon has stopped or restarted.
        return self.admin.failure is None

    def release(self, calls: int) -> None:
        self.leased_calls -= calls
        self._used_at = time.monotonic()

    def flush(self) -> None:
        self.admin.flush()

    async def advance(self) -> None:
        self.admin.advance()


class _SharedConnection(_Connection):
    """A connection that several tasks share. One task reads, and the others wait for that task."""

    _reading: "tuple[anyio.CancelScope, anyio.Event] | None" = None

    def has_room_for(self, calls: int) -> bool:
        return not self.leased_calls or self.leased_calls + calls <= SHARED_CALLS

    def flush(self) -> None:
        was_full = self.admin.has_unsent_bytes
        self.admin.flush()
        if self._reading is not None and self.admin.has_unsent_bytes and not was_full:
            self._reading[0].cancel()  # The reading task must wait for room in the socket instead.

    async def advance(self) -> None:
        import anyio

        admin = self.admin
        if admin.failure is not None:
            raise admin.failure
        self.flush()
        if self._reading is not None:
            await self._reading[1].wait()
            return
        is_full = admin.has_unsent_bytes
        timeout = WRITE_WAIT_SECS if is_full else admin.secs_until_ping()
        wait, has_read = self._reading = anyio.move_on_after(timeout), anyio.Event()
        try:
            with wait:
                await (anyio.wait_writable if is_full else anyio.wait_readable)(admin.fileno())
            admin.advance(0)
        finally:
            self._reading = None
            has_read.set()


class Lease:
    """The use of a connection for some calls. Calls that are open at the end are abandoned."""

    def __init__(self, pool: "Pool", connection: _Connection) -> None:
        self._pool = pool
        self._connection = connection
        self._calls: list[PendingCall[Any]] = []

    def begin(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> PendingCall[ReplyT]:
        self._pool.require_allowed(endpoint)
        call = self._connection.admin.begin(endpoint, request)
        self._calls = [*(earlier for earlier in self._calls if not earlier.ended), call]
        return call

    def flush(self) -> None:
        """Send the calls that have been begun, as far as that needs no wait."""
        self._connection.flush()

    async def advance(self) -> None:
        """Wait until some call may have made progress. Raises Failure."""
        await self._connection.advance()

    async def wait(self, call: PendingCall[ReplyT]) -> ReplyT:
        while not call.ended:
            await self.advance()
        return call.result()

    async def call(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT:
        return await self.wait(self.begin(endpoint, request))

    def abandon_calls(self) -> None:
        for call in self._calls:
            self._connection.admin.abandon(call)


class Pool:
    """Connections for threads. `start_command` is what an error suggests if no daemon runs."""

    _connection_type = _Connection

    def __init__(
        self, socket: Path, start_command: str, allowed: Collection[Endpoint[Any, Any]] | None
    ) -> None:
        self._allowed = None if allowed is None else frozenset(map(str, allowed))
        self._socket = socket
        self._start_command = start_command
        self._connections: list[_Connection] = []
        # The garbage collector may end an abandoned iterator's lease while this lock is held.
        self._lock = threading.RLock()
        self.answered_at: float | None = None  # The monotonic time of the daemon's latest bytes.

    def require_allowed(self, endpoint: Endpoint[Any, Any]) -> None:
        if self._allowed is not None and str(endpoint) not in self._allowed:
            raise PermissionError(f"this client is not allowed to call {endpoint}")

    @contextmanager
    def lease(self, calls: int = 1) -> Iterator[Lease]:
        """Reserve room for this many open calls on one connection. Raises Failure."""
        with self._lock:
            connection = self._find(calls) or self._connect()
            connection.leased_calls += calls
        lease = Lease(self, connection)
        try:
            yield lease
        except KeyboardInterrupt:
            self._discard(connection)  # The interrupt may have left a frame half processed.
            raise
        finally:
            with self._lock:
                lease.abandon_calls()
                connection.release(calls)
                if (answered_at := connection.admin.answered_at) is not None:
                    self.answered_at = max(answered_at, self.answered_at or answered_at)
                if connection not in self._connections:
                    self._discard(connection)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251 - This pool has no event loop to block.

    def close(self) -> None:
        """Close the idle connections. Each of the others is closed when its leases have ended."""
        for connection in list(self._connections):
            self._discard(connection)

    def _find(self, calls: int) -> _Connection | None:
        for connection in list(self._connections):
            if connection.has_room_for(calls):
                if connection.is_usable():
                    return connection
                self._discard(connection)
        return None

    def _connect(self) -> _Connection:
        connection = self._connection_type(AdminClient(self._socket, self._start_command))
        self._connections.append(connection)
        return connection

    def _discard(self, connection: _Connection) -> None:
        with self._lock:
            if connection in self._connections:
                self._connections.remove(connection)
            if not connection.leased_calls:
                connection.admin.close()


class AsyncPool(Pool):
    """Connections for the tasks of one event loop, which may be asyncio's or trio's."""

    _connection_type = _SharedConnection

    async def sleep(self, seconds: float) -> None:
        import anyio

        await anyio.sleep(seconds)

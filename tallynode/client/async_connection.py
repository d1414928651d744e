"""The admin socket as a door reaches it: from trio, and only on the routes that the door names."""

import json
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar, overload

import trio

from tallynode.client.connection import AdminClient
from tallynode.client.failure import Exit, Failure
from tallynode.wire.admin.endpoint import Endpoint, NoFields, ReplyT, RequestT

T = TypeVar("T")

# Calls at once. Those that wait for a peer have their own, so that they never hold up a reading.
MAX_LOCAL_CALLS = 8
MAX_PEER_CALLS = 32
_LOCAL = ("/v1/conversations", "/v1/orders/show", "/v1/status")


class AsyncAdminClient:
    """Each call has a connection of its own, so none outlives a restart of the daemon.

    Calls raise Failure. Cancelling one stops only the wait for its answer.
    """

    def __init__(self, socket: Path, routes: Collection[str], start: str = "tallynode run") -> None:
        self._socket = socket
        self._routes = routes
        self._start = start
        self._local = trio.CapacityLimiter(MAX_LOCAL_CALLS)
        self._with_peer = trio.CapacityLimiter(MAX_PEER_CALLS)

    @overload
    async def call(self, endpoint: Endpoint[NoFields, ReplyT]) -> ReplyT: ...

    @overload
    async def call(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT: ...

    async def call(self, endpoint: Endpoint[Any, ReplyT], request: Any = None) -> ReplyT:
        """Send one request, and return its reply."""
        return await self._call(
            endpoint.method, endpoint.path, lambda client: client.call(endpoint, request)
        )

    async def get(self, path: str, **query: object) -> Any:
        return json.loads(await self.get_bytes(path, **query))

    async def get_bytes(self, path: str, **query: object) -> bytes:
        given = {name: str(value) for name, value in query.items() if value is not None}
        return await self._call("GET", path, lambda client: client.get_bytes(path, **given))

    async def post(self, path: str, **fields: object) -> Any:
        return await self._call("POST", path, lambda client: client.post(path, **fields))

    async def put(self, path: str, body: bytes, **query: str) -> Any:
        return await self._call(
            "PUT", path, lambda client: client.finish(client.begin_put(path, body, **query)).value()
        )

    async def _call(self, method: str, path: str, request: Callable[[AdminClient], T]) -> T:
        if f"{method} {path}" not in self._routes:
            raise PermissionError(f"this door has no way to {method} {path}")

        def call() -> T:
            try:
                client = AdminClient(self._socket, self._start)
            except OSError as error:  # Out of descriptors, for one.
                raise Failure("daemon_unreachable", str(error), Exit.NO_DAEMON) from None
            with closing(client):
                return request(client)

        limiter = self._local if path.startswith(_LOCAL) else self._with_peer
        return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)

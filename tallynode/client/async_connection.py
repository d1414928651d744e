"""A client of the admin socket for programs that run under trio, such as the front ends."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any, overload

import trio

from tallynode.client.connection import AdminClient
from tallynode.client.failure import Exit, Failure
from tallynode.wire.admin.endpoint import Endpoint, NoFields, ReplyT, RequestT

# These limit the calls in progress. Calls that may wait for a peer have a separate limit, so that
# they never delay a call that the daemon can answer by itself.
MAX_LOCAL_CALLS = 8
MAX_PEER_CALLS = 32
_LOCAL_PATH_PREFIXES = ("/v1/conversations", "/v1/orders/show", "/v1/status")


class AsyncAdminClient:
    """Calls the endpoints in `allowed`, and refuses to call any other endpoint.

    Each call runs in a thread with a connection of its own, so a restart of the daemon affects only
    the calls in progress. `start_command` is what an error suggests when no daemon is running.
    """

    def __init__(
        self,
        socket: Path,
        allowed: Collection[Endpoint[Any, Any]],
        start_command: str = "tallynode run",
    ) -> None:
        self._socket = socket
        self._allowed = {(endpoint.method, endpoint.path) for endpoint in allowed}
        self._start_command = start_command
        self._local_calls = trio.CapacityLimiter(MAX_LOCAL_CALLS)
        self._peer_calls = trio.CapacityLimiter(MAX_PEER_CALLS)

    @overload
    async def call(self, endpoint: Endpoint[NoFields, ReplyT]) -> ReplyT: ...

    @overload
    async def call(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT: ...

    async def call(self, endpoint: Endpoint[Any, ReplyT], request: Any = None) -> ReplyT:
        """Send one request, and return its reply or raise Failure.

        Cancelling a call ends only the wait. The daemon may still carry the request out.
        """
        if (endpoint.method, endpoint.path) not in self._allowed:
            raise PermissionError(f"this client is not allowed to call {endpoint}")

        def call_blocking() -> ReplyT:
            try:
                client = AdminClient(self._socket, self._start_command)
            except OSError as error:  # For example, the process has run out of file descriptors.
                raise Failure("daemon_unreachable", str(error), Exit.NO_DAEMON) from None
            with closing(client):
                return client.call(endpoint, request)

        is_local = endpoint.path.startswith(_LOCAL_PATH_PREFIXES)
        limiter = self._local_calls if is_local else self._peer_calls
        return await trio.to_thread.run_sync(call_blocking, abandon_on_cancel=True, limiter=limiter)

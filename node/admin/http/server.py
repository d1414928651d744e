"""The admin server: accepts connections and keeps each one's faults to itself."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import trio

from tallynode.node.admin.http import openapi
from tallynode.node.admin.http.access import Access, access_of
from tallynode.node.admin.http.connection import serve_connection, turn_away
from tallynode.node.admin.http.listener import AdminSocketError, listening
from tallynode.node.admin.http.routing import JSON, NoParams, Raw, Route, Router
from tallynode.wire import json_codec

__all__ = ["AdminSocketError", "serve_admin"]

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
MAX_GUEST_CONNECTIONS = 32  # For each lesser level of access, so that none shuts the operator out.


def _with_openapi(routes: Sequence[Route[Any, Any]]) -> list[Route[Any, Any]]:
    @cache
    def made() -> Raw:
        return Raw(json_codec.encode(openapi.describe(table)), JSON)

    async def describe(_: NoParams) -> Raw:
        return made()

    own = Route("GET", "/v1/openapi.json", "This document.", NoParams, Raw, describe, describe)
    table = [*routes, own]
    return table


async def serve_admin(
    path: Path,
    routes: Sequence[Route[Any, Any]],
    read_group: int | None = None,
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `routes` on the unix socket `path` until cancelled."""
    router = Router(_with_openapi(routes))
    connections: Counter[Access] = Counter()

    async def serve(stream: trio.SocketStream) -> None:
        access = access_of(stream, read_group)
        limit = MAX_CONNECTIONS if access is Access.FULL else MAX_GUEST_CONNECTIONS
        if connections[access] >= limit:
            with suppress(trio.BrokenResourceError):
                await turn_away(stream, f"{limit} connections are open already")
            return
        connections[access] += 1
        try:
            await serve_connection(stream, router, access)
        except* (trio.BrokenResourceError, ConnectionError):
            pass  # The client hung up.
        except* Exception:  # The boundary: nothing on one connection may end another.
            log.exception("an admin connection failed")
        finally:
            connections[access] -= 1

    with listening(path, read_group) as sock:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
        task_status.started()
        await trio.serve_listeners(serve, [listener])

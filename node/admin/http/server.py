"""The admin server: it accepts connections, and keeps a fault in one from affecting the others."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import trio

from tallynode.node.admin.http import openapi
from tallynode.node.admin.http.access import AccessLevel, access_of
from tallynode.node.admin.http.connection import reject_connection, serve_connection
from tallynode.node.admin.http.listener import listening
from tallynode.node.admin.http.routing import Route, Router, Routes
from tallynode.wire import json_codec
from tallynode.wire.admin.endpoint import NoFields
from tallynode.wire.admin.status import OPENAPI

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
# Each lower level of access has this limit separately, so that nobody can shut the operator out.
MAX_UNPRIVILEGED_CONNECTIONS = 32


def _with_openapi(routes: Sequence[Route[Any, Any]]) -> Routes:
    @cache
    def document() -> bytes:
        return json_codec.encode(openapi.describe(table))

    async def describe(_: NoFields) -> bytes:
        return document()

    table: Routes = [*routes, Route(OPENAPI, describe, read_only_handler=describe)]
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
    connections: Counter[AccessLevel] = Counter()

    async def serve(stream: trio.SocketStream) -> None:
        access = access_of(stream, read_group)
        limit = MAX_CONNECTIONS if access is AccessLevel.FULL else MAX_UNPRIVILEGED_CONNECTIONS
        if connections[access] >= limit:
            with suppress(trio.BrokenResourceError):
                await reject_connection(stream, f"{limit} connections are open already")
            return
        connections[access] += 1
        try:
            await serve_connection(stream, router, access)
        except* (trio.BrokenResourceError, ConnectionError):
            pass  # The client hung up.
        except* Exception:  # A bug on one connection must not end the other connections.
            log.exception("an admin connection failed")
        finally:
            connections[access] -= 1

    with listening(path, read_group) as sock:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
        task_status.started()
        await trio.serve_listeners(serve, [listener])

"""Serving several calls in one. Each goes to the handler that it would reach by itself."""

from collections.abc import Mapping

import trio

from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc import series
from tallynode.wire.rpc.frames import BAD_REQUEST, NOT_FOUND, OK, Response, request_limit

# The answer to the first call waits this long for the others. The caller makes the rest again.
PATIENCE_SECS = 2.0


async def serve_series(handlers: Mapping[str, Handler], request: Request) -> Response:
    try:
        parts = series.read_request(request.body)
    except Malformed:
        return Response(BAD_REQUEST, b"the body is not a series of calls")
    if any(it.service == series.SERVICE or it.service not in handlers for it in parts):
        return Response(NOT_FOUND, b"no such service")
    for it in parts:
        size = len(it.body) + sum(len(name) + len(value) for name, value in it.headers)
        if size > request_limit(it.service):
            return Response(BAD_REQUEST, b"a request is too large for its service")
    peer, entity, trust, host = request.peer, request.entity, request.trust, request.host
    responses = []
    with trio.CancelScope() as scope:
        for part in parts:
            call = Request(peer, entity, part.body, part.headers, trust, host)
            responses.append(await handlers[part.service](call))
            if responses[-1].status != OK:
                break
            if len(responses) == 1:
                scope.relative_deadline = PATIENCE_SECS
    return Response(OK, series.write_reply(responses))

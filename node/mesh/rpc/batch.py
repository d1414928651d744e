"""Serves `tally.series`: several calls in one request, each run by its usual handler."""

from collections.abc import Mapping

import trio

from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc import series
from tallynode.wire.rpc.frames import BAD_REQUEST, NOT_FOUND, OK, Response, request_limit
from tallynode.wire.transport.packet import MAX_EVENT_BYTES

# Once the first call has its response, the later calls get this long. The reply then goes out
# without the unfinished calls, and the caller makes those calls again.
LATER_CALLS_TIMEOUT_SECS = 2.0


async def serve_series(handlers: Mapping[str, Handler], request: Request) -> Response:
    """Run the calls in order, and stop after the first whose status is not OK."""
    try:
        calls = series.read_request(request.body)
    except Malformed:
        return Response(BAD_REQUEST, b"the body is not a series of calls")
    if any(call.service == series.SERVICE or call.service not in handlers for call in calls):
        return Response(NOT_FOUND, b"no such service")
    if len(request.body) > MAX_EVENT_BYTES:  # Every RPC service takes a request up to this size.
        for call in calls:
            size = len(call.body) + sum(len(name) + len(value) for name, value in call.headers)
            if size > request_limit(call.service):
                return Response(BAD_REQUEST, b"a request is too large for its service")
    responses = []
    with trio.CancelScope() as scope:
        for call in calls:
            inner = request.with_call(call.body, call.headers)
            responses.append(await handlers[call.service](inner))
            if responses[-1].status != OK:
                break
            if len(responses) == 1:
                scope.relative_deadline = LATER_CALLS_TIMEOUT_SECS
    return Response(OK, series.write_reply(responses))

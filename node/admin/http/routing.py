"""Finds the route for a request, decodes its fields, and turns the outcome into a response."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from http import HTTPStatus
from typing import Any, Generic
from urllib.parse import parse_qsl

import msgspec
from attrs import frozen

from tallynode.config.errors import ConfigError
from tallynode.journal.errors import JournalUnavailable, JournalUnusable
from tallynode.node.admin.http.access import AccessLevel
from tallynode.node.support.errors import Refused
from tallynode.wire import json_codec
from tallynode.wire.admin.endpoint import PROBLEM_JSON, Endpoint, ProblemDetails, ReplyT, RequestT
from tallynode.wire.errors import Malformed

log = logging.getLogger(__name__)

MAX_QUERY_FIELDS = 64
_NOT_FOUND_CODES = ("no_such_task", "no_such_order", "no_output", "unknown_peer")


@frozen
class LineStream:
    """A reply of JSON lines that are sent as they come. Each chunk holds one or more whole lines.

    The connection asks for the first chunk before any other task can run.
    """

    chunks: AsyncGenerator[bytes, None]


@frozen
class Route(Generic[RequestT, ReplyT]):
    """An endpoint and its handler.

    A caller with read-only access gets `read_only_handler`, and is refused if the route has none.
    """

    endpoint: Endpoint[RequestT, ReplyT]
    handler: Callable[[RequestT], Awaitable[ReplyT | LineStream]]
    read_only_handler: Callable[[RequestT], Awaitable[ReplyT | LineStream]] | None = None


Routes = list[Route[Any, Any]]


@frozen
class Response:
    """An HTTP response. If it has `chunks`, they are sent in place of `body`."""

    status: int
    content_type: str
    body: bytes
    headers: tuple[tuple[str, str], ...] = ()
    chunks: AsyncGenerator[bytes, None] | None = None


class Problem(Exception):
    """An error reply with an HTTP status. A handler raises it."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = HTTPStatus(status)
        self.code = code
        self.detail = detail
        self.extensions: dict[str, object] = {}  # These become further members of the reply.

    def response(self, *headers: tuple[str, str]) -> Response:
        # A detail may quote a file name that is not UTF-8.
        detail = self.detail.encode(errors="backslashreplace").decode()
        details = ProblemDetails(self.status.phrase, self.status.value, detail, self.code)
        body = json_codec.encode(msgspec.structs.asdict(details) | self.extensions)
        return Response(self.status.value, PROBLEM_JSON, body, headers)


# A handler may raise these errors. Any other exception is a bug.
EXPECTED_ERRORS = (Problem, Refused, ConfigError, JournalUnavailable, JournalUnusable)


def problem_for(error: Exception) -> Problem:
    """Choose the status and code of the reply to one of EXPECTED_ERRORS."""
    match error:
        case Problem():
            return error
        case Refused(code=code):
            return Problem(404 if code in _NOT_FOUND_CODES else 409, code, str(error))
        case ConfigError():
            return Problem(422, "bad_config", str(error))
        case _:
            return Problem(503, "journal_unavailable", str(error))


def _decode_query(query: bytes, request_type: type[RequestT]) -> RequestT:
    try:
        pairs = parse_qsl(
            query.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_QUERY_FIELDS
        )
    except UnicodeError:
        raise Malformed("the query is not UTF-8") from None
    except ValueError:
        raise Malformed(f"the query has more than {MAX_QUERY_FIELDS} fields") from None
    fields: dict[str, str] = {}
    for name, value in pairs:
        if name in fields:
            raise Malformed(f"the field `{name}` is given twice")
        fields[name] = value
    # Every value in a query is text, so numbers and booleans have to be converted from text.
    return msgspec.convert(fields, request_type, strict=False)


def _decode_request(endpoint: Endpoint[RequestT, Any], query: bytes, body: bytes) -> RequestT:
    """Refuse fields in the wrong place, because ignoring them would change what was asked."""
    try:
        if endpoint.method == "GET":
            if body:
                raise Malformed("GET takes its fields in the query, not in a body")
            return _decode_query(query, endpoint.request)
        if endpoint.method == "PUT":
            return msgspec.structs.replace(_decode_query(query, endpoint.request), data=body)
        if query:
            raise Malformed(f"{endpoint.method} takes its fields in a JSON body, not in the query")
        return json_codec.decode(body or b"{}", endpoint.request)
    except (Malformed, msgspec.ValidationError) as error:
        raise Problem(400, "bad_request", str(error)) from None


class Router:
    """Answers requests from a table of routes, after checking the caller's access."""

    def __init__(self, routes: Iterable[Route[Any, Any]]) -> None:
        self._paths: dict[str, dict[str, Route[Any, Any]]] = {}
        for route in routes:
            methods = self._paths.setdefault(route.endpoint.path, {})
            if methods.setdefault(route.endpoint.method, route) is not route:
                raise ValueError(f"{route.endpoint} is in the route table twice")

    async def respond(
        self, method: str, target: bytes, body: bytes, access: AccessLevel
    ) -> Response:
        """Answer one request. Every error becomes a problem reply."""
        if access is AccessLevel.NONE:
            detail = "this socket is for the daemon's user, root and [admin] read_group, not tasks"
            return Problem(403, "forbidden", detail).response()
        raw_path, _, query = target.partition(b"?")
        path = raw_path.decode(errors="backslashreplace")
        if (methods := self._paths.get(path)) is None:
            detail = f"there is no route {path!r}; GET /v1/openapi.json lists them"
            return Problem(404, "unknown_route", detail).response()
        if (route := methods.get(method)) is None:
            allowed = ", ".join(methods)
            detail = f"{path} takes {allowed}, not {method!r}"
            return Problem(405, "wrong_method", detail).response(("allow", allowed))
        handler = route.handler if access is AccessLevel.FULL else route.read_only_handler
        if handler is None:
            detail = f"you have read-only access; {method} {path} is for the daemon's user and root"
            return Problem(403, "read_only", detail).response()
        content_type = route.endpoint.content_type
        try:
            reply = await handler(_decode_request(route.endpoint, query, body))
            if isinstance(reply, LineStream):
                return Response(200, content_type, b"", chunks=reply.chunks)
            encoded = reply if isinstance(reply, bytes) else msgspec.json.encode(reply)
            return Response(200, content_type, encoded)
        except EXPECTED_ERRORS as error:
            return problem_for(error).response()
        except Exception:  # A bug in one handler must fail only its own request.
            log.exception("%s %s failed", method, path)
            detail = "the daemon failed on this request; its log has the cause"
            return Problem(500, "internal_error", detail).response()

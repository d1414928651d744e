"""The route table's vocabulary, and the way from one request to its reply."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from http import HTTPStatus
from typing import Any, Generic, TypeVar
from urllib.parse import parse_qsl

import msgspec
from attrs import frozen

from tallynode.node.admin.http.access import Access
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed

log = logging.getLogger(__name__)

JSON = "application/json"
PROBLEM_JSON = "application/problem+json"
NDJSON = "application/x-ndjson"
MAX_QUERY_FIELDS = 64

P = TypeVar("P", bound=msgspec.Struct)
R = TypeVar("R")


class NoParams(msgspec.Struct, forbid_unknown_fields=True):
    """For a route that takes nothing."""


@frozen
class Raw:
    """A reply that is sent as it is."""

    body: bytes
    content_type: str


@frozen
class Endless:
    """A reply of JSON lines. Its first chunk is asked for before any other task runs."""

    chunks: AsyncGenerator[bytes, None]


@frozen
class Route(Generic[P, R]):
    """`params` is filled from the query string for GET, and from the JSON body for POST.

    For PUT it is filled from the query string, and its `data` is the body.
    """

    method: str
    path: str
    summary: str
    params: type[P]
    reply: type[R]  # A Struct, sent as JSON, or Raw, or Endless.
    handler: Callable[[P], Awaitable[R]]
    for_readers: Callable[[P], Awaitable[R]] | None = None  # Without it, they are refused.
    line: Any = None  # The type of each line of an Endless reply.


class ProblemDetails(msgspec.Struct):
    """An error, as in RFC 9457. Scripts match `code`; people read `detail`."""

    title: str
    status: int
    detail: str
    code: str


@frozen
class Response:
    status: int
    content_type: str
    body: bytes
    headers: tuple[tuple[str, str], ...] = ()
    chunks: AsyncGenerator[bytes, None] | None = None  # In place of `body`.


class Problem(Exception):
    """Raised by a handler to answer with an error."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = HTTPStatus(status)
        self.code = code
        self.detail = detail
        self.extensions: dict[str, object] = {}  # More members of the reply.

    def response(self, *headers: tuple[str, str]) -> Response:
        # A detail may quote a file name that is not UTF-8.
        detail = self.detail.encode(errors="backslashreplace").decode()
        details = ProblemDetails(self.status.phrase, self.status.value, detail, self.code)
        body = json_codec.encode(msgspec.structs.asdict(details) | self.extensions)
        return Response(self.status.value, PROBLEM_JSON, body, headers)


def _from_query(query: bytes, kind: type[P]) -> P:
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
    # Everything in a query is text, so numbers and booleans are read from it.
    return msgspec.convert(fields, kind, strict=False)


def _params(route: Route[P, Any], query: bytes, body: bytes) -> P:
    """Input in the wrong place is refused: ignoring it would do something else than was asked."""
    try:
        if route.method == "GET":
            if body:
                raise Malformed("GET takes its fields in the query, not in a body")
            return _from_query(query, route.params)
        if route.method == "PUT":
            return msgspec.structs.replace(_from_query(query, route.params), data=body)
        if query:
            raise Malformed(f"{route.method} takes its fields in a JSON body, not in the query")
        return json_codec.decode(body or b"{}", route.params)
    except (Malformed, msgspec.ValidationError) as error:
        raise Problem(400, "bad_request", str(error)) from None


class Router:
    def __init__(self, routes: Iterable[Route[Any, Any]]) -> None:
        self._paths: dict[str, dict[str, Route[Any, Any]]] = {}
        for route in routes:
            if self._paths.setdefault(route.path, {}).setdefault(route.method, route) is not route:
                raise ValueError(f"{route.method} {route.path} is in the route table twice")

    async def respond(self, method: str, target: bytes, body: bytes, access: Access) -> Response:
        """Answer one request. Whatever goes wrong becomes a problem reply."""
        if access is Access.NONE:
            detail = "this socket is for the daemon's user, root and [admin] read_group"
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
        if (handler := route.handler if access is Access.FULL else route.for_readers) is None:
            detail = f"you have read-only access; {method} {path} is for the daemon's user and root"
            return Problem(403, "read_only", detail).response()
        try:
            reply = await handler(_params(route, query, body))
            if isinstance(reply, Endless):
                return Response(200, NDJSON, b"", chunks=reply.chunks)
            if isinstance(reply, Raw):
                return Response(200, reply.content_type, reply.body)
            return Response(200, JSON, json_codec.encode(reply))
        except Problem as problem:
            return problem.response()
        except Exception:  # The boundary: a fault in one handler fails that request alone.
            log.exception("%s %s failed", method, path)
            detail = "the daemon failed on this request; its log has the cause"
            return Problem(500, "internal_error", detail).response()

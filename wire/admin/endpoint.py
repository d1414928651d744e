"""How an endpoint is declared, and what all requests and error replies have in common."""

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

JSON = "application/json"
JSON_LINES = "application/x-ndjson"
PROBLEM_JSON = "application/problem+json"
OCTET_STREAM = "application/octet-stream"

RequestT = TypeVar("RequestT", bound=Struct)
ReplyT = TypeVar("ReplyT")
_ReplyT_co = TypeVar("_ReplyT_co", covariant=True)

Text = Annotated[str, Meta(max_length=4096)]


# This is not an attrs class, because importing attrs would slow the start of every command.
class Endpoint(Generic[RequestT, _ReplyT_co]):
    """One method and path of the admin API, with the types of its request and its reply.

    A GET sends the request's fields in the query string, and a POST sends them as a JSON body. A
    PUT sends the field `data` as the body, and the other fields in the query string.

    A reply of type `bytes` is sent as it is. If `content_type` is JSON_LINES, the reply is a stream
    of lines, and `reply` is the type of one line. Any other reply is one JSON value.
    """

    def __init__(
        self,
        method: Literal["GET", "POST", "PUT"],
        path: str,
        request: type[RequestT],
        reply: type[_ReplyT_co],
        summary: str,
        content_type: str = JSON,
    ) -> None:
        self.method = method
        self.path = path
        self.request = request
        self.reply = reply
        self.summary = summary
        self.content_type = content_type

    def __repr__(self) -> str:
        return f"{self.method} {self.path}"


class AdminRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The base of requests. An unknown field is refused, so that a misspelling is noticed."""


class NoFields(AdminRequest):
    """The request of an endpoint that takes no fields."""


class PageRequest(AdminRequest):
    """Asks for one page of a list. `after` is the `next` of the previous page."""

    after: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200


class ProblemDetails(Struct):
    """An error, as in RFC 9457. Scripts match `code`, and people read `detail`."""

    title: str
    status: int
    detail: str
    code: str

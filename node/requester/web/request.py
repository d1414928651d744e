"""Checks the request that `fetch` is asked to pay for, and names the server that it goes to."""

from contextlib import suppress
from urllib.parse import quote, urlsplit

from msgspec.structs import replace

from tallynode.config.addresses import service_url
from tallynode.journal.orders import Order, WebRequest
from tallynode.node.support.errors import Refused
from tallynode.wire import json_codec
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.admin.fetch import MAX_DATA_BYTES, FetchRequest
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.signing import digest

_DEFAULT_PORTS = {"http": 80, "https": 443}
_URL_PUNCTUATION = "%/:=&?+!$,;'@()*[]"  # Any other punctuation in a URL is percent-encoded.


def origin_of(url: str) -> str:
    """Return the scheme, host and port of a URL that may be paid. Raises ValueError."""
    parts = urlsplit(service_url(url))
    if "@" in parts.netloc:
        raise ValueError("must have no user or password")
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


def provider_id(url: str) -> int:
    """Return the id under which the orders for a URL's origin are stored. Raises Refused."""
    try:
        return int(digest(b"tally.fetch.origin@1", origin_of(url).encode())[:16], 16)
    except ValueError as error:
        raise Refused("bad_url", f"the URL {error}") from None


def read_request(wanted: FetchRequest, task_id: str) -> tuple[int, Brief, WebRequest]:
    """Return the provider, brief and request of the order for a fetch. Raises Refused."""
    url, data = quote(wanted.url.strip().partition("#")[0], _URL_PUNCTUATION), wanted.data
    provider = provider_id(url)
    if why := reasons.invalid_brief(Brief(task_id, "")):
        raise Refused("brief_unfit", why)
    content_type = None
    if data is not None:
        if len(data.encode()) > MAX_DATA_BYTES:
            raise Refused("too_large", f"the data may have at most {MAX_DATA_BYTES} bytes")
        content_type = wanted.content_type or _content_type_of(data)
    method = wanted.method or ("GET" if data is None else "POST")
    # The service is listed and logged, so it leaves out the query, which may hold a key or input.
    brief = Brief(task_id, data or "", service=urlsplit(url).path or "/")
    return provider, brief, WebRequest(url, origin_of(url), method, content_type)


def _content_type_of(data: str) -> str:
    with suppress(Malformed):
        if isinstance(json_codec.parse(data.encode()), dict | list):
            return "application/json"
    return "text/plain; charset=utf-8"


def require_same_request(order: Order, brief: Brief, request: WebRequest) -> None:
    """Refuse to use an existing order's task id for another request."""
    if order.web is None or (order.brief, replace(order.web, result_url=None)) != (brief, request):
        message = f"task id {brief.task_id!r} already names another request to this server"
        raise Refused("task_id_conflict", message)

"""HTTP requests to servers that the operator named. A URL may hold a key, so none is shown."""

import logging
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import trio
from attrs import Factory, frozen

if TYPE_CHECKING:
    import httpx

MAX_REPLY_BYTES = 4 << 20
TIMEOUT_SECS = 15.0
LONGEST_RETRY_AFTER_SECS = 300


class NoReply(Exception):
    """A request got no usable reply. `sent` is False only if the server cannot have seen it."""

    def __init__(self, message: str, *, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent


class ReplyTooLong(NoReply):
    """The server has answered, but with more than the client reads."""


@frozen
class HttpReply:
    """A server's reply, with the values of its Retry-After and Location headers if it had them."""

    status: int
    body: bytes
    retry_after: str | None = None
    location: str | None = None
    headers: Mapping[str, str] = Factory(dict)  # Every header, by its name in lower case.

    @property
    def wait_secs(self) -> int:
        """How long the server has asked its client to wait, or 0 if it has not asked."""
        if not re.fullmatch("[0-9]{1,9}", self.retry_after or ""):
            return 0
        return min(int(self.retry_after or 0), LONGEST_RETRY_AFTER_SECS)


class Web(Protocol):
    """Makes HTTP requests. A simulation passes a stand-in."""

    async def __call__(
        self,
        method: str,
        url: str,
        *,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = ...,
    ) -> HttpReply:
        """Make one request. Raises NoReply."""


async def no_web(method: str, url: str, **request: object) -> HttpReply:
    raise NoReply("this node has no HTTP client", sent=False)


class Http(trio.abc.AsyncResource):
    """An HTTP client that follows no redirect. It imports httpx only for its first request."""

    def __init__(self, max_reply_bytes: int = MAX_REPLY_BYTES) -> None:
        self._max_reply_bytes = max_reply_bytes
        self._clients: dict[bool, httpx.AsyncClient] = {}

    async def request(
        self,
        method: str,
        url: str,
        *,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = TIMEOUT_SECS,
    ) -> HttpReply:
        import httpx

        request_headers = {"accept-encoding": "identity", **(headers or {})}
        if body is not None:
            request_headers.setdefault("content-type", "application/json")
        try:
            client = self._client(secure=url.lower().startswith("https:"))
        except (ImportError, OSError, ValueError, httpx.InvalidURL):
            # The error's text is left out, because a proxy's URL may hold a secret.
            why = "the environment names a proxy or SSL_CERT_FILE that cannot be used"
            raise NoReply(why, sent=False) from None
        client.cookies.clear()  # Otherwise servers could fill this node's memory with cookies.
        try:
            with trio.move_on_after(timeout):
                async with client.stream(
                    method, url, content=body, headers=request_headers
                ) as response:
                    data = bytearray()
                    async for chunk in response.aiter_raw():
                        data += chunk
                        if len(data) > (limit := self._max_reply_bytes):
                            raise ReplyTooLong(f"its reply is longer than {limit} bytes")
                    found = dict(response.headers)
                    retry_after, location = found.get("retry-after"), found.get("location")
                    return HttpReply(
                        response.status_code, bytes(data), retry_after, location, found
                    )
        except (httpx.InvalidURL, UnicodeError):
            raise NoReply("its URL is not valid", sent=False) from None
        except httpx.ConnectError as error:  # This text comes from the system or TLS, with no URL.
            raise NoReply(f"no connection: {error}", sent=False) from None
        except (httpx.HTTPError, OSError) as error:
            raise NoReply(f"the connection failed ({type(error).__name__})") from None
        raise NoReply(f"no reply in {timeout:g} s")

    def _client(self, *, secure: bool) -> "httpx.AsyncClient":
        import httpx

        if secure not in self._clients:
            for name in ("httpx", "httpcore"):  # These libraries log every URL.
                logging.getLogger(name).setLevel(logging.WARNING)
            # Plain HTTP is for this host only, so it needs no certificates and takes no proxy.
            self._clients[secure] = httpx.AsyncClient(timeout=None, verify=secure, trust_env=secure)
        return self._clients[secure]

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.aclose()

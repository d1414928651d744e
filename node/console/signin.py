"""One-time links, and the sign-ins that they create.

Both are kept only in memory, so a restart signs everybody out.
"""

from collections.abc import Callable
from hashlib import sha256
from typing import TypeVar

from attrs import field, frozen

from tallynode.config.model import HostPort
from tallynode.journal.values import SECOND
from tallynode.node.market.context import Caller
from tallynode.wire.admin.console import LoginLink

LINK_SECS = 5 * 60
SIGN_IN_SECS = 12 * 3600
MAX_KEPT = 256  # This limits links and sign-ins separately. Past it, the oldest is dropped.


@frozen
class Link:
    """A sign-in link that has not been used yet."""

    caller: Caller
    expires_at: int


@frozen
class SignIn:
    """The session of one signed-in browser."""

    caller: Caller
    expires_at: int
    digest: bytes  # The SHA-256 of the session cookie.
    csrf: str
    # The random path under which this session's pages are. Browsers send a cookie to every port of
    # a host, so the cookie is restricted to this path, which other local servers cannot guess.
    base: str
    # What each recent form achieved, until the page that follows the form has shown it.
    notices: dict[str, str] = field(factory=dict, eq=False)

    @property
    def name(self) -> str:
        if self.caller is None:
            return "Operator"
        return self.caller.id.decode() if self.caller.kind == "local" else str(self.caller)

    @property
    def home(self) -> str:
        return self.base + ("/overview" if self.caller is None else "/inbox")


T = TypeVar("T", Link, SignIn)


def _digest(token: str) -> bytes:
    """Tokens are looked up by digest, so that the timing of a lookup reveals no token."""
    return sha256(token.encode()).digest()


def _keep(kept: dict[bytes, T], token: str, item: T) -> None:
    kept[_digest(token)] = item
    if len(kept) > MAX_KEPT:
        del kept[next(iter(kept))]


class SignIns:
    """Issues sign-in links, and keeps the sessions of the browsers that have used one."""

    def __init__(self, now_ns: Callable[[], int], random: Callable[[int], bytes]) -> None:
        self.address: HostPort | None = None  # This is set once the console listens.
        self._now = now_ns
        self._random = random
        self._links: dict[bytes, Link] = {}
        self._current: dict[bytes, SignIn] = {}

    def create_link(self, caller: Caller) -> tuple[str, Link]:
        token, link = self._random(24).hex(), Link(caller, self._now() + LINK_SECS * SECOND)
        _keep(self._links, token, link)
        return token, link

    def login_link(self, caller: Caller) -> LoginLink:
        """Make a link as the admin API returns it."""
        token, link = self.create_link(caller)
        return LoginLink(f"http://{self.address}/login/{token}", link.expires_at // SECOND)

    def redeem(self, token: str) -> tuple[str, SignIn] | None:
        """Use up a link. Return the cookie and the sign-in, or None if the link is not valid."""
        link = self._links.pop(_digest(token), None)
        if link is None or link.expires_at <= self._now():
            return None
        cookie, csrf, prefix = (self._random(size).hex() for size in (24, 24, 8))
        expires_at = self._now() + SIGN_IN_SECS * SECOND
        sign_in = SignIn(link.caller, expires_at, _digest(cookie), csrf, f"/c/{prefix}")
        _keep(self._current, cookie, sign_in)
        return cookie, sign_in

    def find(self, cookie: str) -> SignIn | None:
        found = self._current.get(_digest(cookie))
        return found if found and self.is_valid(found) else None

    def is_valid(self, sign_in: SignIn) -> bool:
        return sign_in.digest in self._current and self._now() < sign_in.expires_at

    def end(self, sign_in: SignIn) -> None:
        self._current.pop(sign_in.digest, None)

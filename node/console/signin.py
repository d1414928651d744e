"""One-time links, and the sign-ins that they become. In memory: a restart signs everybody out."""

from collections.abc import Callable
from hashlib import sha256
from typing import TypeVar

from attrs import frozen

from tallynode.config.model import HostPort
from tallynode.journal.values import SECOND
from tallynode.node.market.context import Caller

LINK_SECS = 5 * 60
SIGN_IN_SECS = 12 * 3600
MAX_KEPT = 256  # Of links, and of sign-ins. One more ends the oldest.


@frozen
class Link:
    caller: Caller
    expires_at: int


@frozen
class SignIn:
    caller: Caller
    expires_at: int
    digest: bytes
    csrf: str
    # Browsers send a cookie to every port of a host. This one is set for a path that other
    # servers on the machine cannot guess, so they never receive it.
    base: str


T = TypeVar("T", Link, SignIn)


def _digest(token: str) -> bytes:
    """Tokens are looked up by digest, so that the time taken says nothing about them."""
    return sha256(token.encode()).digest()


def _keep(kept: dict[bytes, T], token: str, item: T) -> None:
    kept[_digest(token)] = item
    if len(kept) > MAX_KEPT:
        del kept[next(iter(kept))]


class SignIns:
    def __init__(self, now_ns: Callable[[], int], random: Callable[[int], bytes]) -> None:
        self.address: HostPort | None = None  # Once the console listens.
        self._now = now_ns
        self._random = random
        self._links: dict[bytes, Link] = {}
        self._current: dict[bytes, SignIn] = {}

    def invite(self, caller: Caller) -> tuple[str, Link]:
        token, link = self._random(24).hex(), Link(caller, self._now() + LINK_SECS * SECOND)
        _keep(self._links, token, link)
        return token, link

    def redeem(self, token: str) -> tuple[str, SignIn] | None:
        """The cookie and the sign-in, for the first to bring a link in time."""
        link = self._links.pop(_digest(token), None)
        if link is None or link.expires_at <= self._now():
            return None
        cookie, csrf, place = (self._random(size).hex() for size in (24, 24, 8))
        until = self._now() + SIGN_IN_SECS * SECOND
        sign_in = SignIn(link.caller, until, _digest(cookie), csrf, f"/c/{place}")
        _keep(self._current, cookie, sign_in)
        return cookie, sign_in

    def find(self, cookie: str) -> SignIn | None:
        found = self._current.get(_digest(cookie))
        return found if found and self.holds(found) else None

    def holds(self, sign_in: SignIn) -> bool:
        return sign_in.digest in self._current and self._now() < sign_in.expires_at

    def end(self, sign_in: SignIn) -> None:
        self._current.pop(sign_in.digest, None)

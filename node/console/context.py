"""The types that every page uses: its definition, a request for it, and its data sources."""

import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from attrs import frozen
from starlette.types import ASGIApp

from tallynode.config.model import Config
from tallynode.journal import admissions, orders
from tallynode.journal.writer import Journal
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.console.amounts import Unit, unit_of
from tallynode.node.console.catalog import MeshCatalog
from tallynode.node.console.following import FollowedOrders
from tallynode.node.console.forms import Form, field_error
from tallynode.node.console.search import Search
from tallynode.node.console.signin import SignIn
from tallynode.node.market.market import Market
from tallynode.node.market.markets import Markets
from tallynode.node.market.operations import Operation, P, R
from tallynode.node.market.rpc.client import OutcomeUnknown
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.observe.gauges import Gauges
from tallynode.node.provider.provider import Provider
from tallynode.node.requester.requester import Requester
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import AsAnyone, AsProfile

# Everything about the node that a template shows. An open page is refreshed when this changes.
PageData = dict[str, Any]

MAX_NOTICES = 16
MAX_NEWER_PAGES = 40  # A URL remembers the way back through this many pages of a list.


@frozen(kw_only=True)
class Backend:
    """The parts of the node that the console shows. `config` returns the current config."""

    journal: Journal
    mesh: Mesh
    artifacts: ArtifactStore
    market: Market | None
    markets: Markets
    provider: Provider
    requester: Requester
    config: Callable[[], Config]
    now_ns: Callable[[], int]
    read_gauges: Callable[[], Gauges]
    sales: Search[admissions.Key, admissions.Admission]
    purchases: Search[orders.Key, orders.Order]
    followed: FollowedOrders
    catalog: MeshCatalog


@frozen
class PageRequest:
    """A request from a signed-in user, with the profile as which that user is acting."""

    backend: Backend
    sign_in: SignIn
    profile: str | None
    path: str  # The page's path, without the part that belongs to the sign-in.
    path_params: Mapping[str, str]
    query: Mapping[str, str]
    is_polling: bool = False  # The request only checks for changes, and nobody sees its data.

    @property
    def is_operator(self) -> bool:
        return self.sign_in.caller is None

    @property
    def at(self) -> int | None:
        """The peer whose market the pages show, or None for this node's own market.

        Only the operator can use a peer's market. That is the default on a node that hosts none.
        """
        chosen = self.query.get("at", "")
        if not self.is_operator:
            return None
        if re.fullmatch("[0-9]{1,20}", chosen) and int(chosen) < 2**64:
            return int(chosen)
        return None if self.backend.market else self.backend.markets.memberships().peer

    @property
    def is_market_operator(self) -> bool:
        return self.is_operator and self.at is None

    @property
    def item_id(self) -> str:
        """The id of the task or listing in the URL."""
        return self.path_params["item_id"]

    @property
    def max_file_bytes(self) -> int:
        """The most that the files of one form may have together."""
        limits = self.backend.config().artifacts
        return min(limits.max_bytes, limits.max_bytes_per_peer)

    def unit(self, network: str | None, asset: str | None) -> Unit:
        return unit_of(self.backend.config().assets, network, asset)

    def url(self, path: str, **query: object) -> str:
        """Return a page's URL, for the same market and profile unless `at` or `as` is given.

        A query parameter whose value is None is left out.
        """
        query = {"as": self.profile, "at": self.query.get("at"), **query}
        pairs = {name: value for name, value in query.items() if value is not None}
        return self.sign_in.base + quote(path, "/:") + (f"?{urlencode(pairs)}" if pairs else "")

    def same_page(self, path: str, /, **changes: object) -> str:
        """Return the URL of the current page, whose path is `path`, with its filters and cursor."""
        query = {**self.query, "done": None, **changes}
        pairs = {name: value for name, value in query.items() if value is not None}
        return self.sign_in.base + quote(path, "/:") + (f"?{urlencode(pairs)}" if pairs else "")

    def older_page(self, path: str, cursor: str) -> str:
        """Return the URL of a list's next page. `newer` keeps the cursors of the pages before."""
        trail = [*self.query.get("newer", "").split(), *self.query.get("after", "").split()]
        return self.same_page(path, after=cursor, newer=" ".join(trail[-MAX_NEWER_PAGES:]) or None)

    def newer_page(self, path: str) -> str:
        *trail, cursor = self.query.get("newer", "").split() or [""]
        return self.same_page(path, after=cursor or None, newer=" ".join(trail) or None)

    def done(self, url: str, notice: str) -> str:
        """Return `url`, changed so that its page shows `notice` once. A form handler returns it."""
        token, notices = secrets.token_hex(4), self.sign_in.notices
        notices[token] = notice
        if len(notices) > MAX_NOTICES:
            del notices[next(iter(notices))]
        address, mark, fragment = url.partition("#")
        return f"{address}{'&' if '?' in address else '?'}done={token}{mark}{fragment}"

    def take_notice(self) -> str | None:
        return self.sign_in.notices.pop(self.query.get("done", ""), None)

    def require_profile(self) -> None:
        if self.profile is None:
            raise Refused("bad_request", "choose a profile first")

    async def perform(
        self, operation: Operation[P, R], key: str | None = None, **fields: object
    ) -> R:
        """Perform a market operation as this user and profile. `key` is the idempotency key."""
        if (at := self.at) is None and self.backend.market is None:
            raise Refused("no_such_market", "this node hosts no market")
        if issubclass(operation.params, AsProfile):
            self.require_profile()
        if issubclass(operation.params, AsProfile | AsAnyone):
            fields["as"] = self.profile
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            # Every value in a query or a form is text, so `strict=False` parses the numbers.
            params = msgspec.convert(given, operation.params, strict=False)
        except msgspec.ValidationError as error:
            raise field_error(error) from None
        try:
            return await self.backend.markets.perform(
                at, operation, params, self.sign_in.caller, key
            )
        except OutcomeUnknown:
            why = "the market did not answer; send the form again, which cannot act twice"
            raise Refused("outcome_unknown", why) from None


@frozen
class Page:
    """One page of the console: its path, its template, its data and its form handler.

    A form is posted to the page that contains it, so that the page can be shown again with an error
    and with what the user typed.
    """

    path: str
    template: str
    read: Callable[[PageRequest], Awaitable[PageData]]
    # Handles a posted form, and returns the URL to redirect to.
    submit: Callable[[PageRequest, Form], Awaitable[str]] | None = None
    for_operator: bool = False
    takes_files: bool = False  # Its forms may carry files, up to `PageRequest.max_file_bytes`.


@frozen
class Download:
    """A URL that answers with a file."""

    path: str
    respond: Callable[[PageRequest], Awaitable[ASGIApp]]
    for_operator: bool = False

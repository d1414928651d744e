"""The types that every page uses: its definition, a request for it, and its data sources."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from attrs import frozen

from tallynode.config.model import Config
from tallynode.node.console.forms import Form
from tallynode.node.console.signin import SignIn
from tallynode.node.market.market import Market
from tallynode.node.market.operations import Operation, P, R
from tallynode.node.provider.provider import Provider
from tallynode.node.requester.requester import Requester
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import AsAnyone, AsProfile

# Everything about the node that a template shows. An open page is refreshed when this changes.
PageData = dict[str, Any]


@frozen(kw_only=True)
class Backend:
    """The parts of the node that the console shows. `config` returns the current config."""

    market: Market
    provider: Provider
    requester: Requester
    config: Callable[[], Config]
    now_ns: Callable[[], int]


@frozen
class PageRequest:
    """A request from a signed-in user, with the profile as which that user is acting."""

    backend: Backend
    sign_in: SignIn
    profile: str | None
    item_id: str  # The id of the task or listing in the URL, or "" if there is none.
    query: Mapping[str, str]

    @property
    def is_operator(self) -> bool:
        return self.sign_in.caller is None

    def url(self, path: str, **query: object) -> str:
        """Return the URL of a page, for the same profile unless `as` is given.

        A query parameter whose value is None is left out.
        """
        pairs = {k: v for k, v in {"as": self.profile, **query}.items() if v is not None}
        return self.sign_in.base + quote(path, "/:") + (f"?{urlencode(pairs)}" if pairs else "")

    def require_profile(self) -> None:
        if self.profile is None:
            raise Refused("bad_request", "choose a profile first")

    async def perform(
        self, operation: Operation[P, R], key: str | None = None, **fields: object
    ) -> R:
        """Perform a market operation as this user and profile. `key` is the idempotency key."""
        if issubclass(operation.params, AsProfile):
            self.require_profile()
        if issubclass(operation.params, AsProfile | AsAnyone):
            fields["as"] = self.profile
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            # Every value in a query or a form is text, so `strict=False` parses the numbers.
            params = msgspec.convert(given, operation.params, strict=False)
        except msgspec.ValidationError as error:
            raise Refused("bad_request", str(error)) from None
        return await self.backend.market.perform(operation, params, self.sign_in.caller, key)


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

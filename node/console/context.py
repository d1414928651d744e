"""One request's view of the market: who is signed in, and as which profile they look."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from attrs import frozen

from tallynode.node.console.forms import Form
from tallynode.node.console.signin import SignIn
from tallynode.node.daemon import Node
from tallynode.node.market.operations import Operation, P, R
from tallynode.node.market.requests import AsAnyone, AsProfile
from tallynode.node.support.errors import Refused

Facts = dict[str, Any]  # All that a template shows of the node. When they change, so does the page.


@frozen
class Look:
    node: Node
    sign_in: SignIn
    profile: str | None
    subject: str  # The task or listing that the path names.
    query: Mapping[str, str]

    @property
    def is_operator(self) -> bool:
        return self.sign_in.caller is None

    def url(self, path: str, **query: object) -> str:
        """Of a page, as the same profile unless `as` is given. None is left out."""
        pairs = {k: v for k, v in {"as": self.profile, **query}.items() if v is not None}
        return self.sign_in.base + quote(path, "/:") + (f"?{urlencode(pairs)}" if pairs else "")

    def require_profile(self) -> None:
        if self.profile is None:
            raise Refused("bad_request", "choose a profile first")

    async def ask(self, operation: Operation[P, R], key: str | None = None, **fields: object) -> R:
        if issubclass(operation.params, AsProfile):
            self.require_profile()
        if issubclass(operation.params, AsProfile | AsAnyone):
            fields["as"] = self.profile
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            # All in a query or a form is text, so numbers are read from it.
            params = msgspec.convert(given, operation.params, strict=False)
        except msgspec.ValidationError as error:
            raise Refused("bad_request", str(error)) from None
        return await self.node.market.perform(operation, params, self.sign_in.caller, key)


@frozen
class Page:
    """A form is posted to the page that it is on, so that a refusal can show that page again."""

    path: str
    template: str
    read: Callable[[Look], Awaitable[Facts]]
    act: Callable[[Look, Form], Awaitable[str]] | None = None  # Gives the URL to go on to.
    for_operator: bool = False

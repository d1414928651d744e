"""The market's tools: what a client or a provider may do, as a profile that the operator named."""

import os
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tallynode.client import purchases
from tallynode.client.async_connection import AsyncAdminClient
from tallynode.client.failure import Failure
from tallynode.node.cli.format import Record
from tallynode.node.market import operations as market
from tallynode.node.market.operations import Operation
from tallynode.node.market.rules import ACTIONS
from tallynode.node.mcp.tool import Arguments, Progress, Tool, Unsuccessful
from tallynode.wire.admin.market_requests import Name

KEY_BYTES = 16

# Named one by one, so that no operation reaches a model by being added to the market.
_OFFERED: dict[str, tuple[Operation[Any, Any], str]] = {
    "info": (market.INFO, "The market's asset, and the profiles that you may act as."),
    "balance": (market.BALANCE, "A profile's balance, available and held."),
    "statement": (market.STATEMENT, "A profile's bookings, newest first."),
    "search": (market.SEARCH, "Open listings that have all the words of `query`."),
    "listing": (market.LISTING, "One listing."),
    "inbox": (market.INBOX, "The tasks that wait for you."),
    "tasks": (market.TASKS, "Your tasks, or the applications to one of your listings."),
    "show": (market.SHOW, "A task, its thread and its `allowed_actions`."),
    "artifact": (market.FETCH, "The artifact of one entry of a task's thread."),
    "hire": (market.HIRE, "Ask a provider for work. Its price is held once they approve."),
    "post": (market.POST, "Post a listing, to which providers apply."),
    "apply": (market.APPLY, "Apply to a listing, as its provider."),
    "unlist": (market.UNLIST, "Withdraw a listing of yours."),
    "do": (
        market.DO,
        "Take one of a task's `allowed_actions`. `accept` pays the provider. `negotiate` needs a "
        "`price`, and `approve` takes the one that you mean. `artifact` sends `text`.",
    ),
}
_PUBLIC = (market.SEARCH, market.LISTING)  # They show the operator no more than anybody.
_WITHHELD = ("ruling", "data")
_TYPES: dict[str, Any] = {
    "action": Literal[tuple(it for it in ACTIONS if it != "rule")],
    "after": Annotated[Name, Meta(description="The `next` of the page before.")] | None,
}
_ACTOR = Annotated[Name, Meta(description="The profile; needed if you have several.")] | None
_KEY = Annotated[Name, Meta(description="A call that repeats a key acts only once.")] | None


def _route(operation: Operation[Any, Any]) -> str:
    return f"{'POST' if operation.writes else 'GET'} /v1/market/{operation.name}"


ROUTES = tuple(_route(operation) for operation, _ in _OFFERED.values())


def _arguments(operation: Operation[Any, Any]) -> type[Arguments]:
    fields: list[Any] = []
    for it in msgspec.structs.fields(operation.params):
        kind = _TYPES.get(it.name, it.type)
        if it.name == "actor":
            fields.append((it.name, _ACTOR, msgspec.field(default=None, name="as")))
        elif it.name not in _WITHHELD:
            default = None if it.name == "after" else it.default
            fields.append((it.name, kind) if it.required else (it.name, kind, default))
    if operation.writes:
        fields.append(("key", _KEY, None))
    made: Any = msgspec.defstruct(
        operation.name.title(), fields, bases=(Arguments,), frozen=True, kw_only=True
    )
    return made  # type: ignore[no-any-return]


class Market:
    def __init__(self, admin: AsyncAdminClient, profiles: Sequence[str], at: str | None) -> None:
        self._admin = admin
        self._profiles = list(dict.fromkeys(name.lower() for name in profiles))
        self._at = at

    def tools(self) -> list[Tool]:
        return [self._tool(name, *offered) for name, offered in _OFFERED.items()]

    def _actor(self, named: str | None) -> str:
        """Never None: to the daemon, a request with no profile is the operator's."""
        if not self._profiles:
            why = "you have no profile; the operator gives one with `tallynode mcp --as NAME`"
            raise Failure("forbidden", why)
        if named is None and len(self._profiles) == 1:
            return self._profiles[0]
        if named is None or named.lower() not in self._profiles:
            raise Failure("forbidden", f"`as` must be one of: {', '.join(self._profiles)}")
        return named.lower()

    def _tool(self, name: str, operation: Operation[Any, Any], description: str) -> Tool:
        path = f"/v1/market/{operation.name}"

        async def run(asked: Arguments, _: Progress) -> Record:
            fields = msgspec.to_builtins(asked) | {"at": self._at}
            if operation is market.INFO:
                return {**await self._admin.get(path, **fields), "profiles": self._profiles}
            if self._profiles or fields["as"] or operation not in _PUBLIC:
                fields["as"] = self._actor(fields["as"])
            if operation.writes:
                return await self._write(path, fields)
            found: Record = await self._admin.get(path, **fields)
            if operation is market.FETCH:
                with suppress(UnicodeDecodeError):
                    return {"name": found["name"], "text": b64decode(found["data"]).decode()}
                return {"name": found["name"], "base64": found["data"]}
            return found

        return Tool(f"market_{name}", description, _arguments(operation), run, operation.writes)

    async def _write(self, path: str, fields: Record) -> Record:
        key = fields["key"] or os.urandom(KEY_BYTES).hex()
        try:
            return dict(await self._admin.post(path, **fields | {"key": key}))
        except Failure as failure:
            if not purchases.is_passing(failure) and failure.code != "outcome_unknown":
                raise
            answer = {"code": failure.code, "error": failure.detail, "key": key}
            again = "It may have acted. Repeat it only with this same key."
            raise Unsuccessful(answer | {"next": again}) from None

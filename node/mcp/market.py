"""The market's tools. A model acts as a client or a provider, under a profile that it was given."""

import os
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tallynode.client import purchases
from tallynode.client.asynchronous import AsyncClient
from tallynode.client.failure import Failure
from tallynode.node.market.rules import ACTIONS
from tallynode.node.mcp.tool import JsonObject, McpClient, Tool, ToolArguments, ToolError
from tallynode.wire.admin import market
from tallynode.wire.admin.market import MarketOperation
from tallynode.wire.admin.market_requests import RANDOM_KEY_BYTES, Fetch, Name, Request

# The operations are listed one by one, so that a new operation never reaches a model by accident.
_OFFERED: dict[str, tuple[MarketOperation[Any, Any], str]] = {
    "info": (market.INFO, "The market's asset, and the profiles that you may act as."),
    "balance": (market.BALANCE, "A profile's balance, available and held."),
    "statement": (market.STATEMENT, "A profile's ledger entries, newest first."),
    "search": (market.SEARCH, "Open listings that have all the words of `query`."),
    "listing": (market.LISTING, "One listing."),
    "providers": (
        market.PROVIDERS,
        "Profiles that have all the words of `query`, with their records.",
    ),
    "inbox": (market.INBOX, "The tasks that wait for you, or that you have not read."),
    "tasks": (market.TASKS, "Your tasks, or the applications to one of your listings."),
    "show": (market.SHOW, "A task, its thread and its `allowed_actions`. This marks it as read."),
    "artifact": (
        market.FETCH,
        "The file of a thread entry. Read a large one with `offset` and `length`.",
    ),
    "hire": (market.HIRE, "Ask a provider for work. Its price is held once they approve."),
    "post": (market.POST, "Post a listing, to which providers apply."),
    "apply": (market.APPLY, "Apply to a listing, as its provider."),
    "unlist": (market.UNLIST, "Withdraw a listing of yours."),
    "rate": (market.RATE, "Rate the provider of a settled task of yours from 1 to 5, once."),
    "do": (
        market.DO,
        "Take one of a task's `allowed_actions`. `accept` pays the provider. `negotiate` needs a "
        "`price`, or `work_secs` for the deadline. `approve` takes the `price` and `work_secs` "
        "that you mean, and needs each once the other party has changed it. `artifact` sends "
        "`text`. `deliver` needs a `text` if no artifact was sent.",
    ),
}
# These need no profile, because they show the operator no more than they show anybody else.
_PUBLIC = (market.SEARCH, market.LISTING)
_WITHHELD = ("ruling", "data", "files", "peek")  # A model may not set these parameters.
_TYPES: dict[str, Any] = {
    "action": Literal[tuple(action for action in ACTIONS if action != "rule")],
    "after": Annotated[Name, Meta(description="The `next` of the page before.")] | None,
}
_ACTOR = Annotated[Name, Meta(description="The profile; needed if you have several.")] | None
_KEY = Annotated[Name, Meta(description="A call that repeats a key acts only once.")] | None


ENDPOINTS = tuple(operation.endpoint for operation, _ in _OFFERED.values())


def _arguments(operation: MarketOperation[Any, Any]) -> type[ToolArguments]:
    """Derive a tool's arguments from the parameters of its operation."""
    fields: list[Any] = []
    for field in msgspec.structs.fields(operation.params):
        kind = _TYPES.get(field.name, field.type)
        if field.name == "actor":
            fields.append((field.name, _ACTOR, msgspec.field(default=None, name="as")))
        elif field.name not in _WITHHELD:
            default = None if field.name == "after" else field.default
            fields.append((field.name, kind) if field.required else (field.name, kind, default))
    if operation.writes:
        fields.append(("key", _KEY, None))
    made: Any = msgspec.defstruct(
        operation.name.title(), fields, bases=(ToolArguments,), frozen=True, kw_only=True
    )
    return made  # type: ignore[no-any-return]


class MarketTools:
    """The tools whose names start with `market_`. `at` is the peer whose market they use."""

    def __init__(self, admin: AsyncClient, profiles: Sequence[str], at: str | None) -> None:
        self._admin = admin
        self._profiles = list(dict.fromkeys(name.lower() for name in profiles))
        self._at = at

    def tools(self) -> list[Tool]:
        return [self._tool(name, *offered) for name, offered in _OFFERED.items()]

    def _actor(self, named: str | None) -> str:
        """Choose an allowed profile. A request without one would have the operator's rights."""
        if not self._profiles:
            why = "you have no profile; the operator gives one with `tallynode mcp --as NAME`"
            raise Failure("forbidden", why)
        if named is None and len(self._profiles) == 1:
            return self._profiles[0]
        if named is None or named.lower() not in self._profiles:
            raise Failure("forbidden", f"`as` must be one of: {', '.join(self._profiles)}")
        return named.lower()

    def _tool(self, name: str, operation: MarketOperation[Any, Any], description: str) -> Tool:
        async def run(arguments: ToolArguments, _: McpClient) -> JsonObject:
            fields = msgspec.structs.asdict(arguments)
            if operation is market.INFO:
                return {**await self._call(operation, Request()), "profiles": self._profiles}
            if "actor" in fields and (
                self._profiles or fields["actor"] or operation not in _PUBLIC
            ):
                fields["actor"] = self._actor(fields["actor"])
            key = fields.pop("key", None)
            params = operation.params(**fields)
            if operation.writes:
                return await self._write(
                    operation, params, key or os.urandom(RANDOM_KEY_BYTES).hex()
                )
            if operation is market.FETCH:
                return await self._artifact(params)
            return await self._call(operation, params)

        return Tool(f"market_{name}", description, _arguments(operation), run, operation.writes)

    async def _call(
        self, operation: MarketOperation[Any, Any], params: Request, key: str | None = None
    ) -> JsonObject:
        reply = await self._admin.call(operation.endpoint, operation.request(params, self._at, key))
        answer: JsonObject = msgspec.to_builtins(reply)
        return answer

    async def _artifact(self, params: Fetch) -> JsonObject:
        request = market.FETCH.request(params, self._at)
        artifact = await self._admin.call(market.FETCH.endpoint, request)
        answer: JsonObject = {"name": artifact.name}
        if artifact.size not in (None, len(artifact.data)):
            answer["size"] = artifact.size
        with suppress(UnicodeDecodeError):
            return answer | {"text": artifact.data.decode()}
        return answer | {"base64": b64encode(artifact.data).decode()}

    async def _write(
        self, operation: MarketOperation[Any, Any], params: Request, key: str
    ) -> JsonObject:
        try:
            return await self._call(operation, params, key)
        except Failure as failure:
            if not purchases.is_retryable(failure) and failure.code != "outcome_unknown":
                raise
            answer = {"code": failure.code, "error": failure.detail, "key": key}
            advice = "The request may have taken effect. Repeat it only with this same key."
            raise ToolError(answer | {"next": advice}) from None

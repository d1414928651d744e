"""Defines a tool independently of the MCP SDK: its arguments, its schema and how it is called."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from attrs import frozen

from tallynode.client.failure import Failure
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed

JsonObject = dict[str, Any]  # A tool's answer or a JSON Schema, in the form that the SDK takes.
ReportProgress = Callable[[str], Awaitable[None]]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Peer = Annotated[Name, msgspec.Meta(description="A peer's name or node id.")]

# These fields are decimal text, because a double cannot hold all their values. Models often write
# them as numbers anyway, so an integer is accepted too.
_DECIMAL = ("peer", "price", "max_price", "after")


class ToolArguments(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The base of every tool's arguments."""


class ToolError(Exception):
    """An answer that the client is to show as an error."""

    def __init__(self, answer: JsonObject) -> None:
        self.answer = answer


def _portable(field: JsonObject) -> JsonObject:
    """Give a field's schema one type and JavaScript's pattern anchors, as all clients expect."""
    plain = dict(field["anyOf"][0] if "anyOf" in field else field)  # The other option is null.
    if "pattern" in plain:
        plain["pattern"] = plain["pattern"].replace(r"\A", "^").replace(r"\Z", "$")
    return {"type": "string"} | plain


@frozen
class Tool:
    """One tool. `writes` tells the client that the tool can spend money or change something."""

    name: str
    description: str
    arguments: type[ToolArguments]
    run: Callable[[Any, ReportProgress], Awaitable[JsonObject]]
    writes: bool = False

    def schema(self) -> JsonObject:
        _, schemas = msgspec.json.schema_components([self.arguments])
        schema = schemas[self.arguments.__name__]
        fields = schema["properties"].items()
        return {**schema, "properties": {name: _portable(field) for name, field in fields}}

    async def call(self, given: JsonObject, progress: ReportProgress) -> JsonObject:
        """Check the arguments, and run the tool. Raises Failure or ToolError."""
        values = {
            name: str(value) if name in _DECIMAL and type(value) is int else value
            for name, value in given.items()
            if value is not None
        }
        try:
            arguments = json_codec.convert(values, self.arguments)
        except Malformed as error:
            raise Failure("bad_request", str(error)) from None
        return await self.run(arguments, progress)

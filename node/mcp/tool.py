"""Defines a tool independently of the MCP SDK: its arguments, its schema and how it is called."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from attrs import frozen

from tallynode.client.failure import Failure
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed

JsonObject = dict[str, Any]  # A tool's answer or a JSON Schema, in the form that the SDK takes.
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Peer = Annotated[Name, msgspec.Meta(description="A peer's name or node id.")]


@frozen
class McpClient:
    """The client that has made a call. `report` reaches it only if it `wants_progress`."""

    name: str  # The client's program gives this name, and the model has no say in it.
    report: Callable[[str], Awaitable[None]]
    wants_progress: bool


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


def _as_meant(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    """Correct the forms in which models often write a value. None leaves the argument out."""
    if value == "" and not field.required:
        return None
    # A larger double may have been rounded, and would then name another amount or peer.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    takes_text = _portable(msgspec.json.schema(field.type))["type"] == "string"
    if takes_text and type(value) is int:
        return str(value)
    if not takes_text and isinstance(value, str):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(value.strip(), field.type, strict=False)
    return value


@frozen
class Tool:
    """One tool. `writes` tells the client that the tool can spend money or change something."""

    name: str
    description: str
    arguments: type[ToolArguments]
    run: Callable[[Any, McpClient], Awaitable[JsonObject]]
    writes: bool = False

    def schema(self) -> JsonObject:
        _, schemas = msgspec.json.schema_components([self.arguments])
        schema = schemas[self.arguments.__name__]
        fields = schema["properties"].items()
        return {**schema, "properties": {name: _portable(field) for name, field in fields}}

    async def call(self, given: JsonObject, client: McpClient) -> JsonObject:
        """Check the arguments, and run the tool. Raises Failure or ToolError."""
        fields = {field.name: field for field in msgspec.structs.fields(self.arguments)}
        values = {
            name: _as_meant(fields[name], value) if name in fields else value
            for name, value in given.items()
        }
        values = {name: value for name, value in values.items() if value is not None}
        try:
            arguments = json_codec.convert(values, self.arguments)
        except Malformed as error:
            raise Failure("bad_request", str(error)) from None
        return await self.run(arguments, client)

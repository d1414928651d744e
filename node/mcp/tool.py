"""What a tool is, apart from the SDK that serves it."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from attrs import frozen

from tallynode.client.failure import Failure
from tallynode.node.cli.format import Record
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed

Progress = Callable[[str], Awaitable[None]]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Peer = Annotated[Name, msgspec.Meta(description="A peer's name or node id.")]

# Models write these as numbers as often as not. Ours are text, as they may overflow a double.
_DECIMAL = ("peer", "price", "max_price", "after")


class Arguments(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    pass


class Unsuccessful(Exception):
    """An answer that a client is to show as an error."""

    def __init__(self, answer: Record) -> None:
        self.answer = answer


def _portable(field: Record) -> Record:
    """As every client and model reads it: one type, and JavaScript's anchors in a pattern."""
    plain = dict(field["anyOf"][0] if "anyOf" in field else field)  # The other is null.
    if "pattern" in plain:
        plain["pattern"] = plain["pattern"].replace(r"\A", "^").replace(r"\Z", "$")
    return {"type": "string"} | plain


@frozen
class Tool:
    name: str
    description: str
    arguments: type[Arguments]
    run: Callable[[Any, Progress], Awaitable[Record]]
    writes: bool = False

    def schema(self) -> Record:
        _, schemas = msgspec.json.schema_components([self.arguments])
        schema = schemas[self.arguments.__name__]
        fields = schema["properties"].items()
        return {**schema, "properties": {name: _portable(it) for name, it in fields}}

    async def call(self, given: Record, progress: Progress) -> Record:
        """Raises Failure or Unsuccessful."""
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

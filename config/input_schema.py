"""Reads the JSON Schema file of a service, so that a mistake in it is found before any sale."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tallynode.config import values
from tallynode.config.errors import ConfigError
from tallynode.config.files import read_text
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.typed_input import MAX_SCHEMA_BYTES


def schema_file(base: Path) -> Callable[[object], str]:
    """Return a parser that takes the name of a file, and gives its schema as compact JSON."""

    def parse(value: object) -> str:
        path = base / values.string(value)
        if not path.exists():
            raise ValueError(f"{str(path)!r} does not exist")
        try:
            text = read_text(path, MAX_SCHEMA_BYTES)
            schema = json_codec.decode(text.encode(), dict[str, Any])
        except ConfigError as error:
            raise ValueError(str(error)) from None
        except Malformed as error:
            raise ValueError(f"{str(path)!r} does not hold a JSON object: {error}") from None
        _check(schema)
        return json_codec.encode(schema).decode()

    return parse


def _check(schema: dict[str, Any]) -> None:
    # These libraries are slow to import, and most configs have no schema.
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("is not a valid JSON Schema: `$schema` must be a string")
    try:
        validator_for(schema, default=Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        why = f"is not a valid JSON Schema: at {error.json_path}, {error.message[:200]}"
        raise ValueError(why) from None
    resource = Resource.from_contents(schema, default_specification=DRAFT202012)
    resolver = Registry().resolver_with_root(resource)
    for reference in _references(schema):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            why = f"refers to {reference!r}, which is not in the file; a schema is never fetched"
            raise ValueError(why) from None


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (value[key] for key in ("$ref", "$dynamicRef") if type(value.get(key)) is str)
        value = list(value.values())
    if isinstance(value, list):
        for member in value:
            yield from _references(member)

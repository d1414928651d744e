"""Building the prompt of a typed service from text, such as `-i` options, CSV cells or a form.

A typed service takes one JSON object, which its JSON Schema describes. This module only converts
text to the types that the schema names. The provider decides whether the input is valid.

A file is a string with the format FILE_FORMAT. The string is the name of one of the attachments.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from tallynode.wire.artifacts import MAX_NAME_BYTES, file_name

FILE_FORMAT = "attachment"
MAX_SCHEMA_BYTES = 32 << 10

Schema = Mapping[str, Any]

_MAX_ALTERNATIVES = 64  # A peer's schema may refer to itself.
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WORDS = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a JSON array",
    "object": "a JSON object",
    "null": "null",
}


class InvalidInput(ValueError):
    """Text cannot be converted to the type of its field. The message names the field."""


class Field(Struct, frozen=True):
    """One member of a typed service's input, in the terms in which a form or a table shows it."""

    name: str
    types: tuple[str, ...]  # The JSON types that the field takes. Empty if it takes any value.
    required: bool
    is_file: bool  # The field is a file, or a list of files.
    schema: dict[str, Any]  # With `description`, `default` and `enum`, if the field has them.


class TypedInput(Struct, frozen=True):
    """A prompt, and the files that must be attached to it, as pairs of a path and a name."""

    prompt: str
    files: tuple[tuple[str, str], ...] = ()


def fields_of(schema: Schema) -> list[Field]:
    """Return the fields that a schema names, in its order."""
    properties: dict[str, Any] = {}
    required: list[Any] = []
    for part in _alternatives(schema, schema):
        if isinstance(part.get("properties"), dict):
            properties = part["properties"] | properties if properties else part["properties"]
        if isinstance(part.get("required"), list) and not required:
            required = part["required"]
    return [_field(name, value, name in required, schema) for name, value in properties.items()]


def build_input(schema: Schema | None, pairs: Iterable[tuple[str, str]]) -> TypedInput:
    """Return the input whose fields have these texts as their values. Raises InvalidInput.

    A key that is repeated fills a list. The text of a file is its path, with or without a leading
    `@`. Empty text leaves out a field that takes no text. Without a schema every value is text.
    """
    files: dict[str, str] = {}
    members = members_of(schema, pairs, files)
    return TypedInput(json.dumps(members, ensure_ascii=False), tuple(files.items()))


def members_of(
    schema: Schema | None, pairs: Iterable[tuple[str, str]], files: dict[str, str]
) -> dict[str, Any]:
    """Convert texts as `build_input` does, and add each file's path and name to `files`."""
    root = schema or {}
    known = {field.name: field for field in fields_of(root)}
    texts: dict[str, list[str]] = {}
    for key, text in pairs:
        texts.setdefault(key, []).append(text)
    members = {}
    for key, given in texts.items():
        field = known.get(key) or Field(key, ("string",), False, False, {})
        takes_text = not field.is_file and (not field.types or "string" in field.types)
        if takes_text or any(text.strip() for text in given):
            members[key] = _value(field, given, root, files)
    return members


def _alternatives(schema: object, root: Schema) -> Iterator[dict[str, Any]]:
    """Yield a schema, and the schemas that it refers to or is composed of."""
    pending = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        if not pending:
            return
        if isinstance(part := pending.pop(0), dict):
            yield part
            if isinstance(ref := part.get("$ref"), str) and ref.startswith("#/"):
                target: object = root
                for step in ref.split("/")[1:]:
                    target = target.get(step) if isinstance(target, Mapping) else None
                pending.append(target)
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(part.get(keyword), list):
                    pending += part[keyword]


def _type_of(value: object) -> str:
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else kinds.get(type(value), "object")


def _field(name: str, schema: object, required: bool, root: Schema) -> Field:
    merged: dict[str, Any] = {}
    types: list[object] = []
    for part in _alternatives(schema, root):
        merged = part | merged
        stated = part.get("type")
        types += stated if isinstance(stated, list) else [stated]
        if stated is None and isinstance(part.get("enum"), list):
            types += map(_type_of, part["enum"])
    parts = (merged, *_alternatives(merged.get("items"), root))
    is_file = any(part.get("format") == FILE_FORMAT for part in parts)
    return Field(name, tuple(kind for kind in _WORDS if kind in types), required, is_file, merged)


def _value(field: Field, texts: list[str], root: Schema, files: dict[str, str]) -> object:
    if "array" in field.types:
        if len(texts) == 1 and not field.is_file and isinstance(found := _json(texts[0]), list):
            return found
        if len(texts) > 1 or not set(field.types) - {"array", "null"}:
            item = _field(field.name, field.schema.get("items"), False, root)
            return [_single_value(item, text, files) for text in texts]
    if len(texts) > 1:
        raise InvalidInput(f"the field {field.name!r} takes one value, and has {len(texts)}")
    return _single_value(field, texts[0], files)


def _single_value(field: Field, text: str, files: dict[str, str]) -> object:
    if field.is_file:
        return attach(text.removeprefix("@"), files)
    if "string" in field.types:
        return text
    if "boolean" in field.types and (word := text.strip().lower()) in _BOOLEANS:
        return _BOOLEANS[word]
    value = _json(text)
    if isinstance(value, float) and value.is_integer() and "number" not in field.types:
        value = int(value) if field.types else value
    kind = _type_of(value)
    if not field.types or kind in field.types or (kind == "integer" and "number" in field.types):
        return value
    wanted = " or ".join(_WORDS[kind] for kind in field.types)
    raise InvalidInput(f"the field {field.name!r} must be {wanted}, not {text[:60]!r}")


def _json(text: str) -> object:
    """Return the value that the text is in JSON, or else the text."""
    try:
        return json.loads(text, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        return text


def _finite(digits: str) -> float:
    if not math.isfinite(number := float(digits)):
        raise ValueError("JSON has only finite numbers")
    return number


def attach(path: str, files: dict[str, str]) -> str:
    """Give a file a name that no other attachment has, and that the provider will not change."""
    if path not in files:
        name = plain = file_name(path.rpartition("/")[2])
        number = len(files)
        while name in files.values():
            number += 1
            name = file_name(f"{number}-{plain}"[:MAX_NAME_BYTES])
        files[path] = name
    return files[path]

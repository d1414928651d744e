"""Describes a function's parameters as a JSON Schema, and turns a JSON object into its arguments.

This file runs in the function's own Python, so it needs only the standard library of Python 3.9.
The node has checked the object against the schema before the object arrives here.
"""

from __future__ import annotations

import dataclasses
import datetime
import enum
import inspect
import json
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from tallynode import Failed, Task, _is_async, _jsonable

Schema = dict[str, Any]
Files = Mapping[str, str]  # The path of each attachment, by its name.
Convert = Callable[[Any, Files], Any]

_EMPTY: Any = inspect.Parameter.empty
_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
_LISTS = {list: list, set: set, frozenset: frozenset, abc.Sequence: list, abc.Iterable: list}
# The attributes of constraints in annotated_types, pydantic and msgspec, with their keywords.
_CONSTRAINTS = {
    "description": "description",
    "pattern": "pattern",
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}


class TypedFunction:
    """A function whose input has one member for each of its parameters but `task`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._definitions: Schema = {}
        self._enclosing: list[type] = []  # The classes whose fields are being described.
        parameters = dict(inspect.signature(function).parameters)
        self._wants_task = parameters.pop("task", None) is not None
        for name, parameter in parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the parameter {name!r} of a typed function must take one keyword")
        annotated = {n: p.annotation for n, p in parameters.items() if p.annotation is not _EMPTY}
        module = sys.modules.get(getattr(inspect.unwrap(function), "__module__", ""))
        hints = typing.get_type_hints(
            types.SimpleNamespace(__annotations__=annotated),
            vars(module) if module else {},
            include_extras=True,
        )
        self.schema, self._convert = self._object(
            (name, hints.get(name, _EMPTY), parameter.default is _EMPTY, parameter.default)
            for name, parameter in parameters.items()
        )
        if self._definitions:
            self.schema["$defs"] = self._definitions

    def as_run(self) -> Callable[..., Any]:
        """Return the function that `worker` takes, which is async if the typed function is."""

        async def run_async(prompt: str, task: Task) -> object:
            value = self._call(prompt, task)
            return await value if inspect.isawaitable(value) else value

        return run_async if _is_async(self._function) else self._call

    def _call(self, prompt: str, task: Task) -> object:
        files = {attachment["name"]: attachment["path"] for attachment in task.attachments}
        try:
            arguments = self._convert(json.loads(prompt), files)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            # A model may have validators of its own, which no schema can state.
            raise Failed(f"the input does not fit the function: {error}") from error
        if self._wants_task:
            arguments["task"] = task
        return self._function(**arguments)

    def _object(self, members: Iterable[tuple[str, Any, bool, Any]]) -> tuple[Schema, Convert]:
        """Describe an object, given each member's name, annotation, necessity and default."""
        properties, converters, required = {}, {}, []
        for name, annotation, is_required, default in members:
            if annotation is _EMPTY:
                annotation = type(default) if isinstance(default, (str, int, float)) else Any
            if default is None:
                annotation = typing.Optional[annotation]  # noqa: UP045 - Python 3.9 has no `|`.
            try:
                properties[name], converters[name] = self._describe(annotation)
            except TypeError as error:
                raise TypeError(f"{name!r} cannot be typed input: {error}") from None
            if is_required:
                required.append(name)
            elif default is None or isinstance(default, (str, int, float, enum.Enum, tuple, list)):
                properties[name]["default"] = _jsonable(default)
        schema = {"type": "object", "properties": properties, "required": required}
        return {**schema, "additionalProperties": False}, lambda value, files: {
            name: converters[name](member, files) for name, member in value.items()
        }

    def _describe(self, annotation: Any) -> tuple[Schema, Convert]:
        """Return the schema of an annotation, and the function that makes a value of that type."""
        kind, inner = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if kind is typing.Annotated:
            schema, convert = self._describe(inner[0])
            return _constrained(schema, inner[1:]), convert
        if kind in _UNIONS:
            return self._union(inner)
        if kind is typing.Literal:
            return _one_of(inner)
        if kind is Any or kind is object:
            return {}, lambda value, files: value
        if kind in _SCALARS:
            return {"type": _SCALARS[kind]}, lambda value, _: None if value is None else kind(value)
        if kind is tuple and inner and inner[-1] is not Ellipsis:
            return self._fixed_tuple(inner)
        if kind in _LISTS or kind is tuple:
            items, item = self._describe(inner[0] if inner else Any)
            make = _LISTS.get(kind, tuple)
            schema = {"type": "array", "items": items}
            return schema, lambda value, files: make(item(each, files) for each in value)
        if kind in (dict, abc.Mapping) and (not inner or inner[0] is str):
            members, member = self._describe(inner[1] if inner else Any)
            schema = {"type": "object", "additionalProperties": members}
            return schema, lambda value, files: {k: member(v, files) for k, v in value.items()}
        return self._class(annotation)

    def _class(self, kind: Any) -> tuple[Schema, Convert]:
        if kind is datetime.datetime or kind is datetime.date:
            schema = {"type": "string", "format": "date" if kind is datetime.date else "date-time"}
            return schema, lambda value, files: kind.fromisoformat(value.replace("Z", "+00:00"))
        if isinstance(kind, type) and issubclass(kind, PurePath):
            return {"type": "string", "format": "attachment"}, lambda name, files: Path(files[name])
        if isinstance(kind, enum.EnumMeta):
            return _one_of(list(kind))
        if hasattr(kind, "model_json_schema"):  # This is a model of pydantic 2.
            schema = kind.model_json_schema()
            self._definitions.update(schema.pop("$defs", {}))
            return schema, lambda value, files: kind.model_validate(value)
        if dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__"):
            return self._record(kind)
        raise TypeError(f"JSON has no form for {kind!r}; a file is a pathlib.Path")

    def _record(self, kind: Any) -> tuple[Schema, Convert]:
        """Describe a dataclass or a TypedDict."""
        if kind in self._enclosing:
            raise TypeError(f"{kind.__name__} contains itself")
        hints = typing.get_type_hints(kind, include_extras=True)
        if dataclasses.is_dataclass(kind):
            missing = dataclasses.MISSING
            members = [
                (f.name, hints[f.name], f.default is f.default_factory is missing, f.default)
                for f in dataclasses.fields(kind)
                if f.init
            ]
        else:
            members = [
                (name, _without_qualifier(hint), name in kind.__required_keys__, _EMPTY)
                for name, hint in hints.items()
            ]
        self._enclosing.append(kind)
        schema, convert = self._object(members)
        self._enclosing.pop()
        return schema, lambda value, files: kind(**convert(value, files))

    def _fixed_tuple(self, annotations: Iterable[Any]) -> tuple[Schema, Convert]:
        parts = [self._describe(annotation) for annotation in annotations]
        schema = {"type": "array", "prefixItems": [items for items, _ in parts]}
        schema.update(dict.fromkeys(("minItems", "maxItems"), len(parts)))  # type: ignore[arg-type]
        return schema, lambda value, files: tuple(
            parts[index][1](each, files) for index, each in enumerate(value)
        )

    def _union(self, annotations: Iterable[Any]) -> tuple[Schema, Convert]:
        branches = [self._describe(annotation) for annotation in annotations]

        def convert(value: Any, files: Files) -> Any:
            """Use the first branch that takes the value, preferring one of the value's own type."""
            found = _SCALARS.get(type(value), "array" if isinstance(value, list) else "object")
            similar = {"integer": "number", "number": "integer"}.get(found)
            for wanted in (found, similar, None):
                for schema, branch in branches:
                    if schema.get("type") == wanted:
                        try:
                            return branch(value, files)
                        except (ValueError, TypeError, LookupError):
                            continue
            raise ValueError("a value fits none of the types of its union")

        return {"anyOf": [schema for schema, _ in branches]}, convert


def _without_qualifier(hint: Any) -> Any:
    is_qualified = getattr(typing.get_origin(hint), "_name", "") in ("Required", "NotRequired")
    return typing.get_args(hint)[0] if is_qualified else hint


def _one_of(choices: Iterable[Any]) -> tuple[Schema, Convert]:
    by_value = {_jsonable(choice): choice for choice in choices}
    schema: Schema = {"enum": list(by_value)}
    if len(kinds := {_SCALARS.get(type(value)) for value in by_value}) == 1:
        schema["type"] = kinds.pop()
    return schema, lambda value, files: by_value[value]


def _constrained(schema: Schema, notes: Iterable[Any]) -> Schema:
    """Add what `Annotated` says: a description as text, schema keywords, or a library's object."""
    for note in notes:
        if isinstance(note, str):
            schema["description"] = note
        elif isinstance(note, Mapping):
            schema.update(note)
        else:
            unit = "Items" if schema.get("type") == "array" else "Length"
            keywords = {**_CONSTRAINTS, "min_length": f"min{unit}", "max_length": f"max{unit}"}
            for attribute, keyword in keywords.items():
                if isinstance(value := getattr(note, attribute, None), (str, int, float)):
                    schema[keyword] = value
            _constrained(schema, getattr(note, "metadata", ()))
    return schema

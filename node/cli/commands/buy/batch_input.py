"""Turns one row of a batch file into a task's prompt and attachments."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from tallynode.node.cli.commands.buy.batch_file import BLANK, PROMPT, plain_name
from tallynode.wire import typed_input
from tallynode.wire.typed_input import Field, Schema, TypedInput

MAX_NAMES_SHOWN = 10


class InputOptions(Struct, frozen=True):
    """The options of `buy` that say what each task's input is made of."""

    columns: Sequence[str] = ()  # Each is NAME, or FIELD=NAME for a typed service.
    constants: Sequence[tuple[str, str]] = ()  # These fields are the same for every row.
    attachments: Sequence[str] = ()
    attachment_columns: Sequence[str] = ()


def some_of(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:MAX_NAMES_SHOWN]) or "none"


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip(BLANK))


class _Cells:
    """A row's values, looked up by names that may differ in case, spaces and underscores."""

    def __init__(self, cells: dict[str, Any], is_json: bool) -> None:
        self._cells, self._is_json = cells, is_json
        self._names = {plain_name(name): name for name in cells}

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._names

    def get(self, name: str) -> Any:
        if name not in self:
            raise self.missing(name)
        value = self._cells[name if name in self._cells else self._names[plain_name(name)]]
        return value if self._is_json else value.strip(BLANK)

    def only_name(self) -> str | None:
        return next(iter(self._cells)) if len(self._cells) == 1 and not self._is_json else None

    def missing(self, name: str, advice: str = "") -> ValueError:
        noun = "key" if self._is_json else "column"
        return ValueError(f"has no {noun} {name!r} (its {noun}s: {some_of(self._cells)}){advice}")


class InputBuilder:
    """Builds the inputs of one service. `schema` is None unless the service is typed."""

    def __init__(self, options: InputOptions, schema: Schema | None, is_json: bool) -> None:
        self._options, self._schema, self._is_json = options, schema, is_json
        self._fields = {field.name: field for field in typed_input.fields_of(schema or {})}
        self._column_of = {name: name for name in self._fields}
        self._named_fields: set[str] = set()
        unassigned = []
        for option in options.columns:
            name, has_field, column = option.partition("=")
            if has_field and name in self._fields:
                self._column_of[name] = column
                self._named_fields.add(name)
            else:
                unassigned.append(option)
        if len(unassigned) > 1:
            raise ValueError("--column NAME is given twice; a typed service takes FIELD=NAME")
        if unknown := [name for name, _ in options.constants if name not in self._fields]:
            fields = some_of(self._fields)
            raise ValueError(f"the service has no field {unknown[0]!r} (its fields: {fields})")
        self._main_column = unassigned[0] if unassigned else None

    def wanted_columns(self) -> list[str]:
        """Return the names of the columns that a row may need."""
        main = self._main_column or PROMPT
        return [main, *self._column_of.values(), *self._options.attachment_columns]

    def build(self, row: dict[str, Any]) -> TypedInput | None:
        """Return a row's input, or None if the cells that make it are empty. Raises ValueError."""
        cells = _Cells(row, self._is_json)
        files: dict[str, str] = {}
        prompt = self._typed_prompt(cells, files) if self._fields else self._plain_prompt(cells)
        for column in self._options.attachment_columns:
            for path in _paths(column, cells.get(column)):
                typed_input.attach(path, files)
        if prompt is None and not files:
            return None
        for path in self._options.attachments:
            typed_input.attach(path, files)
        return TypedInput(prompt or "", tuple(files.items()))

    def _main_name(self, cells: _Cells) -> str | None:
        return self._main_column or (PROMPT if PROMPT in cells else cells.only_name())

    def _plain_prompt(self, cells: _Cells) -> str | None:
        name = self._main_name(cells)
        has_files = bool(self._options.attachment_columns)
        if has_files and not self._main_column and PROMPT not in cells:
            return None
        if name is None:
            raise cells.missing(PROMPT, "; name the one to use with --column")
        if isinstance(value := cells.get(name), dict):
            return json.dumps(value, ensure_ascii=False)
        if not isinstance(value, str | None):
            raise ValueError(f"{name} must be a string in quotes")
        return value if self._is_json else value or None

    def _typed_prompt(self, cells: _Cells, files: dict[str, str]) -> str | None:
        values = {
            name: cells.get(column)
            for name, column in self._column_of.items()
            if column in cells or name in self._named_fields
        }
        given = {*values, *(name for name, _ in self._options.constants)}
        lacking = [name for name, field in self._fields.items() if field.required]
        lacking = [name for name in lacking if name not in given]
        main = self._main_name(cells)
        if main is not None and plain_name(main) not in map(plain_name, values):
            value = cells.get(main)
            if not values and (isinstance(value, dict) or str(value).startswith("{")):
                return self._plain_prompt(cells)  # The cell holds the whole input.
            if len(free := lacking or [name for name in self._fields if name not in given]) == 1:
                values[free[0]], lacking = value, []
            elif self._main_column or not values:
                fields = some_of(self._fields)
                raise ValueError(f"needs --column FIELD={main} (the service's fields: {fields})")
        if lacking or not values:
            name = (lacking or list(self._fields))[0]
            raise cells.missing(name, f"; name the one to use with --column {name}=NAME")
        required = [value for name, value in values.items() if self._fields[name].required]
        if all(map(_is_empty, required or values.values())):
            return None
        members = self._members(self._options.constants, files)
        for name, value in values.items():
            members |= self._member(self._fields[name], value, files)
        for name, field in self._fields.items():
            if field.required and name not in members:
                raise ValueError(f"has no value for the field {name!r}")
        # A row's task id is a hash that covers this text. The keys are sorted, so that moving a
        # column does not change the task ids, which would buy every row again.
        return json.dumps(members, ensure_ascii=False, sort_keys=True)

    def _member(self, field: Field, value: Any, files: dict[str, str]) -> dict[str, Any]:
        if _is_empty(value) and not field.required and not (self._is_json and value == ""):
            return {}
        if field.is_file:
            return self._members([(field.name, path) for path in _paths(field.name, value)], files)
        if self._is_json and not isinstance(value, str):
            return {field.name: value}
        return self._members([(field.name, value)], files)

    def _members(self, pairs: Sequence[tuple[str, str]], files: dict[str, str]) -> dict[str, Any]:
        return typed_input.members_of(self._schema, pairs, files)


def _paths(name: str, value: object) -> list[str]:
    """Return the files that a cell names, one on each line, or that a JSON list names."""
    paths = value.split("\n") if isinstance(value, str) else value or []
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise ValueError(f"{name} must be a path in quotes, or a list of paths")
    return [path.strip(BLANK) for path in paths if not _is_empty(path)]

"""Makes a form from a typed service's JSON Schema, and the service's input from that form."""

import json
import re
from collections.abc import Iterator
from typing import Literal

from attrs import evolve, frozen

from tallynode.node.console.forms import FieldError, Form, Upload
from tallynode.wire.typed_input import Field, InvalidInput, Schema, build_input, fields_of

MAX_CONTROLS = 100

Kind = Literal["text", "number", "checkbox", "choice", "lines", "json", "file", "files"]

_PREFIX = "input:"  # This keeps a service's field names apart from those of the form itself.
_SCALARS = ("string", "integer", "number")
_GROUPED_NUMBER = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")


@frozen
class Control:
    """One field of the form. `default` is the text of the value that a blank field stands for."""

    name: str
    label: str
    kind: Kind
    is_required: bool
    description: str | None
    default: str | None
    choices: list[str]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _kind(field: Field) -> Kind:
    types = set(field.types) - {"null"}
    if field.is_file:
        return "files" if "array" in types else "file"
    if isinstance(field.schema.get("enum"), list):
        return "choice"
    if types == {"boolean"}:
        return "choice" if "null" in field.types else "checkbox"
    if types and types <= {"integer", "number"}:
        return "number"
    if types == {"array"}:
        items = field.schema.get("items")
        return "lines" if isinstance(items, dict) and items.get("type") in _SCALARS else "json"
    return "text" if "string" in types or not types else "json"


def _control(field: Field) -> Control:
    schema, kind = field.schema, _kind(field)
    title, description, default = (schema.get(key) for key in ("title", "description", "default"))
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [True, False]
    return Control(
        name=_PREFIX + field.name,
        label=title if isinstance(title, str) else field.name.replace("_", " ").capitalize(),
        kind=kind,
        is_required=field.required,
        description=description if isinstance(description, str) else None,
        default=None if default in (None, "", []) else _text(default),
        choices=[_text(value) for value in values if value is not None] if kind == "choice" else [],
    )


def controls_of(schema: Schema) -> list[Control] | None:
    """Return the form's fields, or None if the input can only be typed as one JSON object."""
    fields = fields_of(schema)
    takes_nothing = schema.get("additionalProperties") is False
    if len(fields) > MAX_CONTROLS or not (fields or takes_nothing):
        return None
    return list(map(_control, fields))


def _texts(control: Control, form: Form, files: dict[str, Upload]) -> Iterator[str]:
    text = form.text(control.name)
    if control.kind in ("file", "files"):
        for upload in form.files(control.name):
            files[path := f"{len(files)}/{upload.name}"] = upload
            yield path
    elif control.kind == "checkbox":
        yield _text(bool(text))
    elif control.kind == "lines":
        yield from filter(str.strip, text.split("\n"))
    elif control.kind == "number" and _GROUPED_NUMBER.fullmatch(text.strip()):
        yield text.replace(",", "")
    elif text.strip():
        yield text


def read_input(schema: Schema, form: Form) -> tuple[str, list[Upload]]:
    """Return the prompt, and the files under the names that the prompt uses. Raises FieldError."""
    pairs: list[tuple[str, str]] = []
    files: dict[str, Upload] = {}
    for control in controls_of(schema) or ():
        key = control.name.removeprefix(_PREFIX)
        given = [(key, text) for text in _texts(control, form, files)]
        if control.is_required and not given:
            raise FieldError(control.name, "must be filled in")
        try:
            build_input(schema, given)
        except InvalidInput as error:
            raise FieldError(control.name, str(error).removeprefix(f"the field {key!r} ")) from None
        pairs += given
    built = build_input(schema, pairs)
    return built.prompt, [evolve(files[path], name=name) for path, name in built.files]

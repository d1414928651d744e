"""The worker that checks the input of typed services against their JSON Schemas.

A requester chooses the input, and some inputs make a schema very slow to check, for example through
a regular expression. The checks therefore run in a process of their own, and each has a limit on
its CPU time. The prompt of a job is a header of one line, followed by the input. The result is the
objection, or empty text if the input is valid.
"""

import json
import signal
from collections.abc import Sequence
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, FormatChecker, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from tallynode import worker
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.typed_input import FILE_FORMAT, fields_of

LEAST_CPU_SECS = 0.5
CPU_SECS_PER_MIB = 2.0
MOST_CPU_SECS = 8.0
_MAX_SHOWN = 60  # A message quotes this many characters of a value.


class _OutOfTime(BaseException):
    """The check has used its CPU time. No handler inside the validator catches this class."""


def objection(schema_text: str, prompt: str, attachments: Sequence[str]) -> str:
    """Return why the prompt is not valid input, or empty text if it is."""
    schema = _parsed(schema_text)
    try:
        value = json_codec.parse(prompt.encode())
    except Malformed as error:
        return f"{_what_is_wanted(schema)}; the input is not JSON: {error}"
    kind = validator_for(schema, default=Draft202012Validator)
    # An empty registry has no way to retrieve a schema, so a remote `$ref` is never fetched.
    validator = kind(schema, registry=Registry(), format_checker=_formats(attachments))
    if (first := next(validator.iter_errors(value), None)) is None:
        return ""
    return _explain(best_match([first]), schema, attachments)


@lru_cache(64)
def _parsed(schema_text: str) -> Any:
    return json.loads(schema_text)


def _formats(attachments: Sequence[str]) -> FormatChecker:
    formats = FormatChecker(())
    for name, parse in (
        (FILE_FORMAT, attachments.index),
        ("date", date.fromisoformat),
        ("date-time", datetime.fromisoformat),
    ):

        def check(value: object, parse: Any = parse) -> bool:
            return not isinstance(value, str) or parse(value) is not None

        formats.checks(name, ValueError)(check)
    return formats


def _what_is_wanted(schema: Any) -> str:
    if not (fields := fields_of(schema)):
        return "the service takes JSON"
    names = ", ".join(repr(field.name) for field in sorted(fields, key=lambda f: not f.required))
    return f"the service takes a JSON object with the field{'s' * (len(fields) > 1)} {names}"


def _field_name(path: Sequence[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_SHOWN]}" for step in path)
    return repr("".join(steps).removeprefix("."))


def _explain(error: ValidationError, schema: Any, attachments: Sequence[str]) -> str:
    path, keyword, value = list(error.absolute_path), error.validator, error.instance
    rule: Any = error.validator_value
    if keyword == "required" and isinstance(value, dict):
        missing = next(name for name in rule if name not in value)
        return f"the field {_field_name([*path, missing])} is missing"
    if keyword == "type" and not path:
        return _what_is_wanted(schema)
    shown = repr(value)
    message = error.message.replace(
        shown, f"{shown[:_MAX_SHOWN]}…" if shown[_MAX_SHOWN:] else shown
    )
    if keyword == "format" and rule == FILE_FORMAT:
        attached = ", ".join(map(repr, attachments)) or "none"
        message = f"it must be the name of an attached file, and the task has {attached}"
    elif keyword == "anyOf" and error.context:
        message = error.context[0].message.replace(shown, shown[:_MAX_SHOWN])
    return f"the field {_field_name(path)} is wrong: {message}" if path else message


def _run(job: str) -> str:
    header, _, prompt = job.partition("\n")
    schema_text, attachments = json.loads(header)
    secs = min(LEAST_CPU_SECS + CPU_SECS_PER_MIB * len(prompt) / (1 << 20), MOST_CPU_SECS)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, secs)
        try:
            return objection(schema_text, prompt, attachments)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except (_OutOfTime, RecursionError):
        return "the input takes too long to check against the service's schema"


def _out_of_time(*_: object) -> NoReturn:
    raise _OutOfTime


if __name__ == "__main__":
    signal.signal(signal.SIGVTALRM, _out_of_time)
    worker(_run, concurrency=1)  # Every call is then on the main thread, which gets the signal.

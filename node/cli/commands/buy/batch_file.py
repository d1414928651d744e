"""Reads a batch file, which has one task on each line."""

import io
import json
from pathlib import Path

import click
from msgspec import Struct

from tallynode.client.failure import Failure
from tallynode.config.errors import describe_not_utf8

MAX_FILE_BYTES = 64 << 20
MAX_TASKS = 100_000
MAX_LINE_CHARACTERS = 1 << 16
MAX_FAULTS_SHOWN = 10

_FORMATS = {".txt": "text", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_KEYS = ("prompt", "peer", "service", "task_id")
# Editors add and remove these invisible characters at the ends of a line. They are stripped, so
# that such a change does not turn the line into a new task that is paid for again.
_BLANK = " \t\n\f\v\x1a\u00a0\u200b\u3000\ufeff"


class BatchLine(Struct, frozen=True):
    """One task of a batch file, with its line number."""

    number: int
    peer: str
    service: str
    prompt: str
    task_id: str | None


def bad_batch(file: str, *faults: str) -> Failure:
    name = "standard input" if file == "-" else file
    lines = [f"{name}: {faults[0]}", *faults[1:MAX_FAULTS_SHOWN]]
    if len(faults) > MAX_FAULTS_SHOWN:
        lines.append(f"and {len(faults) - MAX_FAULTS_SHOWN} more")
    return Failure("bad_batch", "\n".join([*lines, "Nothing was bought."]))


def read(
    file: str, file_format: str | None, peer: str | None, service: str | None
) -> list[BatchLine]:
    """Read every task of a file. `peer` and `service` are the defaults for each line."""
    file_format = file_format or _FORMATS.get(Path(file).suffix.lower())
    if file_format is None:
        raise click.UsageError(
            "Give --format text (one prompt on each line) or --format jsonl (one JSON object on "
            "each line), or a file whose name ends in .txt or .jsonl."
        )
    if file_format == "text" and service is None:
        raise click.UsageError("A batch in plain text needs PEER and SERVICE.")
    lines: list[BatchLine] = []
    faults: list[str] = []
    for number, raw_line in enumerate(io.StringIO(_read_text(file), newline=None), 1):
        if not (content := raw_line.strip(_BLANK)):
            continue
        if len(lines) + len(faults) == MAX_TASKS:
            raise bad_batch(file, f"has more than {MAX_TASKS:,} tasks; split it")
        try:
            if len(content) > MAX_LINE_CHARACTERS:
                raise ValueError(f"is longer than {MAX_LINE_CHARACTERS:,} characters")
            fields = {"prompt": content} if file_format == "text" else _json_fields(content)
            lines.append(_line(number, fields, peer, service))
        except ValueError as error:
            faults.append(f"line {number}: {error}")
    if faults or not lines:
        raise bad_batch(file, *faults or ["holds no task"])
    return lines


def _read_text(file: str) -> str:
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as source:
            data = source.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise bad_batch(file, f"is larger than {MAX_FILE_BYTES >> 20} MiB; split it")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise bad_batch(file, f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise bad_batch(file, describe_not_utf8(error)) from None
    if "\0" in text:
        raise bad_batch(file, "holds NUL bytes; save the file as UTF-8, not as UTF-16")
    return text


def _without_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("has the same key twice")
    return found


def _json_fields(content: str) -> dict[str, str]:
    form = 'each line must be one object, such as {"prompt": "some text"}'
    try:
        value = json.loads(content, object_pairs_hook=_without_duplicate_keys, parse_int=float)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg}: column {error.colno}); {form}") from None
    except RecursionError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(form)
    for key, item in value.items():
        if key not in _KEYS:
            raise ValueError(f"has the key {key[:40]!r}; the keys are {', '.join(_KEYS)}")
        if not isinstance(item, str | None):
            raise ValueError(f"{key} must be a string in quotes")
        if item and item.encode(errors="ignore").decode() != item:
            raise ValueError(f"{key} holds half of a surrogate pair")
    return {key: item for key, item in value.items() if item is not None}


def _line(number: int, fields: dict[str, str], peer: str | None, service: str | None) -> BatchLine:
    if "prompt" not in fields:
        raise ValueError("has no prompt")
    peer, service = fields.get("peer", peer), fields.get("service", service)
    if not peer or not service:
        raise ValueError(f"names no {'service' if peer else 'peer'}, and neither does the command")
    return BatchLine(number, peer, service, fields["prompt"], fields.get("task_id"))

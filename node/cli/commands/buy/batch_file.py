"""Reads the rows of a batch file one at a time, from plain text, JSON Lines, CSV or TSV."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import click
from msgspec import Struct

from tallynode.client.failure import Failure
from tallynode.wire.artifacts import MAX_PROMPT_BYTES

MAX_FILE_CHARACTERS = 1 << 30
MAX_LINE_CHARACTERS = MAX_PROMPT_BYTES
MAX_TASKS = 100_000
MAX_FAULTS_SHOWN = 10

PROMPT = "prompt"  # The column that holds the prompt, unless --column names another.
# Editors add and remove these invisible characters at the ends of a line. They are stripped, so
# that such a change does not turn the line into a new task that is paid for again.
BLANK = " \t\n\f\v\x1a\u00a0\u200b\u3000\ufeff"

_FORMATS = {".txt": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_UNDECODED = re.compile("[\ud800-\udfff\0]")


class Row(Struct, frozen=True):
    """One row of a batch file, with the number of its first line.

    `cells` maps each column's name to its text, or each key of a JSON object to its value. If
    `fault` is set, the row could not be read. If `doubt` is set, the row may not be data at all,
    which is a fault only if the row would be bought.
    """

    number: int
    cells: dict[str, Any]
    fault: str | None = None
    doubt: str | None = None


def bad_batch(file: str, *faults: str, more: int = 0) -> Failure:
    name = "standard input" if file == "-" else file
    lines = [f"{name}: {faults[0]}", *faults[1:], *([f"and {more} more"] if more else [])]
    return Failure("bad_batch", "\n".join([*lines, "Nothing was bought."]))


def format_of(file: str) -> str | None:
    return _FORMATS.get(os.path.splitext(file)[1].lower())


def require_format(file: str) -> str:
    if (file_format := format_of(file)) is None:
        raise click.UsageError(
            "Give --format csv, tsv, jsonl (one JSON object on each line) or text (one prompt on "
            "each line), or a file whose name ends in .csv, .tsv, .jsonl or .txt. Save a "
            "spreadsheet as CSV first."
        )
    return file_format


def plain_name(column: str) -> str:
    """Return the form in which names are compared, so that `Max words` matches `max_words`."""
    return re.sub(r"[\s_-]+", "_", column.strip(BLANK).casefold())


class Lines:
    """The decoded lines of a file, each with a plain line end. Iterating raises Failure."""

    def __init__(self, file: str, encoding: str | None) -> None:
        self.file = file
        self._encoding = encoding or "UTF-8"
        # A file with a byte order mark, or in an older encoding, has probably come from Excel.
        self.is_from_excel = encoding is not None

    def __iter__(self) -> Iterator[str]:
        file, number, size = self.file, 0, 0
        try:
            with open(
                0 if file == "-" else file,
                encoding=self._encoding,
                errors="surrogateescape",
                closefd=file != "-",
            ) as source:
                while line := source.readline(MAX_LINE_CHARACTERS + 1):
                    number, size = number + 1, size + len(line)
                    self._check(number, line, size)
                    self.is_from_excel |= line.startswith("\ufeff")
                    yield line.removeprefix("\ufeff")
        except OSError as error:
            raise bad_batch(file, f"cannot be read: {error.strerror}") from None
        except UnicodeError as error:
            raise bad_batch(file, f"is not {self._encoding}: {error}") from None
        except LookupError:
            raise click.UsageError(f"--encoding {self._encoding} is not an encoding.") from None

    def _check(self, number: int, line: str, size: int) -> None:
        if size > MAX_FILE_CHARACTERS:
            raise bad_batch(
                self.file, f"has more than {MAX_FILE_CHARACTERS:,} characters; split it"
            )
        if len(line) > MAX_LINE_CHARACTERS:
            why = f"line {number}: is longer than {MAX_LINE_CHARACTERS:,} characters"
            raise bad_batch(self.file, why)
        if found := _UNDECODED.search(line):
            cause = ", because it has a NUL byte" if found[0] == "\0" else ""
            raise bad_batch(
                self.file,
                f"line {number} is not {self._encoding} text{cause}",
                "Save the file as UTF-8 (Excel calls that CSV UTF-8), or name its encoding: "
                "--encoding cp1252 for Excel's plain CSV on Western Windows, or --encoding utf-16 "
                "for its Unicode Text.",
            )


def _not_blank(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.strip(BLANK)))


def text_rows(lines: Iterable[str]) -> Iterator[Row]:
    return (Row(number, {PROMPT: text}) for number, text in _not_blank(lines))


def json_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, text in _not_blank(lines):
        try:
            yield Row(number, _json_object(text))
        except ValueError as error:
            yield Row(number, {}, str(error))


def _without_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("has the same key twice")
    return found


def _missing_number(word: str) -> None:
    """Read NaN as null, because Python and pandas write a missing number in that way."""
    if word != "NaN":
        raise ValueError(f"holds {word}, which is not a number in JSON")


def _json_object(text: str) -> dict[str, Any]:
    form = 'each line must be one object, such as {"prompt": "some text"}'
    try:
        value = json.loads(
            text, object_pairs_hook=_without_duplicate_keys, parse_constant=_missing_number
        )
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg}: column {error.colno}); {form}") from None
    except UnicodeError:
        raise ValueError("holds half of a surrogate pair") from None
    except RecursionError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(form)
    return value

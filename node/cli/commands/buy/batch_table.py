"""Reads the rows of a CSV or TSV file.

The names of the columns that the service needs are known beforehand. The header is the row that has
those names, which also settles the separator and shows which rows are a title above the header.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, pairwise

from msgspec import Struct

from tallynode.node.cli.commands.buy.batch_file import (
    BLANK,
    MAX_LINE_CHARACTERS,
    Lines,
    Row,
    bad_batch,
    plain_name,
)

HEADER_SEARCH_LINES = 50
MAX_COLUMNS = 1000

# A file with one column has no separator, so a comma in its text need not be in quotes.
_NO_SEPARATOR = "\x1f"
_SEPARATORS = (",", "\t", ";", "|")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum)\W*", re.IGNORECASE)
_END: tuple[int, list[str]] = (0, [])  # This follows the last record.


class _Header(Struct, frozen=True):
    """One way to read the start of a file."""

    separator: str
    first_line: int  # The index of the header's first line.
    names: list[str]
    is_over_table: bool  # The header has several names, and most rows below it fit those.


def _cells(record: list[str]) -> list[str]:
    """Return a record's cells up to the last one that is not empty."""
    cells = [cell.strip(BLANK) for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _records(lines: Iterable[str], separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each record that is not empty, with the index of its first line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    first_line = 0
    try:
        for record in reader:
            if _cells(record):
                yield first_line, record
            first_line = reader.line_num
    except csv.Error as error:
        raise csv.Error(first_line, str(error)) from None


def _possible_headers(start: list[str]) -> Iterator[_Header]:
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        records = list(_records(start, separator, strict=False))
        for index, (first_line, record) in enumerate(records):
            names, below = _cells(record), [len(each) for _, each in records[index + 1 :]]
            fitting = below.count(len(record))
            is_over_table = sum(map(bool, names)) > 1 and 2 * fitting > len(below)
            yield _Header(separator, first_line, names, is_over_table)


def _find_header(start: list[str], wanted: Collection[str]) -> _Header | None:
    """Return the row that has the most of the wanted names, or else the most likely header."""
    names = set(map(plain_name, wanted))

    def rank(header: _Header) -> tuple[int, bool, int, int]:
        found = names.intersection(map(plain_name, header.names))
        width = 0 if found else len(header.names)
        return -len(found), not header.is_over_table, header.first_line, -width

    return min(_possible_headers(start), key=rank, default=None)


def _distinct(names: list[str]) -> list[str]:
    """Number the names that repeat, such as the empty ones, because a row maps names to cells."""
    columns: list[str] = []
    for position, name in enumerate(names, 1):
        columns.append(f"{name} ({position})".lstrip() if name in columns else name)
    return columns


def table_rows(lines: Lines, wanted: Collection[str]) -> Iterator[Row]:
    """Yield the rows below the header. `wanted` are the names of the columns that may be needed."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    rest = iter(lines)
    start = list(islice(rest, HEADER_SEARCH_LINES))
    if start and re.fullmatch(r'"?sep=."?\s*', start[0], re.IGNORECASE):
        start[0] = "\n"  # This line only tells Excel the separator.
    skipped = 0
    try:
        if (header := _find_header(start, wanted)) is None:
            return
        _check_header(lines.file, header, start, wanted)
        skipped, columns = header.first_line, _distinct(header.names)
        records = _records(chain(start[skipped:], rest), header.separator, strict=True)
        for (first_line, record), following in pairwise(chain(islice(records, 1, None), [_END])):
            number, cells = skipped + first_line + 1, _cells(record)
            if len(cells) > len(columns):
                fault = f"has {len(cells)} cells, and the header has {len(columns)} names"
                advice = (
                    f"name every column, and put text that holds {header.separator!r} in quotes"
                )
                yield Row(number, {}, f"{fault}; {advice}")
            elif cells != header.names or len(cells) == 1:  # Joined files repeat the header.
                padded = chain(record, [""] * len(columns))
                doubt = _footer_doubt(record, columns) if following is _END else None
                yield Row(number, dict(zip(columns, padded, strict=False)), doubt=doubt)
    except csv.Error as error:
        first_line, cause = error.args
        advice = 'A cell that begins with " must end with one, and a " inside it is written twice.'
        why = f"line {skipped + first_line + 1}: the quotes do not match ({cause})"
        raise bad_batch(lines.file, why, advice) from None


def _footer_doubt(record: list[str], columns: list[str]) -> str | None:
    """Say why the last record of a table may be a footer, which must not be paid for."""
    if len(columns) > 1 and len(record) == 1:
        return "has no separator, so it looks like a note; remove it, or add its empty cells"
    if len(columns) > 1 and _TOTAL.fullmatch(next(filter(None, _cells(record)))):
        return "looks like a row of totals; remove it, or move it up if it is a task"
    return None


def _check_header(file: str, header: _Header, start: list[str], wanted: Collection[str]) -> None:
    names, line = list(map(plain_name, header.names)), header.first_line + 1
    if len(names) > MAX_COLUMNS:
        raise bad_batch(file, f"line {line}: has more than {MAX_COLUMNS} columns")
    for name in wanted:
        if names.count(plain_name(name)) > 1:
            raise bad_batch(file, f"line {line}: has two columns named {name!r}; rename one")
    below = start[line : line + 2]
    is_title = len(names) == 1 and len(below) == 2 and not below[0].strip(BLANK + ",;")
    if is_title and names[0] not in map(plain_name, wanted):
        why = f"line {line}: {header.names[0][:60]!r} may be a title or a column's name"
        raise bad_batch(file, f"{why}; name the column with --column")

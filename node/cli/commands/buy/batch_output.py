"""Writes the results of a batch, one row at a time, to a file or to standard output."""

import csv
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from tallynode.client.failure import Failure
from tallynode.client.purchases import cause_of
from tallynode.node.cli.commands.buy.batch_file import format_of
from tallynode.node.cli.commands.buy.batch_plan import Plan, PlannedTask
from tallynode.node.cli.support import results, terminal
from tallynode.node.cli.support.invocation import Invocation
from tallynode.node.cli.support.orders import NoOrder
from tallynode.wire.admin.orders import BuyReply

Result = BuyReply | NoOrder

ADDED_COLUMNS = ("result", "state", "charged")

_NUMBER = r"[+-]?(\d+([.,]\d*)*|\.\d+)([eE][+-]?\d+)?%?"
# A spreadsheet runs a cell that begins with one of these characters. In locales whose list
# separator is a semicolon, a semicolon also begins a cell.
_FORMULA = re.compile(rf"""(^|;)(?=[\s"]*+(?!{_NUMBER}\s*(;|\Z))[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def safe_cell(value: object) -> str:
    """Return a cell's text, with the apostrophe that keeps a spreadsheet from running a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _FORMULA.sub(r"\1'", text.replace("\0", "\ufffd"))


def problem_of(result: Result) -> str:
    """Say why a task has no result."""
    if isinstance(result, NoOrder):
        return result.error
    if result.result_error is not None:
        return f"The result has not come: {result.result_error}"
    return cause_of(result) or ""


def result_lines(number: int, result: Result) -> Iterator[str]:
    task = f", task {result.task_id}" if result.task_id else ""
    yield f"line {number}{task}: {result.state}"
    if isinstance(result, BuyReply) and result.result is not None:
        body = result.result
    elif isinstance(result, BuyReply) and result.result_file is not None:
        body = f"The result is too long to print, or is not text. It is in {result.result_file}"
    else:
        body = problem_of(result)
    # The text is indented, so that a result cannot be mistaken for the heading of another task.
    for line in body.splitlines():
        yield f"  {line.expandtabs()}"


def require_other_file(output: str | None, batch: str) -> None:
    results.require_writable(output)
    with suppress(OSError):
        if output is not None and os.path.samefile(output, batch):
            why = f"cannot write {output}: it is the batch file itself"
            raise Failure("bad_output", terminal.escape(why))


class OutputFile:
    """The file of --output. It has the input's columns, and then ADDED_COLUMNS."""

    def __init__(self, invocation: Invocation, path: str, file: TextIO, plan: Plan) -> None:
        self._invocation, self._path, self._file = invocation, path, file
        self._is_json = format_of(path) == "jsonl"
        self._csv = csv.writer(file, "excel-tab" if format_of(path) == "tsv" else "excel")
        self._names = {}  # This maps each of the input's columns to its name in the output.
        for column in plan.columns:
            name = column
            while name in ADDED_COLUMNS or (name != column and name in plan.columns):
                name = f"input_{name}"
            self._names[column] = name
        if not self._is_json:
            # Excel reads a file as UTF-8 only if it has a byte order mark, which confuses others.
            file.write("\ufeff" if plan.is_from_excel else "")
            self._csv.writerow(map(safe_cell, [*self._names.values(), *ADDED_COLUMNS]))
            file.flush()

    def write(self, task: PlannedTask, result: Result) -> None:
        cells, charged = task.row.cells, result.charged if isinstance(result, BuyReply) else "0"
        added: list[Any] = [self._result(task, result), result.state, charged]
        with _writing(self._path):
            if self._is_json:
                row = {self._names[name]: value for name, value in cells.items()}
                row |= zip(ADDED_COLUMNS, added, strict=True)
                self._file.write(json.dumps(row) + "\n")
            else:
                self._csv.writerow(map(safe_cell, [*map(cells.get, self._names), *added]))
            self._file.flush()

    def _result(self, task: PlannedTask, result: Result) -> str | None:
        """Return the result's text. Save a binary or very long result, and return its path."""
        if isinstance(result, NoOrder) or result.result_bytes is None:
            return None
        if result.result is not None:
            return result.result
        directory = f"{self._path}.results"
        with _writing(directory):
            os.makedirs(directory, exist_ok=True)
        path = os.path.join(directory, f"line-{task.row.number}")
        results.save(path, results.pieces_of(self._invocation, result.peer, result), 0)
        return path


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = terminal.escape(f"cannot write {path}: {error.strerror}")
        raise Failure("bad_output", cause) from None


@contextmanager
def open_output(
    invocation: Invocation, path: str | None, plan: Plan
) -> Iterator[OutputFile | None]:
    if path is None:
        yield None
        return
    with _writing(path):
        file = open(path, "w", encoding="utf-8", newline="")  # noqa: SIM115
    try:
        with _writing(path):
            output = OutputFile(invocation, path, file, plan)
        yield output
    finally:
        with suppress(OSError):  # Each row was flushed, so any failure has been reported.
            file.close()

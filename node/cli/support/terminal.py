"""Prints everything that the command line outputs.

Text from peers and tasks is escaped, so that it cannot send control sequences to a terminal.
"""

import codecs
import json
import os
import re
from collections.abc import Iterable, Sequence

STDIN, STDOUT, STDERR = 0, 1, 2
_MAX_LINE_BYTES = 4096  # The longest line that a Linux terminal delivers.

# Control characters, line separators, the marks that reorder text, and undecodable bytes.
_UNSAFE = r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def escape(text: str, keep: str = "") -> str:
    """Replace each unsafe character that is not in `keep` with its backslash escape."""
    if text.isprintable():  # No unsafe character is printable, and the pattern is slow to compile.
        return text
    return re.sub(
        _UNSAFE, lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text
    )


def write(descriptor: int, data: bytes) -> None:
    # sys.stdout is not used, because its encoding follows the locale, and because Python would try
    # a failed write again at exit.
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)


def print_lines(lines: Iterable[str], descriptor: int = STDOUT) -> None:
    write(descriptor, "".join(f"{escape(line)}\n" for line in lines).encode())


def print_note(*lines: str) -> None:
    print_lines(lines, STDERR)


def print_error(code: str, detail: str) -> None:
    first, *rest = detail.rstrip("\n").split("\n")
    print_note(f"error: {first} [{code}]", *(f"  {line.removeprefix('  ')}" for line in rest))


def can_ask() -> bool:
    """Return whether a person is there to read a question and type the answer."""
    return os.isatty(STDIN) and os.isatty(STDERR)


def confirm(question: str) -> bool:
    """Ask a question on the terminal. Any answer but yes means no."""
    write(STDERR, f"{escape(question)} [y/N] ".encode())
    return os.read(STDIN, _MAX_LINE_BYTES).strip().lower() in (b"y", b"yes")


def json_text(value: object, *, one_line: bool = False) -> str:
    """Return a value, which may hold structs, as ASCII JSON. That is safe on a terminal too."""
    indent = 2 if os.isatty(STDOUT) and not one_line else None
    return json.dumps(value, indent=indent, default=_to_builtins)


def print_json(value: object, *, one_line: bool = False) -> None:
    print_raw(json_text(value, one_line=one_line) + "\n")


def print_raw(text: str) -> None:
    """Print text that is known to be safe, with no escape and no line end."""
    write(STDOUT, text.encode())


def _to_builtins(value: object) -> object:
    import msgspec  # A command that has no struct to print does not pay for this import.

    return msgspec.to_builtins(value)


def print_pieces(pieces: Iterable[bytes]) -> None:
    """Print bytes exactly to a pipe or a file. On a terminal, escape them and end the line."""
    if not os.isatty(STDOUT):
        for piece in pieces:
            write(STDOUT, piece)
        return
    text = ""
    for text in codecs.iterdecode(pieces, "utf-8", "backslashreplace"):
        write(STDOUT, escape(text, keep="\n\t").encode())
    if not text.endswith("\n"):
        write(STDOUT, b"\n")


class ProgressLine:
    """One line that is rewritten in place. It is shown only if standard error is a terminal."""

    def __init__(self) -> None:
        self.is_visible = os.isatty(STDERR)
        self._shown = ""

    def show(self, text: str) -> None:
        if not self.is_visible:
            return
        # A line that wraps cannot be rewritten, so the text is cut to the width of the terminal. It
        # is made ASCII first, so that each character takes one column.
        width = (os.get_terminal_size(STDERR).columns or 80) - 1
        line = escape(text).encode("ascii", "backslashreplace").decode()[:width]
        if line != self._shown:
            write(STDERR, f"\r{line.ljust(len(self._shown))}".encode())
            self._shown = line

    def clear(self) -> None:
        if self._shown:
            # The terminal may have echoed ^C after the text.
            width = (os.get_terminal_size(STDERR).columns or 80) - 1
            write(STDERR, f"\r{' ' * min(width, len(self._shown) + 2)}\r".encode())
            self._shown = ""


def _width(cell: str) -> int:
    """Count the columns of a terminal that escaped text takes. A Japanese character takes two."""
    if cell.isascii():
        return len(cell)
    from wcwidth import wcswidth  # It is slow to import, and most tables are ASCII.

    return wcswidth(cell)


def _pad(cell: str, width: int) -> str:
    return cell + " " * (width - _width(cell))


def table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> list[str]:
    """Lay out rows in aligned columns. A cell that is None is shown as a dash."""
    cells = [["-" if cell is None else escape(str(cell)) for cell in row] for row in rows]
    if headings:
        cells.insert(0, list(headings))
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(_pad, row, widths)).rstrip(" ") for row in cells]


def fields(*pairs: tuple[str, object]) -> list[str]:
    """Lay out a name and a value on each line, and leave out the values that are None or empty."""
    return table((f"{name}:", value) for name, value in pairs if value not in (None, ""))

"""The SQL functions with which the market's `FORMAT_4` statements fill their new columns."""

from sqlite3 import Connection
from typing import Any

from tallynode.journal.market import words
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import dump, load


def _record(body: bytes) -> dict[str, Any]:
    """A damaged record must not stop the upgrade, so that `verify` can then report the record."""
    try:
        return load(body, dict[str, Any])
    except (Malformed, TypeError):
        return {}


def _with_field(body: bytes, name: str, value: object) -> bytes:
    record = _record(body)
    return dump(record | {name: value}) if record else body


class _AmountSum:
    """Sums amounts as a window function. SQLite's own `sum` overflows at 64 bits."""

    def __init__(self) -> None:
        self._total = 0

    def step(self, amount: str) -> None:
        self._total += int(amount)

    def inverse(self, amount: str) -> None:
        self._total -= int(amount)

    def value(self) -> str:
        return str(self._total)

    finalize = value


def add_functions(db: Connection) -> None:
    db.create_function("record_field", 2, lambda body, name: _record(body).get(name))
    db.create_function("with_field", 3, _with_field)
    db.create_function("with_flag", 2, lambda body, name: _with_field(body, name, True))
    db.create_function("indexed_words", 1, lambda text: words.indexed(text or ""))
    amount_sum: Any = _AmountSum  # The type stubs know only window functions of integers.
    db.create_window_function("amount_sum", 1, amount_sum)

"""Amounts in a token's own units, such as "0.25 USDC". Conversions are exact, without floats.

The command line imports this module, so the module must stay quick to import.
"""

import re
from typing import Annotated

from msgspec import Meta

MAX_AMOUNT = 2**128 - 1
MAX_DECIMALS = 38  # One whole token must fit an amount.

Amount = Annotated[str, Meta(pattern=r"\A(0|[1-9][0-9]{0,38})\Z")]  # In atomic units.

SYMBOL = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,15}")
_WRITTEN = re.compile(rf"([0-9]{{1,64}})(?:\.([0-9]{{1,64}}))?\s+({SYMBOL.pattern})")


def symbol_in(text: str) -> str | None:
    """Return the symbol of an amount that is written in a token's units, or None."""
    written = _WRITTEN.fullmatch(text.strip())
    return written[3] if written else None


def parse(text: str, symbol: str, decimals: int) -> int:
    """Return the amount in atomic units. Raise ValueError instead of rounding or guessing."""
    if (written := _WRITTEN.fullmatch(text.strip())) is None:
        raise ValueError(
            f'must be written as "0.25 {symbol}": digits with at most a point, a space, the symbol'
        )
    whole, fraction, named = written[1], (written[2] or "").rstrip("0"), written[3]
    if named.lower() != symbol.lower():
        raise ValueError(f"is in {named}, but the asset is {symbol}")
    if len(fraction) > decimals:
        raise ValueError(f"is finer than the smallest unit, {show(1, symbol, decimals)}")
    if (units := int(whole + fraction.ljust(decimals, "0"))) > MAX_AMOUNT:
        raise ValueError(f"must be at most {show(MAX_AMOUNT, symbol, decimals)}")
    return units


def show(units: int, symbol: str, decimals: int) -> str:
    whole, rest = divmod(abs(units), 10**decimals)
    fraction = f".{rest:0{decimals}}".rstrip("0") if rest else ""
    return f"{'-' * (units < 0)}{whole}{fraction} {symbol}"


def sized_amount(amount: int, per_kib: int, input_bytes: int) -> int:
    """Return the price of an input. `per_kib` is charged for each started 1,024 bytes."""
    return amount + per_kib * -(-input_bytes // 1024)

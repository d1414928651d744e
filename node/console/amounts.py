"""Shows and reads amounts in a token's own units, with commas between the thousands."""

import re

from attrs import frozen

from tallynode.config.tokens import Assets
from tallynode.wire.payments import mock, units

# A comma is taken only between groups of three digits, so "1,5" cannot be mistaken for 15.
_NUMBER = re.compile(r"([1-9][0-9]{0,2}(?:,[0-9]{3}){1,13}|[0-9]{0,40})(?:\.([0-9]{0,64}))?")
_MAX_SYMBOL_CHARACTERS = 16


@frozen
class Unit:
    """The unit in which people read and write the amounts of one asset."""

    symbol: str
    decimals: int = 0

    def number(self, amount: int | str) -> str:
        """Format an amount of atomic units without the symbol, such as "1,250.5"."""
        whole, rest = divmod(abs(int(amount)), 10**self.decimals)
        fraction = f".{rest:0{self.decimals}}".rstrip("0") if rest else ""
        sign = "\N{MINUS SIGN}" if int(amount) < 0 else ""
        return f"{sign}{whole:,}{fraction}"

    def signed(self, amount: int | str) -> str:
        """Format a change with its sign. No change gives an empty text."""
        return ("+" if int(amount) > 0 else "") + self.number(amount) if int(amount) else ""

    def show(self, amount: int | str) -> str:
        return f"{self.number(amount)} {self.symbol}"

    def parse(self, text: str) -> int:
        """Return the atomic units. Raise ValueError with the end of a sentence about the field."""
        digits = text.strip().lower().removesuffix(self.symbol.lower()).strip()
        if not digits.strip(".") or (written := _NUMBER.fullmatch(digits)) is None:
            kind, example = ("number", "1,000.5") if self.decimals else ("whole number", "1,000")
            raise ValueError(f"must be a {kind} of {self.symbol}, such as 25 or {example}")
        whole, fraction = written[1].replace(",", ""), (written[2] or "").rstrip("0")
        if len(fraction) > self.decimals:
            if not self.decimals:
                raise ValueError(f"must be a whole number of {self.symbol}")
            raise ValueError(f"is finer than the smallest amount, {self.show(1)}")
        if (amount := int("0" + whole + fraction.ljust(self.decimals, "0"))) > units.MAX_AMOUNT:
            raise ValueError("is larger than any amount can be")
        return amount


CREDITS = Unit("credits")


def unit_of(assets: Assets, network: str | None, asset: str | None) -> Unit:
    """Return an asset's unit. Mock money and an unknown token are counted in atomic units."""
    if network is None or asset is None:
        return CREDITS
    if network != mock.NETWORK and (known := assets.find(network, asset)):
        return Unit(known.symbol, known.decimals)
    if len(asset) > _MAX_SYMBOL_CHARACTERS:
        return Unit(f"units of {asset[:6]}…{asset[-4:]}")
    return Unit(asset)

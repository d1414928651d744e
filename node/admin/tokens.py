"""What a client needs in order to show a reply's totals in their tokens' own units."""

from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from tallynode.config.model import Config
from tallynode.wire.payments import mock


class Token(Struct):
    network: str
    asset: str
    symbol: str
    decimals: int


class _InAsset(Protocol):
    @property
    def network(self) -> str: ...

    @property
    def asset(self) -> str: ...


def tokens(config: Config, records: Iterable[_InAsset]) -> list[Token]:
    """The real assets of these records, as far as this node knows them."""
    names = sorted({(it.network, it.asset) for it in records if it.network != mock.NETWORK})
    found = ((name, config.assets.find(*name)) for name in names)
    return [Token(*name, it.symbol, it.decimals) for name, it in found if it]

"""A summary of a provider's catalog, carried in the metadata of its announcement."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta, Struct

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.rates import Rate
from tallynode.wire.payments.x402 import Amount

CATALOG_KEY = "tally.catalog"
_VERSION = "1"

_Name = Annotated[str, Meta(max_length=256)]


class Advert(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The revision and prices of one service."""

    revision: _Name
    prices: tuple[tuple[_Name, _Name, Amount], ...]  # Network, asset and amount. Empty if free.
    rates: tuple[Rate | None, ...] = ()  # The rate of each price. Empty if all prices are fixed.


def _key(service_id: str) -> str:
    return f"tally.offer.{service_id}"


def write(adverts: Iterable[tuple[str, Advert]]) -> dict[str, str]:
    offers = {
        _key(service_id): json_codec.encode(advert).decode() for service_id, advert in adverts
    }
    return {CATALOG_KEY: _VERSION} | offers


def read(metadata: Mapping[str, str], service_id: str) -> Advert | None:
    """Return None if the service is not listed. Raise Malformed if the summary is unreadable."""
    if metadata.get(CATALOG_KEY) != _VERSION:
        raise Malformed("the announcement has no catalog")
    text = metadata.get(_key(service_id))
    return None if text is None else json_codec.decode(text.encode(), Advert)

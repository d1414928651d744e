"""A summary of a provider's catalog, carried in the metadata of its announcement."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta, Struct

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.rates import Rate
from tallynode.wire.payments.units import Amount
from tallynode.wire.transport.announcement import metadata_that_fits

CATALOG_KEY = "tally.catalog"
_VERSION = "1"
# This key says that every description is announced. Otherwise none is, and a search must ask.
_DESCRIBED_KEY = "tally.described"
_OFFER_PREFIX = "tally.offer."
_ABOUT_PREFIX = "tally.about."

_Name = Annotated[str, Meta(max_length=256)]


class Advert(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The revision and prices of one service."""

    revision: _Name
    prices: tuple[tuple[_Name, _Name, Amount], ...]  # Network, asset and amount. Empty if free.
    rates: tuple[Rate | None, ...] = ()  # The rate of each price. Empty if all prices are fixed.


def _key(service_id: str) -> str:
    return _OFFER_PREFIX + service_id


def write(adverts: Iterable[tuple[str, Advert]]) -> dict[str, str]:
    offers = {
        _key(service_id): json_codec.encode(advert).decode() for service_id, advert in adverts
    }
    return {CATALOG_KEY: _VERSION} | offers


def with_descriptions(metadata: dict[str, str], descriptions: Mapping[str, str]) -> dict[str, str]:
    """Add the services' descriptions to a summary, if an announcement has room for all of them."""
    about = {_ABOUT_PREFIX + service_id: text for service_id, text in descriptions.items()}
    described = metadata | about | {_DESCRIBED_KEY: _VERSION}
    return described if metadata_that_fits(described) == described else metadata


def has_descriptions(metadata: Mapping[str, str]) -> bool:
    return _DESCRIBED_KEY in metadata


def description(metadata: Mapping[str, str], service_id: str) -> str | None:
    return metadata.get(_ABOUT_PREFIX + service_id)


def services(metadata: Mapping[str, str]) -> list[str]:
    return [key.removeprefix(_OFFER_PREFIX) for key in metadata if key.startswith(_OFFER_PREFIX)]


def read(metadata: Mapping[str, str], service_id: str) -> Advert | None:
    """Return None if the service is not listed. Raise Malformed if the summary is unreadable."""
    if metadata.get(CATALOG_KEY) != _VERSION:
        raise Malformed("the announcement has no catalog")
    text = metadata.get(_key(service_id))
    return None if text is None else json_codec.decode(text.encode(), Advert)

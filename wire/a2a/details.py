"""`tally.offer.details`: the terms of a service for which Net's offer has no field.

The request is a service id. The reply is the details of the revision that `net.a2a.describe` lists,
or null if the provider has no such service.
"""

from typing import Any

from msgspec import Struct

from tallynode.wire.msgpack_codec import dump, load

SERVICE = "tally.offer.details"


class OfferDetails(Struct, frozen=True, kw_only=True):
    """More terms of one revision of a service. A field that is added later needs a default."""

    revision: str
    refund_on_failure: bool
    refund_unresolved_after_secs: int | None = None
    max_long_prompt_bytes: int | None = None
    max_attachment_bytes: int | None = None
    max_output_bytes: int | None = None
    timeout_secs: int | None = None
    typed: bool = False
    loading: bool = False  # The schema is not known yet, and asking again will help.
    input_schema: str | None = None  # As JSON. None while a typed function has not loaded.


ANY_REPLY: Any = OfferDetails | None  # mypy accepts no union where it expects a class.


def write_request(service_id: str) -> bytes:
    return dump(service_id)


def read_request(body: bytes) -> str:
    return load(body, str)


def write_reply(details: OfferDetails | None) -> bytes:
    return dump(details)

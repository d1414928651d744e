"""How documents travel in the bodies of `net.a2a.*` calls, and the size limits that follow.

Net *wraps* most documents: it writes the document as JSON, and then writes those bytes as a JSON
array of numbers. A reply must fit in one packet, so a long catalog is sent in pages.
"""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from tallynode.wire import json_codec
from tallynode.wire.a2a.documents import Offer, Page
from tallynode.wire.errors import Malformed

T = TypeVar("T")

# Fixed by Net.
MAX_REPLY_BYTES = 7084  # This limit applies after wrapping.
# This limit applies before wrapping. It leaves room for a status reply, which repeats the brief.
MAX_BRIEF_BYTES = 1387
MAX_PAGES = 64  # Net's requester gives up on a catalog after this many pages.
STATUS_BAD_REQUEST = 0x8000
STATUS_REFUSED = 0x8001
STATUS_PAYMENT = 0x8006

_NUMBERS = msgspec.json.Decoder(list[int])


def wrap(value: object) -> bytes:
    return json_codec.encode(list(json_codec.encode(value)))


def unwrap(body: bytes, kind: type[T]) -> T:
    try:
        inner = bytes(_NUMBERS.decode(body))
    except (msgspec.DecodeError, ValueError):
        raise Malformed("the body is not a JSON array of bytes") from None
    return json_codec.decode(inner, kind)


def fits_reply(value: object) -> bool:
    inner = json_codec.encode(value)
    # A byte takes two to four characters once wrapped.
    if 4 * len(inner) < MAX_REPLY_BYTES:
        return True
    return 2 * len(inner) < MAX_REPLY_BYTES and len(wrap(value)) <= MAX_REPLY_BYTES


def page_after(offers: Sequence[Offer], after: str | None) -> Page:
    """Return a page of as many offers as fit, and at least one. Sort `offers` by service id."""
    rest = [offer for offer in offers if after is None or offer.service_id > after]
    page = Page(offers=(), services=len(offers))
    for count, last in enumerate(rest, 1):
        cursor = last.service_id if count < len(rest) else None
        longer = Page(offers=tuple(rest[:count]), next=cursor, services=len(offers))
        if page.offers and len(json_codec.encode(longer)) > MAX_REPLY_BYTES:
            break
        page = longer
    return page

"""Cutting a catalog into replies of one packet each."""

from collections.abc import Sequence

from tallynode.wire.a2a.bodies import MAX_REPLY_BYTES
from tallynode.wire.a2a.documents import Offer, Page
from tallynode.wire.json_codec import encode

MAX_PAGES = 64  # Fixed by Net: its requester gives up after so many.


def page_after(offers: Sequence[Offer], after: str | None) -> Page:
    """As many offers as fit, and at least one. `offers` are sorted by service id."""
    rest = [offer for offer in offers if after is None or offer.service_id > after]
    page = Page(offers=(), services=len(offers))
    for count, last in enumerate(rest, 1):
        cursor = last.service_id if count < len(rest) else None
        longer = Page(offers=tuple(rest[:count]), next=cursor, services=len(offers))
        if page.offers and len(encode(longer)) > MAX_REPLY_BYTES:
            break
        page = longer
    return page

"""The page that lists what the mesh sells."""

from attrs import frozen

from tallynode.node.console.context import PageData, PageRequest
from tallynode.node.console.operator.entries import node_name
from tallynode.node.console.operator.lists import cursor, split_page
from tallynode.node.console.operator.prices import Price, price_of
from tallynode.node.requester.selection.browse import ServiceListing


@frozen
class OfferRow:
    """One service of one seller, with this node's own record of buying it."""

    path: str
    service: str
    description: str | None
    seller: str
    is_free: bool
    price: Price | None
    tasks: int
    failures: int


def _row(request: PageRequest, service: str, listing: ServiceListing) -> OfferRow:
    provider = listing.provider
    record = request.backend.requester.record_with(provider.node_id, service)
    best = next(iter(provider.prices), None)
    return OfferRow(
        path=f"/browse/{provider.node_id}/{service.encode().hex()}",
        service=service,
        description=listing.description,
        seller=node_name(request, provider.node_id),
        is_free=best is None and provider.revision is not None,
        price=None if best is None else price_of(request, best, provider.rates.get(best)),
        tasks=record.tasks,
        failures=record.failures,
    )


async def read(request: PageRequest) -> PageData:
    catalog, words = request.backend.catalog, request.query.get("search", "").casefold().split()

    def has_words(listing: ServiceListing) -> bool:
        seller = node_name(request, listing.provider.node_id)
        text = f"{listing.service} {listing.description or ''} {seller}".casefold()
        return all(word in text for word in words)

    matching = [
        (listing.service, listing)
        for listing in await catalog.listings()
        if listing.service and listing.provider.dialable and has_words(listing)
    ]
    page, later = split_page(list(enumerate(matching, 1))[cursor(request, 0) :])
    return {
        "offers": [_row(request, *found) for found in page],
        "next": later,
        "is_asking": not catalog.first_answers.is_set(),
    }

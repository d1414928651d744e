"""Listings: posting, finding, applying and withdrawing."""

from attrs import evolve

from tallynode.journal.market import deals, listings
from tallynode.journal.market.records import Listing
from tallynode.node.market import rules, tasks, views
from tallynode.node.market.context import Visit, checked_text, cursor, window
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as ask
from tallynode.wire.admin.market_views import ListingPage, ListingView, MarketTask

MAX_APPLICANTS = 500  # An award rejects them all in one transaction.


def _require(listing: Listing, actor: str, action: str) -> None:
    if action in (may := rules.allowed_on_listing(listing, actor)):
        return
    if listing.state != "open":
        why = f"this listing was {listing.state}"
    elif action == "apply":
        why = "a profile cannot apply to its own listing"
    else:
        why = "only its client can withdraw a listing"
    raise Refused("not_allowed", f"{why}; allowed: {', '.join(may) or 'nothing'}")


def post(visit: Visit, request: ask.Post) -> ListingView:
    listing = Listing(
        id=visit.new_id("listing:"),
        client=visit.actor(request.actor).name,
        text=checked_text(request.text, "a listing"),
        price=request.price,
        created_at=visit.now,
    )
    listings.add(visit.db, listing)
    return views.listing(listing, listing.client)


def apply(visit: Visit, request: ask.Apply) -> MarketTask:
    provider, listing = visit.actor(request.actor).name, visit.listing(request.listing)
    _require(listing, provider, "apply")
    applicants = deals.applicants(visit.db, listing.id)
    if provider in applicants:
        raise Refused("already_applied", f"{provider} has applied already: {applicants[provider]}")
    if len(applicants) >= MAX_APPLICANTS:
        raise Refused("listing_full", f"this listing has its limit of {MAX_APPLICANTS} applicants")
    price, text = request.price or listing.price, checked_text(request.text)
    return views.task(
        tasks.begin(visit, listing.client, provider, price, text, listing), "provider"
    )


def unlist(visit: Visit, request: ask.Unlist) -> ListingView:
    client, listing = visit.actor(request.actor).name, visit.listing(request.listing)
    _require(listing, client, "unlist")
    withdrawn = evolve(listing, state="withdrawn")
    tasks.close_listing(visit, withdrawn, "The listing was withdrawn.")
    return views.listing(withdrawn, client)


def _viewer(visit: Visit, actor: str | None) -> str | None:
    """Listings are public, so looking at them needs no profile."""
    return None if actor is None else visit.actor(actor).name


def search(visit: Visit, request: ask.Search) -> ListingPage:
    viewer = _viewer(visit, request.actor)
    if not request.mine:
        words = request.query.replace("\0", " ").split()
        rows = listings.search(visit.db, words, *window(request.after))
    elif viewer is None or request.query:
        raise Refused("bad_request", "`mine` needs a profile, and takes no query")
    else:
        rows = listings.of_client(visit.db, viewer, *window(request.after))
    return ListingPage([views.listing(it, viewer) for _, it in rows], cursor(rows))


def show(visit: Visit, request: ask.ShowListing) -> ListingView:
    return views.listing(visit.listing(request.listing), _viewer(visit, request.actor))

"""The operations on listings: posting, searching, applying and withdrawing."""

from msgspec.structs import replace

from tallynode.journal.market import listings, tasks
from tallynode.journal.market.listings import Listing
from tallynode.node.market import actions, rules, views
from tallynode.node.market.context import MarketContext, checked_text, page_bounds, paged
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_views import ListingPage, ListingView, MarketTaskView

MAX_APPLICANTS = 500  # This bounds the transaction in which an award rejects the other applicants.


def _require(listing: Listing, actor: str, action: str) -> None:
    if action in (allowed := rules.allowed_on_listing(listing, actor, has_applied=False)):
        return
    if listing.state != "open":
        why = f"this listing was {listing.state}"
    elif action == "apply":
        why = "a profile cannot apply to its own listing"
    else:
        why = "only its client can withdraw a listing"
    raise Refused("not_allowed", f"{why}; allowed: {', '.join(allowed) or 'nothing'}")


def post(context: MarketContext, request: requests.Post) -> ListingView:
    listing = Listing(
        id=context.new_id("listing:"),
        client=context.actor(request.actor).name,
        text=checked_text(request.text, "a listing"),
        price=request.price,
        work_secs=request.work_secs or context.settings.work_secs,
        created_at=context.now,
    )
    listings.add(context.db, listing)
    return views.listing(context, listing, listing.client)


def apply(context: MarketContext, request: requests.Apply) -> MarketTaskView:
    provider, listing = context.actor(request.actor).name, context.listing(request.listing)
    _require(listing, provider, "apply")
    applicants = tasks.applicants(context.db, listing.id)
    if provider in applicants:
        raise Refused("already_applied", f"{provider} has applied already: {applicants[provider]}")
    if len(applicants) >= MAX_APPLICANTS:
        raise Refused("listing_full", f"this listing has its limit of {MAX_APPLICANTS} applicants")
    price, text = request.price or listing.price, checked_text(request.text)
    task = actions.open_task(
        context, listing.client, provider, price, request.work_secs, text, listing
    )
    return views.task(context, task, "provider")


def unlist(context: MarketContext, request: requests.Unlist) -> ListingView:
    client, listing = context.actor(request.actor).name, context.listing(request.listing)
    _require(listing, client, "unlist")
    withdrawn = replace(listing, state="withdrawn")
    actions.close_listing(context, withdrawn, "The listing was withdrawn.")
    return views.listing(context, withdrawn, client)


def _viewer(context: MarketContext, actor: str | None) -> str | None:
    """Listings are public, so a caller needs no profile to read them."""
    return None if actor is None else context.actor(actor).name


def search(context: MarketContext, request: requests.Search) -> ListingPage:
    viewer = _viewer(context, request.actor)
    if not request.mine:
        rows = listings.search(context.db, request.query, *page_bounds(request.after))
    elif viewer is None or request.query:
        raise Refused("bad_request", "`mine` needs a profile, and takes no query")
    else:
        rows = listings.of_client(context.db, viewer, *page_bounds(request.after))
    found, cursor = paged(rows)
    return ListingPage([views.listing(context, listing, viewer) for listing in found], cursor)


def show(context: MarketContext, request: requests.ShowListing) -> ListingView:
    return views.listing(context, context.listing(request.listing), _viewer(context, request.actor))

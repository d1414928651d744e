"""Hiring, acting on a task, and reading one."""

from attrs import evolve

from tallynode.journal.market import deals, listings
from tallynode.journal.market.records import Deal, Entry, Listing, Phase
from tallynode.journal.values import SECOND
from tallynode.node.market import rules, views
from tallynode.node.market.context import Visit, checked_text, cursor, role_in, window
from tallynode.node.market.rules import Move, Role
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.reasons import MARKET_PREFIX
from tallynode.wire.admin import market_requests as ask
from tallynode.wire.admin.market_requests import MAX_ARTIFACT_BYTES, MAX_PAGE
from tallynode.wire.admin.market_views import Artifact, MarketTask, MarketTaskPage, Thread

_NEEDS_TEXT = {"message": "a message", "rule": "a ruling, as its reason,"}
_FIELDS = {
    "price": ("negotiate", "approve", "rule"),
    "ruling": ("rule",),
    "name": ("artifact",),
    "data": ("artifact",),
}


def _save(visit: Visit, deal: Deal, entry: Entry, artifact: bytes | None = None) -> Deal:
    deals.save(visit.db, deal, entry, artifact)
    visit.changed.append(deal)
    return deal


def begin(
    visit: Visit, client: str, provider: str, price: str, text: str, listing: Listing | None = None
) -> Deal:
    """A hire, or an application: then the work is the listing's, and `text` opens the thread."""
    deal_id, now = visit.new_id(MARKET_PREFIX), visit.now
    if listing is None:
        deal = rules.opened(deal_id, client, provider, None, text, price, now)
        entry = Entry(number=1, at=now, author=client, action="hire", price=price)
    else:
        deal = rules.opened(deal_id, client, provider, listing.id, listing.text, price, now)
        entry = Entry(number=1, at=now, author=provider, action="apply", text=text, price=price)
    return _save(visit, deal, entry)


def perform(
    visit: Visit,
    deal: Deal,
    role: Role,
    move: Move,
    text: str = "",
    artifact: Artifact | None = None,
    *,
    by_market: bool = False,
) -> Deal:
    """Every change to a task goes through here, with its money and its award, in one write."""
    if move.action == "deliver" and visit.settings.review_secs is not None:
        move = evolve(move, review_by=visit.now + visit.settings.review_secs * SECOND)
    new, transfers = rules.act(deal, role, move, visit.now)
    for transfer in transfers:
        visit.book(transfer)
    prices = {"negotiate": new.price, "approve": new.price, "accept": new.paid, "rule": new.paid}
    entry = Entry(
        number=new.version,
        at=visit.now,
        author=None if by_market or role == "operator" else getattr(deal, role),
        action=move.action,
        text=text,
        price=prices.get(move.action),
        artifact_name=artifact.name if artifact else None,
        artifact_bytes=len(artifact.data) if artifact else None,
    )
    _save(visit, new, entry, artifact.data if artifact else None)
    started = deal.phase is Phase.SUBMITTED and new.phase is Phase.WORKING
    if started and new.listing and (listing := listings.get(visit.db, new.listing)):
        close_listing(visit, evolve(listing, state="awarded"), "The listing went to another.")
    return new


def remark(
    visit: Visit,
    deal: Deal,
    author: str,
    text: str,
    artifact: Artifact | None = None,
    **fields: object,
) -> Deal:
    """An agent's word on its run, which no state and no full thread may keep out."""
    new = rules.advanced(deal, visit.now, **fields)
    entry = Entry(number=new.version, at=visit.now, author=author, action="message", text=text)
    if artifact is None:
        return _save(visit, new, entry)
    size = len(artifact.data)
    entry = evolve(entry, action="artifact", artifact_name=artifact.name, artifact_bytes=size)
    return _save(visit, new, entry, artifact.data)


def close_listing(visit: Visit, listing: Listing, reason: str) -> None:
    listings.close(visit.db, listing)
    for deal_id in deals.applicants(visit.db, listing.id).values():
        deal, role = visit.deal(deal_id, listing.client)
        perform(visit, deal, role, Move("reject"), reason, by_market=True)


def hire(visit: Visit, request: ask.Hire) -> MarketTask:
    client, provider = visit.actor(request.actor).name, visit.profile(request.provider).name
    text = checked_text(request.text, "a hire")
    return views.task(begin(visit, client, provider, request.price, text), "client")


def do(visit: Visit, request: ask.Do) -> MarketTask:
    deal, role = visit.deal(request.task, visit.viewer(request.actor))
    action, state = request.action.lower(), views.label(deal, role).lower()
    if request.version not in (None, deal.version):
        now = f"it is now at version {deal.version} ({state})"
        may = ", ".join(rules.allowed(deal, role)) or "nothing"
        raise Refused("stale", f"the task has changed since you read it: {now}; allowed: {may}")
    if refused := rules.refusal(deal, role, action, state):
        raise refused
    for name, actions in _FIELDS.items():
        if getattr(request, name) is not None and action not in actions:
            raise Refused("bad_request", f"`{action}` takes no {name}")
    artifact = _artifact(request) if action == "artifact" else None
    text = "" if artifact and request.data is None else request.text
    checked_text(text, _NEEDS_TEXT.get(action))
    new = perform(visit, deal, role, _move(deal, action, request), text, artifact)
    return views.task(new, role)


def _move(deal: Deal, action: str, request: ask.Do) -> Move:
    price = None if request.price is None else int(request.price)
    if action == "approve" and request.price not in (None, deal.price):
        raise Refused("stale", f"the price is {deal.price}, not {price}; `negotiate` changes it")
    if action != "rule":
        return Move(action, price)
    if request.ruling is None or (request.ruling == "split") != (price is not None):
        how = "for the client, for the provider, or a split with the provider's share as its price"
        raise Refused("bad_request", f"a ruling is {how}")
    share = {"client": 0, "provider": int(deal.price), "split": price}[request.ruling]
    return Move(action, share, ruled_for_client=request.ruling == "client")


def _artifact(request: ask.Do) -> Artifact:
    if request.data is None and not request.text:
        raise Refused("bad_request", "an artifact needs a text or a file")
    data = request.text.encode() if request.data is None else request.data
    if len(data) > MAX_ARTIFACT_BYTES:
        why = f"the artifact has {len(data)} bytes; the limit is {MAX_ARTIFACT_BYTES}"
        raise Refused("too_long", why)
    name = request.name or ("artifact.txt" if request.data is None else "artifact")
    if not name.isprintable() or "/" in name or "\\" in name or name.startswith("."):
        why = "an artifact's name has no slash, control character or leading dot"
        raise Refused("bad_request", why)
    return Artifact(name, data)


def show(visit: Visit, request: ask.Show) -> Thread:
    deal, role = visit.deal(request.task, visit.viewer(request.actor))
    entries = deals.thread(visit.db, deal.id, request.after, MAX_PAGE)
    more = str(entries[-1].number) if entries and entries[-1].number < deal.version else None
    thread = [views.entry(it) for it in entries]
    return Thread(**views.task_fields(deal, role), thread=thread, next=more)


def fetch(visit: Visit, request: ask.Fetch) -> Artifact:
    deal, _ = visit.deal(request.task, visit.viewer(request.actor))
    if (found := deals.artifact(visit.db, deal.id, request.entry)) is None:
        raise Refused("no_such_artifact", f"entry {request.entry} of this task is not an artifact")
    return Artifact(found[0].artifact_name or "artifact", found[1])


def _page(rows: deals.Page, viewer: str | None) -> MarketTaskPage:
    return MarketTaskPage([views.task(it, role_in(it, viewer)) for _, it in rows], cursor(rows))


def inbox(visit: Visit, request: ask.Inbox) -> MarketTaskPage:
    """What waits for this profile; for the operator, the disputes."""
    if (viewer := visit.viewer(request.actor)) is None:
        return _page(deals.disputed(visit.db, *window(request.after)), None)
    return _page(deals.inbox(visit.db, viewer, *window(request.after)), viewer)


def list_tasks(visit: Visit, request: ask.ListTasks) -> MarketTaskPage:
    viewer = visit.viewer(request.actor)
    if request.listing is None:
        return _page(deals.of_profile(visit.db, viewer, *window(request.after)), viewer)
    listing = visit.listing(request.listing)
    only = None if viewer == listing.client else viewer
    return _page(deals.of_listing(visit.db, listing.id, only, *window(request.after)), viewer)

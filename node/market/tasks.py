"""The operations on market tasks: hiring, acting on a task, and reading tasks."""

from tallynode.journal.market import tasks
from tallynode.journal.market.tasks import MarketTask
from tallynode.node.market import actions, rules, views
from tallynode.node.market.context import (
    MarketContext,
    checked_text,
    next_cursor,
    page_bounds,
    role_in,
)
from tallynode.node.market.rules import Action
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.common import PRICE_CHANGED
from tallynode.wire.admin.market_requests import MAX_ARTIFACT_BYTES, MAX_PAGE
from tallynode.wire.admin.market_views import Artifact, MarketTaskPage, MarketTaskView, Thread

_NEEDS_TEXT = {"message": "a message", "rule": "a ruling, as its reason,"}
# The optional fields of a `do` request, and the actions that take each of them.
_FIELDS = {
    "price": ("negotiate", "approve", "rule"),
    "ruling": ("rule",),
    "name": ("artifact",),
    "data": ("artifact",),
}


def hire(context: MarketContext, request: requests.Hire) -> MarketTaskView:
    client, provider = context.actor(request.actor).name, context.profile(request.provider).name
    text = checked_text(request.text, "a hire")
    return views.task(actions.open_task(context, client, provider, request.price, text), "client")


def do(context: MarketContext, request: requests.Do) -> MarketTaskView:
    task, role = context.task(request.task, context.viewer(request.actor))
    action, state = request.action.lower(), views.label(task, role).lower()
    if request.version not in (None, task.version):
        current = f"it is now at version {task.version} ({state})"
        allowed = ", ".join(rules.allowed(task, role)) or "nothing"
        raise Refused(
            "stale", f"the task has changed since you read it: {current}; allowed: {allowed}"
        )
    if refused := rules.refusal(task, role, action, state):
        raise refused
    for name, taken_by in _FIELDS.items():
        if getattr(request, name) is not None and action not in taken_by:
            raise Refused("bad_request", f"`{action}` takes no {name}")
    artifact = _artifact(request) if action == "artifact" else None
    text = "" if artifact and request.data is None else request.text
    checked_text(text, _NEEDS_TEXT.get(action))
    if action == "approve" and request.price is None and _other_party_set_price(context, task):
        why = f"the other party has changed the price to {task.price}"
        raise Refused(PRICE_CHANGED, f"{why}; to agree, state that price when you approve")
    new = actions.perform(context, task, role, _parse_action(task, action, request), text, artifact)
    return views.task(new, role)


def _other_party_set_price(context: MarketContext, task: MarketTask) -> bool:
    """Return whether the price was last changed by the party that is not about to approve."""
    if task.countered:
        return True
    if task.listing is None or task.price == context.listing(task.listing).price:
        return False
    # Unless the parties have negotiated since, this is the price that the applicant asked for.
    thread = tasks.thread(context.db, task.id, 0, task.version)
    return not any(entry.action == "negotiate" for entry in thread)


def _parse_action(task: MarketTask, action: str, request: requests.Do) -> Action:
    price = None if request.price is None else int(request.price)
    if action == "approve" and request.price not in (None, task.price):
        raise Refused("stale", f"the price is {task.price}, not {price}; `negotiate` changes it")
    if action != "rule":
        return Action(action, price)
    if request.ruling is None or (request.ruling == "split") != (price is not None):
        how = "for the client, for the provider, or a split with the provider's share as its price"
        raise Refused("bad_request", f"a ruling is {how}")
    share = {"client": 0, "provider": int(task.price), "split": price}[request.ruling]
    return Action(action, share, ruled_for_client=request.ruling == "client")


def _artifact(request: requests.Do) -> Artifact:
    if request.data is None and not request.text:
        raise Refused("bad_request", "an artifact needs a text or a file")
    data = request.text.encode() if request.data is None else request.data
    if len(data) > MAX_ARTIFACT_BYTES:
        why = f"the artifact has {len(data)} bytes; the limit is {MAX_ARTIFACT_BYTES}"
        raise Refused("too_long", why)
    name = request.name or ("artifact.txt" if request.data is None else "artifact")
    if not name.isprintable() or "/" in name or "\\" in name or name.startswith("."):
        why = "an artifact's name cannot have a slash, a control character or a leading dot"
        raise Refused("bad_request", why)
    return Artifact(name, data)


def show(context: MarketContext, request: requests.Show) -> Thread:
    task, role = context.task(request.task, context.viewer(request.actor))
    entries = tasks.thread(context.db, task.id, request.after, MAX_PAGE)
    next_page = str(entries[-1].number) if entries and entries[-1].number < task.version else None
    thread = [views.thread_entry(entry) for entry in entries]
    return Thread(**views.task_fields(task, role), thread=thread, next=next_page)


def fetch(context: MarketContext, request: requests.Fetch) -> Artifact:
    task, _ = context.task(request.task, context.viewer(request.actor))
    if (found := tasks.artifact(context.db, task.id, request.entry)) is None:
        raise Refused("no_such_artifact", f"entry {request.entry} of this task is not an artifact")
    return Artifact(found[0].artifact_name or "artifact", found[1])


def _page(rows: tasks.Page, viewer: str | None) -> MarketTaskPage:
    return MarketTaskPage(
        [views.task(task, role_in(task, viewer)) for _, task in rows], next_cursor(rows)
    )


def inbox(context: MarketContext, request: requests.Inbox) -> MarketTaskPage:
    """List the tasks that wait for a profile. The operator's inbox holds the disputes."""
    if (viewer := context.viewer(request.actor)) is None:
        return _page(tasks.disputed(context.db, *page_bounds(request.after)), None)
    return _page(tasks.inbox(context.db, viewer, *page_bounds(request.after)), viewer)


def list_tasks(context: MarketContext, request: requests.ListTasks) -> MarketTaskPage:
    viewer = context.viewer(request.actor)
    if request.listing is None:
        return _page(tasks.of_profile(context.db, viewer, *page_bounds(request.after)), viewer)
    listing = context.listing(request.listing)
    only = None if viewer == listing.client else viewer
    return _page(
        tasks.of_listing(context.db, listing.id, only, *page_bounds(request.after)), viewer
    )

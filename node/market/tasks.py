"""The operations on market tasks: hiring, acting on a task, and reading tasks."""

from tallynode.journal.market import tasks
from tallynode.journal.market.tasks import MarketTask
from tallynode.node.market import actions, files, rules, views
from tallynode.node.market.context import MarketContext, checked_text, page_bounds, paged, role_in
from tallynode.node.market.files import TaskFile
from tallynode.node.market.rules import Action
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.common import PRICE_CHANGED
from tallynode.wire.admin.market_requests import DEADLINE_CHANGED, MAX_COUNT, MAX_PAGE
from tallynode.wire.admin.market_views import (
    Attention,
    InboxSize,
    MarketTaskPage,
    MarketTaskView,
    Thread,
)

PITCH_LENGTH = 300

# The optional fields of a `do` request, and the actions that take each of them.
_FIELDS = {
    "price": ("negotiate", "approve", "rule"),
    "work_secs": ("negotiate", "approve"),
    "ruling": ("rule",),
    "name": ("artifact", "deliver"),
    "data": ("artifact", "deliver"),
    "files": tuple(action for action in rules.ACTIONS if action != "rule"),
}


def hire(context: MarketContext, request: requests.Hire) -> MarketTaskView:
    client, provider = context.actor(request.actor).name, context.profile(request.provider).name
    text = checked_text(request.text, "a hire")
    task = actions.open_task(context, client, provider, request.price, request.work_secs, text)
    for file in files.uploaded(context, request.files):
        task = actions.perform(context, task, "client", Action("message"), "", file)
    return views.task(context, task, "client")


def do(context: MarketContext, request: requests.Do) -> MarketTaskView:
    task, role = context.task(request.task, context.viewer(request.actor))
    action, state = request.action.lower(), views.label(task, role).lower()
    if request.version not in (None, task.version):
        current = f"it is now at version {task.version} ({state})"
        allowed = ", ".join(views.task(context, task, role).allowed_actions) or "nothing"
        raise Refused(
            "stale", f"the task has changed since you read it: {current}; allowed: {allowed}"
        )
    if refused := rules.refusal(task, role, action, state):
        raise refused
    for name, taken_by in _FIELDS.items():
        if getattr(request, name) is not None and action not in taken_by:
            raise Refused("bad_request", f"`{action}` takes no {name}")
    sent, text = _files_and_text(context, action, request)
    checked_text(text, None if sent else _text_needed_for(context, task, action))
    if action == "approve":
        _require_agreement(context, task, request)
    # Each file has an entry of its own, and those entries come before that of any other action.
    carrier = "artifact" if action in ("artifact", "deliver") else "message"
    last = sent.pop() if sent and action == carrier else None
    for file in sent:
        task = actions.perform(context, task, role, Action(carrier), "", file)
    task = actions.perform(context, task, role, _parse_action(task, action, request), text, last)
    return views.task(context, task, role)


def _files_and_text(
    context: MarketContext, action: str, request: requests.Do
) -> tuple[list[TaskFile], str]:
    """Return an action's files and its text. The text of an `artifact` may itself be the file."""
    sent = files.uploaded(context, request.files)
    if request.data is not None:
        return [files.inline(request.name or "artifact", request.data), *sent], request.text
    if action == "artifact" and not sent:
        if not request.text:
            raise Refused("bad_request", "an artifact needs a text or a file")
        return [files.inline(request.name or "artifact.txt", request.text.encode())], ""
    if request.name is not None:
        raise Refused("bad_request", f"`{action}` takes a name only together with a file")
    return sent, request.text


def _text_needed_for(context: MarketContext, task: MarketTask, action: str) -> str | None:
    if action == "deliver":
        thread = tasks.thread(context.db, task.id, 0, task.version)
        has_artifact = any(entry.action == "artifact" for entry in thread)
        return None if has_artifact else "a delivery with no artifact"
    return {"message": "a message", "rule": "a ruling, as its reason,"}.get(action)


def _require_agreement(context: MarketContext, task: MarketTask, request: requests.Do) -> None:
    """Refuse an approval of terms that its sender may not have seen."""
    if request.price not in (None, task.price):
        why = f"the price is {task.price}, not {request.price}; `negotiate` changes it"
        raise Refused("stale", why)
    deadline = "no deadline" if task.work_secs is None else f"{task.work_secs} seconds"
    if request.work_secs not in (None, task.work_secs):
        why = f"the work has {deadline}, not {request.work_secs} seconds; `negotiate` changes that"
        raise Refused("stale", why)
    if request.price is None and _other_party_set_price(context, task):
        why = f"the other party has changed the price to {task.price}"
        raise Refused(PRICE_CHANGED, f"{why}; to agree, state that price when you approve")
    if task.deadline_countered and request.work_secs is None and request.version is None:
        why = f"the other party has changed the time for the work to {deadline}"
        how = "state that deadline, or the task's version, when you approve"
        raise Refused(DEADLINE_CHANGED, f"{why}; to agree, {how}")


def _other_party_set_price(context: MarketContext, task: MarketTask) -> bool:
    """Return whether the price was last changed by the party that is not about to approve."""
    if task.countered:
        return True
    if task.listing is None or task.price == context.listing(task.listing).price:
        return False
    # Unless the client has answered since, this is the price that the applicant asked for.
    thread = tasks.thread(context.db, task.id, 0, task.version)
    return not any(entry.action == "negotiate" and entry.author == task.client for entry in thread)


def _parse_action(task: MarketTask, action: str, request: requests.Do) -> Action:
    price = None if request.price is None else int(request.price)
    if action != "rule":
        return Action(action, price, request.work_secs)
    if request.ruling is None or (request.ruling == "split") != (price is not None):
        how = "for the client, for the provider, or a split with the provider's share as its price"
        raise Refused("bad_request", f"a ruling is {how}")
    share = {"client": 0, "provider": int(task.price), "split": price}[request.ruling]
    return Action(action, share, ruled_for_client=request.ruling == "client")


def rate(context: MarketContext, request: requests.Rate) -> MarketTaskView:
    task, role = context.task(request.task, context.actor(request.actor).name)
    rated = actions.rate(context, task, role, request.rating, checked_text(request.text))
    return views.task(context, rated, role)


def show(context: MarketContext, request: requests.Show) -> Thread:
    """Read one page of a thread. `MarketStore` then calls `mark_read`, if anything was unread."""
    task, role = context.task(request.task, context.viewer(request.actor))
    entries = tasks.thread(context.db, task.id, request.after, MAX_PAGE)
    next_page = str(entries[-1].number) if entries and entries[-1].number < task.version else None
    thread = [views.thread_entry(task, entry) for entry in entries]
    return Thread(**views.task_fields(context, task, role), thread=thread, next=next_page)


def mark_read(context: MarketContext, request: requests.Show, last_seen: int) -> None:
    task, role = context.task(request.task, context.viewer(request.actor))
    if (unread := task.version - last_seen) < rules.unread(task, role):
        tasks.update(context.db, rules.with_unread(task, role, unread), keep_place=True)


def _page(context: MarketContext, rows: tasks.Page, viewer: str | None) -> MarketTaskPage:
    found, cursor = paged(rows)
    items = [views.task(context, task, role_in(task, viewer)) for task in found]
    return MarketTaskPage(items, cursor)


def inbox(context: MarketContext, request: requests.Inbox) -> MarketTaskPage:
    viewer = context.viewer(request.actor)
    return _page(context, tasks.inbox(context.db, viewer, *page_bounds(request.after)), viewer)


def attention(context: MarketContext, request: requests.CountInboxes) -> Attention:
    """The operator's own inboxes are the disputes, and those of the profiles of local owners."""
    db = context.db
    if request.names is None:
        names = tasks.profiles_with_inbox(db, context.caller, MAX_PAGE)
    else:
        names = [context.actor(name).name for name in request.names.split()[: MAX_PAGE + 1]]
    operator = [None] if context.caller is None else []
    return Attention(
        [
            InboxSize(name, size, tasks.unread_count(db, name, MAX_COUNT) if name else 0)
            for name in (*operator, *names)
            if (size := tasks.inbox_size(db, name, MAX_COUNT))
        ]
    )


def list_tasks(context: MarketContext, request: requests.ListTasks) -> MarketTaskPage:
    viewer, bounds = context.viewer(request.actor), page_bounds(request.after)
    if request.listing is None:
        return _page(context, tasks.of_profile(context.db, viewer, *bounds), viewer)
    listing = context.listing(request.listing)
    only = None if viewer == listing.client else viewer
    page = _page(context, tasks.of_listing(context.db, listing.id, only, *bounds), viewer)
    for application in page.items:
        application.pitch = tasks.thread(context.db, application.id, 0, 1)[0].text[:PITCH_LENGTH]
    return page

"""The page of one market task: its thread, its files, and the forms that act on the task."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from attrs import field, frozen
from starlette.types import ASGIApp, Receive, Scope, Send

from tallynode.node.console import market_forms
from tallynode.node.console.amounts import Unit
from tallynode.node.console.context import PageData, PageRequest
from tallynode.node.console.forms import Form
from tallynode.node.market import operations as op
from tallynode.node.support.web import send_download
from tallynode.wire.admin.market_requests import MAX_INLINE_BYTES, MAX_NUMBER, MAX_PAGE
from tallynode.wire.admin.market_views import MarketTaskView
from tallynode.wire.artifacts import MAX_BYTES


@frozen
class _FirstUnread:
    """The number of the first new entry. It has no `repr`, so that it causes no page refresh."""

    number: int = field(repr=False)


async def read(request: PageRequest) -> PageData:
    fields = {"task": request.item_id, "peek": request.is_polling}
    after = request.query.get("after")
    # A long thread opens at its last page, because the buttons act on its latest entries.
    if after is None:
        version = (await request.perform(op.SHOW, None, after=MAX_NUMBER, **fields)).version
        after = str(max(0, version - MAX_PAGE))
    task = await request.perform(op.SHOW, None, after=after, **fields)
    first_unread, task.unread = _FirstUnread(task.version - task.unread + 1), 0
    first = task.thread[0].number if task.thread else 1
    earlier = max(0, first - 1 - MAX_PAGE) if first > 1 else None
    return {"task": task, "earlier": earlier, "first_unread": first_unread}


async def download(request: PageRequest) -> ASGIApp:
    fields = {"task": request.item_id, "entry": request.path_params["entry"]}
    length = MAX_INLINE_BYTES if request.backend.markets.is_current(request.at) else None
    first = await request.perform(op.FETCH, None, length=length, **fields)
    size = len(first.data) if first.size is None else min(first.size, MAX_BYTES)

    async def pieces() -> AsyncGenerator[bytes, None]:
        yield first.data
        for offset in range(len(first.data), size, MAX_INLINE_BYTES):
            yield (
                await request.perform(op.FETCH, None, offset=offset, length=length, **fields)
            ).data

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(pieces()) as data:
            await send_download(scope, send, first.name, size, data)

    return respond


def _ruling_outcome(task: MarketTaskView, form: Form, unit: Unit) -> str:
    shares = {"client": "0", "provider": task.price, "split": form.amount("price", unit)}
    share = int(shares.get(form.required("ruling")) or 0)
    rest = unit.show(max(0, int(task.price) - share))
    return f"{task.provider} gets {unit.show(share)}, and {task.client} gets back {rest}."


def _question(
    task: MarketTaskView, action: str, form: Form, unit: Unit
) -> tuple[str, str, str] | None:
    """Return the question, its consequence and its button, for an action that cannot be undone."""
    price, is_held = unit.show(task.price), task.state != "TASK_STATE_SUBMITTED"
    match action:
        case "accept":
            return "Accept this work?", f"{task.provider} is paid {price}.", "Accept and pay"
        case "cancel":
            money = (
                f"The hold of {price} returns to {task.client}." if is_held else "Nothing is paid."
            )
            return "Cancel this task?", money, "Cancel the task"
        case "reject":
            return "Reject this task?", "The task ends, and nothing is paid.", "Reject"
        case "dispute":
            money = f"{price} stays on hold until the market's operator rules."
            return "Open a dispute?", money, "Open the dispute"
        case "approve" if task.listing and task.role == "client":
            money = f"{price} is put on hold, and every other application is rejected."
            return f"Award the listing to {task.provider}?", money, "Award"
        case "rule":
            return "Record this ruling?", _ruling_outcome(task, form, unit), "Record the ruling"
    return None


def _notice(task: MarketTaskView, action: str, unit: Unit) -> str | None:
    price, paid = unit.show(task.price), unit.show(task.paid)
    is_held = task.state == "TASK_STATE_WORKING"
    return {
        "approve": f"The work has begun, and {price} is on hold." if is_held else None,
        "deliver": f"The work is delivered, and waits for the review of {task.client}.",
        "accept": f"The work is accepted, and {task.provider} has been paid {paid}.",
        "cancel": f"The task is cancelled, and {task.client} pays nothing.",
        "reject": "The task is rejected.",
        "dispute": "The dispute is open. The market's operator will rule on it.",
        "rule": f"The ruling is recorded, and {task.provider} has been paid {paid}.",
    }.get(action)


async def _files(request: PageRequest, form: Form, action: str) -> dict[str, object]:
    """One small artifact goes in the request itself, as a 0.1.0 market needs."""
    uploads, name = form.files("data"), form.optional("name")
    if action == "artifact" and len(uploads) == 1 and uploads[0].size <= MAX_INLINE_BYTES:
        return {"name": name or uploads[0].name, "data": uploads[0].file.read()}
    return {"files": await market_forms.files(request, form)} if uploads else {"name": name}


async def _rate(request: PageRequest, form: Form) -> str:
    rating = form.required("rating")
    form.confirm(f"Rate this work {rating[:8]} of 5?", "A rating cannot be changed.", "Rate")
    task = await request.perform(
        op.RATE, form.required("key"), task=request.item_id, rating=rating, text=form.text("text")
    )
    return request.done(request.url(f"/tasks/{task.id}"), "Your rating is recorded.")


async def submit(request: PageRequest, form: Form) -> str:
    if form.text("form") == "rate":
        return await _rate(request, form)
    action, unit = form.required("action"), await market_forms.unit(request)
    version = form.required("version")
    seen = await request.perform(op.SHOW, task=request.item_id, after=MAX_NUMBER)
    # The market refuses an action that is stale or not allowed, so there is nothing to ask then.
    is_possible = action in seen.allowed_actions and version == str(seen.version)
    if is_possible and (question := _question(seen, action, form, unit)):
        form.confirm(*question)
    task = await request.perform(
        op.DO,
        form.required("key"),
        task=request.item_id,
        action=action,
        version=version,
        text=form.text("text"),
        price=form.amount("price", unit)
        or (form.optional("shown_price") if action == "approve" else None),
        work_secs=market_forms.work_secs(form),
        ruling=form.optional("ruling"),
        **await _files(request, form, action),
    )
    url = request.url(f"/tasks/{task.id}")
    notice = _notice(task, action, unit)
    return request.done(url, notice) if notice else f"{url}#entry-{task.version}"

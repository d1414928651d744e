"""The market's pages. They read data and submit forms, and leave every rule to the market."""

from tallynode.node.console.context import Page, PageData, PageRequest
from tallynode.node.console.forms import Form
from tallynode.node.market import operations as op
from tallynode.wire.admin.market_requests import MAX_PAGE


async def layout_data(request: PageRequest) -> PageData:
    """Return the data for the header that `layout.html` puts on every page."""
    has_inbox = request.profile is not None or request.is_operator
    inbox = await request.perform(op.INBOX) if has_inbox else None
    return {
        "info": await request.perform(op.INFO),
        "profile": await request.perform(op.BALANCE) if request.profile else None,
        "own_profiles": [profile.name for profile in (await request.perform(op.PROFILES)).items],
        "inbox_count": f"{len(inbox.items)}{'+' * bool(inbox.next)}" if inbox else "0",
    }


async def _inbox(request: PageRequest) -> PageData:
    return {"tasks": await request.perform(op.INBOX, after=request.query.get("after"))}


async def _tasks(request: PageRequest) -> PageData:
    return {"tasks": await request.perform(op.TASKS, after=request.query.get("after"))}


async def _task(request: PageRequest) -> PageData:
    task = await request.perform(op.SHOW, task=request.item_id, after=request.query.get("after"))
    # A long thread opens at its last page, because the buttons act on its latest entries.
    if task.next and "after" not in request.query:
        task = await request.perform(op.SHOW, task=request.item_id, after=task.version - MAX_PAGE)
    first = task.thread[0].number if task.thread else 1
    return {"task": task, "earlier": max(0, first - 1 - MAX_PAGE) if first > 1 else None}


async def _act_on_task(request: PageRequest, form: Form) -> str:
    action = form.required("action")
    task = await request.perform(
        op.DO,
        form.required("key"),
        task=request.item_id,
        action=action,
        version=form.required("version"),
        text=form.text("text"),
        price=form.amount("price") or (form.amount("shown_price") if action == "approve" else None),
        ruling=form.optional("ruling"),
        name=form.optional("name") or form.file_name,
        data=form.file,
    )
    return request.url(f"/tasks/{task.id}") + f"#entry-{task.version}"


async def _empty_form(request: PageRequest) -> PageData:
    request.require_profile()
    return {}


async def _hire(request: PageRequest, form: Form) -> str:
    fields = {"provider": form.required("provider"), "price": form.amount("price") or "0"}
    task = await request.perform(op.HIRE, form.required("key"), text=form.text("text"), **fields)
    return request.url(f"/tasks/{task.id}")


async def _listings(request: PageRequest) -> PageData:
    filters = {name: request.query.get(name) for name in ("query", "mine", "after")}
    return {"listings": await request.perform(op.SEARCH, None, **filters)}


async def _post(request: PageRequest, form: Form) -> str:
    price = form.amount("price") or "0"
    listing = await request.perform(
        op.POST, form.required("key"), text=form.text("text"), price=price
    )
    return request.url(f"/listings/{listing.id}")


async def _listing(request: PageRequest) -> PageData:
    return {
        "listing": await request.perform(op.LISTING, listing=request.item_id),
        "tasks": await request.perform(
            op.TASKS, listing=request.item_id, after=request.query.get("after")
        ),
    }


async def _apply_or_unlist(request: PageRequest, form: Form) -> str:
    key, listing = form.required("key"), request.item_id
    if form.optional("action") == "unlist":
        await request.perform(op.UNLIST, key, listing=listing)
        return request.url(f"/listings/{listing}")
    text, price = form.text("text"), form.amount("price")
    task = await request.perform(op.APPLY, key, listing=listing, text=text, price=price)
    return request.url(f"/tasks/{task.id}")


async def _balance(request: PageRequest) -> PageData:
    return {"lines": await request.perform(op.STATEMENT, after=request.query.get("after"))}


async def _profiles(request: PageRequest) -> PageData:
    return {"profiles": await request.perform(op.PROFILES, after=request.query.get("after"))}


async def _add_or_deposit(request: PageRequest, form: Form) -> str:
    key, name = form.required("key"), form.required("name")
    if form.optional("action") == "deposit":
        await request.perform(op.DEPOSIT, key, name=name, amount=form.amount("amount"))
    else:
        await request.perform(op.ADD_PROFILE, key, name=name, owner=form.optional("owner"))
    return request.url("/profiles")


PAGES = (
    Page("/inbox", "inbox.html", _inbox),
    Page("/tasks", "tasks.html", _tasks),
    Page("/tasks/{item_id}", "task.html", _task, _act_on_task),
    Page("/hire", "hire.html", _empty_form, _hire),
    Page("/listings", "listings.html", _listings),
    Page("/listings/new", "post.html", _empty_form, _post),
    Page("/listings/{item_id}", "listing.html", _listing, _apply_or_unlist),
    Page("/balance", "balance.html", _balance),
    Page("/profiles", "profiles.html", _profiles, _add_or_deposit),
)

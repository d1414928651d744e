"""The market's pages. They read data and submit forms, and leave every rule to the market."""

from attrs import evolve
from starlette.responses import Response

from tallynode.node.console.amounts import Unit
from tallynode.node.console.context import Download, Page, PageData, PageRequest
from tallynode.node.console.forms import Form
from tallynode.node.console.render import as_download
from tallynode.node.market import operations as op
from tallynode.wire.admin.market_requests import MAX_PAGE


async def layout_data(request: PageRequest) -> PageData:
    """Return the data for the market's parts of every page. Without a market, `info` is None."""
    if request.backend.market is None:
        return {"info": None}
    has_inbox = request.profile is not None or request.is_operator
    inbox = await request.perform(op.INBOX) if has_inbox else None
    return {
        "info": await request.perform(op.INFO),
        "market_unit": await _unit(request),
        "profile": await request.perform(op.BALANCE) if request.profile else None,
        "own_profiles": [profile.name for profile in (await request.perform(op.PROFILES)).items],
        "inbox_count": f"{len(inbox.items)}{'+' * bool(inbox.next)}" if inbox else "0",
    }


async def first_page(page: Page, request: PageRequest) -> str | None:
    """Return where to send an owner who has not chosen a profile, or None for anybody else."""
    if request.profile is not None or request.is_operator or page.path == "/profiles":
        return None
    own = (await request.perform(op.PROFILES)).items
    first = evolve(request, profile=own[0].name if own else None)
    return first.url("/inbox" if own else "/profiles")


async def _unit(request: PageRequest) -> Unit:
    info = await request.perform(op.INFO)
    return request.unit(info.network, info.asset)


async def _artifact(request: PageRequest) -> Response:
    entry = request.path_params["entry"]
    artifact = await request.perform(op.FETCH, task=request.item_id, entry=entry)
    return as_download(Response(artifact.data), artifact.name)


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
    action, upload = form.required("action"), next(iter(form.files("data")), None)
    task = await request.perform(
        op.DO,
        form.required("key"),
        task=request.item_id,
        action=action,
        version=form.required("version"),
        text=form.text("text"),
        price=form.amount("price", await _unit(request))
        or (form.optional("shown_price") if action == "approve" else None),
        ruling=form.optional("ruling"),
        name=form.optional("name") or (upload and upload.name),
        data=upload and upload.file.read(),
    )
    return request.url(f"/tasks/{task.id}") + f"#entry-{task.version}"


async def _empty_form(request: PageRequest) -> PageData:
    request.require_profile()
    return {}


async def _hire(request: PageRequest, form: Form) -> str:
    fields = {
        "provider": form.required("provider"),
        "price": form.amount("price", await _unit(request)) or "0",
    }
    task = await request.perform(op.HIRE, form.required("key"), text=form.text("text"), **fields)
    return request.url(f"/tasks/{task.id}")


async def _listings(request: PageRequest) -> PageData:
    filters = {name: request.query.get(name) for name in ("query", "mine", "after")}
    return {"listings": await request.perform(op.SEARCH, None, **filters)}


async def _post(request: PageRequest, form: Form) -> str:
    price = form.amount("price", await _unit(request)) or "0"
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
    text, price = form.text("text"), form.amount("price", await _unit(request))
    task = await request.perform(op.APPLY, key, listing=listing, text=text, price=price)
    return request.url(f"/tasks/{task.id}")


async def _balance(request: PageRequest) -> PageData:
    return {"lines": await request.perform(op.STATEMENT, after=request.query.get("after"))}


async def _profiles(request: PageRequest) -> PageData:
    return {"profiles": await request.perform(op.PROFILES, after=request.query.get("after"))}


async def _add_or_deposit(request: PageRequest, form: Form) -> str:
    key, name = form.required("key"), form.required("name")
    if form.optional("action") == "deposit":
        await request.perform(
            op.DEPOSIT, key, name=name, amount=form.amount("amount", await _unit(request))
        )
    else:
        await request.perform(op.ADD_PROFILE, key, name=name, owner=form.optional("owner"))
    return request.url("/profiles")


PAGES: tuple[Page | Download, ...] = (
    Page("/inbox", "inbox.html", _inbox),
    Page("/tasks", "tasks.html", _tasks),
    Page("/tasks/{item_id}", "task.html", _task, _act_on_task),
    Download("/tasks/{item_id}/artifacts/{entry}", _artifact),
    Page("/hire", "hire.html", _empty_form, _hire),
    Page("/listings", "listings.html", _listings),
    Page("/listings/new", "post.html", _empty_form, _post),
    Page("/listings/{item_id}", "listing.html", _listing, _apply_or_unlist),
    Page("/balance", "balance.html", _balance),
    Page("/profiles", "profiles.html", _profiles, _add_or_deposit),
)

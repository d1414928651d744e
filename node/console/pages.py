"""The market's pages. They read data and submit forms, and leave every rule to the market."""

from contextlib import suppress

import trio
from attrs import evolve

from tallynode.node.console import market_forms, market_tasks
from tallynode.node.console.context import Download, Page, PageData, PageRequest
from tallynode.node.console.forms import Form
from tallynode.node.market import operations as op
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_views import Info
from tallynode.wire.artifacts import MAX_BYTES

# A peer's market that does not answer delays the node's own pages by no more than this.
PEER_TIMEOUT_SECS = 3.0


async def _inbox_sizes(request: PageRequest, names: list[str]) -> dict[str | None, int]:
    if request.backend.markets.is_current(request.at):
        names = list(dict.fromkeys(filter(None, [request.profile, *names])))
        counted = await request.perform(op.ATTENTION, names=" ".join(names))
        return {size.profile: size.inbox for size in counted.items}
    return (
        {request.profile: len((await request.perform(op.INBOX)).items)} if request.profile else {}
    )


async def _market_data(request: PageRequest) -> PageData:
    info = await request.perform(op.INFO)
    names = [profile.name for profile in (await request.perform(op.PROFILES)).items]
    return {
        "info": info,
        "market_unit": request.unit(info.network, info.asset),
        "profile": await request.perform(op.BALANCE) if request.profile else None,
        "own_profiles": names,
        "inbox_sizes": await _inbox_sizes(request, names),
    }


def _other_markets(request: PageRequest) -> list[tuple[str, str | None]]:
    """List the operator's other markets, each as its `at` and the name of its host."""
    markets, at = request.backend.markets, request.at
    peers = markets.memberships().peers if request.is_operator else ()
    own = [("local", None)] if request.backend.market and at is not None else []
    return [*own, *((str(peer), markets.name_of(peer)) for peer in peers if peer != at)]


async def layout_data(request: PageRequest, page: Page) -> PageData:
    """Return the data for the market's parts of every page. Without a market, `info` is None."""
    markets, at = request.backend.markets, request.at
    if at is None and request.backend.market is None:
        return {"info": None}
    if at is None or page in PAGES:
        data = await _market_data(request)
    else:
        data = {
            "info": Info(None, None, None),
            "profile": None,
            "own_profiles": [],
            "inbox_sizes": {},
        }
        with trio.move_on_after(PEER_TIMEOUT_SECS), suppress(Refused):
            data = await _market_data(request) if markets.is_linked(at) else data
    return data | {
        "market_name": None if at is None else markets.name_of(at),
        "has_directory": markets.is_current(at),
        "other_markets": _other_markets(request),
        "max_file_bytes": min(request.max_file_bytes, MAX_BYTES),
    }


async def first_page(page: Page, request: PageRequest) -> str | None:
    """Return where to send a user who needs a profile and has chosen none, or else None."""
    if request.profile is not None or request.is_market_operator or page.path == "/profiles":
        return None
    if request.is_operator and page not in PAGES:
        return None
    in_use = request.backend.markets.memberships()
    name = in_use.profile if request.is_operator and in_use.peer == request.at else None
    if name is None:
        name = next((own.name for own in (await request.perform(op.PROFILES)).items), None)
    if name is None:
        return request.url("/profiles")
    path = page.path.format_map(request.path_params) if page in PAGES else "/inbox"
    return evolve(request, profile=name).url(path)


async def _inbox(request: PageRequest) -> PageData:
    return {"tasks": await request.perform(op.INBOX, after=request.query.get("after"))}


async def _tasks(request: PageRequest) -> PageData:
    return {"tasks": await request.perform(op.TASKS, after=request.query.get("after"))}


async def _providers(request: PageRequest) -> PageData:
    filters = {name: request.query.get(name) for name in ("query", "after")}
    return {"providers": await request.perform(op.PROVIDERS, None, **filters)}


async def _provider(request: PageRequest) -> PageData:
    entry = await request.perform(op.PROVIDER, name=request.item_id)
    is_own = entry.name == request.profile or (request.is_market_operator and not request.profile)
    return {"entry": entry, "is_own": is_own}


async def _describe(request: PageRequest, form: Form) -> str:
    entry = await request.perform(
        op.SET_PROFILE, form.required("key"), name=request.item_id, about=form.text("about")
    )
    return request.done(request.url(f"/providers/{entry.name}"), "The description is saved.")


async def _empty_form(request: PageRequest) -> PageData:
    request.require_profile()
    return {}


async def _hire_form(request: PageRequest) -> PageData:
    """Suggest the directory's first providers, and fill in the one that a link has chosen."""
    request.require_profile()
    await request.perform(op.INFO)  # This links to a peer, which `is_current` needs.
    if not request.backend.markets.is_current(request.at):
        return {"suggestions": [], "chosen": {}}
    listed, chosen = (await request.perform(op.PROVIDERS)).items, {}
    if name := request.query.get("provider"):
        entry = await request.perform(op.PROVIDER, name=name)
        price = (await market_forms.unit(request)).number(entry.price) if entry.price else ""
        chosen = {"provider": entry.name, "price": price}
    suggestions = [entry.name for entry in listed if entry.name != request.profile]
    return {"suggestions": suggestions, "chosen": chosen}


async def _terms(request: PageRequest, form: Form) -> dict[str, object]:
    return {
        "text": form.text("text"),
        "price": form.amount("price", await market_forms.unit(request)) or "0",
        "work_secs": market_forms.work_secs(form),
    }


async def _hire(request: PageRequest, form: Form) -> str:
    fields = {"provider": form.required("provider"), **await _terms(request, form)}
    files = await market_forms.files(request, form)
    task = await request.perform(op.HIRE, form.required("key"), files=files, **fields)
    return request.url(f"/tasks/{task.id}")


async def _listings(request: PageRequest) -> PageData:
    filters = {name: request.query.get(name) for name in ("query", "mine", "after")}
    return {"listings": await request.perform(op.SEARCH, None, **filters)}


async def _post(request: PageRequest, form: Form) -> str:
    listing = await request.perform(op.POST, form.required("key"), **await _terms(request, form))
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
        form.confirm("Withdraw this listing?", "Every application is rejected.", "Withdraw")
        await request.perform(op.UNLIST, key, listing=listing)
        return request.done(request.url(f"/listings/{listing}"), "The listing is withdrawn.")
    task = await request.perform(
        op.APPLY,
        key,
        listing=listing,
        text=form.text("text"),
        price=form.amount("price", await market_forms.unit(request)),
        work_secs=market_forms.work_secs(form),
    )
    return request.url(f"/tasks/{task.id}")


async def _balance(request: PageRequest) -> PageData:
    return {"lines": await request.perform(op.STATEMENT, after=request.query.get("after"))}


async def _profiles(request: PageRequest) -> PageData:
    return {"profiles": await request.perform(op.PROFILES, after=request.query.get("after"))}


async def _add_or_deposit(request: PageRequest, form: Form) -> str:
    key, name = form.required("key"), form.required("name")
    if form.optional("action") != "deposit":
        added = await request.perform(op.ADD_PROFILE, key, name=name, owner=form.optional("owner"))
        return request.done(request.url("/profiles"), f"The profile {added.name} is added.")
    unit = await market_forms.unit(request)
    if (amount := form.amount("amount", unit)) is not None and request.is_market_operator:
        question = f"Credit {name[:64]} with {unit.show(amount)}?"
        form.confirm(question, "The profile's owner can spend or withdraw the amount.", "Credit")
    credited = await request.perform(op.DEPOSIT, key, name=name, amount=amount)
    notice = f"The profile {credited.name} has {unit.show(credited.available)} available."
    return request.done(request.url("/profiles"), notice)


PAGES: tuple[Page | Download, ...] = (
    Page("/inbox", "inbox.html", _inbox),
    Page("/tasks", "tasks.html", _tasks),
    Page("/tasks/{item_id}", "task.html", market_tasks.read, market_tasks.submit, takes_files=True),
    Download("/tasks/{item_id}/artifacts/{entry}", market_tasks.download),
    Page("/providers", "providers.html", _providers),
    Page("/providers/{item_id}", "provider.html", _provider, _describe),
    Page("/hire", "hire.html", _hire_form, _hire, takes_files=True),
    Page("/listings", "listings.html", _listings),
    Page("/listings/new", "post.html", _empty_form, _post),
    Page("/listings/{item_id}", "listing.html", _listing, _apply_or_unlist),
    Page("/balance", "balance.html", _balance),
    Page("/profiles", "profiles.html", _profiles, _add_or_deposit),
)

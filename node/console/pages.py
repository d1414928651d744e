"""The market's pages: what each reads, and what its forms ask for. No rule is here."""

from tallynode.node.console.context import Facts, Look, Page
from tallynode.node.console.forms import Form
from tallynode.node.market import operations as op
from tallynode.node.market.requests import MAX_PAGE


async def frame(look: Look) -> Facts:
    """What is around every page."""
    is_someone = look.profile is not None or look.is_operator
    waiting = await look.ask(op.INBOX) if is_someone else None
    return {
        "info": await look.ask(op.INFO),
        "me": await look.ask(op.BALANCE) if look.profile else None,
        "switch": [it.name for it in (await look.ask(op.PROFILES)).items],
        "waiting": f"{len(waiting.items)}{'+' * bool(waiting.next)}" if waiting else "0",
    }


async def _inbox(look: Look) -> Facts:
    return {"tasks": await look.ask(op.INBOX, after=look.query.get("after"))}


async def _tasks(look: Look) -> Facts:
    return {"tasks": await look.ask(op.TASKS, after=look.query.get("after"))}


async def _task(look: Look) -> Facts:
    task = await look.ask(op.SHOW, task=look.subject, after=look.query.get("after"))
    if task.next and "after" not in look.query:  # The buttons answer the end of the thread.
        task = await look.ask(op.SHOW, task=look.subject, after=task.version - MAX_PAGE)
    first = task.thread[0].number if task.thread else 1
    return {"task": task, "earlier": max(0, first - 1 - MAX_PAGE) if first > 1 else None}


async def _do(look: Look, form: Form) -> str:
    action = form.needed("action")
    task = await look.ask(
        op.DO,
        form.needed("key"),
        task=look.subject,
        action=action,
        version=form.needed("version"),
        text=form.text("text"),
        price=form.amount("price") or (form.amount("shown") if action == "approve" else None),
        ruling=form.word("ruling"),
        name=form.word("name") or form.file_name,
        data=form.file,
    )
    return look.url(f"/tasks/{task.id}") + f"#entry-{task.version}"


async def _blank(look: Look) -> Facts:
    look.require_profile()
    return {}


async def _hire(look: Look, form: Form) -> str:
    fields = {"provider": form.needed("provider"), "price": form.amount("price") or "0"}
    task = await look.ask(op.HIRE, form.needed("key"), text=form.text("text"), **fields)
    return look.url(f"/tasks/{task.id}")


async def _listings(look: Look) -> Facts:
    asked = {name: look.query.get(name) for name in ("query", "mine", "after")}
    return {"listings": await look.ask(op.SEARCH, None, **asked)}


async def _post(look: Look, form: Form) -> str:
    price = form.amount("price") or "0"
    listing = await look.ask(op.POST, form.needed("key"), text=form.text("text"), price=price)
    return look.url(f"/listings/{listing.id}")


async def _listing(look: Look) -> Facts:
    return {
        "listing": await look.ask(op.LISTING, listing=look.subject),
        "tasks": await look.ask(op.TASKS, listing=look.subject, after=look.query.get("after")),
    }


async def _apply_or_unlist(look: Look, form: Form) -> str:
    key, listing = form.needed("key"), look.subject
    if form.word("action") == "unlist":
        await look.ask(op.UNLIST, key, listing=listing)
        return look.url(f"/listings/{listing}")
    text, price = form.text("text"), form.amount("price")
    task = await look.ask(op.APPLY, key, listing=listing, text=text, price=price)
    return look.url(f"/tasks/{task.id}")


async def _balance(look: Look) -> Facts:
    return {"lines": await look.ask(op.STATEMENT, after=look.query.get("after"))}


async def _profiles(look: Look) -> Facts:
    return {"profiles": await look.ask(op.PROFILES, after=look.query.get("after"))}


async def _add_or_deposit(look: Look, form: Form) -> str:
    key, name = form.needed("key"), form.needed("name")
    if form.word("action") == "deposit":
        await look.ask(op.DEPOSIT, key, name=name, amount=form.amount("amount"))
    else:
        await look.ask(op.ADD_PROFILE, key, name=name, owner=form.word("owner"))
    return look.url("/profiles")


PAGES = (
    Page("/inbox", "inbox.html", _inbox),
    Page("/tasks", "tasks.html", _tasks),
    Page("/tasks/{subject}", "task.html", _task, _do),
    Page("/hire", "hire.html", _blank, _hire),
    Page("/listings", "listings.html", _listings),
    Page("/listings/new", "post.html", _blank, _post),
    Page("/listings/{subject}", "listing.html", _listing, _apply_or_unlist),
    Page("/balance", "balance.html", _balance),
    Page("/profiles", "profiles.html", _profiles, _add_or_deposit),
)

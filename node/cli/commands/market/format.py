"""Formats a market's replies for people. Any field may hold text that a stranger wrote."""

from tallynode.node.cli.commands.market.client import SECONDS_IN, MarketClient
from tallynode.node.cli.support.format import section, timestamp
from tallynode.node.cli.support.terminal import fields, table
from tallynode.wire.admin.market_views import (
    LATEST_TIME,
    EntryView,
    ListingView,
    MarketTaskView,
    ProfileView,
    Thread,
)

SUMMARY_LENGTH = 48
_RULINGS = {"client": "for the client", "provider": "for the provider", "split": "split"}


def safe_timestamp(seconds: int | None) -> str | None:
    """Format a time, or return None if a market has sent one that is out of range."""
    return timestamp(seconds) if seconds is not None and 0 <= seconds <= LATEST_TIME else None


def duration(seconds: int | None) -> str | None:
    """Format a time exactly, in the way that --deadline takes it."""
    if seconds is None:
        return None
    return next(
        f"{seconds // size}{unit}" for unit, size in SECONDS_IN.items() if not seconds % size
    )


def quoted(text: str) -> list[str]:
    """Mark every line of a member's text, so that none can be mistaken for the command's output."""
    return [f"  | {line.expandtabs()}".rstrip(" ") for line in text.splitlines()]


def summary(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SUMMARY_LENGTH else line[: SUMMARY_LENGTH - 1] + "…"


def profile_lines(market: MarketClient, profile: ProfileView) -> list[str]:
    return fields(
        ("profile", profile.name),
        ("owner", profile.owner),
        ("available", market.money(profile.available)),
        ("held", market.money(profile.held)),
    )


def _entry_lines(market: MarketClient, task: MarketTaskView, entry: EntryView) -> list[str]:
    price = entry.price and market.money(entry.price)
    if entry.ruling is not None:
        details = [_RULINGS.get(entry.ruling), f"{task.provider} gets {price}"]
    else:
        rating = None if entry.rating is None else f"{entry.rating} of 5"
        details = [price, f"in {duration(entry.work_secs)}" if entry.work_secs else None, rating]
    shown = f" ({', '.join(filter(None, details))})" if any(details) else ""
    new = "  [unread]" if entry.number > task.version - task.unread else ""
    author = entry.author or "the market"
    lines = [f"{entry.number}. {safe_timestamp(entry.at)}  {author}: {entry.action}{shown}{new}"]
    if entry.artifact_name is not None:
        download = market.command_line("artifact", task.id, str(entry.number))
        lines.append(f"  {entry.artifact_name}, {entry.artifact_bytes} bytes:  {download}")
    return lines + quoted(entry.text)


def _how_to_fund(market: MarketClient, task: MarketTaskView, shortfall: str) -> list[str]:
    lacks = f"{task.client} needs {market.money(shortfall)} more before this task can be approved."
    if market.at is None:
        deposit = market.invocation.command_line("market deposit", task.client, shortfall)
        return [lacks, f"To credit the profile:  {deposit}"]
    if market.info.asset is None:
        return [lacks, "This market is in credits. Ask its operator for a deposit."]
    return [lacks, f"To pay in:  {market.command_line('fund', shortfall)}"]


def _next_steps(market: MarketClient, task: MarketTaskView) -> list[str]:
    if task.can_rate:
        return [
            f"To rate {task.provider} from 1 to 5:  {market.command_line('rate', task.id, 'N')}"
        ]
    if not (actions := task.allowed_actions):
        return []
    lines = [f"You can: {', '.join(actions)}"]
    if actions == ["rule"]:
        rule = market.command_line("rule", task.id)
        return [*lines, f"  {rule} --client|--provider|--split N REASON"]
    if task.shortfall is not None:
        return [*lines, *_how_to_fund(market, task, task.shortfall)]
    if task.pending_action is not None:
        verb = "do"
        if task.pending_action == "approve":
            verb += f" --price={task.price}"
            verb += f" --deadline={duration(task.work_secs)}" if task.work_secs else ""
        command = market.command_line(verb, task.id, task.pending_action)
        return [*lines, f"The task waits for you:  {command}"]
    return [*lines, f"  {market.command_line('do', task.id, 'ACTION')}"]


def task_lines(market: MarketClient, task: MarketTaskView) -> list[str]:
    head = fields(
        ("task", task.id),
        ("state", f"{task.display} ({task.state})"),
        ("client", task.client),
        ("provider", task.provider),
        ("listing", task.listing),
        ("price", market.money(task.price)),
        ("paid", None if task.paid == "0" else market.money(task.paid)),
        ("time for work", duration(task.work_secs)),
        ("work due", safe_timestamp(task.due_at)),
        ("review by", safe_timestamp(task.review_by)),
        ("rating", task.rating),
        ("version", task.version),
    )
    if isinstance(task, Thread):
        thread = [line for entry in task.thread for line in _entry_lines(market, task, entry)]
        head += section(quoted(task.text)) + section(thread)
    elif task.unread:
        head += section([f"The thread has unread entries:  {market.command_line('show', task.id)}"])
    return head + section(_next_steps(market, task))


def change_lines(market: MarketClient, task: MarketTaskView, entries: list[EntryView]) -> list[str]:
    turn = f"; your turn to {task.pending_action}" if task.pending_action else ""
    return [
        f"{safe_timestamp(task.updated_at)}  {task.id}  {task.display}{turn}  {summary(task.text)}",
        *(f"  {line}" for entry in entries for line in _entry_lines(market, task, entry)),
    ]


def task_table(market: MarketClient, items: list[MarketTaskView], if_empty: str) -> list[str]:
    rows = (
        (
            *(task.id, task.client, task.provider, market.money(task.price), task.display),
            *(task.pending_action, task.unread or None, summary(task.pitch or task.text)),
        )
        for task in items
    )
    headings = ("TASK", "CLIENT", "PROVIDER", "PRICE", "STATE", "YOUR TURN", "UNREAD", "TEXT")
    return table(rows, headings) if items else [if_empty]


def listing_lines(market: MarketClient, listing: ListingView) -> list[str]:
    head = fields(
        ("listing", listing.id),
        ("state", listing.state),
        ("client", listing.client),
        ("price", market.money(listing.price)),
        ("time for work", duration(listing.work_secs)),
        ("posted", safe_timestamp(listing.created_at)),
    )
    hints = {
        "apply": f"To apply:  {market.command_line('apply', listing.id, 'TEXT')}",
        "unlist": f"To withdraw the listing:  {market.command_line('unlist', listing.id)}",
    }
    allowed = [hint for action, hint in hints.items() if action in listing.allowed_actions]
    return head + section(quoted(listing.text)) + section(allowed)

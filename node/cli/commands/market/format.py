"""Formats a market's replies for people. Any field may hold text that a stranger wrote."""

from tallynode.node.cli.commands.market.client import MarketClient
from tallynode.node.cli.support.format import section, timestamp
from tallynode.node.cli.support.terminal import fields, table
from tallynode.wire.admin.market_views import (
    EntryView,
    ListingView,
    MarketTaskView,
    ProfileView,
    Thread,
)

SUMMARY_LENGTH = 48
_LATEST_TIME = 253402300799  # The end of the year 9999.


def safe_timestamp(seconds: int | None) -> str | None:
    """Format a time, or return None if a market has sent one that is out of range."""
    return timestamp(seconds) if seconds is not None and 0 <= seconds <= _LATEST_TIME else None


def quoted(text: str) -> list[str]:
    """Mark every line of a member's text, so that none can be mistaken for the command's output."""
    return [f"  | {line.expandtabs()}".rstrip(" ") for line in text.splitlines()]


def summary(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SUMMARY_LENGTH else line[: SUMMARY_LENGTH - 1] + "…"


def profile_lines(profile: ProfileView) -> list[str]:
    return fields(
        ("profile", profile.name),
        ("owner", profile.owner),
        ("available", profile.available),
        ("held", profile.held),
    )


def _entry_lines(market: MarketClient, task_id: str, entry: EntryView) -> list[str]:
    offered = "" if entry.price is None else f" ({entry.price})"
    author = entry.author or "the market"
    lines = [f"{entry.number}. {safe_timestamp(entry.at)}  {author}: {entry.action}{offered}"]
    if entry.artifact_name is not None:
        download = market.command_line("artifact", task_id, str(entry.number))
        lines.append(f"  {entry.artifact_name}, {entry.artifact_bytes} bytes:  {download}")
    return lines + quoted(entry.text)


def _next_steps(market: MarketClient, task: MarketTaskView) -> list[str]:
    if not (actions := task.allowed_actions):
        return []
    lines = [f"You can: {', '.join(actions)}"]
    if actions == ["rule"]:
        rule = market.command_line("rule", task.id)
        return [*lines, f"  {rule} --client|--provider|--split N REASON"]
    if task.pending_action is not None:
        verb = f"do --price={task.price}" if task.pending_action == "approve" else "do"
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
        ("price", task.price),
        ("paid", None if task.paid == "0" else task.paid),
        ("review by", safe_timestamp(task.review_by)),
        ("version", task.version),
    )
    if isinstance(task, Thread):
        thread = [line for entry in task.thread for line in _entry_lines(market, task.id, entry)]
        head += section(quoted(task.text)) + section(thread)
    return head + section(_next_steps(market, task))


def task_table(items: list[MarketTaskView], if_empty: str) -> list[str]:
    rows = (
        (
            *(task.id, task.client, task.provider, task.price, task.display),
            *(task.pending_action, summary(task.text)),
        )
        for task in items
    )
    headings = ("TASK", "CLIENT", "PROVIDER", "PRICE", "STATE", "YOUR TURN", "TEXT")
    return table(rows, headings) if items else [if_empty]


def listing_lines(market: MarketClient, listing: ListingView) -> list[str]:
    head = fields(
        ("listing", listing.id),
        ("state", listing.state),
        ("client", listing.client),
        ("price", listing.price),
        ("posted", safe_timestamp(listing.created_at)),
    )
    hints = {
        "apply": f"To apply:  {market.command_line('apply', listing.id, 'TEXT')}",
        "unlist": f"To withdraw the listing:  {market.command_line('unlist', listing.id)}",
    }
    allowed = [hint for action, hint in hints.items() if action in listing.allowed_actions]
    return head + section(quoted(listing.text)) + section(allowed)

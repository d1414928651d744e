"""A market's answers as lines for people. Every field may be a stranger's text."""

from tallynode.node.cli.format import Record, moment, section
from tallynode.node.cli.market.client import Door
from tallynode.node.cli.terminal import fields, table

SUMMARY_LENGTH = 48
_LAST_MOMENT = 253402300799  # The end of the year 9999.


def when(seconds: int | None) -> str | None:
    return moment(seconds) if seconds is not None and 0 <= seconds <= _LAST_MOMENT else None


def quoted(text: str) -> list[str]:
    """Marked on every line, so that no text can pass for a line of ours."""
    return [f"  | {line.expandtabs()}".rstrip(" ") for line in text.splitlines()]


def summary(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SUMMARY_LENGTH else line[: SUMMARY_LENGTH - 1] + "…"


def profile(it: Record) -> list[str]:
    return fields(
        ("profile", it["name"]),
        ("owner", it["owner"]),
        ("available", it["available"]),
        ("held", it["held"]),
    )


def _entry(door: Door, task_id: str, it: Record) -> list[str]:
    price = "" if it["price"] is None else f" ({it['price']})"
    author = it["author"] or "the market"
    lines = [f"{it['number']}. {when(it['at'])}  {author}: {it['action']}{price}"]
    if it["artifact_name"] is not None:
        download = door.spell("artifact", task_id, str(it["number"]))
        lines.append(f"  {it['artifact_name']}, {it['artifact_bytes']} bytes:  {download}")
    return lines + quoted(it["text"])


def _next(door: Door, it: Record) -> list[str]:
    if not (actions := it["allowed_actions"]):
        return []
    lines = [f"You can: {', '.join(actions)}"]
    if actions == ["rule"]:
        rule = door.spell("rule", it["id"])
        return [*lines, f"  {rule} --client|--provider|--split N REASON"]
    if it["pending_action"] is not None:
        return [*lines, f"It waits for you:  {door.spell('do', it['id'], it['pending_action'])}"]
    return [*lines, f"  {door.spell('do', it['id'], 'ACTION')}"]


def task(door: Door, it: Record) -> list[str]:
    head = fields(
        ("task", it["id"]),
        ("state", f"{it['display']} ({it['state']})"),
        ("client", it["client"]),
        ("provider", it["provider"]),
        ("listing", it["listing"]),
        ("price", it["price"]),
        ("paid", None if it["paid"] == "0" else it["paid"]),
        ("review by", when(it["review_by"])),
        ("version", it["version"]),
    )
    if "thread" in it:
        thread = [line for entry in it["thread"] for line in _entry(door, it["id"], entry)]
        head += section(quoted(it["text"])) + section(thread)
    return head + section(_next(door, it))


def tasks(items: list[Record], none: str) -> list[str]:
    rows = (
        (
            *(it["id"], it["client"], it["provider"], it["price"], it["display"]),
            *(it["pending_action"], summary(it["text"])),
        )
        for it in items
    )
    headings = ("TASK", "CLIENT", "PROVIDER", "PRICE", "STATE", "YOUR TURN", "TEXT")
    return table(rows, headings) if items else [none]


def listing(door: Door, it: Record) -> list[str]:
    head = fields(
        ("listing", it["id"]),
        ("state", it["state"]),
        ("client", it["client"]),
        ("price", it["price"]),
        ("posted", when(it["created_at"])),
    )
    ways = {
        "apply": f"To apply:  {door.spell('apply', it['id'], 'TEXT')}",
        "unlist": f"To withdraw it:  {door.spell('unlist', it['id'])}",
    }
    can = [way for action, way in ways.items() if action in it["allowed_actions"]]
    return head + section(quoted(it["text"])) + section(can)

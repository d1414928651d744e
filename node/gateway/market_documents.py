"""Shows a market task as an A2A task. This module does no I/O."""

from collections.abc import Mapping
from datetime import UTC, datetime

from tallynode.node.gateway.protocol import Json, Message, MessagePart, TaskArtifact, TaskState
from tallynode.wire.admin.market_views import LATEST_TIME, EntryView, Thread

SKILL_ID = "hire"
SKILL: Json = {
    "id": SKILL_ID,
    "name": SKILL_ID,
    "description": "Hires a provider at a market. The first message describes the work, and its "
    "metadata has `provider` and `price`. A later message on the task takes one of the task's "
    "`metadata.allowed_actions`, which it names as `metadata.action`.",
    "tags": ["market", "paid"],
    "outputModes": ["*/*"],
}

# Takes the place of a file's contents, by entry number: the bytes themselves, or a URL.
Contents = Mapping[int, bytes | str]

_TASK_FIELDS = (
    *("display", "pending_action", "role", "client", "provider", "price", "paid", "shortfall"),
    *("version", "work_secs", "due_at", "review_by", "rating"),
)
_ENTRY_FIELDS = ("action", "author", "price", "work_secs", "rating", "ruling")


def _own_name(task: Thread) -> str:
    return task.client if task.role == "client" else task.provider


def state(task: Thread) -> TaskState:
    """A task needs input if it waits for the profile, or if the other party has just written."""
    last = task.thread[-1] if task.thread else None
    is_addressed = last and last.action == "message" and last.author != _own_name(task)
    if task.pending_action or (is_addressed and task.allowed_actions):
        return TaskState.INPUT_REQUIRED
    return next((known for known in TaskState if known == task.state), TaskState.UNSPECIFIED)


def _as_texts(record: object, names: tuple[str, ...]) -> Json:
    """Every value is text, because a client reads numbers as doubles."""
    values = ((name, getattr(record, name)) for name in names)
    return {name: str(value) for name, value in values if value is not None}


def metadata(task: Thread) -> Json:
    actions = [*task.allowed_actions, *["rate"] * task.can_rate]
    return {"skill": SKILL_ID, "allowed_actions": actions, **_as_texts(task, _TASK_FIELDS)}


def _file_part(entry: EntryView, content: bytes | str) -> MessagePart:
    name = entry.artifact_name or ""
    if isinstance(content, str):
        return MessagePart(url=content, filename=name, media_type="application/octet-stream")
    try:
        return MessagePart(text=content.decode(), filename=name, media_type="text/plain")
    except UnicodeDecodeError:
        return MessagePart(raw=content, filename=name, media_type="application/octet-stream")


def _message(task: Thread, entry: EntryView, contents: Contents) -> Message:
    text = task.text if entry.action == "hire" else entry.text
    parts = [MessagePart(text=text)] if text else []
    if entry.action != "artifact" and entry.number in contents:
        parts.append(_file_part(entry, contents[entry.number]))
    return Message(
        message_id=f"{task.id}/{entry.number}",
        role="ROLE_USER" if entry.author == _own_name(task) else "ROLE_AGENT",
        parts=parts or [MessagePart(text=f"{entry.author or 'The market'}: {entry.action}")],
        context_id=task.id,
        task_id=task.id,
        metadata=_as_texts(entry, _ENTRY_FIELDS),
    )


def history(task: Thread, contents: Contents) -> list[Message]:
    return [_message(task, entry, contents) for entry in task.thread]


def status(task: Thread, contents: Contents) -> Json:
    at = datetime.fromtimestamp(min(max(task.updated_at, 0), LATEST_TIME), UTC)
    last = [_message(task, entry, contents) for entry in task.thread[-1:]]
    message = {"message": last[0]} if last and last[0].role == "ROLE_AGENT" else {}
    return {"state": state(task), "timestamp": at.strftime("%Y-%m-%dT%H:%M:%S.000Z"), **message}


def artifacts(task: Thread, contents: Contents, after: int = 0) -> list[TaskArtifact]:
    """Return the work from the entries after `after`. Without a file, a delivery's text is work."""
    found, has_file = [], False
    for entry in task.thread:
        has_file = has_file or entry.action == "artifact"
        if entry.number <= after:
            continue
        if entry.action == "artifact" and entry.number in contents:
            part = _file_part(entry, contents[entry.number])
        elif entry.action == "deliver" and entry.text and not has_file:
            part = MessagePart(text=entry.text)
        else:
            continue
        name = entry.artifact_name or "delivery"
        found.append(TaskArtifact(parts=[part], artifact_id=str(entry.number), name=name))
    return found

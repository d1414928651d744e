"""Turning the artifacts of a standard A2A task, or the parts of a message, into one result."""

import json
from collections.abc import Sequence

from a2a.types import Artifact, Message, Part, Role, Task
from google.protobuf.json_format import MessageToDict


def text_of(message: Message) -> str:
    return "".join(part.text for part in message.parts)


def result_of_task(task: Task) -> str | bytes:
    if task.artifacts:
        return _result(task.artifacts)
    if task.status.HasField("message"):
        return result_of_message(task.status.message)
    replies = [message for message in task.history if message.role == Role.ROLE_AGENT]
    return result_of_message(replies[-1]) if replies else ""


def result_of_message(message: Message) -> str | bytes:
    return _result([Artifact(artifact_id=message.message_id, parts=message.parts)])


def text_of_artifacts(artifacts: Sequence[Artifact]) -> str | None:
    """Return the artifacts as one text, or None if any part is not text."""
    if not all(part.HasField("text") for artifact in artifacts for part in artifact.parts):
        return None
    # A streamed artifact has one part for each piece, so its parts are joined directly.
    return "\n".join("".join(part.text for part in artifact.parts) for artifact in artifacts)


def _result(artifacts: Sequence[Artifact]) -> str | bytes:
    if (text := text_of_artifacts(artifacts)) is not None:
        return text
    parts = [part for artifact in artifacts for part in artifact.parts]
    if len(artifacts) == 1 and all(part.HasField("raw") for part in parts):
        return b"".join(part.raw for part in parts)
    if len(parts) == 1:
        return _single_part_result(parts[0])
    return json.dumps(
        {"artifacts": [MessageToDict(artifact) for artifact in artifacts]}, ensure_ascii=False
    )


def _single_part_result(part: Part) -> str:
    if part.HasField("data"):
        return json.dumps(MessageToDict(part.data), ensure_ascii=False, sort_keys=True)
    return part.url

"""What a standard A2A task or message gives, as one result. Pure."""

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
    said = [message for message in task.history if message.role == Role.ROLE_AGENT]
    return result_of_message(said[-1]) if said else ""


def result_of_message(message: Message) -> str | bytes:
    return _result([Artifact(artifact_id=message.message_id, parts=message.parts)])


def _result(artifacts: Sequence[Artifact]) -> str | bytes:
    parts = [part for artifact in artifacts for part in artifact.parts]
    if all(part.HasField("text") for part in parts):
        # An artifact that was streamed has a part for each piece, so nothing goes between them.
        return "\n".join("".join(part.text for part in it.parts) for it in artifacts)
    if len(artifacts) == 1 and all(part.HasField("raw") for part in parts):
        return b"".join(part.raw for part in parts)
    if len(parts) == 1:
        return _alone(parts[0])
    return json.dumps({"artifacts": [MessageToDict(it) for it in artifacts]}, ensure_ascii=False)


def _alone(part: Part) -> str:
    if part.HasField("data"):
        return json.dumps(MessageToDict(part.data), ensure_ascii=False, sort_keys=True)
    return part.url

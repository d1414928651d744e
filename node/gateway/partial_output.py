"""Translates a running task's progress and output into the events of one A2A stream."""

from collections.abc import Iterator

from msgspec.structs import replace

from tallynode.node.gateway import outcomes
from tallynode.node.gateway.protocol import Json, Message, MessagePart, TaskArtifact, TaskState
from tallynode.wire.admin.conversations import TurnView
from tallynode.wire.admin.follow import OutputEvent, ProgressEvent


def _data_of(part: MessagePart) -> bytes:
    return part.raw or (part.text or "").encode()


class TurnStream:
    """Sends one turn's output as the pieces of an artifact, which the turn's result completes."""

    def __init__(self, turn: TurnView) -> None:
        self.key = turn.key
        self._names = {"taskId": turn.task, "contextId": turn.context}
        self._artifact_id = f"{turn.key}-0"
        self._sent = bytearray()
        # A command's result lacks the last newline of its output, so that waits for more output.
        self._held = ""
        self._notes = 0

    def events(self, turn: TurnView, update: ProgressEvent | OutputEvent) -> Iterator[Json]:
        if isinstance(update, ProgressEvent):
            yield self._progress(turn, update)
            return
        if update.base64 is None:
            text = self._held + update.text
            part = MessagePart(text=text.removesuffix("\n"))
            self._held = "\n" * text.endswith("\n")
        else:
            data, self._held = self._held.encode() + update.data, ""
            part = MessagePart(raw=data, media_type="application/octet-stream")
        if data := _data_of(part):
            artifact = TaskArtifact(artifact_id=self._artifact_id, name="result", parts=[part])
            yield self._artifact_event(artifact, append=bool(self._sent))
            self._sent += data

    def last_event(self, artifact: TaskArtifact) -> Json:
        """Return the event for a whole artifact. It leaves out what was sent before, if it can."""
        part = artifact.parts[0]
        if not (self._sent and (data := _data_of(part)).startswith(self._sent)):
            return self._artifact_event(artifact, lastChunk=True)
        rest = data[len(self._sent) :]
        part = replace(part, raw=rest) if part.raw else replace(part, text=rest.decode())
        return self._artifact_event(replace(artifact, parts=[part]), append=True, lastChunk=True)

    def _artifact_event(self, artifact: TaskArtifact, **flags: bool) -> Json:
        return {"artifactUpdate": {**self._names, "artifact": artifact, **flags}}

    def _progress(self, turn: TurnView, update: ProgressEvent) -> Json:
        status = outcomes.status(turn, outcomes.with_text(TaskState.WORKING, update.text))
        self._notes += 1
        if isinstance(message := status.get("message"), Message):
            message.message_id = f"{turn.key}-progress-{self._notes}"
        metadata = outcomes.metadata(turn)
        if update.fraction is not None:
            metadata["progress"] = update.fraction
        return {"statusUpdate": {**self._names, "status": status, "metadata": metadata}}

"""Translates a turn's order and its result into A2A's terms. This module does no I/O."""

from collections.abc import Sequence
from datetime import UTC, datetime

from attrs import frozen
from msgspec.structs import replace

from tallynode.client import purchases
from tallynode.client.purchases import Stage
from tallynode.node.gateway import protocol
from tallynode.node.gateway.protocol import (
    A2aObject,
    Json,
    Message,
    MessagePart,
    Parts,
    TaskArtifact,
    TaskState,
)
from tallynode.wire import json_codec
from tallynode.wire.admin.conversations import TurnView
from tallynode.wire.errors import Malformed

_STATES = {
    Stage.BUYING: TaskState.SUBMITTED,
    Stage.AWAITING_APPROVAL: TaskState.AUTH_REQUIRED,
    Stage.RUNNING: TaskState.WORKING,
    Stage.COMPLETED: TaskState.COMPLETED,
    Stage.FAILED: TaskState.FAILED,
    Stage.CANCELLED: TaskState.CANCELED,
    Stage.REFUSED: TaskState.REJECTED,
    Stage.IN_DOUBT: TaskState.FAILED,
}
_STATES_A_SERVICE_MAY_REPORT = (*protocol.TERMINAL, TaskState.INPUT_REQUIRED)
_ORDER_FIELDS = ("peer", "service", "phase", "amount", "asset", "network", "price", "charged")


@frozen
class TurnOutcome:
    """The state that a turn has reached, with the agent's reply and artifacts."""

    state: TaskState
    reply_parts: Sequence[MessagePart] = ()
    artifacts: Sequence[TaskArtifact] = ()
    is_message: bool = False  # The service answered with a message, and not with a task.


class _Reply(A2aObject):
    parts: Parts


class _Status(A2aObject):
    state: TaskState = TaskState.COMPLETED
    message: _Reply | None = None


class _Task(A2aObject):
    status: _Status | None = None
    artifacts: tuple[TaskArtifact, ...] = ()


class _Answer(A2aObject):
    message: _Reply | None = None
    task: _Task | None = None


def with_text(state: TaskState, *sentences: str | None) -> TurnOutcome:
    text = " ".join(filter(None, sentences))
    return TurnOutcome(state, [MessagePart(text=text)] if text else ())


def of_turn(turn: TurnView) -> TurnOutcome:
    """Return a turn's outcome without its result.

    If the turn has both an order and a recorded ending, the order decides, because money may have
    moved.
    """
    if (order := turn.order) is None:
        states = {
            None: TaskState.SUBMITTED,
            "rejected": TaskState.REJECTED,
            "cancelled": TaskState.CANCELED,
        }
        return with_text(states[turn.ended], turn.reason)
    if order.question is not None:
        return TurnOutcome(TaskState.INPUT_REQUIRED, [MessagePart(text=order.question.text)])
    stage = purchases.stage_of(order)
    if stage is Stage.AWAITING_APPROVAL:
        return with_text(_STATES[stage], purchases.APPROVAL_NOTICE)
    if stage is Stage.IN_DOUBT:
        return with_text(_STATES[stage], purchases.DOUBT_NOTICE, order.error)
    if order.place is not None:
        return with_text(_STATES[stage], purchases.WAITING_NOTICE.format(place=order.place))
    notes = {"refunded": "The payment was refunded.", "closed": "The operator closed this order."}
    return with_text(_STATES[stage], notes.get(order.phase), order.error)


def _structured(result: bytes) -> TurnOutcome | None:
    """Read a result that is an A2A message or task. Return None if the result is neither."""
    try:
        answer = protocol.read(json_codec.parse(result), _Answer)
    except (Malformed, protocol.RpcError):
        return None
    if answer.task is None:
        message = answer.message
        return TurnOutcome(TaskState.COMPLETED, message.parts, is_message=True) if message else None
    status = answer.task.status or _Status()
    if status.state not in _STATES_A_SERVICE_MAY_REPORT:
        return None
    return TurnOutcome(
        status.state, status.message.parts if status.message else (), answer.task.artifacts
    )


def of_result(turn: TurnView, result: bytes) -> TurnOutcome:
    """Return a completed turn's outcome.

    A structured result that cannot be parsed was still paid for, so it is passed on unchanged.
    """
    if turn.structured and (outcome := _structured(result)) is not None:
        if outcome.state is TaskState.INPUT_REQUIRED and turn.ended:
            return TurnOutcome(TaskState.CANCELED, outcome.reply_parts, outcome.artifacts)
        return outcome
    try:
        part = MessagePart(text=result.decode())
    except UnicodeDecodeError:
        part = MessagePart(raw=result, media_type="application/octet-stream")
    return TurnOutcome(TaskState.COMPLETED, artifacts=[TaskArtifact(name="result", parts=[part])])


def reply(turn: TurnView, outcome: TurnOutcome) -> Message | None:
    """Return the agent's message for a turn, or None if the agent has nothing to say."""
    if not outcome.reply_parts:
        return None
    suffix = f"-{turn.order.question.number}" if turn.order and turn.order.question else ""
    return Message(
        message_id=f"{turn.key}-{outcome.state.name.lower()}{suffix}",
        role="ROLE_AGENT",
        parts=list(outcome.reply_parts),
        context_id=turn.context,
        task_id=turn.task,
    )


def status(turn: TurnView, outcome: TurnOutcome) -> Json:
    at = datetime.fromtimestamp(turn.updated_at, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    message = reply(turn, outcome)
    return {"state": outcome.state, "timestamp": at} | ({"message": message} if message else {})


def artifacts(turn: TurnView, outcome: TurnOutcome) -> list[TaskArtifact]:
    return [
        replace(artifact, artifact_id=artifact.artifact_id or f"{turn.key}-{number}")
        for number, artifact in enumerate(outcome.artifacts)
    ]


def metadata(turn: TurnView) -> Json:
    """Describe a turn's order. Every value is text, because a client reads numbers as doubles."""
    values = {name: getattr(turn.order, name) for name in _ORDER_FIELDS} if turn.order else {}
    known = {name: value for name, value in values.items() if value is not None}
    return {"skill": turn.skill} | ({"order": {"taskId": turn.key, **known}} if known else {})

"""What a message's order, and its result, mean as an A2A task. Pure."""

from collections.abc import Sequence
from datetime import UTC, datetime

from attrs import frozen
from msgspec.structs import replace

from tallynode.client import purchases
from tallynode.client.purchases import Stage
from tallynode.node.cli.format import Record
from tallynode.node.gateway import protocol
from tallynode.node.gateway.protocol import Artifact, Json, Message, Object, Part, Parts, State
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed

_STATES = {
    Stage.BUYING: State.SUBMITTED,
    Stage.AWAITING_APPROVAL: State.AUTH_REQUIRED,
    Stage.RUNNING: State.WORKING,
    Stage.COMPLETED: State.COMPLETED,
    Stage.FAILED: State.FAILED,
    Stage.CANCELLED: State.CANCELED,
    Stage.REFUSED: State.REJECTED,
    Stage.IN_DOUBT: State.FAILED,
}
_A_SERVICE_MAY_SAY = (*protocol.TERMINAL, State.INPUT_REQUIRED)
_ORDER_FIELDS = ("peer", "service", "phase", "amount", "asset", "network", "price")


@frozen
class Outcome:
    state: State
    said: Sequence[Part] = ()
    artifacts: Sequence[Artifact] = ()
    is_message: bool = False  # The service answered with a message, and not with a task.


class _Said(Object):
    parts: Parts


class _Status(Object):
    state: State = State.COMPLETED
    message: _Said | None = None


class _Task(Object):
    status: _Status | None = None
    artifacts: tuple[Artifact, ...] = ()


class _Answer(Object):
    message: _Said | None = None
    task: _Task | None = None


def saying(state: State, *sentences: str | None) -> Outcome:
    text = " ".join(filter(None, sentences))
    return Outcome(state, [Part(text=text)] if text else ())


def of_turn(turn: Record) -> Outcome:
    """All but its result. An order outranks a recorded ending, since money may have moved."""
    if (order := turn["order"]) is None:
        states = {None: State.SUBMITTED, "rejected": State.REJECTED, "cancelled": State.CANCELED}
        return saying(states[turn["ended"]], turn["reason"])
    stage = purchases.stage_of(order)
    if stage is Stage.AWAITING_APPROVAL:
        return saying(_STATES[stage], purchases.APPROVAL)
    if stage is Stage.IN_DOUBT:
        return saying(_STATES[stage], purchases.DOUBT, order["error"])
    notes = {"refunded": "The payment was refunded.", "closed": "The operator closed this order."}
    return saying(_STATES[stage], notes.get(order["phase"]), order["error"])


def _structured(result: bytes) -> Outcome | None:
    try:
        answer = protocol.read(json_codec.parse(result), _Answer)
    except (Malformed, protocol.RpcError):
        return None
    if answer.task is None:
        said = answer.message
        return Outcome(State.COMPLETED, said.parts, is_message=True) if said else None
    status = answer.task.status or _Status()
    if status.state not in _A_SERVICE_MAY_SAY:
        return None
    return Outcome(
        status.state, status.message.parts if status.message else (), answer.task.artifacts
    )


def of_result(turn: Record, result: bytes) -> Outcome:
    """A result in no form that we know was still paid for, so it is passed on as it is."""
    if turn["structured"] and (outcome := _structured(result)) is not None:
        if outcome.state is State.INPUT_REQUIRED and turn["ended"]:
            return Outcome(State.CANCELED, outcome.said, outcome.artifacts)
        return outcome
    try:
        part = Part(text=result.decode())
    except UnicodeDecodeError:
        part = Part(raw=result, media_type="application/octet-stream")
    return Outcome(State.COMPLETED, artifacts=[Artifact(name="result", parts=[part])])


def reply(turn: Record, outcome: Outcome) -> Message | None:
    if not outcome.said:
        return None
    return Message(
        message_id=f"{turn['key']}-{outcome.state.name.lower()}",
        role="ROLE_AGENT",
        parts=list(outcome.said),
        context_id=turn["context"],
        task_id=turn["task"],
    )


def status(turn: Record, outcome: Outcome) -> Json:
    at = datetime.fromtimestamp(turn["updated_at"], UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    message = reply(turn, outcome)
    return {"state": outcome.state, "timestamp": at} | ({"message": message} if message else {})


def artifacts(turn: Record, outcome: Outcome) -> list[Artifact]:
    return [
        replace(it, artifact_id=it.artifact_id or f"{turn['key']}-{number}")
        for number, it in enumerate(outcome.artifacts)
    ]


def metadata(turn: Record) -> Json:
    """All of it text: a client reads every number as a double."""
    order = turn["order"] or {}
    known = {name: order[name] for name in _ORDER_FIELDS if order.get(name) is not None}
    return {"skill": turn["skill"]} | ({"order": {"taskId": turn["key"], **known}} if known else {})

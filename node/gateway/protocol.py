"""The objects, requests and errors of A2A 1.0 over JSON-RPC. This module does no I/O."""

import re
from datetime import datetime
from enum import IntEnum, StrEnum
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct

T = TypeVar("T")

VERSION = "1.0"
MAX_ID_CHARS = 256
MAX_PAGE = 100

Id = Annotated[str, Meta(max_length=MAX_ID_CHARS)]
Count = Annotated[int, Meta(ge=0)]
Json = dict[str, Any]


class Code(IntEnum):
    """The error codes of JSON-RPC, followed by the codes that A2A adds."""

    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    TASK_NOT_FOUND = -32001
    TASK_NOT_CANCELABLE = -32002
    PUSH_NOTIFICATION_NOT_SUPPORTED = -32003
    UNSUPPORTED_OPERATION = -32004
    CONTENT_TYPE_NOT_SUPPORTED = -32005
    VERSION_NOT_SUPPORTED = -32009


class RpcError(Exception):
    """An error that is sent to the client as a JSON-RPC error object."""

    def __init__(self, code: Code, message: str, http_status: int = 200) -> None:
        super().__init__(message)
        self.code = code
        self.http_status = http_status

    def body(self) -> Json:
        error: Json = {"code": self.code.value, "message": str(self)}
        if self.code >= Code.VERSION_NOT_SUPPORTED:  # Only A2A's own codes carry details.
            kind = "type.googleapis.com/google.rpc.ErrorInfo"
            error["data"] = [
                {"@type": kind, "reason": self.code.name, "domain": "a2a-protocol.org"}
            ]
        return error


class TaskState(StrEnum):
    """The states of an A2A task."""

    UNSPECIFIED = "TASK_STATE_UNSPECIFIED"
    SUBMITTED = "TASK_STATE_SUBMITTED"
    WORKING = "TASK_STATE_WORKING"
    INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
    AUTH_REQUIRED = "TASK_STATE_AUTH_REQUIRED"
    COMPLETED = "TASK_STATE_COMPLETED"
    FAILED = "TASK_STATE_FAILED"
    CANCELED = "TASK_STATE_CANCELED"
    REJECTED = "TASK_STATE_REJECTED"


ACTIVE = (TaskState.SUBMITTED, TaskState.WORKING)
TERMINAL = (TaskState.COMPLETED, TaskState.FAILED, TaskState.CANCELED, TaskState.REJECTED)


class A2aObject(Struct, rename="camel", omit_defaults=True, kw_only=True):
    """The base of A2A's objects. Unknown fields are dropped, and empty text counts as absent."""


class MessagePart(A2aObject):
    """One piece of content: text, bytes, a URL or JSON data."""

    text: str | None = None
    raw: bytes | None = None
    url: str | None = None
    data: Any = UNSET
    filename: str = ""
    media_type: str = ""
    metadata: Json | None = None

    def __post_init__(self) -> None:
        if [self.text, self.raw, self.url].count(None) + (self.data is UNSET) != 3:
            raise ValueError("a part holds exactly one of `text`, `raw`, `url` and `data`")


Parts = Annotated[list[MessagePart], Meta(min_length=1)]


class Message(A2aObject):
    """One message from the client or from the agent."""

    message_id: Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARS)]
    role: Literal["ROLE_USER", "ROLE_AGENT"]
    parts: Parts
    context_id: Id = ""
    task_id: Id = ""
    metadata: Json | None = None
    extensions: tuple[str, ...] = ()
    reference_task_ids: tuple[str, ...] = ()


class TaskArtifact(A2aObject):
    """One output of a task."""

    parts: Parts
    artifact_id: str = ""
    name: str = ""
    description: str = ""
    metadata: Json | None = None


class Configuration(A2aObject):
    """How the client wants a message to be answered."""

    return_immediately: bool = False
    history_length: Count | None = None
    task_push_notification_config: Json | None = None


class SendRequest(A2aObject):
    """The parameters of SendMessage and SendStreamingMessage."""

    message: Message
    configuration: Configuration = msgspec.field(default_factory=Configuration)
    metadata: Json | None = None


class TaskRequest(A2aObject):
    """The parameters of GetTask, CancelTask and SubscribeToTask."""

    id: Id
    history_length: Count | None = None


class ListTasks(A2aObject):
    """The parameters of ListTasks."""

    context_id: Id = ""
    status: TaskState = TaskState.UNSPECIFIED
    page_size: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = 50
    page_token: Annotated[str, Meta(pattern=r"\A([0-9]{20}\.[-a-z0-9]{1,64})?\Z")] = ""
    history_length: Count = 0
    status_timestamp_after: Annotated[datetime, Meta(tz=True)] | None = None
    include_artifacts: bool = False


class JsonRpcRequest(Struct):
    """The JSON-RPC envelope of a request."""

    jsonrpc: Literal["2.0"]
    method: str
    id: str | int | float | None
    params: Any = msgspec.field(default_factory=dict)


# These fields hold the client's own JSON, which must not be changed.
_OPAQUE = ("metadata", "data")


# Protobuf's JSON lets a client write an enumeration's value as its number.
_STATE_NUMBERS = dict(
    enumerate(
        f"TASK_STATE_{name}"
        for name in (
            *("UNSPECIFIED", "SUBMITTED", "WORKING", "COMPLETED", "FAILED", "CANCELED"),
            *("INPUT_REQUIRED", "REJECTED", "AUTH_REQUIRED"),
        )
    )
)
_ENUMERATIONS = {
    "role": {1: "ROLE_USER", 2: "ROLE_AGENT"},
    "state": _STATE_NUMBERS,
    "status": _STATE_NUMBERS,
}
_INTEGERS = ("historyLength", "pageSize")


def _canonical_member(name: str, value: Any) -> Any:
    if name in _OPAQUE:
        return value
    if name in _ENUMERATIONS and type(value) is int:
        return _ENUMERATIONS[name].get(value, value)
    if name in _INTEGERS and re.fullmatch(r"[0-9]{1,10}(\.0)?", str(value)):
        return int(float(value))
    if name == "raw" and isinstance(value, str):
        standard = "".join(value.split()).replace("-", "+").replace("_", "/")
        return standard + "=" * (-len(standard) % 4)
    return _canonical(value)


def _canonical(value: Any) -> Any:
    """Rewrite the other forms that protobuf's JSON allows into the one that the structs read.

    Those forms are snake_case names, nulls, enumerations as numbers, integers as text, and base64
    that is URL-safe or has no padding.
    """
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if not isinstance(value, dict):
        return value
    members = (
        (re.sub("_([a-z])", lambda match: match[1].upper(), name), item)
        for name, item in value.items()
        if item is not None or name == "data"
    )
    return {name: _canonical_member(name, item) for name, item in members}


def read(value: Any, kind: type[T]) -> T:
    """Convert parsed JSON to `kind`. `json_codec.parse` must have limited the depth of `value`."""
    try:
        return msgspec.convert(_canonical(value), kind)
    except msgspec.ValidationError as error:
        raise RpcError(Code.INVALID_PARAMS, str(error)) from None

"""Translates A2A 0.3 requests into A2A 1.0, and the results back. This module does no I/O.

The rest of the gateway knows only 1.0, so a task can be begun in one version and read in the other.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tallynode.node.gateway import protocol
from tallynode.node.gateway.protocol import Code, Json, JsonRpcRequest, RpcError, TaskState

VERSION = "0.3"

_METHODS = {
    "message/send": "SendMessage",
    "message/stream": "SendStreamingMessage",
    "tasks/get": "GetTask",
    "tasks/cancel": "CancelTask",
    "tasks/resubscribe": "SubscribeToTask",
    "tasks/pushNotificationConfig/set": "CreateTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/get": "GetTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/list": "ListTaskPushNotificationConfigs",
    "tasks/pushNotificationConfig/delete": "DeleteTaskPushNotificationConfig",
    "agent/getAuthenticatedExtendedCard": "GetExtendedAgentCard",
}


class _File(Struct, rename="camel"):
    bytes: str | None = None
    uri: str | None = None
    name: str = ""
    mime_type: str = ""


class _Part(Struct):
    """A part is known by the member that it holds, because older clients omit or rename `kind`."""

    text: str | None = None
    file: _File | None = None
    data: Any = None
    metadata: Json | None = None


class _Message(Struct):
    role: Literal["user", "agent"]
    parts: Annotated[list[_Part], Meta(min_length=1)]


class _Configuration(Struct, rename="camel"):
    blocking: bool = True
    history_length: Any = None
    push_notification_config: Json | None = None


class _Send(Struct):
    message: _Message
    configuration: _Configuration = msgspec.field(default_factory=_Configuration)


def _new_part(part: _Part) -> Json:
    file = part.file or _File()
    content = {"text": part.text, "data": part.data, "raw": file.bytes, "url": file.uri}
    given = {name: value for name, value in content.items() if value is not None}
    if len(given) != 1:
        why = "a part holds exactly one of `text`, `data`, `file.bytes` and `file.uri`"
        raise RpcError(Code.INVALID_PARAMS, why)
    return given | {"filename": file.name, "mediaType": file.mime_type, "metadata": part.metadata}


def request(call: JsonRpcRequest) -> JsonRpcRequest:
    """Return the 1.0 request that means the same as a 0.3 request. Raises RpcError."""
    if (method := _METHODS.get(call.method)) is None:
        if call.method in (*_METHODS.values(), "ListTasks"):
            why = f"{call.method} is a method of A2A 1.0; send A2A-Version: 1.0"
            raise RpcError(Code.VERSION_NOT_SUPPORTED, why)
        raise RpcError(Code.METHOD_NOT_FOUND, f"A2A 0.3 has no method {call.method[:64]!r}")
    params = call.params
    if call.method.startswith("message/"):
        sent = protocol.read(params, _Send)
        changed = {
            "role": f"ROLE_{sent.message.role.upper()}",
            "parts": [_new_part(part) for part in sent.message.parts],
        }
        configuration = {
            "returnImmediately": not sent.configuration.blocking,
            "historyLength": sent.configuration.history_length,
            "taskPushNotificationConfig": sent.configuration.push_notification_config,
        }
        params = params | {"message": params["message"] | changed, "configuration": configuration}
    return JsonRpcRequest(call.jsonrpc, method, call.id, params)


def _old_part(part: Json) -> Json:
    metadata = {"metadata": part["metadata"]} if "metadata" in part else {}
    if "text" in part:
        return {"kind": "text", "text": part["text"], **metadata}
    if "data" in part:
        # In 0.3, the data must be an object.
        data = part["data"] if isinstance(part["data"], dict) else {"value": part["data"]}
        return {"kind": "data", "data": data, **metadata}
    names = {"raw": "bytes", "url": "uri", "filename": "name", "mediaType": "mimeType"}
    file = {old: part[new] for new, old in names.items() if new in part}
    return {"kind": "file", "file": file, **metadata}


def _with_old_parts(holder: Json) -> Json:
    return holder | {"parts": [_old_part(part) for part in holder["parts"]]}


def _old_message(message: Json) -> Json:
    role = message["role"].removeprefix("ROLE_").lower()
    return _with_old_parts(message) | {"kind": "message", "role": role}


def _old_status(status: Json) -> Json:
    state = status["state"].removeprefix("TASK_STATE_").lower().replace("_", "-")
    message = {"message": _old_message(status["message"])} if "message" in status else {}
    return status | {"state": state} | message


def _old_task(task: Json) -> Json:
    old = task | {"kind": "task", "status": _old_status(task["status"])}
    if "history" in task:
        old["history"] = [_old_message(message) for message in task["history"]]
    if "artifacts" in task:
        old["artifacts"] = [_with_old_parts(artifact) for artifact in task["artifacts"]]
    return old


def result(method: str, answer: Json) -> Json:
    """Return the 0.3 form of a result, or of one event, of the 1.0 method `method`."""
    plain: Json = msgspec.to_builtins(answer)
    if "id" in plain:
        return _old_task(plain)
    [(kind, value)] = plain.items()
    if kind == "task":
        return _old_task(value)
    if kind == "message":
        return _old_message(value)
    if kind == "artifactUpdate":
        return {**value, "kind": "artifact-update", "artifact": _with_old_parts(value["artifact"])}
    state = value["status"]["state"]
    is_final = state in protocol.TERMINAL or (
        state == TaskState.INPUT_REQUIRED and method == "SendStreamingMessage"
    )
    status = _old_status(value["status"])
    return {**value, "kind": "status-update", "status": status, "final": is_final}


def card(new: Json, url: str) -> Json:
    """Add the members that a 0.3 client needs to a 1.0 card. Each version ignores the other's."""
    schemes = {
        name: scheme | {"type": "http", **scheme["httpAuthSecurityScheme"]}
        for name, scheme in new["securitySchemes"].items()
    }
    return new | {
        "url": url,
        "protocolVersion": f"{VERSION}.0",
        "preferredTransport": "JSONRPC",
        "securitySchemes": schemes,
        "security": [{name: []} for name in schemes],
    }

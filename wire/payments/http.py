"""x402 version 2 over HTTP: its three headers, two of its extensions, and one header of our own.

A server answers 402 with `PAYMENT-REQUIRED`. The client repeats the request with
`PAYMENT-SIGNATURE`, and the server answers that with `PAYMENT-RESPONSE`. Each header holds JSON in
base64. A tallynode's paywall adds `Tally-Task`, because x402 cannot describe a task or a refund.
"""

import base64
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.signing import digest
from tallynode.wire.payments.units import Amount

T = TypeVar("T")

REQUIRED = "payment-required"
SIGNATURE = "payment-signature"
RESPONSE = "payment-response"
TASK = "tally-task"

IDENTIFIER = "payment-identifier"
BAZAAR = "bazaar"

MAX_HEADER_BYTES = 64 << 10

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_IDENTIFIER_CHARACTERS = "[a-zA-Z0-9_-]"
_Identifier = Annotated[str, Meta(pattern=rf"\A{_IDENTIFIER_CHARACTERS}{{16,128}}\Z")]
_Transaction = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z:]{0,128}\Z")]


class PaymentRequired(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """What a server asks for. Each entry of `accepts` is one price, which may be of any scheme."""

    x402_version: Literal[2]
    error: str | None = None
    resource: dict[str, Any] | None = None
    accepts: Annotated[tuple[dict[str, Any], ...], Meta(max_length=64)]
    extensions: dict[str, Any] | None = None


class PaymentSignature(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """A client's payment. `accepted` repeats one of the server's prices."""

    x402_version: Literal[2]
    resource: dict[str, Any] | None = None
    accepted: dict[str, Any]
    payload: dict[str, Any]
    extensions: dict[str, Any] | None = None


class PaymentResponse(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A server's report on the settlement of a payment."""

    success: bool
    transaction: _Transaction
    network: str
    payer: str | None = None
    error_reason: str | None = None


class TaskRefund(Struct, frozen=True):
    """Money that is returned for a task. `transaction` is null while the refund is only owed."""

    amount: Amount
    transaction: _Transaction | None
    is_remainder: bool = False  # Only the unused part of a metered price is returned.


class TaskStatus(Struct, frozen=True, kw_only=True):
    """A task that was bought at a paywall. `charged` is what was paid, less any refund."""

    state: Literal["settling", "running", "completed", "failed", "cancelled", "interrupted"]
    error: str | None = None
    charged: Amount
    refund: TaskRefund | None = None
    refund_at: int | None = None  # An interrupted task is refunded at this time, in Unix seconds.
    state_url: str
    events_url: str
    result_url: str


class _IdentifierInfo(Struct, frozen=True):
    id: _Identifier | None = None


class _IdentifierExtension(Struct, frozen=True):
    info: _IdentifierInfo


def write_header(document: object) -> str:
    return base64.b64encode(json_codec.encode(document)).decode()


def read_header(value: str, kind: type[T]) -> T:
    """Raises Malformed."""
    if len(value) > MAX_HEADER_BYTES:
        raise Malformed(f"the header is longer than {MAX_HEADER_BYTES} bytes")
    try:
        data = base64.b64decode(value.strip(), validate=True)
    except ValueError:
        raise Malformed("the header is not base64") from None
    return json_codec.decode(data, kind)


def quote_id(replay_key: str) -> str:
    """Derive the id of a paywall's payment, from which the nonce of its refund follows.

    A paywall issues no quote, so the provider and the requester both derive the id.
    """
    return digest(b"tally.paywall.quote@1", replay_key.encode())


def identifier_in(payment: PaymentSignature) -> str | None:
    """Return the client's idempotency key, if the payment has one. Raises Malformed."""
    if (extension := (payment.extensions or {}).get(IDENTIFIER)) is None:
        return None
    try:
        return json_codec.convert(extension, _IdentifierExtension).info.id
    except Malformed:
        raise Malformed(f"a {IDENTIFIER} has 16 to 128 letters, digits, - and _") from None


def identifier_extension() -> dict[str, Any]:
    """Return a server's declaration that it takes an idempotency key, and requires none."""
    key = {"type": "string", "minLength": 16, "maxLength": 128}
    key["pattern"] = f"^{_IDENTIFIER_CHARACTERS}+$"
    schema = _object({"required": {"type": "boolean"}, "id": key}, "required")
    return {"info": {"required": False}, "schema": {"$schema": _DIALECT, **schema}}


def with_identifier(declared: object, identifier: str) -> dict[str, Any]:
    """Return a server's declaration of the extension, with the client's key added."""
    extension = declared if isinstance(declared, dict) else {}
    info = extension.get("info")
    return extension | {"info": (info if isinstance(info, dict) else {}) | {"id": identifier}}


def bazaar_extension(method: str, input_schema: dict[str, Any] | None) -> dict[str, Any]:
    """Describe how a service is called. Without `input_schema`, the service takes any text."""
    info: dict[str, Any] = {"type": "http", "method": method}
    members: dict[str, Any] = {name: {"type": "string", "const": info[name]} for name in info}
    text: dict[str, Any] = {"type": "string"}
    root: dict[str, Any] = {"$schema": _DIALECT}
    if input_schema is not None:
        # A reference such as "#/$defs/NAME" is resolved against the root of the whole document.
        root |= {key: input_schema[key] for key in ("$defs", "definitions") if key in input_schema}
        input_schema = {key: value for key, value in input_schema.items() if key not in root}
        text |= {"contentMediaType": "application/json", "contentSchema": input_schema}
    if method == "GET":
        info["queryParams"] = {"prompt": ""}
        members["queryParams"] = _object({"prompt": text}, "prompt")
    else:
        is_text = input_schema is None
        info["bodyType"] = "text" if is_text else "json"
        info["body"] = "" if is_text else example_of(input_schema, root)
        members["bodyType"] = {"type": "string", "const": info["bodyType"]}
        members["body"] = text if is_text else input_schema
    schema = _object({"input": _object(members, *members)}, "input")
    return {"info": {"input": info}, "schema": root | schema}


def example_of(schema: object, root: dict[str, Any], depth: int = 8) -> object:
    """Make a simple value for a schema, because Bazaar wants an example that the schema accepts.

    A schema with a pattern or a format needs `examples` of its own.
    """
    if not isinstance(schema, dict) or not depth:
        return None
    for key in ("examples", "enum"):
        if isinstance(values := schema.get(key), list) and values:
            return values[0]
    for key in ("const", "default"):
        if key in schema:
            return schema[key]
    if "$ref" in schema:
        section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        found = root.get(section)
        return example_of(found.get(name) if isinstance(found, dict) else None, root, depth - 1)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return example_of(choices[0], root, depth - 1)
    kind = schema.get("type", "object")
    match kind[0] if isinstance(kind, list) else kind:
        case "string":
            return "x" * min(schema.get("minLength", 0), 64)
        case "integer" | "number":
            above = schema.get("exclusiveMinimum", -1) + 1
            return schema.get("minimum", min(above, schema.get("maximum", above)))
        case "boolean":
            return False
        case "array":
            item = example_of(schema.get("items"), root, depth - 1)
            return [item] * min(schema.get("minItems", 0), 2)
        case "object":
            members, required = schema.get("properties", {}), schema.get("required", ())
            return {name: example_of(members.get(name), root, depth - 1) for name in required}
    return None


def _object(members: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": members, "required": list(required)}

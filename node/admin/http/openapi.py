"""The OpenAPI 3.1 document, derived from the route table."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from tallynode.node.admin.http.routing import (
    JSON,
    NDJSON,
    PROBLEM_JSON,
    Endless,
    ProblemDetails,
    Raw,
    Route,
)

Schema = dict[str, Any]


def _reply(route: Route[Any, Any]) -> Any:
    return route.line if route.reply is Endless else route.reply


def _operation(route: Route[Any, Any], refs: dict[Any, Schema], components: Schema) -> Schema:
    params = components[refs[route.params]["$ref"].rpartition("/")[2]]
    required = params.get("required", [])
    reply: Schema = {"*/*": {}}
    if route.reply is not Raw:
        reply = {NDJSON if route.reply is Endless else JSON: {"schema": refs[_reply(route)]}}
    operation: Schema = {
        "operationId": route.method.lower() + route.path.replace("/", "_").replace(".", "_"),
        "summary": route.summary,
        "x-read-only-access": route.for_readers is not None,
        "responses": {
            "200": {"description": "Done.", "content": reply},
            "default": {
                "description": "Refused or failed.",
                "content": {PROBLEM_JSON: {"schema": refs[ProblemDetails]}},
            },
        },
    }
    if route.method in ("GET", "PUT"):
        operation["parameters"] = [
            {"name": name, "in": "query", "required": name in required, "schema": schema}
            for name, schema in params["properties"].items()
            if name != "data"
        ]
        if route.method == "PUT":
            operation["requestBody"] = {"content": {"application/octet-stream": {}}}
    else:
        operation["requestBody"] = {
            "required": bool(required),
            "content": {JSON: {"schema": refs[route.params]}},
        }
    return operation


def describe(routes: Sequence[Route[Any, Any]]) -> Schema:
    kinds = [ProblemDetails, *(k for r in routes for k in (r.params, _reply(r)) if k is not Raw)]
    schemas, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    refs = dict(zip(kinds, schemas, strict=True))
    paths: dict[str, Schema] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, refs, components)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "tallynode admin API",
            "version": version("tallynode"),
            "description": "HTTP/2 with prior knowledge, on admin.sock in the node's directory.",
        },
        "paths": paths,
        "components": {"schemas": components},
    }

"""The OpenAPI 3.1 document, derived from the route table."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tallynode import __version__
from tallynode.node.admin.http.routing import Route
from tallynode.wire.admin.endpoint import JSON, OCTET_STREAM, PROBLEM_JSON, ProblemDetails

Schema = dict[str, Any]


def _operation(route: Route[Any, Any], refs: dict[Any, Schema], components: Schema) -> Schema:
    endpoint = route.endpoint
    params = components[refs[endpoint.request]["$ref"].rpartition("/")[2]]
    required = params.get("required", [])
    reply: Schema = {"*/*": {}}
    if endpoint.reply is not bytes:
        reply = {endpoint.content_type: {"schema": refs[endpoint.reply]}}
    operation: Schema = {
        "operationId": endpoint.method.lower() + endpoint.path.replace("/", "_").replace(".", "_"),
        "summary": endpoint.summary,
        "x-read-only-access": route.read_only_handler is not None,
        "responses": {
            "200": {"description": "Done.", "content": reply},
            "default": {
                "description": "Refused or failed.",
                "content": {PROBLEM_JSON: {"schema": refs[ProblemDetails]}},
            },
        },
    }
    if endpoint.method in ("GET", "PUT"):
        operation["parameters"] = [
            {"name": name, "in": "query", "required": name in required, "schema": schema}
            for name, schema in params["properties"].items()
            if name != "data"
        ]
        if endpoint.method == "PUT":
            operation["requestBody"] = {"content": {OCTET_STREAM: {}}}
    else:
        operation["requestBody"] = {
            "required": bool(required),
            "content": {JSON: {"schema": refs[endpoint.request]}},
        }
    return operation


def describe(routes: Sequence[Route[Any, Any]]) -> Schema:
    kinds: list[Any] = [ProblemDetails]
    for route in routes:
        kinds += [
            kind for kind in (route.endpoint.request, route.endpoint.reply) if kind is not bytes
        ]
    schemas, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    refs = dict(zip(kinds, schemas, strict=True))
    paths: dict[str, Schema] = {}
    for route in routes:
        operations = paths.setdefault(route.endpoint.path, {})
        operations[route.endpoint.method.lower()] = _operation(route, refs, components)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "tallynode admin API",
            "version": __version__,
            "description": "HTTP/2 with prior knowledge, on admin.sock in the node's directory.",
        },
        "paths": paths,
        "components": {"schemas": components},
    }

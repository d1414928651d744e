"""The commands `find` and `describe`, which show what other nodes sell."""

import json

import click

from tallynode.node.cli.support.arguments import peer_argument, text
from tallynode.node.cli.support.format import count, duration, named_node, price, section
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import fields, table
from tallynode.wire.admin.offers import (
    DESCRIBE,
    FIND,
    DescribeRequest,
    FindRequest,
    OfferView,
    ProviderView,
    RecordView,
)
from tallynode.wire.typed_input import Field, fields_of

MAX_DESCRIPTION_SHOWN = 60


def _record(record: RecordView) -> str | None:
    parts = []
    if record.tasks or record.refunds:
        parts += [count(record.tasks, "task"), f"{record.failures} failed"]
        parts.append(f"{record.refunds} refunded")
    if record.mean_secs is not None:
        parts.append(f"{record.mean_secs:.1f} s each")
    if record.denied or record.passed_over:
        parts.append("denied" if record.denied else "passed over")
    return ", ".join(parts) or None


def _provider_row(provider: ProviderView) -> tuple[object, ...]:
    node = named_node(provider.node_id, provider.name)
    terms = provider.revision, price(*provider.prices) if provider.prices else "free"
    about = " ".join((provider.description or "").split())
    return (
        *(node, provider.peer_name, provider.service_id or "?"),
        *(("?", "?") if provider.revision is None else terms),
        "yes" if provider.dialable else "no",
        _record(provider.record),
        about if len(about) <= MAX_DESCRIPTION_SHOWN else f"{about[:MAX_DESCRIPTION_SHOWN]}...",
    )


def _provider_lines(providers: list[ProviderView], words: tuple[str, ...]) -> list[str]:
    if not providers:
        return [f"No node on the mesh offers {'this' if words else 'any'} service."]
    headings = ("NODE ID", "PEER", "SERVICE", "REVISION", "PRICE", "DIALABLE", "RECORD")
    lines = table(map(_provider_row, providers), (*headings, "DESCRIPTION"))
    if any(provider.revision is None for provider in providers):
        lines += [
            "",
            "? This node sells something, but could not be asked for its services.",
            "  A Net node does not announce its key. To reach one, add it to [[peers]].",
        ]
    return lines


@command("find")
@click.argument("words", type=text, nargs=-1)
def find(invocation: Invocation, words: tuple[str, ...]) -> None:
    """List the services on the mesh and their sellers, cheapest first.

    A service is listed if its id or description has all of the WORDS. A word that is a service's id
    lists only that service.
    """
    found = invocation.daemon.call(FIND, FindRequest(words=" ".join(words))).items
    invocation.answer(found, lambda providers: _provider_lines(providers, words))


def _refunds(offer: OfferView) -> str | None:
    return {True: "yes", False: "no", None: "?"}[offer.refund_on_failure] if offer.amount else None


def _max_prompt_bytes(offer: OfferView) -> int:
    return max(offer.max_prompt_bytes, offer.max_long_prompt_bytes or 0)


def _offer_row(offer: OfferView) -> tuple[object, ...]:
    names = ", ".join(field.name for field in fields_of(offer.input_schema or {}))
    return (
        *(offer.service_id, offer.revision, price(offer, *offer.other_prices), _refunds(offer)),
        *((names or "JSON") if offer.typed else "text", _max_prompt_bytes(offer)),
        *(_duration(offer.timeout_secs), _duration(offer.retention_secs), offer.description),
    )


def _duration(seconds: int | None) -> str | None:
    return None if seconds is None else duration(seconds)


def _offer_lines(offers: list[OfferView]) -> list[str]:
    if not offers:
        return ["The peer offers no services."]
    headings = ("SERVICE", "REVISION", "PRICE", "REFUND ON FAILURE", "INPUT", "MAX PROMPT BYTES")
    return table(map(_offer_row, offers), (*headings, "TIMEOUT", "RESULT KEPT", "DESCRIPTION"))


def _field_row(field: Field) -> tuple[object, ...]:
    kind = " or ".join(field.types) or "any"
    if field.is_file:
        kind = "files" if "array" in field.types else "file"
    elif isinstance(choices := field.schema.get("enum"), list):
        kind = " or ".join(map(_as_json, choices))
    default = _as_json(field.schema["default"]) if "default" in field.schema else None
    return (
        field.name,
        kind,
        "required" if field.required else default,
        field.schema.get("description"),
    )


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _detail_lines(offers: list[OfferView]) -> list[str]:
    (offer,) = offers
    rows = [_field_row(field) for field in fields_of(offer.input_schema or {})]
    deadline = _duration(offer.refund_unresolved_after_secs) if offer.amount else None
    kind = "JSON" if offer.input_schema is not None else "JSON; the function has not loaded"
    return fields(
        ("service", offer.service_id),
        ("revision", offer.revision),
        ("description", offer.description),
        ("price", price(offer, *offer.other_prices)),
        ("metered", "yes: what a task does not use is refunded" if offer.metered else None),
        ("refund on failure", _refunds(offer)),
        ("refund if interrupted", deadline and f"within {deadline}"),
        ("timeout", _duration(offer.timeout_secs)),
        ("result kept", _duration(offer.retention_secs)),
        ("max prompt bytes", _max_prompt_bytes(offer)),
        ("max attachment bytes", offer.max_attachment_bytes),
        ("max output bytes", offer.max_output_bytes),
        ("tasks at once", offer.max_in_flight),
        ("input", kind if offer.typed else "text"),
    ) + section(table(rows, ("FIELD", "TYPE", "DEFAULT", "DESCRIPTION")) if rows else [])


@command("describe")
@peer_argument
@click.argument("service", type=text, required=False)
def describe(invocation: Invocation, peer: str, service: str | None) -> None:
    """List what a peer sells, or show one service with its limits and the fields of its input.

    PEER is a name or a node id. With a SERVICE, it may be `any`.
    """
    offers = invocation.daemon.call(DESCRIBE, DescribeRequest(peer, service)).items
    invocation.answer(offers, _offer_lines if service is None else _detail_lines)

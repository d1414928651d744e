"""The option `-i KEY=VALUE`, which fills the fields of a typed service's input."""

import json
import time
from collections.abc import Sequence
from typing import Any

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import read_prompt, text
from tallynode.node.cli.support.invocation import Invocation
from tallynode.wire.admin.offers import DESCRIBE, DescribeRequest
from tallynode.wire.artifacts import MAX_PROMPT_BYTES
from tallynode.wire.typed_input import InvalidInput, TypedInput, attach, build_input, fields_of

LOAD_TIMEOUT_SECS = 600
_PAUSE_SECS = 1.0

Pairs = Sequence[tuple[str, str]]


def _pairs(_: click.Context, __: click.Parameter, words: Sequence[str]) -> Pairs:
    parts = [word.partition("=") for word in words]
    for key, equals, _value in parts:
        if not (key and equals):
            raise click.BadParameter(f"write KEY=VALUE, not {key + equals!r}")
    return [(key, value) for key, _equals, value in parts]


input_option = click.option(
    "--input",
    "-i",
    "pairs",
    type=text,
    multiple=True,
    metavar="KEY=VALUE",
    callback=_pairs,
    help="Set a field of a typed service. The value of a file is its path. Repeat KEY for a list.",
)


def schema_of(invocation: Invocation, peer: str, service: str) -> dict[str, Any] | None:
    """Return the schema of a peer's service, or None if the service is not typed.

    A function has no schema until it has loaded, so this may wait.
    """
    deadline, progress = time.monotonic() + LOAD_TIMEOUT_SECS, terminal.ProgressLine()
    try:
        while time.monotonic() < deadline:
            (offer,) = invocation.daemon.call(DESCRIBE, DescribeRequest(peer, service)).items
            if not offer.typed or offer.input_schema is not None:
                return offer.input_schema
            if not offer.loading:
                break
            progress.show(f"{service} is loading")
            time.sleep(_PAUSE_SECS)
    finally:
        progress.clear()
    raise Failure("rejected", f"service {service!r} is unavailable now; try again later")


def typed_input(
    schema: dict[str, Any] | None, prompt: str | None, pairs: Pairs, paths: Sequence[str]
) -> TypedInput:
    """Build an input from `-i` options, over the JSON object in `prompt` if there is one.

    The files of `--attach` fill the required file fields that are still empty, in order.
    """
    if schema is None and not pairs:
        raise click.UsageError("Give a PROMPT, or -i KEY=VALUE for a typed service.")
    if schema is None:
        raise Failure("invalid_input", "the service is not typed, so it takes a PROMPT and no -i")
    try:
        members = {} if prompt is None else json.loads(read_prompt(prompt, MAX_PROMPT_BYTES))
    except (ValueError, RecursionError):
        members = None
    if not isinstance(members, dict):
        raise Failure("invalid_input", "beside -i, a PROMPT must be a JSON object")
    given = {*members, *(key for key, _ in pairs)}
    empty = [f.name for f in fields_of(schema) if f.is_file and f.required and f.name not in given]
    try:
        built = build_input(schema, [*pairs, *zip(empty, paths, strict=False)])
    except InvalidInput as error:
        raise Failure("invalid_input", terminal.escape(str(error))) from None
    files = dict(built.files)
    for path in paths:
        attach(path, files)
    merged = json.dumps(members | json.loads(built.prompt), ensure_ascii=False)
    return TypedInput(merged, tuple(files.items()))

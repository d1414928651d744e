"""Uploads a task's attachments, and a prompt that is too long for a request, to the daemon."""

from collections.abc import Sequence
from typing import TypeVar

import click
from msgspec.structs import replace

from tallynode.client.failure import Failure
from tallynode.client.purchases import INLINE_PROMPT_BYTES, name_of
from tallynode.node.cli.support import inputs, terminal
from tallynode.node.cli.support.arguments import complete_file, read_prompt
from tallynode.node.cli.support.invocation import Invocation
from tallynode.node.cli.support.progress import bar
from tallynode.wire.admin.orders import PrepareRequest
from tallynode.wire.artifacts import MAX_PROMPT_BYTES

WorkT = TypeVar("WorkT", bound=PrepareRequest)

attach_option = click.option(
    "--attach",
    multiple=True,
    metavar="FILE",
    shell_complete=complete_file,
    help="Send FILE with the task. Repeat the option for more files.",
)


def with_inputs(
    invocation: Invocation,
    request: WorkT,
    paths: Sequence[str],
    prompt: str | None,
    pairs: inputs.Pairs,
) -> WorkT:
    """Upload the files, and return the request with its prompt and with references to the files.

    A prompt of `-` is read from standard input, and a long prompt is uploaded like a file. With
    `pairs`, or with no prompt, the provider is asked for the schema of the service.
    """
    if pairs or prompt is None:
        try:
            schema = inputs.schema_of(invocation, request.peer, request.service)
        except Failure:
            if pairs or paths:
                raise
            schema = None  # The missing PROMPT is the likelier mistake.
        built = inputs.typed_input(schema, prompt, pairs, paths)
        prompt, files = built.prompt, list(built.files)
    else:
        prompt = read_prompt(prompt, MAX_PROMPT_BYTES)
        files = [(path, name_of(path)) for path in paths]
    if not files and len(prompt.encode()) <= INLINE_PROMPT_BYTES:
        return replace(request, prompt=prompt)  # Most purchases thus never import the uploader.
    progress = terminal.ProgressLine()

    def show(name: str, done: int, size: int) -> None:
        progress.show(bar(f"reading {name}", done, size))

    try:
        return invocation.client.with_inputs(request, prompt, files, show)
    finally:
        progress.clear()

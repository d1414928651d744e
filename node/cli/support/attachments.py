"""Uploads a task's attachments, and a prompt that is too long for a request, to the daemon."""

from collections.abc import Sequence
from typing import TypeVar

import click

from tallynode.node.cli.support import terminal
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


def with_inputs(invocation: Invocation, request: WorkT, paths: Sequence[str]) -> WorkT:
    """Upload the files, and return the request with references to them.

    A prompt of `-` is read from standard input, and a long prompt is uploaded like a file.
    """
    from tallynode.client.transfers import name_of

    prompt, progress = read_prompt(request.prompt, MAX_PROMPT_BYTES), terminal.ProgressLine()

    def show(name: str, done: int, size: int) -> None:
        progress.show(bar(f"reading {name}", done, size))

    try:
        files = [(path, name_of(path)) for path in paths]
        return invocation.client.with_inputs(request, prompt, files, show)
    finally:
        progress.clear()

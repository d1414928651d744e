"""Sends the files of a hire or an action to the daemon, and reads the file of a thread entry."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice

import click
from msgspec.structs import replace

from tallynode.client.failure import Failure
from tallynode.node.cli.commands.market.client import MarketClient
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.arguments import complete_file
from tallynode.node.cli.support.progress import bar
from tallynode.wire.admin import market as operations
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_requests import MAX_FILES, MAX_INLINE_BYTES
from tallynode.wire.admin.market_views import Artifact
from tallynode.wire.artifacts import MAX_BYTES, ref_of

PIECE_BYTES = 256 << 10
PIECES_AT_ONCE = 4

files_option = click.option(
    "--file",
    "--attach",
    "paths",
    multiple=True,
    metavar="FILE",
    shell_complete=complete_file,
    help="Send FILE, or standard input for -. Repeat the option for more files.",
)


def _spooled(path: str, stack: ExitStack) -> str:
    """Copy standard input or a pipe to a file, because an upload reads its file twice."""
    if path != "-" and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)):
        return path
    from tempfile import NamedTemporaryFile

    copy = stack.enter_context(NamedTemporaryFile())  # noqa: SIM115
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as source:
        while data := source.read(PIECE_BYTES):
            if copy.tell() + len(data) > MAX_BYTES:
                raise Failure("too_long", f"a file can have at most {MAX_BYTES} bytes")
            copy.write(data)
    copy.flush()
    return copy.name


def _sources(
    paths: Sequence[str], name: str | None, body: str, stack: ExitStack
) -> list[tuple[str, str]]:
    """Return the path of a regular file and the name in the thread, for each --file."""
    from tallynode.client.purchases import name_of

    if [*paths, body].count("-") > 1:
        raise click.UsageError("Standard input can be TEXT or one --file, not both.")
    if len(paths) > (MAX_FILES if name is None else 1):
        raise click.UsageError(f"Give at most {MAX_FILES} files, or one file with --name.")
    return [
        (_spooled(path, stack), name or ("artifact" if path == "-" else name_of(path)))
        for path in paths
    ]


def _upload(market: MarketClient, sources: list[tuple[str, str]]) -> requests.Files:
    progress = terminal.ProgressLine()
    try:
        stored = market.invocation.client.upload_files(
            sources, lambda name, done, size: progress.show(bar(f"reading {name}", done, size))
        )
    finally:
        progress.clear()
    return tuple(requests.File(file.ref, file.name) for file in stored)


def uploaded(market: MarketClient, paths: Sequence[str], body: str) -> requests.Files | None:
    with ExitStack() as stack:
        return _upload(market, _sources(paths, None, body, stack)) if paths else None


def with_files(
    market: MarketClient, params: requests.Do, paths: Sequence[str], body: str
) -> requests.Do:
    """Add files to an action. One small artifact goes in the request, as a 0.1.0 market needs."""
    if not paths:
        return params
    with ExitStack() as stack:
        sources = _sources(paths, params.name, body, stack)
        path, name = sources[0]
        is_single = len(sources) == 1 and params.action.lower() == "artifact"
        if is_single and os.path.isfile(path) and os.path.getsize(path) <= MAX_INLINE_BYTES:
            with open(path, "rb") as file:
                return replace(params, name=name, data=file.read(MAX_INLINE_BYTES + 1))
        return replace(params, name=None, files=_upload(market, sources))


def first_piece(market: MarketClient, params: requests.Fetch) -> Artifact:
    """Read the start of a file. A 0.1.0 market knows no pieces, and gives the whole file."""
    try:
        return market.read(operations.FETCH, replace(params, length=PIECE_BYTES))
    except Failure as failure:
        if failure.code != "not_served":
            raise
    return market.read(operations.FETCH, params)


def pieces(market: MarketClient, params: requests.Fetch, first: Artifact) -> Iterator[bytes]:
    """Yield a whole file, of which `first` is the start, and check its size and hash."""
    from blake3 import blake3

    size = len(first.data) if first.size is None else min(first.size, MAX_BYTES)
    hasher, received = blake3(first.data), len(first.data)
    yield first.data
    calls = (
        market.begin_read(operations.FETCH, replace(params, offset=offset, length=PIECE_BYTES))
        for offset in range(received, size, PIECE_BYTES)
    )
    pending = deque(islice(calls, PIECES_AT_ONCE))
    while pending:
        data = market.finish_read(pending.popleft()).data
        pending.extend(islice(calls, 1))
        hasher.update(data)
        received += len(data)
        yield data
    if received != size or first.ref not in (None, ref_of(hasher.hexdigest())):
        raise Failure("corrupt", "the market's copy of the file is damaged")

"""The `try` command, which runs one of this node's own services once."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click
from msgspec import Struct

from tallynode.client.failure import Failure
from tallynode.node.cli.support import attachments, inputs, results, terminal
from tallynode.node.cli.support.arguments import read_prompt, text
from tallynode.node.cli.support.invocation import Invocation, command, local_failures
from tallynode.wire.artifacts import MAX_PROMPT_BYTES
from tallynode.wire.typed_input import TypedInput

if TYPE_CHECKING:
    from tallynode.config.model import Config
    from tallynode.node.executors.launcher import JobEvent
    from tallynode.node.provider.trial import Trial, TrialResult

_STATES = {"not_started": "failed", "lost": "interrupted"}
_MAX_JSON_RESULT_BYTES = 1 << 20
_PIECE_BYTES = 1 << 20


class TrialReport(Struct, kw_only=True):
    """What `try --json` prints. `result` is null unless the result is text of at most 1 MiB."""

    service: str
    state: str
    result: str | None
    result_bytes: int | None
    error: str | None
    log: str
    amount: str | None
    charged: str


class _Display:
    """Shows what a running task reports, and answers its calls."""

    def __init__(self, trial: "Trial", prints_output: bool) -> None:
        self.printed_bytes = 0
        self.has_logged = False
        self.progress = terminal.ProgressLine()
        self._trial = trial
        self._prints_output = prints_output

    def report(self, event: "JobEvent") -> None:
        pass


def _output_pieces(result: "TrialResult") -> Iterator[bytes]:
    if result.result_file is None or not result.outcome.in_file:
        yield result.outcome.output
        return
    with open(result.result_file, "rb") as file:
        yield from iter(lambda: file.read(_PIECE_BYTES), b"")


def _finish(
    invocation: Invocation,
    config: "Config",
    service: str,
    result: "TrialResult",
    output: str | None,
) -> None:
    outcome, price = result.outcome, result.price
    report = TrialReport(
        service=service,
        state=_STATES.get(outcome.kind, outcome.kind),
        result=None,
        result_bytes=None,
        error=outcome.error or None,
        log=outcome.log,
        amount=price.amount if price else None,
        charged=str(result.charged),
    )
    if outcome.kind == "completed":
        size = report.result_bytes = sum(map(len, _output_pieces(result)))
        if size <= _MAX_JSON_RESULT_BYTES:
            with suppress(UnicodeDecodeError):
                report.result = b"".join(_output_pieces(result)).decode()
        if output is not None:
            results.save(output, _output_pieces(result), size)
        elif not invocation.as_json:
            terminal.print_pieces(_output_pieces(result))
    invocation.answer(report)
    if not invocation.as_json:
        terminal.print_note(*outcome.log.expandtabs().splitlines())
    if price is not None and not invocation.as_json:
        quoted, charged = (
            config.assets.show(price.network, price.asset, amount)
            for amount in (price.units, result.charged)
        )
        terminal.print_note(f"A buyer would be quoted {quoted}, and charged {charged}.")
    if outcome.kind != "completed":
        cause = ": ".join(filter(None, (f"the task is {report.state}", report.error)))
        raise Failure("task_failed", terminal.escape(cause))


@command("try")
@click.argument("service", type=text)
@click.argument("prompt", type=text, required=False)
@inputs.input_option
@attachments.attach_option
@results.output_option
def try_service(
    invocation: Invocation,
    service: str,
    prompt: str | None,
    pairs: inputs.Pairs,
    attach: tuple[str, ...],
    output: str | None,
) -> None:
    """Run one of this node's services once, as a sale would, and print the result.

    The input is checked, the preflight is asked, and the program runs in its sandbox. No daemon,
    peer or payment is involved. A PROMPT of - is read from standard input.
    """
    import trio

    from tallynode.client.transfers import name_of
    from tallynode.config.load import load
    from tallynode.node.provider.trial import Trial

    async def run(config: "Config") -> None:
        async with Trial(config, service) as trial:
            schema = await trial.schema()
            if pairs or prompt is None:
                given = inputs.typed_input(schema and json.loads(schema), prompt, pairs, attach)
            else:
                files = tuple((path, name_of(path)) for path in attach)
                given = TypedInput(read_prompt(prompt, MAX_PROMPT_BYTES), files)
            display = _Display(trial, prints_output=output is None and not invocation.as_json)
            try:
                result = await trial.run(given, schema, display.report)
            finally:
                display.progress.clear()
            _finish(invocation, config, service, result, output)

    results.require_writable(output)
    with local_failures():
        trio.run(run, load(invocation.config_path))

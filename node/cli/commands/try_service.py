"""The `try` command, which runs one of this node's own services once."""

import json
from base64 import b64encode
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
    import trio

    from tallynode.config.model import Config
    from tallynode.node.cli.support.following import LivePrinter
    from tallynode.node.executors.launcher import JobEvent
    from tallynode.node.provider.trial import Trial, TrialResult

_STATES = {"not_started": "failed", "lost": "interrupted"}
_MAX_JSON_RESULT_BYTES = 1 << 20
_PIECE_BYTES = 1 << 20
_MAX_REPLY_BYTES = 1 << 16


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
    """Shows what a running task reports. The user answers its questions, and it can buy nothing."""

    def __init__(self, trial: "Trial", nursery: "trio.Nursery", printer: "LivePrinter") -> None:
        self.printer = printer
        self.has_logged = False
        self._trial = trial
        self._nursery = nursery

    def report(self, event: "JobEvent") -> None:
        from tallynode.node.executors import launcher
        from tallynode.wire.admin.follow import LogEvent, OutputEvent, ProgressEvent

        match event:
            case launcher.Progress():
                self.printer.print(ProgressEvent(event.fraction, event.text))
            case launcher.Output():
                self.printer.print(OutputEvent(0, "", b64encode(event.data).decode()))
            case launcher.Log():
                self.has_logged = True
                self.printer.print(LogEvent(event.text))
            case launcher.Ask():
                self.printer.note("The task asks:", *event.text.splitlines())
                self._nursery.start_soon(self._read_reply, event.call)
            case launcher.Buy():
                why = "`tallynode try` buys nothing"
                self._trial.respond(launcher.CallResult(event.call, error=why))

    async def _read_reply(self, call: int) -> None:
        import trio

        from tallynode.node.executors.launcher import CallResult

        line = await trio.to_thread.run_sync(_read_line, abandon_on_cancel=True)
        ended = None if line else "standard input has ended, so there is no reply"
        self._trial.respond(CallResult(call, line.removesuffix(b"\n"), ended))


def _read_line() -> bytes:
    with open(terminal.STDIN, "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline(_MAX_REPLY_BYTES)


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
    display: _Display,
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
            display.printer.print_rest(_output_pieces(result))
    display.printer.end_line()
    invocation.answer(report)
    if not (invocation.as_json or display.has_logged):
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

    from tallynode.client.purchases import name_of
    from tallynode.config.load import load
    from tallynode.node.cli.support.following import LivePrinter, printer_for
    from tallynode.node.provider.trial import Trial
    from tallynode.node.support.errors import first_error

    async def run(config: "Config") -> None:
        async with Trial(config, service) as trial:
            schema = await trial.schema()
            if pairs or prompt is None:
                given = inputs.typed_input(
                    json.loads(schema) if schema else None, prompt, pairs, attach
                )
            else:
                files = tuple((path, name_of(path)) for path in attach)
                given = TypedInput(read_prompt(prompt, MAX_PROMPT_BYTES), files)
            printer = printer_for(invocation) if output is None else LivePrinter(terminal.STDERR)
            async with trio.open_nursery() as nursery:
                display = _Display(trial, nursery, printer)
                result = await trial.run(given, schema, display.report)
                nursery.cancel_scope.cancel()
            _finish(invocation, config, service, result, output, display)

    results.require_writable(output)
    with local_failures():
        try:
            trio.run(run, load(invocation.config_path))
        except BaseExceptionGroup as errors:
            raise first_error(errors) from None

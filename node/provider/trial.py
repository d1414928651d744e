"""Running one of the node's own services once, as a sale would, for `tallynode try`.

A trial goes through the checks of a prepare, and then runs the service's program in its sandbox. It
has no journal, mesh or payment, so it may run beside the node's daemon.
"""

import os
import shutil
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

import trio
from attrs import frozen
from blake3 import blake3
from msgspec.structs import replace

from tallynode.config import layout
from tallynode.config.hosting import Hosting
from tallynode.config.model import Config
from tallynode.journal.admissions import Terms
from tallynode.journal.values import LOCAL, Money
from tallynode.node.artifacts import disk
from tallynode.node.artifacts.tasks import JOURNALED_OUTPUT_BYTES, require_size
from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import (
    LOADING,
    Attachment,
    CallResult,
    Job,
    NoAnswer,
    Outcome,
    Report,
)
from tallynode.node.executors.local import open_local_launcher
from tallynode.node.executors.sandbox.modes import ModeKeeper
from tallynode.node.executors.sandbox.support import require_support
from tallynode.node.provider import pricing
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.health import ServiceHealth
from tallynode.node.provider.inputs import InputChecker
from tallynode.node.provider.programs import VALIDATOR, hook_of
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.artifacts import Input, file_name, ref_of
from tallynode.wire.json_codec import encode
from tallynode.wire.payments.rates import has_rates
from tallynode.wire.typed_input import TypedInput

_ATTACH_PAUSE_SECS = 1.0
_ABORT_SECS = 10.0


@frozen
class TrialResult:
    """How a trial ended, and what a requester would have been quoted and charged."""

    outcome: Outcome
    result_file: Path | None  # This holds the output if `outcome.in_file`, until the trial closes.
    price: Money | None
    charged: int


class Trial:
    """Entering loads the service's program, and leaving ends it. Every method raises Refused.

    The constructor also raises ConfigError if this host cannot provide the sandbox.
    """

    def __init__(self, config: Config, service: str) -> None:
        require_support(config)
        self._config = config
        self._catalog = Catalog(config)
        if (terms := self._catalog.described.get(service)) is None:
            known = ", ".join(self._catalog.described) or "none"
            raise Refused("no_such_service", f"{config.path} has no {service!r}; it has {known}")
        self._terms: Terms = terms
        self._program = self._catalog.program(terms.executor_spec)
        if self._program.sandbox is None and Hosting.of(config.directory):
            why = "this service has no sandbox, so outside the runner it could read the node's keys"
            raise Refused("no_sandbox", why)
        self._job_id = f"try-{os.urandom(8).hex()}"
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            # No daemon may be running that would undo a program's `chmod` of the node's files.
            modes = ModeKeeper()
            modes.watch(self._config)
            stack.callback(modes.close)
            # A launcher ends every process that is marked as its directory's. With the node's own
            # directory, that would include the tasks of a running daemon.
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tallynode-")))
            launcher = open_local_launcher(scratch, self._config.directory / layout.HOMES)
            self._launcher = await stack.enter_async_context(launcher)
            self._inputs = InputChecker(self._catalog, self._launcher)
            sandbox = self._program.sandbox
            self._files = self._launcher.temporary_directory(sandbox) if sandbox else scratch
            needs_validator = self._catalog.is_typed(self._terms)
            self._launcher.keep(frozenset((self._program, *[VALIDATOR] * needs_validator)))
            while self._launcher.states.get(self._program) == LOADING:
                await self._launcher.states.wait_for_change()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def schema(self) -> str | None:
        """Return the service's schema, once the service is known to be healthy."""
        async with trio.open_nursery() as nursery:
            health = ServiceHealth(nursery, self._catalog, self._launcher)
            try:
                await health.require(self._terms, is_submit=False, is_paid=False)
                return await self._inputs.schema(self._terms)
            except NoAnswer as error:
                cause = health.state(self._terms).error or str(error)
        raise Refused("service_failing", cause)

    async def run(self, given: TypedInput, schema: str | None, report: Report) -> TrialResult:
        offer, spec = self._terms.offer, self._terms.executor_spec
        attachments = tuple(self._attach(slot, *file) for slot, file in enumerate(given.files))
        refs = tuple(attachment.ref for attachment in attachments)
        brief = Brief("try", given.prompt, refs, service=offer.service_id, revision=offer.revision)
        await self._admit(brief, attachments, schema)
        size = len(brief.prompt.encode()) + sum(attachment.bytes for attachment in attachments)
        terms = self._terms
        if has_rates(offer.pricing_terms):
            terms = pricing.terms_by_rate(terms, size)
        has_files = attachments or spec.max_output_bytes > JOURNALED_OUTPUT_BYTES
        result_file = self._files / "result" if has_files else None
        job = Job(
            program=self._program,
            id=self._job_id,
            task_id=brief.task_id,
            service=offer.service_id,
            revision=offer.revision,
            prompt=brief.prompt,
            context_refs=refs,
            tags=(),
            timeout_secs=spec.timeout_secs,
            max_output_bytes=spec.max_output_bytes,
            attachments=attachments,
            result_file=str(result_file) if result_file else None,
        )
        outcome = await self._run_to_end(job, report)
        if spec.executor == "command" and not outcome.in_file:
            outcome = replace(outcome, output=outcome.output.removesuffix(b"\n"))
        if outcome.kind == "completed" and outcome.in_file and result_file:
            if (written := disk.regular_size(result_file)) is None:
                outcome = replace(outcomes.NO_RESULT_FILE, log=outcome.log)
            elif written > job.max_output_bytes:
                outcome = replace(outcomes.too_much_output(job), log=outcome.log)
        outcome, unused = pricing.with_remainder(terms, terms.price, outcome, self._catalog.assets)
        is_refunded = outcome.kind in ("not_started", "lost") or (
            outcome.kind != "completed" and spec.refund_on_failure
        )
        charged = 0 if terms.price is None or is_refunded else terms.price.units - unused
        return TrialResult(outcome, result_file, terms.price, charged)

    def respond(self, result: CallResult) -> None:
        self._launcher.respond(self._job_id, result)

    def _attach(self, slot: int, path: str, name: str) -> Attachment:
        """Copy a file to where the program's sandbox lets it read."""
        copy = self._files / "attachments" / str(slot) / file_name(name)
        try:
            if (size := disk.regular_size(Path(path).resolve())) is None:
                raise Refused("bad_attachment", f"cannot attach {path}: it is not a regular file")
            require_size(Input(slot, "", is_prompt=False), size, self._terms)
            copy.parent.mkdir(parents=True)
            shutil.copyfile(path, copy)
        except OSError as error:
            raise Refused("bad_attachment", f"cannot attach {path}: {error.strerror}") from None
        copy.chmod(0o400)
        return Attachment(
            ref_of(blake3().update_mmap(copy).hexdigest()), copy.name, str(copy), size
        )

    async def _admit(
        self, brief: Brief, attachments: tuple[Attachment, ...], schema: str | None
    ) -> None:
        """Make the checks that come before a quote."""
        offer, preflight = self._terms.offer, self._terms.executor_spec.preflight
        if (size := len(brief.prompt.encode())) > offer.bounds.max_prompt_bytes:
            require_size(Input(0, "", is_prompt=True), size, self._terms)
        if why := reasons.out_of_bounds(replace(brief, prompt=""), offer.bounds):
            raise Refused("brief_unfit", why)
        names = [attachment.name for attachment in attachments]
        try:
            check = self._inputs.objection
            if schema and (
                why := await check(LOCAL, offer.service_id, schema, brief.prompt, names)
            ):
                raise Refused("invalid_input", why)
            if preflight is not None:
                question = encode({"owner": str(LOCAL), "offer": offer, "brief": brief})
                answer = await self._launcher.ask(hook_of(self._program, preflight), question)
                if not answer.ok:
                    raise Refused("rejected", f"the preflight refuses the task: {answer.text}")
        except NoAnswer as error:
            raise Refused("service_failing", str(error)) from None

    async def _run_to_end(self, job: Job, report: Report) -> Outcome:
        """Run a job. Work that goes on in another system is waited for, or else aborted."""
        if not job.program.reattach:
            return await self._launcher.run(job, trio.Event(), report)
        started_at = int(time.time())
        job = replace(job, started_at=started_at, deadline=started_at + job.timeout_secs)
        outcome = Outcome("lost")
        try:
            with trio.move_on_after(job.timeout_secs):
                while not (outcome := await self._launcher.run(job, trio.Event(), report)).final:
                    if outcome.never_began and job.verb == "run":
                        break
                    job = replace(
                        job, verb="attach", prompt="", handle=outcome.handle or job.handle
                    )
                    await trio.sleep(0 if outcome.handle else _ATTACH_PAUSE_SECS)
                return outcome
            return outcomes.timed_out(job)
        finally:
            if not (outcome.final or outcome.never_began):
                with trio.move_on_after(_ABORT_SECS, shield=True):
                    await self._launcher.run(replace(job, verb="abort", prompt=""), trio.Event())

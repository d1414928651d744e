"""The input of typed services: knowing each schema, and checking an input before any quote.

A schema comes from the config, or from the worker of a function that has `typed = true`. The check
itself runs in the worker `executors/validator.py`, so that no input can hold up the daemon.
"""

import itertools
import json
import logging
from collections.abc import Sequence
from typing import Literal
from weakref import WeakValueDictionary

import trio

from tallynode.journal.admissions import Terms
from tallynode.journal.values import Owner
from tallynode.node.executors.launcher import Job, Launcher, NoAnswer, Outcome, Program
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.health import LOAD_WAIT_SECS, Unhealthy
from tallynode.node.provider.programs import VALIDATOR
from tallynode.wire.a2a import reasons
from tallynode.wire.typed_input import MAX_SCHEMA_BYTES

log = logging.getLogger(__name__)

CHECK_TIMEOUT_SECS = 15  # This is below a requester's timeout, and includes the wait for a turn.


class InputChecker:
    """Checks one input at a time for each owner, so that an owner delays mostly itself."""

    def __init__(self, catalog: Catalog, launcher: Launcher) -> None:
        self._catalog = catalog
        self._launcher = launcher
        self._numbers = itertools.count()
        self._function_schemas: dict[Program, str] = {}
        self._turns = WeakValueDictionary[Owner, trio.Lock]()

    def forget_old_programs(self) -> None:
        known, current = self._function_schemas, self._catalog.programs
        self._function_schemas = {program: known[program] for program in known.keys() & current}

    async def schema(self, terms: Terms) -> str | None:
        """Return a service's schema as JSON, or None if the service takes any prompt.

        Raises NoAnswer if the service's function is loading, and Unhealthy if it cannot start.
        """
        spec, service = terms.executor_spec, terms.offer.service_id
        if spec.worker is None or not spec.worker.typed:
            return self._catalog.configured_schema(terms.offer)
        program = self._catalog.program(spec)
        with trio.move_on_after(LOAD_WAIT_SECS):
            if program not in self._function_schemas:
                outcome = await self._ask(program, "schema", "")
                if outcome.kind == "completed":
                    self._function_schemas[program] = outcome.output.decode(errors="replace")
                else:
                    if outcome.kind == "failed":  # The pool has logged any other cause.
                        log.warning("service %r gave no schema: %s", service, outcome.error)
                    raise Unhealthy(service)
        if program not in self._function_schemas:
            raise NoAnswer(f"service {service!r} is loading")
        return self._function_schemas[program]

    async def objection(
        self, owner: Owner, service: str, schema: str, prompt: str, attachments: Sequence[str]
    ) -> str | None:
        """Return why the input does not fit the schema, if it does not. Raises NoAnswer."""
        request = f"{json.dumps([schema, attachments])}\n{prompt}"
        with trio.move_on_after(CHECK_TIMEOUT_SECS):
            async with self._turns.setdefault(owner, trio.Lock()):
                outcome = await self._ask(VALIDATOR, "run", request)
            if outcome.kind == "completed":
                return reasons.invalid_input(outcome.output.decode()) if outcome.output else None
            # The log of the outcome is left out, because it may quote the input.
            log.warning("an input of %r could not be checked: %s", service, outcome.error)
            if outcome.kind == "failed":
                raise Unhealthy(service)
        raise NoAnswer(f"the input of {service!r} was not checked in time")

    async def _ask(self, program: Program, verb: Literal["run", "schema"], prompt: str) -> Outcome:
        job = Job(
            program=program,
            verb=verb,
            id=f"input-{next(self._numbers)}",
            task_id="",
            service="",
            revision="",
            prompt=prompt,
            context_refs=(),
            tags=(),
            timeout_secs=CHECK_TIMEOUT_SECS,
            max_output_bytes=MAX_SCHEMA_BYTES,
        )
        return await self._launcher.run(job, trio.Event())

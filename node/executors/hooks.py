"""Hooks, which are short programs that answer yes or no: preflights and `on_unresolved`."""

import logging

import trio

from tallynode.node.executors.capture import Captured, capture
from tallynode.node.executors.launcher import Answer, NoAnswer, Program
from tallynode.node.executors.process import Spawner, SpawnFailed, describe_exit
from tallynode.node.executors.sandbox.support import ADVICE, was_denied

log = logging.getLogger(__name__)

HOOK_TIMEOUT_SECS = 10
MAX_HOOKS_AT_ONCE = 32
MAX_ANSWER_BYTES = 4096


class Hooks:
    """Runs a bounded number of hooks at once. Waiting for a slot counts towards the timeout."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._slots = trio.CapacityLimiter(MAX_HOOKS_AT_ONCE)

    async def ask(self, program: Program, document: bytes) -> Answer:
        """Run a hook, whose exit status 0 means yes.

        The message of a NoAnswer may reach a requester, so paths and standard error go only to
        the log.
        """
        deadline = trio.current_time() + HOOK_TIMEOUT_SECS
        with trio.move_on_at(deadline) as waiting:
            await self._slots.acquire()
        if waiting.cancelled_caught:
            raise NoAnswer(f"found no free slot in {HOOK_TIMEOUT_SECS} s")
        try:
            captured = await self._run(program, document, deadline)
        finally:
            self._slots.release()
        if captured.stderr_tail and (captured.stopped_by or captured.returncode != 0):
            name = program.argv[0]
            # Standard error may quote a prompt, so it is logged only at the level debug.
            log.debug("hook %r wrote to standard error: %r", name, captured.stderr_tail)
            if was_denied(program, captured.stderr_tail):
                log.warning("hook %r failed; %s", name, ADVICE)
        if captured.stopped_by:
            raise NoAnswer(f"timed out after {HOOK_TIMEOUT_SECS} s")
        if self._spawner.closed:
            raise NoAnswer("the node is stopping")
        if captured.returncode is None or captured.returncode < 0:
            raise NoAnswer(describe_exit(captured.returncode))
        text = captured.output.decode(errors="replace").strip()
        if captured.returncode == 0:
            return Answer(True, text)
        return Answer(False, text or f"refused with no reason (exit status {captured.returncode})")

    async def _run(self, program: Program, document: bytes, deadline: float) -> Captured:
        await self._spawner.wait_for_turn()
        try:
            child = self._spawner.spawn(program, {})
        except SpawnFailed as error:
            log.warning("hook: %s", error)
            raise NoAnswer("could not be started") from error
        return await capture(
            child,
            document,
            deadline=deadline,
            max_output_bytes=MAX_ANSWER_BYTES,
            on_overflow="truncate",
            cancel=trio.Event(),
        )

"""Short programs that say yes or no: preflights and the `on_unresolved` hook."""

import logging

import trio

from tallynode.node.executors.capture import Captured, capture
from tallynode.node.executors.launcher import Answer, NoAnswer
from tallynode.node.executors.process import Spawner, SpawnFailed, describe_exit
from tallynode.node.executors.throttle import ThrottledLog

log = logging.getLogger(__name__)

ASK_SECS = 10
MAX_ASKS_AT_ONCE = 32
MAX_ANSWER_BYTES = 4096


class Asker:
    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._slots = trio.CapacityLimiter(MAX_ASKS_AT_ONCE)
        self._log = ThrottledLog(log, logging.WARNING)
        self._stderr_log = ThrottledLog(log, logging.DEBUG)  # It may quote a prompt.

    async def ask(self, argv: tuple[str, ...], directory: str, document: bytes) -> Answer:
        """NoAnswer's message may reach a buyer, so paths and standard error go only to the log."""
        deadline = trio.current_time() + ASK_SECS
        with trio.move_on_at(deadline) as waiting:
            await self._slots.acquire()
        if waiting.cancelled_caught:
            raise NoAnswer(f"found no free slot in {ASK_SECS} s")
        try:
            captured = await self._run(argv, directory, document, deadline)
        finally:
            self._slots.release()
        if captured.stderr_tail and (captured.cut_short or captured.returncode != 0):
            self._stderr_log.write("%r wrote to standard error: %r", argv[0], captured.stderr_tail)
        if captured.cut_short:
            raise NoAnswer(f"timed out after {ASK_SECS} s")
        if self._spawner.closed:
            raise NoAnswer("the node is stopping")
        if captured.returncode is None or captured.returncode < 0:
            raise NoAnswer(describe_exit(captured.returncode))
        text = captured.output.decode(errors="replace").strip()
        if captured.returncode == 0:
            return Answer(True, text)
        return Answer(False, text or f"refused with no reason (exit status {captured.returncode})")

    async def _run(
        self, argv: tuple[str, ...], directory: str, document: bytes, deadline: float
    ) -> Captured:
        await self._spawner.take_turn()
        try:
            child = self._spawner.spawn(argv, directory, {})
        except SpawnFailed as error:
            self._log.write("%s", error)
            raise NoAnswer("could not be started") from error
        return await capture(
            child,
            document,
            deadline=deadline,
            max_output_bytes=MAX_ANSWER_BYTES,
            on_overflow="truncate",
            cancel=trio.Event(),
        )

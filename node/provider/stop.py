"""Stopping the provider without cutting paid work short."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import trio

from tallynode.journal.admissions import Key
from tallynode.journal.errors import JournalUnavailable
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.store import AdmissionStore
from tallynode.node.support.aio import move_on_when

log = logging.getLogger(__name__)

REPORT_EVERY_SECS = 30.0
MAX_TASKS_NAMED = 10
# How long a stop waits for a journal that refuses outcomes, so that the operator can free space.
JOURNAL_SECS = 25.0
# How long a stop then waits for the journal to record the tasks that the stop has interrupted.
RECORD_SECS = 5.0
REFUND_SECS = 3.0  # A refund that takes longer is sent after the next start.
# How long a drained node keeps answering, so that requesters who poll can read their outcomes.
LINGER_SECS = 1.0


async def drain(
    store: AdmissionStore,
    tasks: TaskLauncher,
    send_refunds: Callable[[], Awaitable[None]],
    timeout_secs: int | None,
    hurry: trio.Event,
) -> list[Key]:
    """Admit nothing more, and wait for the running tasks, each of which has its own timeout.

    Tasks that still run after `timeout_secs`, or when `hurry` is set, are ended and refunded.
    Return the tasks whose outcomes could not be recorded.
    """
    store.stopping = True
    with suppress(JournalUnavailable):
        # An empty write returns only after the claims that are queued before it have committed.
        await store.change(lambda transaction: None)
    if not tasks.active:
        return []
    with trio.CancelScope() as waiting:
        if timeout_secs is not None:
            waiting.relative_deadline = timeout_secs
        async with move_on_when(hurry):
            while running := tasks.running:
                log.info("waiting for %s; a second signal ends and refunds them", _named(running))
                with trio.move_on_after(REPORT_EVERY_SECS):
                    await tasks.wait_ended()
            with trio.move_on_after(JOURNAL_SECS):
                await tasks.wait_recorded()
    if running := tasks.running:
        log.warning("ending %s", _named(running))
    tasks.interrupt_all()
    with trio.move_on_after(RECORD_SECS):
        await tasks.wait_recorded()
    if unrecorded := tasks.running + tasks.ended:
        for owner, task_id in unrecorded:
            log.error("task %r of %s: its outcome could not be recorded", task_id, owner)
        return unrecorded
    with trio.move_on_after(REFUND_SECS):
        await send_refunds()
    with trio.move_on_after(LINGER_SECS):
        await hurry.wait()
    return []


def _named(keys: Sequence[Key]) -> str:
    names = [f"{task_id!r} of {owner}" for owner, task_id in keys[:MAX_TASKS_NAMED]]
    if len(keys) > MAX_TASKS_NAMED:
        names.append(f"and {len(keys) - MAX_TASKS_NAMED} more")
    return f"{len(keys)} running task(s): {', '.join(names)}"

"""Keeps a market task in step with the run of the agent that works on it.

A run is an ordinary admission at this node's provider. Each function here runs inside the write
that changes the run or the task, so no crash can come between the end of a run and its delivery.

The owner of every run is `LOCAL`. The task id of a run is the id of its market task.
"""

from tallynode.journal import admissions, artifacts
from tallynode.journal.admissions import Admission
from tallynode.journal.artifacts import Artifact
from tallynode.journal.database import Db
from tallynode.journal.market import files, tasks
from tallynode.journal.market.tasks import MarketPhase, MarketTask
from tallynode.journal.values import LOCAL
from tallynode.node.market import actions, rules
from tallynode.node.market.context import MarketContext
from tallynode.node.market.files import TaskFile
from tallynode.node.market.rules import Action
from tallynode.wire.a2a.reasons import MARKET_PREFIX
from tallynode.wire.artifacts import digest_of

RESULT_NAME = "result"

INTERRUPTED = (
    "The run was interrupted, and nobody knows how far it got. It will not be repeated. "
    "The market's operator will record how it ended, or else the task is cancelled at a deadline."
)
RUNS_ONCE = "This agent runs a task once, so its result stands. Accept it, or open a dispute."


def is_run(admission: Admission) -> bool:
    """Return whether this is the run of an agent at this node's own market."""
    task_id = admission.task_id
    return admission.owner == LOCAL and task_id.startswith(MARKET_PREFIX) and "@" not in task_id


def remote_run_id(task_id: str, at: int) -> str:
    """Return the task id of an agent's run for a task at the market of the peer `at`."""
    return f"{task_id}@{at}"


def result_of(db: Db, run: Admission) -> bytes | Artifact:
    """Return the result of a completed run, which is in the journal or in the artifact store."""
    ref = run.outcome.result_ref if run.outcome else None
    if (digest := digest_of(ref)) and (
        held := artifacts.held(db, *run.key, artifacts.RESULT, digest)
    ):
        return held[0]
    return admissions.output(db, run.key) or (ref or "").encode()


def decline(context: MarketContext, task: MarketTask, reason: str) -> None:
    """End the task and release its hold. If the provider may not do so, only post the reason."""
    for action in ("reject", "cancel"):
        if action in rules.allowed(task, "provider"):
            actions.perform(context, task, "provider", Action(action), reason)
            return
    actions.add_agent_entry(context, task, reason)


def run_changed(context: MarketContext, old: Admission, new: Admission) -> None:
    """Deliver the result of a run that has completed, or report a run that has not."""
    task = tasks.get(context.db, new.task_id)
    if task is None or task.phase in rules.ENDED or new.phase is old.phase:
        return
    if new.phase is admissions.Phase.INTERRUPTED:
        actions.add_agent_entry(context, task, INTERRUPTED)
    if new.phase is not admissions.Phase.FINISHED or (outcome := new.outcome) is None:
        return
    if outcome.state != "completed":
        decline(context, task, f"The run failed: {outcome.error or outcome.state}")
        return
    result = result_of(context.db, new)
    if task.phase is not MarketPhase.PAUSED:
        _deliver(context, task, result)
        return
    # Paused work can be cancelled at no cost, so its client must not see the result yet.
    tasks.hold_result(context.db, task.id, result if isinstance(result, bytes) else b"")
    if not isinstance(result, bytes):
        files.add(context.db, task.id, files.HELD_RESULT, result)
    text = "The result is ready, and is delivered when the task is resumed."
    actions.add_agent_entry(context, task, text, agent="held")


def task_changed(context: MarketContext, task: MarketTask) -> None:
    """Deliver a result that was held during a pause, or answer a request for more work."""
    if task.agent == "held" and task.phase is not MarketPhase.PAUSED:
        data = tasks.take_result(context.db, task.id)
        result = files.get(context.db, task.id, files.HELD_RESULT) or data
        files.remove(context.db, task.id, files.HELD_RESULT)
        if result is not None and task.phase not in rules.ENDED:
            _deliver(context, task, result)
    elif task.agent == "delivered" and task.phase is MarketPhase.WORKING:
        actions.perform(context, task, "provider", Action("deliver"), RUNS_ONCE)


def _deliver(context: MarketContext, task: MarketTask, result: bytes | Artifact) -> None:
    """Post the result. A disputed task cannot be delivered, but the operator must see the work."""
    file = TaskFile(RESULT_NAME, result)
    task = actions.add_agent_entry(context, task, "", file, has_work=True, agent="delivered")
    if task.phase is MarketPhase.WORKING:
        actions.perform(context, task, "provider", Action("deliver"))

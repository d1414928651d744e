"""Keeps a market task in step with the run of the agent that works on it.

A run is an ordinary admission at this node's provider. Each function here runs inside the write
that changes the run or the task, so no crash can come between the end of a run and its delivery.
"""

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission
from tallynode.journal.market import tasks
from tallynode.journal.market.tasks import MarketPhase, MarketTask
from tallynode.journal.values import Owner
from tallynode.node.market import actions, rules
from tallynode.node.market.context import MarketContext
from tallynode.node.market.rules import Action
from tallynode.wire.a2a.reasons import MARKET_PREFIX
from tallynode.wire.admin.market_requests import MAX_ARTIFACT_BYTES
from tallynode.wire.admin.market_views import Artifact

# The owner of every agent's run. The task id of a run is the id of its market task.
OWNER = Owner("local", b"")

INTERRUPTED = (
    "The run was interrupted, and nobody knows how far it got. It will not be repeated. "
    "The market's operator will record how it ended, or else the task is cancelled at a deadline."
)
RUNS_ONCE = "This agent runs a task once, so its result stands. Accept it, or open a dispute."


def is_run(admission: Admission) -> bool:
    return admission.owner == OWNER and admission.task_id.startswith(MARKET_PREFIX)


def decline(context: MarketContext, task: MarketTask, reason: str) -> None:
    """End the task and release its hold. If the provider may not do so, only post the reason."""
    for action in ("reject", "cancel"):
        if action in rules.allowed(task, "provider"):
            actions.perform(context, task, "provider", Action(action), reason)
            return
    actions.add_agent_entry(context, task, task.provider, reason)


def run_changed(context: MarketContext, old: Admission, new: Admission) -> None:
    """Deliver the result of a run that has completed, or report a run that has not."""
    task = tasks.get(context.db, new.task_id)
    if task is None or task.phase in rules.ENDED or new.phase is old.phase:
        return
    if new.phase is admissions.Phase.INTERRUPTED:
        actions.add_agent_entry(context, task, task.provider, INTERRUPTED)
    if new.phase is not admissions.Phase.FINISHED or (outcome := new.outcome) is None:
        return
    if outcome.state != "completed":
        decline(context, task, f"The run failed: {outcome.error or outcome.state}")
        return
    result = admissions.output(context.db, new.key) or (outcome.result_ref or "").encode()
    if len(result) > MAX_ARTIFACT_BYTES:
        limit = f"an artifact's limit is {MAX_ARTIFACT_BYTES}"
        decline(context, task, f"The run failed: its result has {len(result)} bytes, and {limit}")
    elif task.phase is MarketPhase.PAUSED:
        # Paused work can be cancelled at no cost, so its client must not see the result yet.
        tasks.hold_result(context.db, task.id, result)
        text = "The result is ready, and is delivered when the task is resumed."
        actions.add_agent_entry(context, task, task.provider, text, agent="held")
    else:
        _deliver(context, task, result)


def task_changed(context: MarketContext, task: MarketTask) -> None:
    """Deliver a result that was held during a pause, or answer a request for more work."""
    if task.agent == "held" and task.phase is not MarketPhase.PAUSED:
        result = tasks.take_result(context.db, task.id)
        if result is not None and task.phase not in rules.ENDED:
            _deliver(context, task, result)
    elif task.agent == "delivered" and task.phase is MarketPhase.WORKING:
        actions.perform(context, task, "provider", Action("deliver"), RUNS_ONCE)


def _deliver(context: MarketContext, task: MarketTask, result: bytes) -> None:
    """Post the result. A disputed task cannot be delivered, but the operator must see the work."""
    artifact = Artifact("result", result)
    task = actions.add_agent_entry(
        context, task, task.provider, "", artifact, has_work=True, agent="delivered"
    )
    if task.phase is MarketPhase.WORKING:
        actions.perform(context, task, "provider", Action("deliver"))

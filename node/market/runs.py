"""What an agent's run means for its market task.

Each of these is part of the write that causes it, so no crash comes between a run's end and its
delivery.
"""

from tallynode.journal import admissions
from tallynode.journal import admissions as sales
from tallynode.journal.admissions import Admission
from tallynode.journal.market import deals
from tallynode.journal.market.records import Deal, Phase
from tallynode.journal.values import Owner
from tallynode.node.market import rules, tasks
from tallynode.node.market.context import Visit
from tallynode.node.market.rules import Move
from tallynode.wire.a2a.reasons import MARKET_PREFIX
from tallynode.wire.admin.market_requests import MAX_ARTIFACT_BYTES
from tallynode.wire.admin.market_views import Artifact

OWNER = Owner("local", b"")  # Of every agent's run, whose task id is the market task's.

INTERRUPTED = (
    "The run was interrupted, and nobody knows how far it got. It will not be repeated. "
    "The market's operator will record how it ended."
)
RUNS_ONCE = "This agent runs a task once, so its result stands. Accept it, or open a dispute."


def is_run(it: Admission) -> bool:
    return it.owner == OWNER and it.task_id.startswith(MARKET_PREFIX)


def decline(visit: Visit, deal: Deal, reason: str) -> None:
    """End the task and free its hold. If the rules leave that to others, only say why."""
    for action in ("reject", "cancel"):
        if action in rules.allowed(deal, "provider"):
            tasks.perform(visit, deal, "provider", Move(action), reason)
            return
    tasks.remark(visit, deal, deal.provider, reason)


def run_changed(visit: Visit, old: Admission, new: Admission) -> None:
    deal = deals.get(visit.db, new.task_id)
    if deal is None or deal.phase in rules.ENDED or new.phase is old.phase:
        return
    if new.phase is sales.Phase.INTERRUPTED:
        tasks.remark(visit, deal, deal.provider, INTERRUPTED)
    if new.phase is not sales.Phase.FINISHED or (outcome := new.outcome) is None:
        return
    if outcome.state != "completed":
        decline(visit, deal, f"The run failed: {outcome.error or outcome.state}")
        return
    result = admissions.output(visit.db, new.key) or (outcome.result_ref or "").encode()
    if len(result) > MAX_ARTIFACT_BYTES:
        limit = f"an artifact's limit is {MAX_ARTIFACT_BYTES}"
        decline(visit, deal, f"The run failed: its result has {len(result)} bytes, and {limit}")
    elif deal.phase is Phase.PAUSED:
        # Paused work can be cancelled at no cost, so its client must not see the result yet.
        deals.hold_result(visit.db, deal.id, result)
        text = "The result is ready, and is delivered when the task is resumed."
        tasks.remark(visit, deal, deal.provider, text, agent="held")
    else:
        _deliver(visit, deal, result)


def task_changed(visit: Visit, deal: Deal) -> None:
    if deal.agent == "held" and deal.phase is not Phase.PAUSED:
        result = deals.take_result(visit.db, deal.id)
        if result is not None and deal.phase not in rules.ENDED:
            _deliver(visit, deal, result)
    elif deal.agent == "delivered" and deal.phase is Phase.WORKING:
        tasks.perform(visit, deal, "provider", Move("deliver"), RUNS_ONCE)


def _deliver(visit: Visit, deal: Deal, result: bytes) -> None:
    """In a dispute there is no delivering, but the one who rules must see what was made."""
    artifact = Artifact("result", result)
    deal = tasks.remark(visit, deal, deal.provider, "", artifact, has_work=True, agent="delivered")
    if deal.phase is Phase.WORKING:
        tasks.perform(visit, deal, "provider", Move("deliver"))

"""A market task as `net.a2a.status` tells it. That call is unsigned, so it gets only the state."""

from tallynode.journal.market import deals
from tallynode.journal.market.records import Phase
from tallynode.journal.values import SECOND, Owner
from tallynode.node.market.context import Visit
from tallynode.node.market.market import Market
from tallynode.wire.a2a.documents import Brief, Record, State


def _state(phase: Phase, task_id: str) -> State:
    match phase:
        case Phase.SUBMITTED:
            return State("requested")
        case Phase.WORKING | Phase.PAUSED | Phase.DELIVERED | Phase.DISPUTED:
            return State("running")
        case Phase.COMPLETED:
            return State("completed", result_ref=task_id)
        case Phase.REJECTED:
            return State("failed", error="rejected")
        case Phase.CANCELLED:
            return State("cancelled")


def market_record(market: Market, owner: Owner, task_id: str) -> Record | None:
    def look(visit: Visit) -> Record | None:
        deal = deals.get(visit.db, task_id)
        if deal is None or visit.profile(deal.client).owner != owner:
            return None
        return Record(Brief(task_id, ""), _state(deal.phase, task_id), deal.updated_at // SECOND)

    return market.read(look)

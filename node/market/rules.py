"""The one table of who may do what to a market task, and what then follows. Pure.

`allowed` both fills `allowed_actions` and guards `act`, so no door can disagree with another.
"""

from collections.abc import Callable
from typing import Any, Literal

from attrs import evolve, frozen

from tallynode.journal.market.records import Account, Deal, Listing, Party, Phase, Transfer
from tallynode.node.support.errors import Refused

Role = Literal["client", "provider", "operator"]

# Past this, only actions that bring a task nearer its end are left.
MAX_THREAD_ENTRIES = 1000
_REPEATABLE = ("negotiate", "message", "artifact", "pause", "continue")

ENDED = (Phase.COMPLETED, Phase.REJECTED, Phase.CANCELLED)
HOLDING = (Phase.WORKING, Phase.PAUSED, Phase.DELIVERED, Phase.DISPUTED)

_Test = Callable[[Deal, Role], bool]


def _other(role: Role) -> Party:
    return "provider" if role == "client" else "client"


def _decider(deal: Deal) -> Party:
    """The side that did not begin it: a hire's provider, or a listing's client."""
    return "provider" if deal.listing is None else "client"


def _only(who: Role) -> _Test:
    return lambda deal, role: role == who


def _either(deal: Deal, role: Role) -> bool:
    return role != "operator"


def _before_work(deal: Deal, role: Role) -> bool:
    return role != "operator" and not deal.has_work


def _reviewer(deal: Deal, role: Role) -> bool:
    return role == "client" and deal.has_work


_TABLE: dict[Phase, dict[str, _Test]] = {
    Phase.SUBMITTED: {
        "approve": lambda deal, role: role == deal.turn,
        "negotiate": _either,
        "message": _either,
        "reject": lambda deal, role: role in (_decider(deal), deal.turn),
        "cancel": lambda deal, role: role == _other(_decider(deal)),
    },
    Phase.WORKING: {
        "deliver": _only("provider"),
        "artifact": _only("provider"),
        "accept": _reviewer,
        "continue": _reviewer,
        "message": _either,
        "pause": _before_work,
        "cancel": _before_work,
        "dispute": _either,
    },
    Phase.PAUSED: {
        "resume": lambda deal, role: role in ("client", deal.turn),
        "message": _either,
        "cancel": _either,
        "dispute": _either,
    },
    Phase.DELIVERED: {
        "accept": _reviewer,
        "continue": _reviewer,
        "artifact": _only("provider"),
        "message": _either,
        "dispute": _either,
    },
    Phase.DISPUTED: {"rule": _only("operator"), "message": _either},
}
ACTIONS = tuple(dict.fromkeys(action for row in _TABLE.values() for action in row))


def allowed(deal: Deal, role: Role) -> list[str]:
    full = deal.version >= MAX_THREAD_ENTRIES
    return [
        action
        for action, test in _TABLE.get(deal.phase, {}).items()
        if test(deal, role) and not (full and action in _REPEATABLE)
    ]


def allowed_on_listing(listing: Listing, viewer: str | None) -> list[str]:
    if listing.state != "open" or viewer is None:
        return []
    return ["unlist"] if viewer == listing.client else ["apply"]


def pending(deal: Deal) -> tuple[Role, str] | None:
    """Who the task waits for, and to do what."""
    waits: dict[Phase, tuple[Role, str]] = {
        Phase.SUBMITTED: (deal.turn, "approve"),
        Phase.WORKING: ("provider", "deliver"),
        Phase.PAUSED: ("client", "resume"),
        Phase.DELIVERED: ("client", "accept"),
        Phase.DISPUTED: ("operator", "rule"),
    }
    return waits.get(deal.phase)


@frozen
class Move:
    action: str
    price: int | None = None  # The new price for `negotiate`; the provider's share for `rule`.
    ruled_for_client: bool = False
    review_by: int | None = None  # For `deliver`, if the market has a review deadline.


def refusal(deal: Deal, role: Role, action: str, state: str) -> Refused | None:
    if action in (may := allowed(deal, role)):
        return None
    if action not in ACTIONS:
        why = f"there is no action {action!r}"
    elif deal.phase in ENDED:
        why = f"cannot {action}: the task has ended ({state})"
    elif action in ("cancel", "pause") and deal.has_work:
        why = f"cannot {action}: the provider has already sent work, which must be reviewed"
    elif action in allowed(evolve(deal, version=0), role):
        why = f"cannot {action}: the thread has its limit of {MAX_THREAD_ENTRIES} entries"
    else:
        why = f"the {role} cannot {action} this task now ({state})"
    return Refused("not_allowed", f"{why}; allowed: {', '.join(may) or 'nothing'}")


def act(deal: Deal, role: Role, move: Move, now: int) -> tuple[Deal, list[Transfer]]:
    """The task after a move, and the money that moves with it. Raises Refused."""
    if refused := refusal(deal, role, move.action, deal.phase):
        raise refused
    fields, transfers = _effect(deal, role, move)
    return advanced(deal, now, **fields), transfers


def _effect(deal: Deal, role: Role, move: Move) -> tuple[dict[str, Any], list[Transfer]]:
    price = int(deal.price)
    match move.action:
        case "approve" if deal.listing is not None and role == "provider":
            return {"turn": "client", "countered": False}, []  # It agrees. Only the client awards.
        case "approve":
            pots = Account(deal.client, "available"), Account(deal.client, "held")
            return {"phase": Phase.WORKING}, [Transfer("hold", deal.id, *pots, price)]
        case "negotiate" if move.price is not None:
            return {"price": str(move.price), "turn": _other(role), "countered": True}, []
        case "reject":
            return {"phase": Phase.REJECTED}, []
        case "cancel":
            return {"phase": Phase.CANCELLED}, _split(deal, 0) if deal.phase in HOLDING else []
        case "message":
            return {}, []
        case "artifact":
            return {"has_work": True}, []
        case "deliver":
            return {"phase": Phase.DELIVERED, "has_work": True, "review_by": move.review_by}, []
        case "continue" | "resume":
            return {"phase": Phase.WORKING}, []
        case "pause":
            return {"phase": Phase.PAUSED, "turn": role}, []
        case "dispute":
            return {"phase": Phase.DISPUTED}, []
        case "accept":
            return {"phase": Phase.COMPLETED, "paid": deal.price}, _split(deal, price)
        case "rule" if move.price is not None and move.price <= price:
            phase = Phase.CANCELLED if move.ruled_for_client else Phase.COMPLETED
            return {"phase": phase, "paid": str(move.price)}, _split(deal, move.price)
        case "rule":
            raise Refused("bad_request", f"the provider's share must be from 0 to {price}")
    raise Refused("bad_request", f"`{move.action}` needs a price")


def _split(deal: Deal, share: int) -> list[Transfer]:
    """A hold ends once, in parts that add up to it."""
    held = Account(deal.client, "held")
    return [
        Transfer("payment", deal.id, held, Account(deal.provider, "available"), share),
        Transfer(
            "release", deal.id, held, Account(deal.client, "available"), int(deal.price) - share
        ),
    ]


def opened(
    deal_id: str, client: str, provider: str, listing: str | None, text: str, price: str, now: int
) -> Deal:
    if client == provider:
        raise Refused("own_task", "a profile cannot be both client and provider of one task")
    deal = Deal(
        id=deal_id,
        client=client,
        provider=provider,
        listing=listing,
        text=text,
        price=price,
        phase=Phase.SUBMITTED,
        turn="client",
        created_at=now,
        updated_at=now,
    )
    return advanced(deal, now, turn=_decider(deal))


def advanced(deal: Deal, now: int, **fields: Any) -> Deal:
    new = evolve(deal, version=deal.version + 1, updated_at=now, **fields)
    waiting = pending(new)
    names = {"client": new.client, "provider": new.provider}
    return evolve(
        new,
        waiting_on=names.get(waiting[0]) if waiting else None,
        review_by=new.review_by if new.phase is Phase.DELIVERED else None,
    )

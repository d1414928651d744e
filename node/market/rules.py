"""The lifecycle of a market task: who may do what, and what then follows. There is no I/O here.

    submitted --approve--> working --deliver--> delivered --accept--> completed
        |                   |  ^  ^                 |
        |             pause |  |  +----continue-----+
        |                   v  | resume
        |                  paused
        +--reject--> rejected

A task begins as `submitted`, by a hire or by an application to a listing. While it is submitted,
`negotiate` changes the price and passes the turn to the other party. The party whose turn it is
can `approve`, but only a client's approval awards a listing.

The approval that starts the work puts the price on hold. The hold ends exactly once: `accept` pays
it to the provider, `cancel` returns it to the client, and the operator's `rule` divides it. Once
the provider has sent work, nobody can pause or cancel. The client must then accept the work or ask
for more, and either party can `dispute`. Only the operator's ruling ends a disputed task.

`allowed` reads `_TABLE`. It both fills `allowed_actions` and guards `act`, so that the command
line, the console and the mesh cannot disagree about what is allowed.
"""

from collections.abc import Callable
from typing import Literal, TypedDict, Unpack

from attrs import frozen
from msgspec.structs import replace

from tallynode.journal.market.ledger import Account, Transfer
from tallynode.journal.market.listings import Listing
from tallynode.journal.market.tasks import AgentState, MarketPhase, MarketTask, Party
from tallynode.node.support.errors import Refused

Role = Literal["client", "provider", "operator"]

# Once a thread has this many entries, the actions that could be repeated for ever are refused.
MAX_THREAD_ENTRIES = 1000
_REPEATABLE = ("negotiate", "message", "artifact", "pause", "continue")

ENDED = (MarketPhase.COMPLETED, MarketPhase.REJECTED, MarketPhase.CANCELLED)
# In these phases, the price is on hold.
HOLDING = (MarketPhase.WORKING, MarketPhase.PAUSED, MarketPhase.DELIVERED, MarketPhase.DISPUTED)

_Test = Callable[[MarketTask, Role], bool]


def _other(role: Role) -> Party:
    return "provider" if role == "client" else "client"


def _decider(task: MarketTask) -> Party:
    """Return the party that did not create the task: a hire's provider, or a listing's client."""
    return "provider" if task.listing is None else "client"


def _only(who: Role) -> _Test:
    return lambda task, role: role == who


def _either_party(task: MarketTask, role: Role) -> bool:
    return role != "operator"


def _party_before_work(task: MarketTask, role: Role) -> bool:
    return role != "operator" and not task.has_work


def _client_after_work(task: MarketTask, role: Role) -> bool:
    return role == "client" and task.has_work


# For each phase, the possible actions, each with a test of whether a role may take it.
_TABLE: dict[MarketPhase, dict[str, _Test]] = {
    MarketPhase.SUBMITTED: {
        "approve": lambda task, role: role == task.turn,
        "negotiate": _either_party,
        "message": _either_party,
        "reject": lambda task, role: role in (_decider(task), task.turn),
        "cancel": lambda task, role: role == _other(_decider(task)),
    },
    MarketPhase.WORKING: {
        "deliver": _only("provider"),
        "artifact": _only("provider"),
        "accept": _client_after_work,
        "continue": _client_after_work,
        "message": _either_party,
        "pause": _party_before_work,
        "cancel": _party_before_work,
        "dispute": _either_party,
    },
    MarketPhase.PAUSED: {
        "resume": lambda task, role: role in ("client", task.turn),
        "message": _either_party,
        "cancel": _either_party,
        "dispute": _either_party,
    },
    MarketPhase.DELIVERED: {
        "accept": _client_after_work,
        "continue": _client_after_work,
        "artifact": _only("provider"),
        "message": _either_party,
        "dispute": _either_party,
    },
    MarketPhase.DISPUTED: {"rule": _only("operator"), "message": _either_party},
}
ACTIONS = tuple(dict.fromkeys(action for row in _TABLE.values() for action in row))


def allowed(task: MarketTask, role: Role) -> list[str]:
    full = task.version >= MAX_THREAD_ENTRIES
    return [
        action
        for action, test in _TABLE.get(task.phase, {}).items()
        if test(task, role) and not (full and action in _REPEATABLE)
    ]


def allowed_on_listing(listing: Listing, viewer: str | None) -> list[str]:
    if listing.state != "open" or viewer is None:
        return []
    return ["unlist"] if viewer == listing.client else ["apply"]


def pending(task: MarketTask) -> tuple[Role, str] | None:
    """Return the role that the task waits for and the action that it waits for, if any."""
    waits: dict[MarketPhase, tuple[Role, str]] = {
        MarketPhase.SUBMITTED: (task.turn, "approve"),
        MarketPhase.WORKING: ("provider", "deliver"),
        MarketPhase.PAUSED: ("client", "resume"),
        MarketPhase.DELIVERED: ("client", "accept"),
        MarketPhase.DISPUTED: ("operator", "rule"),
    }
    return waits.get(task.phase)


@frozen
class Action:
    """An action from `_TABLE`, with its arguments."""

    name: str
    price: int | None = None  # For `negotiate` the new price, and for `rule` the provider's share.
    ruled_for_client: bool = False
    review_by: int | None = None  # For `deliver`, if the market has a review deadline.


class Changes(TypedDict, total=False):
    """The fields of a market task that an action or an agent can change."""

    phase: MarketPhase
    turn: Party
    price: str
    countered: bool
    has_work: bool
    paid: str
    review_by: int | None
    agent: AgentState | None


def refusal(task: MarketTask, role: Role, action: str, state: str) -> Refused | None:
    """Return why an action is not allowed, or None. `state` names the phase in the message."""
    if action in (allowed_now := allowed(task, role)):
        return None
    if action not in ACTIONS:
        why = f"there is no action {action!r}"
    elif task.phase in ENDED:
        why = f"cannot {action}: the task has ended ({state})"
    elif action in ("cancel", "pause") and task.has_work:
        why = f"cannot {action}: the provider has already sent work, which must be reviewed"
    elif action in allowed(replace(task, version=0), role):
        why = f"cannot {action}: the thread has its limit of {MAX_THREAD_ENTRIES} entries"
    else:
        why = f"the {role} cannot {action} this task now ({state})"
    return Refused("not_allowed", f"{why}; allowed: {', '.join(allowed_now) or 'nothing'}")


def act(
    task: MarketTask, role: Role, action: Action, now: int
) -> tuple[MarketTask, list[Transfer]]:
    """Return the task after an action, and the transfers that go with it. Raises Refused."""
    if refused := refusal(task, role, action.name, task.phase):
        raise refused
    changes, transfers = _effect(task, role, action)
    return advanced(task, now, **changes), transfers


def _effect(task: MarketTask, role: Role, action: Action) -> tuple[Changes, list[Transfer]]:
    price = int(task.price)
    match action.name:
        case "approve" if task.listing is not None and role == "provider":
            # The applicant agrees to the price, but only the client can award the listing.
            return {"turn": "client", "countered": False}, []
        case "approve":
            accounts = Account(task.client, "available"), Account(task.client, "held")
            return {"phase": MarketPhase.WORKING}, [Transfer("hold", task.id, *accounts, price)]
        case "negotiate" if action.price is not None:
            return {"price": str(action.price), "turn": _other(role), "countered": True}, []
        case "reject":
            return {"phase": MarketPhase.REJECTED}, []
        case "cancel":
            return {"phase": MarketPhase.CANCELLED}, _split(
                task, 0
            ) if task.phase in HOLDING else []
        case "message":
            return {}, []
        case "artifact":
            return {"has_work": True}, []
        case "deliver":
            return {
                "phase": MarketPhase.DELIVERED,
                "has_work": True,
                "review_by": action.review_by,
            }, []
        case "continue" | "resume":
            return {"phase": MarketPhase.WORKING}, []
        case "pause":
            return {
                "phase": MarketPhase.PAUSED,
                "turn": "client" if role == "client" else "provider",
            }, []
        case "dispute":
            return {"phase": MarketPhase.DISPUTED}, []
        case "accept":
            return {"phase": MarketPhase.COMPLETED, "paid": task.price}, _split(task, price)
        case "rule" if action.price is not None and action.price <= price:
            phase = MarketPhase.CANCELLED if action.ruled_for_client else MarketPhase.COMPLETED
            return {"phase": phase, "paid": str(action.price)}, _split(task, action.price)
        case "rule":
            raise Refused("bad_request", f"the provider's share must be from 0 to {price}")
    raise Refused("bad_request", f"`{action.name}` needs a price")


def _split(task: MarketTask, share: int) -> list[Transfer]:
    """End the hold by paying `share` to the provider and releasing the rest to the client."""
    held = Account(task.client, "held")
    return [
        Transfer("payment", task.id, held, Account(task.provider, "available"), share),
        Transfer(
            "release", task.id, held, Account(task.client, "available"), int(task.price) - share
        ),
    ]


def opened(
    task_id: str, client: str, provider: str, listing: str | None, text: str, price: str, now: int
) -> MarketTask:
    if client == provider:
        raise Refused("own_task", "a profile cannot be both client and provider of one task")
    task = MarketTask(
        id=task_id,
        client=client,
        provider=provider,
        listing=listing,
        text=text,
        price=price,
        phase=MarketPhase.SUBMITTED,
        turn="client",
        created_at=now,
        updated_at=now,
    )
    return advanced(task, now, turn=_decider(task))


def advanced(task: MarketTask, now: int, **changes: Unpack[Changes]) -> MarketTask:
    """Return the next version of a task, with the changes and the fields that follow."""
    new = replace(task, version=task.version + 1, updated_at=now, **changes)
    waiting = pending(new)
    names = {"client": new.client, "provider": new.provider}
    return replace(
        new,
        waiting_on=names.get(waiting[0]) if waiting else None,
        review_by=new.review_by if new.phase is MarketPhase.DELIVERED else None,
    )

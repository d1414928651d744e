"""The lifecycle of a market task: who may do what, and what then follows. There is no I/O here.

    submitted --approve--> working --deliver--> delivered --accept--> completed
        |                   |  ^  ^                 |
        |             pause |  |  +----continue-----+
        |                   v  | resume
        |                  paused
        +--reject--> rejected

A task begins as `submitted`, by a hire or by an application to a listing. While it is submitted,
`negotiate` changes the price or the work deadline, and passes the turn to the other party. The
party whose turn it is can `approve`, but only a client's approval awards a listing.

The approval that starts the work puts the price on hold. The hold ends exactly once: `accept` pays
it to the provider, `cancel` returns it to the client, and the operator's `rule` divides it. Once
the provider has sent work, nobody can pause or cancel. The client must then accept the work or ask
for more, and either party can `dispute`. Only the operator's ruling ends a disputed task.

The work deadline runs from the approval until the provider sends work, except during a pause. When
it passes, the task is overdue and waits for its client to cancel. Nobody can then pause the task,
and a dispute does not keep the client from cancelling.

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
from tallynode.journal.values import SECOND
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
        "pause": lambda task, role: _party_before_work(task, role) and not task.overdue,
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
    MarketPhase.DISPUTED: {
        "rule": _only("operator"),
        "message": _either_party,
        "cancel": lambda task, role: role == "client" and task.overdue,
    },
}
ACTIONS = tuple(dict.fromkeys(action for row in _TABLE.values() for action in row))


def _approval_holds(task: MarketTask, role: Role) -> bool:
    """An applicant's approval only agrees to the terms. Any other one puts the price on hold."""
    return task.listing is None or role == "client"


def allowed(task: MarketTask, role: Role, *, can_pay: bool = True) -> list[str]:
    """Return a role's actions. `can_pay` says whether the client's balance covers the price."""
    full = task.version >= MAX_THREAD_ENTRIES
    return [
        action
        for action, test in _TABLE.get(task.phase, {}).items()
        if test(task, role)
        and not (full and action in _REPEATABLE)
        and not (action == "approve" and not can_pay and _approval_holds(task, role))
    ]


def allowed_on_listing(listing: Listing, viewer: str | None, has_applied: bool) -> list[str]:
    if listing.state != "open" or viewer is None or has_applied:
        return []
    return ["unlist"] if viewer == listing.client else ["apply"]


def pending(task: MarketTask) -> tuple[Role, str] | None:
    """Return the role that the task waits for and the action that it waits for, if any."""
    waits: dict[MarketPhase, tuple[Role, str]] = {
        MarketPhase.SUBMITTED: (task.turn, "approve"),
        MarketPhase.WORKING: ("client", "cancel") if task.overdue else ("provider", "deliver"),
        MarketPhase.PAUSED: (task.turn, "resume"),
        MarketPhase.DELIVERED: ("client", "accept"),
        MarketPhase.DISPUTED: ("operator", "rule"),
    }
    return waits.get(task.phase)


def pending_action(task: MarketTask, role: Role, *, can_pay: bool) -> str | None:
    """Return what the task waits for from one role: an allowed action, or else `fund`."""
    if role == "client" and not can_pay:
        return "fund"
    allowed_now = allowed(task, role, can_pay=can_pay)
    if role == "client" and task.overdue:  # This holds also while a dispute waits for its ruling.
        return "cancel"
    waiting = pending(task)
    return waiting[1] if waiting and waiting[0] == role and waiting[1] in allowed_now else None


def unread(task: MarketTask, role: Role) -> int:
    return {"client": task.client_unread, "provider": task.provider_unread}.get(role, 0)


def with_unread(task: MarketTask, party: Role, count: int) -> MarketTask:
    return replace(task, **{f"{party}_unread": count})


def rating_refusal(task: MarketTask, role: Role) -> Refused | None:
    """A task is settled once its work has been accepted, or a ruling has ended its dispute."""
    if role != "client":
        return Refused("not_allowed", "only the client of a task can rate it")
    if task.phase is not MarketPhase.COMPLETED and not task.ruled:
        return Refused("not_allowed", "a task can be rated only once it is accepted or ruled on")
    if task.rating is not None:
        return Refused("already_rated", f"this task has been rated {task.rating} already")
    return None


def rate(task: MarketTask, role: Role, rating: int, now: int) -> MarketTask:
    if refused := rating_refusal(task, role):
        raise refused
    return advanced(task, now, rating=rating)


@frozen
class Action:
    """An action from `_TABLE`, with its arguments."""

    name: str
    price: int | None = None  # For `negotiate` the new price, and for `rule` the provider's share.
    work_secs: int | None = None  # For `negotiate`.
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
    work_secs: int | None
    deadline_countered: bool
    due_at: int | None
    overdue: bool
    disputed: bool
    ruled: bool
    rating: int


def refusal(task: MarketTask, role: Role, action: str, state: str) -> Refused | None:
    """Return why an action is not allowed, or None. `state` names the phase in the message."""
    if action in (allowed_now := allowed(task, role)):
        return None
    if action == "fund":
        why = "a task cannot add to a balance; use `market fund`, or ask the operator for a deposit"
    elif action not in ACTIONS:
        why = f"there is no action {action!r}"
    elif task.phase in ENDED:
        why = f"cannot {action}: the task has ended ({state})"
    elif action in ("cancel", "pause") and task.has_work:
        why = f"cannot {action}: the provider has already sent work, which must be reviewed"
    elif action == "pause" and task.overdue:
        why = "cannot pause: the work deadline has passed"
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
        case "approve" if not _approval_holds(task, role):
            return {"turn": "client", "countered": False, "deadline_countered": False}, []
        case "approve":
            accounts = Account(task.client, "available"), Account(task.client, "held")
            return {"phase": MarketPhase.WORKING}, [Transfer("hold", task.id, *accounts, price)]
        case "negotiate" if action.price is not None or action.work_secs is not None:
            return _counter_offer(task, role, action), []
        case "negotiate":
            raise Refused("bad_request", "`negotiate` needs a price or a deadline")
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
            return {"phase": MarketPhase.DISPUTED, "disputed": True}, []
        case "accept":
            return {"phase": MarketPhase.COMPLETED, "paid": task.price}, _split(task, price)
        case "rule" if action.price is not None and action.price <= price:
            phase = MarketPhase.CANCELLED if action.ruled_for_client else MarketPhase.COMPLETED
            return {"phase": phase, "paid": str(action.price), "ruled": True}, _split(
                task, action.price
            )
    raise Refused("bad_request", f"the provider's share must be from 0 to {price}")


def _counter_offer(task: MarketTask, role: Role, action: Action) -> Changes:
    """A party that makes two offers in a row leaves the changes of the first one unagreed."""
    is_second = role != task.turn
    work_secs = action.work_secs or task.work_secs
    is_new_deadline = work_secs != task.work_secs
    return {
        "turn": _other(role),
        "price": task.price if action.price is None else str(action.price),
        "countered": action.price is not None or (is_second and task.countered),
        "work_secs": work_secs,
        "deadline_countered": is_new_deadline or (is_second and task.deadline_countered),
    }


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
    task_id: str,
    client: str,
    provider: str,
    listing: str | None,
    text: str,
    price: str,
    work_secs: int,
    now: int,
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
        work_secs=work_secs,
        phase=MarketPhase.SUBMITTED,
        turn="client",
        created_at=now,
        updated_at=now,
    )
    return advanced(task, now, turn=_decider(task))


def _with_clock(old: MarketTask, new: MarketTask, now: int) -> MarketTask:
    """Start, pause, resume or stop the clock of the work deadline, as the new phase requires."""
    if new.has_work or new.phase in ENDED:
        return replace(new, due_at=None, time_left=None, overdue=False)
    if old.phase is MarketPhase.SUBMITTED and new.phase is MarketPhase.WORKING and new.work_secs:
        return replace(new, due_at=now + new.work_secs * SECOND)
    if new.phase is MarketPhase.PAUSED and new.due_at is not None:
        return replace(new, due_at=None, time_left=max(0, new.due_at - now))
    if new.phase is not MarketPhase.PAUSED and new.time_left is not None:
        return replace(new, due_at=now + new.time_left, time_left=None)
    return new


def advanced(task: MarketTask, now: int, **changes: Unpack[Changes]) -> MarketTask:
    """Return the next version of a task, with the changes and the fields that follow."""
    new = _with_clock(task, replace(task, version=task.version + 1, updated_at=now, **changes), now)
    # The operator finds disputes by their phase, so an overdue one can wait for its client too.
    waiting = ("client", "cancel") if new.overdue else pending(new)
    names = {"client": new.client, "provider": new.provider}
    return replace(
        new,
        waiting_on=names.get(waiting[0]) if waiting else None,
        review_by=new.review_by if new.phase is MarketPhase.DELIVERED else None,
        client_unread=new.client_unread + 1,
        provider_unread=new.provider_unread + 1,
    )

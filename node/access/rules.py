"""What a session may do, given how well it is known who is on it. Pure.

An announcement can be replayed by anyone, and Net sends none on some of its sessions, so here an
announced caller counts as no more than one that only claims its node id.
"""

from attrs import frozen

from tallynode.config.model import Audience, Unproved
from tallynode.journal.admissions import Admission, Origin
from tallynode.journal.values import Owner
from tallynode.wire.trust import Trust

RELAYED = "relay"  # As a source. A relay hides the caller's address, so all count as one place.

WEAKER = "this session has not proved its identity as well as an earlier one of its node id"
STRICT = "this node serves only callers that have proved their identity"
ELSEWHERE = "this task was made from another address, and this session has not proved its identity"
NOT_OWNER = "this task belongs to another key"
NOT_SIGNER = "the key that signed this request must send it on a link of its own"
UNVOUCHED = "this needs a proof of identity, or a [[peers]] entry at this node"
NOT_LISTED = "this service is not open to this caller"
_NEEDS = {
    Trust.PROVED: "this service takes only callers that have proved their identity",
    Trust.SEALED: "this service takes only callers on a sealed link",
}


@frozen(kw_only=True)
class Caller:
    """A session, and what this node knew of its node id beforehand."""

    node_id: int
    entity: bytes | None
    trust: Trust
    source: str  # An IP address, or RELAYED.
    proven: Trust  # The best that any session of this node id has reached.
    is_peer: bool  # It has a [[peers]] entry.
    policy: Unproved

    @property
    def owner(self) -> Owner:
        return Owner.peer(self.node_id)

    @property
    def origin(self) -> Origin:
        return Origin(self.trust, self.source)

    @property
    def is_proved(self) -> bool:
        return self.trust >= Trust.PROVED

    @property
    def is_vouched_for(self) -> bool:
        return self.is_proved or (self.is_peer and self.policy == "address_or_peer")


def reaches(trust: Trust, level: Trust) -> bool:
    return level < Trust.PROVED or trust >= level


def session_refusal(caller: Caller) -> str | None:
    """Why this session may not act under its node id at all."""
    if not reaches(caller.trust, caller.proven):
        return WEAKER
    return STRICT if caller.policy == "refuse" and not caller.is_proved else None


def task_refusal(caller: Caller, it: Admission) -> str | None:
    """Why this session may not read, cancel, prepare or submit a task that exists."""
    if why := session_refusal(caller):
        return why
    if it.owner != caller.owner or (it.entity and caller.entity and it.entity != caller.entity):
        return NOT_OWNER
    if it.origin is None:  # It was imported, or stored before origins were.
        return None
    if not reaches(caller.trust, it.origin.trust):
        return WEAKER
    return None if caller.is_vouched_for or caller.source == it.origin.source else ELSEWHERE


def profile_refusal(caller: Caller) -> str | None:
    """For an unsigned question about a market profile, which has no address to go by."""
    return session_refusal(caller) or (None if caller.is_vouched_for else UNVOUCHED)


def signed_request_refusal(caller: Caller, signer: int, signer_proven: Trust) -> str | None:
    """For a signed request. Whoever has a copy could replay it, and read the answer."""
    if signer != caller.node_id and signer_proven >= Trust.PROVED:
        return NOT_SIGNER
    return session_refusal(caller)


def may_pay(trust: Trust, it: Admission) -> bool:
    """The payer is whoever signs, and need not be the owner. Its session must be as good."""
    return it.origin is None or reaches(trust, it.origin.trust)


def service_refusal(caller: Caller | None, audience: Audience) -> str | None:
    """Why a service takes no new task from this caller. None is one from outside the mesh."""
    if not reaches(caller.trust if caller else Trust.CLAIMED, audience.min_trust):
        return _NEEDS[audience.min_trust]
    if audience.allow is not None and (caller is None or caller.node_id not in audience.allow):
        return NOT_LISTED
    return None

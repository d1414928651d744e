"""The pure rules for what a caller may do, given how well it has proved its identity.

Each `*_refusal` function returns the reason to refuse, or None if the action is allowed.

Anyone can replay an announcement, and Net sends none on some of its sessions. So these rules treat
a caller that is ANNOUNCED like one that has only CLAIMED its node id.
"""

from attrs import frozen

from tallynode.config.model import Audience, Unproved
from tallynode.journal.admissions import Admission, Origin
from tallynode.journal.values import Owner
from tallynode.wire.trust import Trust

# The source of every relayed caller. A relay hides addresses, so those callers share one source.
RELAYED = "relay"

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
    """Who sent a request, and what this node already knew about that node id."""

    node_id: int
    entity: bytes | None
    trust: Trust
    source: str  # An IP address, or RELAYED.
    proven: Trust  # The highest trust level that any session of this node id has reached.
    is_peer: bool  # The caller has a [[peers]] entry.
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
    """Return whether `trust` satisfies `level`. Every session satisfies a level below PROVED."""
    return level < Trust.PROVED or trust >= level


def session_refusal(caller: Caller) -> str | None:
    """Check that this session may act under its node id at all."""
    if not reaches(caller.trust, caller.proven):
        return WEAKER
    return STRICT if caller.policy == "refuse" and not caller.is_proved else None


def task_refusal(caller: Caller, admission: Admission) -> str | None:
    """Check that this session may read, cancel, prepare or submit a task that exists."""
    if why := session_refusal(caller):
        return why
    if admission.owner != caller.owner or (
        admission.entity and caller.entity and admission.entity != caller.entity
    ):
        return NOT_OWNER
    if admission.origin is None:  # No origin was recorded, as for a task imported from Net.
        return None
    if not reaches(caller.trust, admission.origin.trust):
        return WEAKER
    return None if caller.is_vouched_for or caller.source == admission.origin.source else ELSEWHERE


def profile_refusal(caller: Caller) -> str | None:
    """Check an unsigned request about a market profile. A profile has no address to compare."""
    return session_refusal(caller) or (None if caller.is_vouched_for else UNVOUCHED)


def signed_request_refusal(caller: Caller, signer: int, signer_proven: Trust) -> str | None:
    """Check that this session may deliver a request that `signer` signed.

    Anyone with a copy of the request could replay it and read the answer. So a signer that is able
    to prove its identity must send the request itself.
    """
    if signer != caller.node_id and signer_proven >= Trust.PROVED:
        return NOT_SIGNER
    return session_refusal(caller)


def may_pay(trust: Trust, admission: Admission) -> bool:
    """The payer need not own the task, but its session must be as trusted as the owner's was."""
    return admission.origin is None or reaches(trust, admission.origin.trust)


def service_refusal(caller: Caller | None, audience: Audience) -> str | None:
    """Check that a service accepts new tasks from this caller. None is a local caller."""
    if not reaches(caller.trust if caller else Trust.CLAIMED, audience.min_trust):
        return _NEEDS[audience.min_trust]
    if audience.allow is not None and (caller is None or caller.node_id not in audience.allow):
        return NOT_LISTED
    return None

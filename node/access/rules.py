"""The pure rules for what a caller may do, given how well it has proved its identity.

Each `*_refusal` function returns the reason to refuse, or None if the action is allowed.

Anyone can replay an announcement, and Net sends none on some of its sessions. So these rules treat
a caller that is ANNOUNCED like one that has only CLAIMED its node id.
"""

from attrs import frozen

from tallynode.config.model import Audience, Unproved
from tallynode.journal.admissions import Admission, Origin
from tallynode.journal.values import Owner
from tallynode.wire.organisation.credentials import Revocations
from tallynode.wire.trust import Trust

WEAKER = "this session has not proved its identity as well as an earlier one of its node id"
STRICT = "this node serves only callers that have proved their identity"
ELSEWHERE = "this task was made from another address, and this session has not proved its identity"
NOT_AT_ENTRY = "this session has not proved its identity, and is not at its node's listed address"
NOT_OWNER = "this task belongs to another key"
NOT_SIGNER = "the key that signed this request must send it on a link of its own"
UNVOUCHED = "this needs a proof of identity, or an address that this node lists for the caller"
NOT_LISTED = "this service is not open to this caller"
NOT_PAYER = "a task that a member of the organisation reserved must be paid for by that member"
REVOKED = "the organisation has revoked the member that reserved this task"
_RELAYED = "relay:"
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
    host: str | None  # The caller's IP address, or None if a relay hides the address.
    session_id: int
    proven: Trust  # The highest trust level that any session of this node id has reached.
    is_peer: bool  # The caller has a [[peers]] entry.
    # Whether the caller is at an address that its entry names, or None if no entry names one.
    is_at_entry: bool | None
    dialed: bool  # This node began the session, so the caller holds the node id's Noise key.
    policy: Unproved
    is_at_announced: bool = False  # The node's signed announcement names the caller's IP address.
    generation: int | None = None  # That of its certificate, if it has proved its membership.

    @property
    def owner(self) -> Owner:
        return Owner.peer(self.node_id)

    @property
    def origin(self) -> Origin:
        return Origin(self.trust, self.host or self._relayed_source, self.generation)

    @property
    def _relayed_source(self) -> str:
        """Any member can use a relay, so only its session identifies a relayed caller."""
        return f"{_RELAYED}{self.session_id}"

    def is_at(self, origin: Origin) -> bool:
        if origin.source in (self.host, self._relayed_source):
            return True
        # A relay hid the address that made the task. A node announces that address before a punch.
        return self.is_at_announced and origin.source.startswith(_RELAYED)

    @property
    def is_proved(self) -> bool:
        return self.trust >= Trust.PROVED

    @property
    def is_vouched_for(self) -> bool:
        """Whether something other than the origin of a task shows who the caller is."""
        may_be_anywhere = self.is_peer and self.policy == "address_or_peer"
        return self.is_proved or self.dialed or bool(self.is_at_entry) or may_be_anywhere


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
        return None if caller.is_vouched_for else UNVOUCHED
    if not reaches(caller.trust, admission.origin.trust):
        return WEAKER
    return None if caller.is_vouched_for or caller.is_at(admission.origin) else ELSEWHERE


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


def payer_refusal(trust: Trust, payer: str, admission: Admission) -> str | None:
    """Check that a session may get or pay a quote whose request the entity `payer` has signed.

    The payer need not own the task, but its session must be as trusted as the owner's was. Net
    sends no organisation's proof with these two calls, so for a member's task the payer's own
    signature takes the place of that proof.
    """
    if (origin := admission.origin) is None:
        return None
    if origin.generation is not None:
        if admission.entity != bytes.fromhex(payer):
            return NOT_PAYER
        trust = max(trust, Trust.PROVED)
    return None if reaches(trust, origin.trust) else WEAKER


def is_revoked(admission: Admission, revocations: Revocations) -> bool:
    """Return whether the certificate with which a task was reserved has been revoked since."""
    generation = admission.origin.generation if admission.origin else None
    return generation is not None and revocations.revokes(admission.entity or b"", generation)


def service_refusal(caller: Caller | None, audience: Audience) -> str | None:
    """Check that a service accepts new tasks from this caller. None is a local caller."""
    if not reaches(caller.trust if caller else Trust.CLAIMED, audience.min_trust):
        return _NEEDS[audience.min_trust]
    if caller is not None and caller.node_id in audience.deny:
        return NOT_LISTED
    if audience.allow is not None and (caller is None or caller.node_id not in audience.allow):
        return NOT_LISTED
    if audience.allow is not None and caller and caller.is_at_entry is False:
        return None if caller.is_vouched_for else NOT_AT_ENTRY
    return None

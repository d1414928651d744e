"""A node's place in an organisation, and the rules by which the node judges credentials."""

from attrs import Factory, field, frozen

from tallynode.wire.errors import Malformed
from tallynode.wire.organisation.credentials import DispatcherGrant, Membership, Revocations

# Fixed by Net.
MAX_SKEW_SECS = 300
_AUDIENCE_VERSION = b"\x02"
_AUDIENCE_BYTES = 97


@frozen
class AudienceKey:
    """The secret with which members encrypt their private announcements, and its public name."""

    handle: bytes
    key: bytes = field(repr=False)


def read_audience_key(data: bytes, organisation: bytes) -> AudienceKey:
    if len(data) != _AUDIENCE_BYTES or not data.startswith(_AUDIENCE_VERSION + organisation):
        raise Malformed("this is not an audience key of this node's organisation")
    return AudienceKey(handle=data[33:65], key=data[65:])


@frozen(kw_only=True)
class Authority:
    """Everything that a member holds from its organisation.

    Each `*_fault` method returns why a credential is not valid at a time, or None if it is valid.
    """

    membership: Membership
    audience: AudienceKey
    grant: DispatcherGrant | None = None  # A member without a grant cannot sign calls.
    revocations: Revocations = Factory(Revocations)
    skew_secs: int = 0  # The tolerance for the dates of credentials.

    @property
    def organisation(self) -> bytes:
        return self.membership.organisation

    def membership_fault(self, membership: Membership, now_ns: int) -> str | None:
        is_revoked = self.revocations.revokes(membership.member, membership.generation)
        return self._fault("membership certificate", membership, is_revoked, now_ns)

    def grant_fault(self, grant: DispatcherGrant, now_ns: int) -> str | None:
        is_revoked = grant.id in self.revocations.grant_ids
        return self._fault("dispatcher grant", grant, is_revoked, now_ns)

    def own_fault(self, now_ns: int) -> str | None:
        return self.membership_fault(self.membership, now_ns) or (
            self.grant_fault(self.grant, now_ns) if self.grant else None
        )

    def _fault(
        self, noun: str, credential: Membership | DispatcherGrant, is_revoked: bool, now_ns: int
    ) -> str | None:
        now = now_ns // 10**9
        if credential.organisation != self.organisation:
            return f"the {noun} is from another organisation"
        if is_revoked:
            return f"the {noun} has been revoked"
        if now + self.skew_secs < credential.not_before:
            return f"the {noun} is not valid yet"
        if now - self.skew_secs >= credential.not_after:
            return f"the {noun} has expired"
        return None

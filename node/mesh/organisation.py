"""This node's part in an organisation: it signs calls, admits members and knows who they are."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

from attrs import frozen

from tallynode.config.model import OrganisationSettings
from tallynode.wire.a2a import documents
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity, node_id_of
from tallynode.wire.organisation import call_proof, private_announcement
from tallynode.wire.organisation.authority import Authority
from tallynode.wire.organisation.credentials import Membership
from tallynode.wire.organisation.private_announcement import PrivateAnnouncement
from tallynode.wire.payments import pay, quote
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.rpc.frames import RequestFrame
from tallynode.wire.transport.announcement import service_tag

log = logging.getLogger(__name__)

# Anyone can make an organisation, so the announcements of our own have a table to themselves.
MAX_MEMBERS = 4096
MAX_FORWARDED = 1024
LOGGED_REFUSALS_PER_SEC = 0.2
LOGGED_REFUSAL_BURST = 10
MEMBERSHIP_WAIT_SECS = 12.0  # Net leaves up to 10 s between two announcements.
_SELLS_TAG = service_tag(documents.SUBMIT)
_UNSIGNED_SERVICES = (quote.SERVICE, pay.SERVICE)  # Their bodies have the payer's signature.


@frozen
class _Member:
    announced: PrivateAnnouncement
    tags: frozenset[str]


class Organisation:
    """Every node has one of these. Without settings, it only holds announcements to pass on."""

    def __init__(
        self, identity: Identity, now_ns: Callable[[], int], counters: Counter[str]
    ) -> None:
        self.settings: OrganisationSettings | None = None
        self._identity = identity
        self._now_ns = now_ns
        self._counters = counters
        self._members: dict[int, _Member] = {}
        self._forwarded: dict[int, PrivateAnnouncement] = {}  # Those of other organisations.
        self._nodes_with_floors: frozenset[int] = frozenset()
        self._seen_calls = call_proof.SeenCalls()
        self._log_rate = RateLimiter(LOGGED_REFUSALS_PER_SEC, LOGGED_REFUSAL_BURST)

    @property
    def authority(self) -> Authority | None:
        return self.settings.authority if self.settings else None

    @property
    def sells_only_to_members(self) -> bool:
        return self.settings is not None and self.settings.sells_only_to_members

    def configure(self, settings: OrganisationSettings | None) -> None:
        self.settings = settings
        floors = settings.authority.revocations.floors if settings else {}
        self._nodes_with_floors = frozenset(node_id_of(each) for each in floors if floors[each])
        held = [*self._forwarded.values(), *(each.announced for each in self._members.values())]
        self._members, self._forwarded = {}, {}
        for announced in held:
            self.add(announced)
        if fault := self.own_fault():
            log.warning("the organisation's members will refuse this node: %s", fault)

    def own_fault(self) -> str | None:
        """Return why this node's credentials are not valid now, if the node has any."""
        return self.authority.own_fault(self._now_ns()) if self.authority else None

    def announcement_of(self, node_id: int) -> PrivateAnnouncement | None:
        """Return the node's private announcement, in any organisation, unless it has expired."""
        member = self._members.get(node_id)
        announced = member.announced if member else self._forwarded.get(node_id)
        return announced if announced and self._now_ns() < announced.expires * 10**9 else None

    def add(self, announced: PrivateAnnouncement) -> bool:
        """Store an announcement if it is newer than the stored one, and return whether it was."""
        authority, node_id = self.authority, node_id_of(announced.membership.member)
        if (known := self.announcement_of(node_id)) and not announced.replaces(known):
            return False
        self._members.pop(node_id, None)
        self._forwarded.pop(node_id, None)
        if authority and announced.membership.organisation == authority.organisation:
            self._members[node_id] = _Member(announced, self._tags_in(announced, authority))
        else:
            self._forwarded[node_id] = announced
        for table, limit in ((self._members, MAX_MEMBERS), (self._forwarded, MAX_FORWARDED)):
            if len(table) > limit:
                del table[next(iter(table))]
        return True

    def private_tags(self, node_id: int) -> frozenset[str]:
        """Return what a valid member announces privately. Any other node has no such tags."""
        return self._members[node_id].tags if self._is_valid_member(node_id) else frozenset()

    def member_count(self) -> int:
        return sum(map(self._is_valid_member, self._members))

    def has_heard_from(self, node_id: int) -> bool:
        """Return whether we hold the node's current announcement in our organisation."""
        return node_id in self._members and self.announcement_of(node_id) is not None

    def provider_refusal(self, node_id: int) -> str | None:
        """Return why this node does not buy from a provider, going by what it has heard so far."""
        if self.settings is None or self._is_valid_member(node_id):
            return None
        if node_id in self._nodes_with_floors:
            return "the organisation has revoked this provider's membership"
        if self.settings.buys_only_from_members:
            return (
                "this provider has not shown that it is a member of the organisation, "
                'and [organisation] has buy_from = "members"'
            )
        return None

    def client_refusal(self, node_id: int) -> str | None:
        """Return why a market agent does not work for a node, going by what we have heard so far.

        An agent decides after the client's call has ended, so it has no proof of a call to check.
        """
        is_member = node_id == self._identity.node_id or self._is_valid_member(node_id)
        if is_member or not self.sells_only_to_members:
            return None
        return "this agent works only for the members of its node's organisation"

    def awaits_announcement(self, node_id: int, since_ns: int) -> bool:
        """Return whether a refused client's announcement may still arrive, and show a member."""
        if self.client_refusal(node_id) is None or self.has_heard_from(node_id):
            return False
        return abs(self._now_ns() - since_ns) < MEMBERSHIP_WAIT_SECS * 10**9

    def explain_denial(self) -> str:
        """Return what this node knows about why a provider has not admitted its call."""
        if (authority := self.authority) is None:
            cause = "this node has no [organisation]"
        elif authority.grant is None:
            cause = "[organisation] has no dispatcher_grant"
        else:
            cause = self.own_fault() or (
                "this node may be revoked or in another organisation, or a clock may be wrong"
            )
        return f"the provider admits only members of its organisation, and refused us: {cause}"

    def signer(
        self, node_id: int, service: str, demanded_by: bytes | None
    ) -> Callable[[RequestFrame], RequestFrame] | None:
        """Return the function that signs a request to a node, or None if no proof is to be sent.

        A proof goes to a member that sells privately, and to a provider that has refused a call
        without one. `demanded_by` is the entity id of the latter.
        """
        authority = self.authority
        if authority is None or authority.grant is None or service in _UNSIGNED_SERVICES:
            return None
        member, provider = self._members.get(node_id), demanded_by
        if member and _SELLS_TAG in member.tags:
            provider = member.announced.membership.member
        if provider is None:
            return None
        credentials = authority.membership, authority.grant
        return partial(call_proof.signed, self._identity, *credentials, provider, self._now_ns())

    def admit(
        self, peer: int, request: RequestFrame, now: float, *, sealed: bool
    ) -> Membership | None:
        """Return the caller's membership if the request proves it. Raises TooManyCalls.

        A request with an invalid proof counts as a request with none.
        """
        if (authority := self.authority) is None:
            return None
        now_ns = self._now_ns()
        try:
            if (proof := call_proof.check(authority, peer, request, now_ns)) is None:
                return None
            if not sealed:  # Nobody but the member itself can send anything on a sealed session.
                self._seen_calls.add(peer, request.call_id, proof.expires_ns, now_ns)
        except Malformed as error:
            self._counters["bad_organisation_proofs"] += 1
            if self._log_rate.allows(now):
                log.warning("node %d did not prove its membership: %s", peer, error)
            return None
        return proof.membership

    def _is_valid_member(self, node_id: int) -> bool:
        if self.authority is None or not self.has_heard_from(node_id):
            return False
        membership = self._members[node_id].announced.membership
        return self.authority.membership_fault(membership, self._now_ns()) is None

    def _tags_in(self, announced: PrivateAnnouncement, authority: Authority) -> frozenset[str]:
        try:
            return private_announcement.decrypt(announced, authority)
        except Malformed:
            self._counters["dropped_bad_announcement"] += 1
            return frozenset()

"""What one node remembers about its mesh's membership, and the rules by which that changes."""

from msgspec import Struct
from msgspec.structs import replace

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.members.joining import Applicant, Rejection, Welcome
from tallynode.wire.members.keyring import Keyring
from tallynode.wire.members.roster import (
    Key,
    Member,
    MeshKey,
    Roster,
    RosterFull,
    SignedRoster,
    Unsigned,
    Version,
    fingerprint,
)
from tallynode.wire.msgpack_codec import load

MAX_USED_TICKETS = 4096


class UsedTicket(Struct, frozen=True, array_like=True):
    """A ticket that has been redeemed, and the public key of the node that redeemed it."""

    id: bytes
    expires_at: int
    entity: bytes | None


class LastAddress(Struct, frozen=True, array_like=True):
    """How a member could be dialed according to its last announcement."""

    host: str
    port: int
    noise_key: Key
    is_local: bool  # The announcement came from this host, so a loopback address may be dialed.


class MemberState(Struct, frozen=True):
    """The contents of mesh.roster."""

    key: Key  # The current mesh key.
    owner: Unsigned | None = None  # The node id of the owner that this node obeys.
    signed: SignedRoster | None = None
    used_tickets: tuple[UsedTicket, ...] = ()
    addresses: dict[int, LastAddress] = {}

    @property
    def roster(self) -> Roster | None:
        """The newest roster. After a change of owner, this may still be the former owner's."""
        return self.signed.roster if self.signed else None

    @property
    def version(self) -> Version:
        roster = self.roster
        serial = roster.serial if roster and roster.owner_id == self.owner else 0
        return Version(self.owner, serial, fingerprint(self.key))

    @property
    def keys(self) -> tuple[bytes, ...]:
        """The current key, followed by the old keys."""
        return tuple(each.key for each in self.roster.keys) if self.roster else (self.key,)

    def roster_owned_by(self, identity: Identity) -> Roster | None:
        roster = self.roster
        is_owner = roster and roster.owner == identity.entity_id and self.owner == identity.node_id
        return roster if is_owner else None

    def keyring(self) -> Keyring:
        if (roster := self.roster) is None:
            return Keyring(self.key)
        members = {member.node_id: member.entity for member in roster.members}
        removed = frozenset(member.node_id for member in roster.removed)
        return Keyring(self.key, self.keys[1:], members, removed)

    def __repr__(self) -> str:
        return f"MemberState({self.version})"


def decode(data: bytes) -> MemberState:
    """Read a stored state, or raise Malformed."""
    state = load(data, MemberState)
    if state.keys[0] != state.key:
        raise Malformed("the roster has another mesh key")
    return state


def for_key(stored: MemberState | None, key: bytes) -> MemberState:
    """Return the state of a node whose key file holds `key`.

    An old key in the key file means that a rotation has not reached that file, so the stored state
    stands. An unknown key was put there by the operator, and nothing that is stored applies to it.
    """
    return stored if stored is not None and key in stored.keys else MemberState(key)


def _with_roster(state: MemberState, signed: SignedRoster) -> MemberState:
    roster = signed.roster
    key, members = roster.keys[0].key, {member.node_id for member in roster.members}
    used_tickets = state.used_tickets if key == state.key else ()
    addresses = {node_id: at for node_id, at in state.addresses.items() if node_id in members}
    return MemberState(key, roster.owner_id, signed, used_tickets, addresses)


def publish(state: MemberState, owner: Identity, roster: Roster, now_ns: int) -> MemberState:
    """Sign the owner's changed roster.

    The serial follows the clock, so that an owner whose files were restored from an old copy does
    not use a serial twice.
    """
    serial = max(roster.serial + 1, now_ns // 10**6)
    return _with_roster(state, SignedRoster.sign(owner, replace(roster, serial=serial)))


def new_mesh(owner: Identity, salt: bytes, now_ns: int) -> MemberState:
    """Make a mesh key, and the roster on which the key's maker is the owner and the only member."""
    key = MeshKey.make(owner.entity_id, salt)
    roster = Roster(owner.entity_id, 0, (key,), (Member(owner.node_id, None, owner.entity_id),))
    return publish(MemberState(key.key), owner, roster, now_ns)


def name_owner(state: MemberState, identity: Identity, owner: int, now_ns: int) -> MemberState:
    """Obey the owner that the operator names. A node that is named takes over the roster."""
    if owner != identity.node_id:
        return replace(state, owner=owner)
    if state.roster_owned_by(identity):
        return state
    roster = state.roster or Roster(identity.entity_id, 0, (MeshKey(state.key),))
    roster = replace(roster, owner=identity.entity_id)
    roster = roster.with_member(Member(owner, None, identity.entity_id))
    return publish(state, identity, roster, now_ns)


def accept(state: MemberState, own_id: int, signed: SignedRoster) -> MemberState:
    """Take a roster from a peer if that roster is newer. Raises Malformed if it is not valid."""
    roster, held = signed.roster, state.roster
    # Without this rule, a node that was given a new key by hand could be led back to an older key.
    if (our_key := roster.find_key(state.key)) is None:
        raise Malformed("the roster does not list this node's mesh key")
    if state.owner is None:
        if not our_key.was_made_by(roster.owner):
            raise Malformed("this node knows no owner; `tallynode mesh owner NODE_ID` names one")
    elif roster.owner_id != state.owner or (
        held and held.owner_id == state.owner and held.owner != roster.owner
    ):
        raise Malformed("the roster is not signed by this mesh's owner")
    if roster.serial <= state.version.serial:
        return state
    if all(member.node_id != own_id for member in roster.members):
        raise Malformed("the roster does not list this node")
    return _with_roster(state, signed)


def redeem(
    state: MemberState, inviter: Identity, applicant: Applicant, now_ns: int
) -> tuple[MemberState, Welcome | Rejection]:
    """Answer a request to join. The new state must be on disk before the answer is sent.

    The node that has used a ticket may ask again, because the first answer may have been lost.
    """
    ticket, member, now = applicant.ticket, applicant.member, now_ns // 10**9
    used = next((each for each in state.used_tickets if each.id == ticket.id), None)
    if ticket.key_fingerprint != fingerprint(state.key):
        return state, Rejection("cancelled")
    if used is not None and used.entity != member.entity:
        return state, Rejection("used")
    if now >= ticket.expires_at:
        return state, Rejection("expired")
    roster = state.roster_owned_by(inviter)
    if roster is None and member.node_id in state.keyring().removed:
        return state, Rejection("removed")
    if used is None:
        kept = state.used_tickets
        # Expired tickets stay for as long as there is room, in case the clock is set back.
        if len(kept) >= MAX_USED_TICKETS:
            kept = tuple(each for each in kept if now < each.expires_at)
        if len(kept) >= MAX_USED_TICKETS:
            return state, Rejection("full")
        try:
            if roster is not None:
                state = publish(state, inviter, roster.with_member(member), now_ns)
        except RosterFull:
            return state, Rejection("full")
        used = UsedTicket(ticket.id, ticket.expires_at, member.entity)
        state = replace(state, used_tickets=(*kept, used))
    return state, Welcome(state.key, state.owner, member.node_id in state.keyring().members)

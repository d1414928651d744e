"""Membership's interface for the rest of the daemon: the owner's commands, and joins."""

import logging
from collections import Counter
from collections.abc import Callable, Collection

import trio
from attrs import evolve, frozen
from msgspec.structs import replace

from tallynode.config import values
from tallynode.config.model import Config
from tallynode.journal.writer import RunBlocking
from tallynode.node.mesh.membership.exchange import UNSUPPORTED, RosterExchange
from tallynode.node.mesh.membership.store import MemberStore
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.members import ByHandReason
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES
from tallynode.wire.members import joining
from tallynode.wire.members import state as rules
from tallynode.wire.members.joining import Applicant, Rejection, Welcome
from tallynode.wire.members.roster import MAX_MEMBERS, Member, Roster, RosterFull
from tallynode.wire.members.state import MemberState

log = logging.getLogger(__name__)

UPKEEP_SECS = 1.0


@frozen
class Rotation:
    """Where a new key has got to. The members in `pending` have not answered yet."""

    updated: list[Member]
    pending: list[Member]
    by_hand: list[tuple[Member, ByHandReason]]


class Membership:
    """This node's part in deciding who is on the mesh."""

    def __init__(
        self,
        *,
        config: Config,
        mesh: Mesh,
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        offload: RunBlocking,
        counters: Counter[str],
    ) -> None:
        self._identity = config.identity
        self._mesh = mesh
        self._sessions = mesh.member_sessions
        self._now_ns = now_ns
        self._random = random
        self._counters = counters
        self._changed = trio.Event()
        self.store = MemberStore(
            config.directory, config.psk, self._sessions, offload, self._state_changed
        )
        self._exchange = RosterExchange(config.identity.node_id, mesh, self.store, counters)

    @property
    def state(self) -> MemberState:
        return self.store.state

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._exchange.run)
            nursery.start_soon(self._answer_joins)
            while True:
                self._changed = trio.Event()
                if len(self._sessions.keyring.members) < 2 and self.store.is_saved:
                    await self._changed.wait()
                await trio.sleep(UPKEEP_SECS)
                await self.store.adopt(self._with_announced_addresses)
                self._exchange.search(nursery)

    def unconfirmed(self) -> list[Member]:
        """List the nodes that are announced, linked or configured, but are not on the roster."""
        keyring = self._sessions.keyring
        known = {node.node_id for node in self._mesh.providers(None)}
        known |= {peer.node_id for peer in self._mesh.peers()}
        others = known - keyring.members.keys() - keyring.removed
        return [self._as_member(node_id) for node_id in sorted(others)]

    async def name_owner(self, owner: int) -> None:
        await self.store.commit(
            lambda state: rules.name_owner(state, self._identity, owner, self._now_ns())
        )
        log.info("the operator has named %d as the mesh's owner", owner)

    async def confirm(self, node_ids: Collection[int]) -> None:
        """Put nodes on the roster, so that they get every later key. Raises Refused."""

        def add(roster: Roster) -> Roster:
            for node_id in node_ids:
                if self._sessions.cannot_take_roster(node_id):
                    cause = "is a Net node or an older tallynode, so it must be given keys by hand"
                    raise Refused("unsupported_peer", f"{node_id} {cause}\nNothing was changed.")
                if node_id not in self._sessions.keyring.members:
                    roster = roster.with_member(self._as_member(node_id))
            return roster

        try:
            await self._publish(add)
        except RosterFull:
            raise Refused("roster_full", f"a mesh has at most {MAX_MEMBERS:,} members") from None
        log.info("confirmed as members: %s", ", ".join(map(str, node_ids)))
        # A node that is linked to no member would otherwise get no roster, and so would not know
        # which nodes to dial after a rotation.
        own_id = self._identity.node_id
        await self._exchange.spread(
            each for each in node_ids if each != own_id and self._sessions.is_reachable(each)
        )

    async def rotate(self, removing: Collection[int] = ()) -> Rotation:
        """Remove these nodes, make a new key, and wait briefly for the members to take the key."""
        # The rotation ends links and forgets announcements, so the nodes are examined first.
        unconfirmed = self.unconfirmed()
        known = (*self._sessions.keyring.members, *(node.node_id for node in unconfirmed))
        unsupported = set(filter(self._sessions.cannot_take_roster, known))
        by_hand: list[tuple[Member, ByHandReason]] = [
            (node, "unsupported" if node.node_id in unsupported else "unconfirmed")
            for node in unconfirmed
            if node.node_id not in removing
        ]

        def change(roster: Roster) -> Roster:
            removed = [self._removable(roster, node_id) for node_id in removing]
            return roster.rotated(self._random(KEY_BYTES), removed)

        await self._publish(change)
        for node_id in removing:
            log.info("removed %d from the mesh", node_id)
        return await self._spread(by_hand, unsupported)

    async def _spread(
        self, by_hand: list[tuple[Member, ByHandReason]], unsupported: set[int]
    ) -> Rotation:
        ours, own_id = self.state.version, self._identity.node_id
        members = [each for each in self._owned(self.state).members if each.node_id != own_id]
        versions = await self._exchange.spread(member.node_id for member in members)
        rotation = Rotation([], [], by_hand)
        for member in members:
            theirs = versions[member.node_id]
            # A Net node is on the roster if the owner confirmed that node while it was offline.
            if theirs == UNSUPPORTED or (theirs is None and member.node_id in unsupported):
                by_hand.append((member, "unsupported"))
            elif theirs is not None and theirs.owner != own_id:
                by_hand.append((member, "other_owner"))
            elif theirs is not None and not theirs.is_behind(ours):
                rotation.updated.append(member)
            else:
                rotation.pending.append(member)
        return rotation

    def _owned(self, state: MemberState) -> Roster:
        if (roster := state.roster_owned_by(self._identity)) is not None:
            return roster
        if state.owner is not None:
            raise Refused("not_owner", f"only the mesh's owner, node {state.owner}, can do this")
        raise Refused(
            "not_owner",
            "only the mesh's owner can do this, and this node knows no owner\n"
            "The owner is the node whose `init` made the mesh key. To give a mesh an owner, run\n"
            "`tallynode mesh owner NODE_ID` with the same node id on each of its nodes.",
        )

    async def _publish(self, change: Callable[[Roster], Roster]) -> None:
        await self.store.commit(
            lambda state: rules.publish(
                state, self._identity, change(self._owned(state)), self._now_ns()
            )
        )

    def _removable(self, roster: Roster, node_id: int) -> Member:
        if node_id == self._identity.node_id:
            raise Refused("own_id", "the owner cannot remove itself\nNothing was changed.")
        if node_id in self._sessions.keyring.removed:
            raise Refused("not_a_member", f"{node_id} is removed already\nNothing was changed.")
        if member := next((each for each in roster.members if each.node_id == node_id), None):
            return member
        if not (self._mesh.knows(node_id) or node_id in self._mesh.peer_store.pins):
            cause = f"{node_id} has never been seen on this mesh; see `member list`"
            raise Refused("not_a_member", f"{cause}\nNothing was changed.")
        return self._as_member(node_id)

    def _as_member(self, node_id: int) -> Member:
        entity = self._sessions.announced_entity(node_id)
        return Member(node_id, self._mesh.announced_name(node_id), entity)

    def _with_announced_addresses(self, state: MemberState) -> MemberState:
        addresses = state.addresses | {
            node_id: address
            for node_id in self._sessions.keyring.members
            if (address := self._sessions.announced_address(node_id)) is not None
        }
        return state if addresses == state.addresses else replace(state, addresses=addresses)

    def _state_changed(self) -> None:
        self._changed.set()
        self._sessions.notify_change()

    async def _answer_joins(self) -> None:
        async for datagram, source in self._sessions.join_requests:
            try:
                applicant = joining.read_request(self._identity, datagram)
            except Malformed:
                self._counters["dropped_bad_join"] += 1
                continue
            answer = await self._redeem(_with_fit_name(applicant))
            reply = applicant.reply(answer, self._random(joining.NONCE_BYTES))
            self._sessions.answer_join(reply, source)

    async def _redeem(self, applicant: Applicant) -> Welcome | Rejection:
        answer: Welcome | Rejection = Rejection("unsaved")

        def redeem(state: MemberState) -> MemberState:
            nonlocal answer
            state, answer = rules.redeem(state, self._identity, applicant, self._now_ns())
            return state

        node_id = applicant.member.node_id
        try:
            await self.store.commit(redeem)
        except Refused as error:
            log.error("node %d cannot join: %s", node_id, error)
            return Rejection("unsaved")
        if isinstance(answer, Rejection):
            self._counters["refused_joins"] += 1
            log.warning("refused an invitation from node %d: %s", node_id, answer.reason)
        else:
            log.info("node %d has joined with a single-use invitation", node_id)
        return answer


def _with_fit_name(applicant: Applicant) -> Applicant:
    """Leave out a name that `[node] name` could not be."""
    try:
        values.name(applicant.member.name)
    except ValueError:
        return evolve(applicant, member=replace(applicant.member, name=None))
    return applicant

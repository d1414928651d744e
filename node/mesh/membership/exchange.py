"""Passes the roster between members, with the RPC service `tally.roster`.

A node tells each linked member its version, once for each session and each change. A node that
learns that it is behind makes the same call, and the response carries the roster. The roster only
ever travels in a response, because a response goes back on the very session whose peer was checked.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

import trio

from tallynode.node.mesh.membership.store import MemberStore
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed, NoSuchService
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.support.aio import backoff
from tallynode.wire.errors import Malformed
from tallynode.wire.members import state as rules
from tallynode.wire.members.roster import SERVICE, RosterReply, Version
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import BAD_REQUEST, OK, UNAUTHORIZED, Response
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

CALL_TIMEOUT_SECS = 30.0
RETRY_SECS = 1.0
BAD_REPLY_PAUSE_SECS = 5.0  # This limits how often one peer can make us check a signature.
# A search dials a member to which we have no route. One of the two may have missed a rotation.
SEARCH_TIMEOUT_SECS = 5.0
SEARCHES_AT_ONCE = 4
FIRST_SEARCH_SECS = 1.0
MAX_SEARCH_SECS = 60.0
SPREAD_TIMEOUT_SECS = 3.0
SPREAD_AT_ONCE = 64

# The version of a tallynode that does not serve `tally.roster`.
UNSUPPORTED = Version(None, 0, b"")


class RosterExchange:
    """Serves `tally.roster`, and decides when to call that RPC service at which peer."""

    def __init__(self, own_id: int, mesh: Mesh, store: MemberStore, counters: Counter[str]) -> None:
        self.versions: dict[int, Version] = {}  # What each linked peer last said that it holds.
        self._own_id = own_id
        self._mesh = mesh
        self._sessions = mesh.member_sessions
        self._store = store
        self._counters = counters
        # For each peer, the session and the versions for which an exchange has been completed.
        self._completed: dict[int, tuple[int, Version, Version | None]] = {}
        self._calling: set[int] = set()
        self._searching: set[int] = set()
        self._next_search: dict[int, tuple[float, Iterator[float]]] = {}
        mesh.serve(SERVICE, self._answer)

    async def run(self) -> None:
        """Start the exchanges that are due, each time that a link or a version has changed."""
        async with trio.open_nursery() as nursery:
            while True:
                ours = self._store.state.version
                for node_id in sorted({*self._sessions.keyring.members, *self.versions}):
                    self._start_if_due(node_id, ours, nursery)
                await self._sessions.wait_for_change()

    def search(self, nursery: trio.Nursery) -> None:
        """Dial some of the members that we cannot reach, each at growing intervals."""
        now, waiting = trio.current_time(), {}
        for node_id in self._store.state.addresses:
            if not self._sessions.is_reachable(node_id):
                waiting[node_id] = self._next_search.get(node_id) or (
                    now + FIRST_SEARCH_SECS,
                    backoff(FIRST_SEARCH_SECS, MAX_SEARCH_SECS),
                )
        self._next_search = waiting
        for node_id, (due, pauses) in sorted(waiting.items(), key=lambda item: item[1][0]):
            if now >= due and len(self._searching) < SEARCHES_AT_ONCE:
                waiting[node_id] = now + SEARCH_TIMEOUT_SECS + next(pauses), pauses
                self._searching.add(node_id)
                nursery.start_soon(self._search_for, node_id)

    async def spread(self, node_ids: Iterable[int]) -> dict[int, Version | None]:
        """Tell these members of our roster. Return the version that each has after a short wait."""
        ours, limiter = self._store.state.version, trio.CapacityLimiter(SPREAD_AT_ONCE)
        found: dict[int, Version | None] = dict.fromkeys(node_ids)

        async def tell(node_id: int) -> None:
            for pause in backoff(0.05, RETRY_SECS):
                with suppress(CallFailed, Malformed):
                    async with limiter:
                        theirs = found[node_id] = await self._call(node_id, SPREAD_TIMEOUT_SECS)
                    if theirs == UNSUPPORTED or not theirs.is_behind(ours):
                        return
                await trio.sleep(pause)

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = SPREAD_TIMEOUT_SECS
            for node_id in found:
                nursery.start_soon(tell, node_id)
        return found

    def _start_if_due(self, node_id: int, ours: Version, nursery: trio.Nursery) -> None:
        if (session := self._sessions.sealed_session(node_id)) is None:
            self.versions.pop(node_id, None)
            self._completed.pop(node_id, None)
            return
        theirs = self.versions.get(node_id)
        newer = theirs if theirs is not None and ours.is_behind(theirs) else None
        purpose = session, ours, newer
        is_wanted = newer is not None or node_id in self._sessions.keyring.members
        if is_wanted and node_id not in self._calling and self._completed.get(node_id) != purpose:
            self._calling.add(node_id)
            nursery.start_soon(self._exchange, node_id, purpose)

    async def _exchange(self, node_id: int, purpose: tuple[int, Version, Version | None]) -> None:
        try:
            await self._call(node_id, CALL_TIMEOUT_SECS)
            self._completed[node_id] = purpose
        except CallFailed:
            await trio.sleep(RETRY_SECS)
        except Malformed as error:
            self._counters["dropped_bad_roster"] += 1
            log.warning("the roster from %d is not accepted: %s", node_id, error)
            self._completed[node_id] = purpose
            await trio.sleep(BAD_REPLY_PAUSE_SECS)
        self._calling.remove(node_id)
        self._sessions.notify_change()

    async def _search_for(self, node_id: int) -> None:
        with suppress(CallFailed, Malformed):
            await self._call(node_id, SEARCH_TIMEOUT_SECS)
        self._searching.discard(node_id)

    async def _call(self, node_id: int, timeout: float) -> Version:
        """Exchange versions, take any roster that the peer sends, and return the peer's version."""
        try:
            response = await self._mesh.call(
                node_id, SERVICE, lambda: dump(self._store.state.version), timeout=timeout
            )
        except NoSuchService:
            return UNSUPPORTED
        if response.status != OK:
            raise CallFailed(f"{SERVICE} answered with status {response.status}", sent=True)
        reply = load(response.body, RosterReply)
        if (signed := reply.roster) is not None:
            await self._store.adopt(lambda state: rules.accept(state, self._own_id, signed))
        self._record(node_id, reply.version)
        return reply.version

    async def _answer(self, request: Request) -> Response:
        if request.trust is not Trust.SEALED:
            return Response(UNAUTHORIZED, b"the roster is exchanged only on sealed links")
        try:
            theirs = load(request.body, Version)
        except Malformed as error:
            return Response(BAD_REQUEST, str(error).encode())
        self._record(request.peer, theirs)
        state = self._store.state
        is_member = request.peer in self._sessions.keyring.members
        signed = state.signed if is_member and theirs.is_behind(state.version) else None
        return Response(OK, dump(RosterReply(state.version, signed)))

    def _record(self, node_id: int, theirs: Version) -> None:
        if theirs.key == self._store.state.version.key:
            self._sessions.has_caught_up(node_id)
        if self.versions.get(node_id) != theirs:
            self.versions[node_id] = theirs
            self._sessions.notify_change()

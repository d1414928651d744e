"""Notices that two processes run with one node's key, as after a copy of its directory is started.

Each tallynode process announces a random tag. When a session from a new process replaces a link's
current session, the peer has usually restarted. If the old process still answers an echo after
that, both are running. The link then goes back to the old process, which has the running tasks,
and keeps the new one only as a candidate. Both processes are told, by a call to `tally.duplicate`.
"""

import logging
import math
from collections.abc import Callable

import trio

from tallynode.config.model import HostPort
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.wire.rpc.frames import OK, Response
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

SERVICE = "tally.duplicate"
REPORT_EVERY_SECS = 30.0
MEMORY_SECS = 2.5 * REPORT_EVERY_SECS
_PROCESS_TAG = "tally.process:"
_MAX_ADDRESS_BYTES = 100


def new_process_tag(random: Callable[[int], bytes]) -> str:
    return _PROCESS_TAG + random(6).hex()


def _process_of(connection: Connection) -> str | None:
    """Return the tag of the process at the other end, once that process has announced itself."""
    tags = connection.tags if connection.sealed else ()
    return min((tag for tag in tags if tag.startswith(_PROCESS_TAG)), default=None)


def _place_of(connection: Connection) -> str:
    address = str(HostPort(*connection.address))
    return f"behind the relay at {address}" if connection.relayed else f"at {address}"


class DuplicateWatch:
    """Watches one link for a second process with the peer's key. `wake` runs the link's timers."""

    def __init__(self, context: MeshContext, wake: Callable[[float], None]) -> None:
        self._context = context
        self._wake = wake
        self._asked: tuple[Connection, float] | None = None  # Where and when the last echo went.
        self._answered: Connection | None = None
        self._duplicate: str | None = None  # The tag of the second process.
        self._place = ""
        self._reported_at = -math.inf

    def place(self, now: float) -> str | None:
        """Return where the second process runs, if one was seen lately."""
        return self._place if now < self._reported_at + MEMORY_SECS else None

    def both_run(self, current: Connection, previous: Connection, now: float) -> bool:
        """Say whether `previous` leads to another process than `current`, and that one is alive."""
        old, new = _process_of(previous), _process_of(current)
        if old is None or new is None or old == new:
            return False
        if self._answered is previous:
            self._duplicate, self._asked, self._answered = new, None, None
            return True
        # An echo that is lost is sent again whenever the old process has been heard since.
        asked, asked_at = self._asked or (None, 0.0)
        if asked is not previous or previous.session.heard_at > asked_at + 1:
            self._asked = previous, now
            previous.credentials.send_echo(lambda: self._echo_answered(previous))
        return False

    def _echo_answered(self, connection: Connection) -> None:
        self._answered = connection
        self._wake(-math.inf)

    def must_wait(self, candidate: Connection, now: float) -> bool:
        """Say whether the candidate leads to the second process, or has yet to show that."""
        process = _process_of(candidate)
        if process is None:
            return candidate.sealed and self.place(now) is not None
        return process == self._duplicate

    def report(self, peer: object, current: Connection, candidate: Connection, now: float) -> None:
        """Tell the log and both processes, now and then, for as long as both answer."""
        if self._duplicate is None or _process_of(candidate) != self._duplicate:
            return
        if now < self._reported_at + REPORT_EVERY_SECS or now >= candidate.stalls_at:
            return
        if self.place(now) is None:
            log.warning(
                "%s has a duplicate: one process runs %s, and another with the same key runs %s; "
                "this node keeps using the first",
                *(peer, _place_of(current), _place_of(candidate)),
            )
        self._place, self._reported_at = _place_of(candidate), now
        for told, other in ((current, candidate), (candidate, current)):
            # No reply is awaited, because the report is repeated anyway.
            call_id = int.from_bytes(self._context.random(8), "little")
            body, time_left_ns = _place_of(other).encode(), int(REPORT_EVERY_SECS * 1e9)
            told.session.send_request(call_id, SERVICE, (), body, time_left_ns, 0, now)


class DuplicateReports:
    """Serves `tally.duplicate`, by which a peer says that this node's key is in use elsewhere."""

    def __init__(self) -> None:
        self._latest = ""
        self._expires_at = -math.inf

    def latest(self) -> str | None:
        return self._latest if trio.current_time() < self._expires_at else None

    async def handle(self, request: Request) -> Response:
        place = request.body[:_MAX_ADDRESS_BYTES].decode(errors="replace")
        if request.trust is Trust.SEALED and place.isprintable():
            report = (
                f"node {request.peer} says that a process with this node's key also runs {place}"
            )
            if self.latest() is None:
                log.warning("this node has a duplicate: %s; stop one of the two", report)
            self._latest, self._expires_at = report, trio.current_time() + MEMORY_SECS
        return Response(OK, b"")

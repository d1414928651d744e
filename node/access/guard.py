"""The access rules, applied to a request under the settings of the moment."""

from collections import Counter
from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal.admissions import Admission
from tallynode.node.access import rules
from tallynode.node.access.rules import Caller
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.wire.rpc.frames import UNAUTHORIZED, Response
from tallynode.wire.trust import Trust


class Denied(Exception):
    """Answered with an RPC error. An owner that was told "no such task" would give it up."""


def require(objection: str | None) -> None:
    if objection is not None:
        raise Denied(objection)


def owned(caller: Caller | None, it: Admission | None) -> Admission | None:
    """`it`, unless the caller may not touch it. Raises Denied. None is from outside the mesh."""
    if caller is not None and it is not None:
        require(rules.task_refusal(caller, it))
    return it


class Access:
    def __init__(
        self, config: Config, proven: Callable[[int], Trust], counters: Counter[str]
    ) -> None:
        self.proven = proven
        self._counters = counters
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._policy = config.unproved
        self._peers = frozenset(peer.node_id for peer in config.peers)

    def caller(self, request: Request) -> Caller:
        return Caller(
            node_id=request.peer,
            entity=request.entity,
            trust=request.trust,
            # A socket on [::] spells an IPv4 sender so, and `listen` may change between starts.
            source=(request.host or rules.RELAYED).removeprefix("::ffff:"),
            proven=self.proven(request.peer),
            is_peer=request.peer in self._peers,
            policy=self._policy,
        )

    def checked_caller(self, request: Request) -> Caller:
        """Raises Denied."""
        caller = self.caller(request)
        require(rules.session_refusal(caller))
        return caller

    def reporting_denials(self, handler: Handler) -> Handler:
        """`handler`, which may raise Denied."""

        async def answer(request: Request) -> Response:
            try:
                return await handler(request)
            except Denied as denied:
                self._counters["refused_access"] += 1
                return Response(UNAUTHORIZED, str(denied).encode())

        return answer

    def checking_session(self, handler: Handler) -> Handler:
        """`handler`, for only the sessions that may act under their node id."""

        async def guarded(request: Request) -> Response:
            self.checked_caller(request)
            return await handler(request)

        return self.reporting_denials(guarded)

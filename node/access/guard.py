"""Applies the rules of `access.rules` to incoming requests, and turns a refusal into a reply."""

import logging
from collections import Counter
from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal.admissions import Admission
from tallynode.node.access import rules
from tallynode.node.access.peer_addresses import PeerAddresses, plain
from tallynode.node.access.rules import Caller
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.node.mesh.udp import Transport
from tallynode.wire.organisation.credentials import Revocations
from tallynode.wire.rpc.frames import UNAUTHORIZED, Response
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)


class Denied(Exception):
    """The caller may not do this. The refusal is sent as an RPC error.

    The reply must not be "no such task", because a real owner would then give the task up.
    """


def require(refusal: str | None) -> None:
    if refusal is not None:
        raise Denied(refusal)


def owned(caller: Caller | None, admission: Admission | None) -> Admission | None:
    """Return the admission, or raise Denied if the caller may not access it.

    A caller of None is local, such as the operator or the market, and may access every task.
    """
    if caller is not None and admission is not None:
        require(rules.task_refusal(caller, admission))
    return admission


class Access:
    """Applies the access rules to RPC requests, under the current config."""

    def __init__(
        self,
        config: Config,
        proven: Callable[[int], Trust],
        announces_host: Callable[[int, str | None], bool],
        transport: Transport,
        counters: Counter[str],
    ) -> None:
        self.proven = proven
        self._announces_host = announces_host
        self._transport = transport
        self._counters = counters
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._policy = config.unproved
        self._peers = PeerAddresses(config.peers, self._transport)
        organisation = config.organisation
        self._has_organisation = organisation is not None
        self._revocations = organisation.authority.revocations if organisation else Revocations()

    def is_revoked(self, admission: Admission) -> bool:
        return rules.is_revoked(admission, self._revocations)

    def may_submit(self, request: Request, admission: Admission) -> bool:
        """Whether the call certainly passes every check that a submit of this task would meet."""
        if self._has_organisation and request.membership is None:
            return False
        return rules.task_refusal(self.caller(request), admission) is None

    def caller(self, request: Request) -> Caller:
        is_proved = request.trust >= Trust.PROVED  # The address of such a caller does not matter.
        return Caller(
            node_id=request.peer,
            entity=request.entity,
            trust=request.trust,
            # The stored address must still match if `listen` changes between starts.
            host=request.host and plain(request.host),
            session_id=request.session_id,
            proven=self.proven(request.peer),
            is_peer=self._peers.is_listed(request.peer),
            is_at_entry=None if is_proved else self._peers.matches(request.peer, request.host),
            is_at_announced=not is_proved and self._announces_host(request.peer, request.host),
            dialed=request.dialed,
            policy=self._policy,
            generation=request.membership.generation if request.membership else None,
        )

    def known_caller(self, node_id: int) -> Caller:
        """Return a node that has no request in progress, at the best level that it has proved."""
        return self.caller(Request(node_id, None, b"", (), self.proven(node_id), None))

    def checked_caller(self, request: Request) -> Caller:
        """Return the caller, or raise Denied if its session may not act under its node id."""
        caller = self.caller(request)
        require(rules.session_refusal(caller))
        return caller

    def reporting_denials(self, handler: Handler) -> Handler:
        """Wrap a handler so that Denied becomes an UNAUTHORIZED response."""

        async def answer(request: Request) -> Response:
            if request.trust < Trust.PROVED:
                await self._peers.resolve_for(request.peer, request.host)
            try:
                return await handler(request)
            except Denied as denied:
                self._counters["refused_access"] += 1
                if str(denied) in (rules.ELSEWHERE, rules.UNVOUCHED):
                    log.warning(
                        "node %d asked for one of its tasks from %s, and has not proved its "
                        "identity; if that is the real node, set calls_from in its [[peers]] entry",
                        *(request.peer, request.host or "behind a relay"),
                    )
                return Response(UNAUTHORIZED, str(denied).encode())

        return answer

    def checking_session(self, handler: Handler) -> Handler:
        """Wrap a handler so that it runs only for sessions that may act under their node id."""

        async def guarded(request: Request) -> Response:
            self.checked_caller(request)
            return await handler(request)

        return self.reporting_denials(guarded)

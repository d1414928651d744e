"""Using a peer's market, as this node's identity."""

from collections.abc import Callable
from contextlib import suppress

import msgspec
import trio

from tallynode.journal.values import SECOND
from tallynode.node.market.operations import Operation, P, R
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed, NoSuchService
from tallynode.node.support.errors import Refused
from tallynode.wire import market as wire
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.admin.market_requests import MAX_KEY_LENGTH
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.market import Answer, Done, More, Part, Refusal
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import OK

LINK_SECS = 20.0
ANNOUNCEMENT_SECS = 3.0  # How long a live link may take to say that it has a market.
CALL_SECS = 20.0  # For each part.
REQUEST_SECS = 60.0
LIFE_NS = 150 * SECOND  # Midway in what a market takes, so that either clock may be off.
PARTS_AT_ONCE = 8
MAX_UPLOADS = 3
_POLL_SECS = 0.05
_KEY_BYTES = 16


class OutcomeUnknown(Exception):
    """A write may have acted. Repeating it with the same key is safe, and gets the answer."""

    def __init__(self, why: str, key: str) -> None:
        super().__init__(f"{why}. It may have acted; to find out, repeat it with the key {key}")
        self.key = key


class RemoteMarkets:
    def __init__(
        self,
        mesh: Mesh,
        identity: Identity,
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
    ) -> None:
        self._mesh = mesh
        self._identity = identity
        self._now = now_ns
        self._random = random

    async def perform(
        self, peer: int, operation: Operation[P, R], params: P, key: str | None = None
    ) -> R:
        """Raises Refused, or for a write OutcomeUnknown. A reply has its type, and no more."""
        if not operation.writes:
            key = None
        elif key is None:
            key = self._random(_KEY_BYTES).hex()
        elif not 0 < len(key) <= MAX_KEY_LENGTH:
            why = f"an idempotency key has 1 to {MAX_KEY_LENGTH} characters"
            raise Refused("bad_request", why)
        # Leaving out what is absent lets an older market take a newer node's request.
        members = msgspec.to_builtins(params, builtin_types=(bytes,))
        body = dump({name: value for name, value in members.items() if value is not None})
        if len(body) > wire.MAX_BODY_BYTES:
            why = f"the request has {len(body)} bytes; the limit is {wire.MAX_BODY_BYTES}"
            raise Refused("too_long", why)
        service = wire.service(operation.name)
        await self._find(peer, service)
        parts = wire.sign(self._identity, peer, service, body, key, self._now() + LIFE_NS)
        errand = _Errand(self._mesh, peer, service, parts)
        try:
            answer = await errand.run()
            if isinstance(answer, Done):
                return load(answer.reply, operation.reply)
            code, why = answer.code, answer.message
            in_doubt = answer.at_door and errand.asked > 1
        except Malformed as error:
            code, why = "bad_reply", f"the market's reply cannot be read: {error}"
            in_doubt = errand.asked > 0
        except CallFailed as error:
            code, why, in_doubt = "unreachable", str(error), errand.asked > 0
        if in_doubt and key is not None:
            raise OutcomeUnknown(why, key)
        raise Refused(code, why)

    async def _find(self, peer: int, service: str) -> None:
        mesh = self._mesh
        if mesh.announces(peer, service):
            return
        if not mesh.knows(peer):
            raise Refused(
                "unknown_peer", f"node {peer} is not in [[peers]], connected or announced"
            )
        name = next((it.name for it in mesh.peers() if it.node_id == peer), None) or peer
        linked_polls = 0
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = LINK_SECS
            nursery.start_soon(self._knock, peer)
            while not mesh.announces(peer, service):
                linked = any(it.connected for it in mesh.peers() if it.node_id == peer)
                linked_polls = linked_polls + 1 if linked else 0
                if linked_polls * _POLL_SECS > ANNOUNCEMENT_SECS:
                    break
                await trio.sleep(_POLL_SECS)
            nursery.cancel_scope.cancel()
        if mesh.announces(peer, service):
            return
        if linked_polls * _POLL_SECS <= ANNOUNCEMENT_SECS:
            raise Refused("unreachable", f"no link to {name} within {LINK_SECS:g} s")
        if mesh.announces(peer, wire.service("info")):
            raise Refused("not_served", f"the market of {name} does not serve {service}")
        raise Refused("no_market", f"{name} hosts no market")

    async def _knock(self, peer: int) -> None:
        """A call that any node may get. It hurries a dial, and shows up a link that is dead."""
        with suppress(CallFailed):
            await self._mesh.call(peer, documents.STATUS, wrap(""), timeout=LINK_SECS)


class _Errand:
    """One signed request, carried until it is answered. Only its last part can make it act."""

    def __init__(self, mesh: Mesh, peer: int, service: str, parts: list[Part]) -> None:
        self.asked = 0  # How often the last part was sent.
        self._mesh = mesh
        self._peer = peer
        self._service = service
        self._parts = parts
        self._deadline = trio.current_time() + REQUEST_SECS

    async def run(self) -> Done | Refusal:
        for _ in range(MAX_UPLOADS):
            if refusal := await self._upload():
                # The last part is not going out, which counts as an attempt that was turned away.
                self.asked += 1
                return Refusal(refusal.code, refusal.message, at_door=True)
            if not isinstance(answer := await self._send(self._parts[-1]), More):
                return answer
        raise Malformed("it keeps asking for parts that it was sent")

    async def _upload(self) -> Refusal | None:
        waiting = iter(self._parts[:-1])
        setbacks: list[Refusal | CallFailed | Malformed] = []

        async def carry() -> None:
            try:
                for part in waiting:
                    if isinstance(answer := await self._send(part), Refusal):
                        setbacks.append(answer)
                        nursery.cancel_scope.cancel()
            except (CallFailed, Malformed) as error:
                setbacks.append(error)
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for _ in range(min(PARTS_AT_ONCE, len(self._parts) - 1)):
                nursery.start_soon(carry)
        if not setbacks:
            return None
        if isinstance(first := setbacks[0], Refusal):
            return first
        raise first

    async def _send(self, part: Part) -> Answer:
        def attempt() -> bytes:
            self.asked += part.is_last
            return wire.encode(part)

        deadline = min(self._deadline, trio.current_time() + CALL_SECS)
        while True:
            timeout = max(0.0, round(deadline - trio.current_time()))
            try:
                response = await self._mesh.call(
                    self._peer, self._service, attempt, timeout=timeout
                )
            except NoSuchService as error:
                self.asked += part.is_last
                return Refusal("no_market", str(error), at_door=True)
            except CallFailed:
                # The link was replaced, as after a restart. The key makes another attempt safe.
                if deadline - trio.current_time() < 1:
                    raise
                await trio.sleep(_POLL_SECS)
            else:
                if response.status == OK:
                    return wire.read_answer(response.body)
                said = response.body[:200].decode(errors="replace")
                raise CallFailed(f"the market failed: {said!r}", sent=True)

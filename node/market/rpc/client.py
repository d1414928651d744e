"""Calls the market of a peer, with requests that this node's identity signs."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import trio

from tallynode.journal.values import SECOND
from tallynode.node.artifacts.upload import Uploader
from tallynode.node.market.operations import STAGE_FILE, Operation, P, R
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed, NoSuchService
from tallynode.node.support.errors import Refused
from tallynode.wire import market as wire
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.admin.market_requests import (
    MAX_KEY_LENGTH,
    NEWER_FIELDS,
    RANDOM_KEY_BYTES,
    Do,
    Hire,
    StageFile,
)
from tallynode.wire.artifacts import UploadProgress
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.market import Done, MarketAnswer, MarketRefusal, More, RequestPart
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import OK

LINK_TIMEOUT_SECS = 20.0
PART_TIMEOUT_SECS = 20.0
REQUEST_TIMEOUT_SECS = 60.0
# A request is valid for half of the longest time that a market accepts, so that this node's clock
# may be ahead of the market's clock or behind it.
LIFE_NS = 150 * SECOND
PARTS_AT_ONCE = 8
MAX_UPLOAD_ATTEMPTS = 3
_RETRY_SECS = 0.05


class OutcomeUnknown(Exception):
    """A write may have taken effect. Repeating it with the same key is safe, and gets the reply."""

    def __init__(self, why: str, key: str) -> None:
        super().__init__(
            f"{why}. The request may have acted; to find out, repeat it with the key {key}"
        )
        self.key = key


class RemoteMarkets:
    """Performs operations at the markets of peers. This node need not host a market."""

    def __init__(
        self,
        mesh: Mesh,
        identity: Identity,
        uploader: Uploader,
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
    ) -> None:
        self._mesh = mesh
        self._identity = identity
        self._uploader = uploader
        self._now = now_ns
        self._random = random

    async def perform(
        self, peer: int, operation: Operation[P, R], params: P, key: str | None = None
    ) -> R:
        """Perform an operation at the market of `peer`.

        Raises Refused if the operation did not take effect, and OutcomeUnknown if a write may have.
        The reply's type is checked, but its contents are only what the peer claims.
        """
        if not operation.writes:
            key = None
        elif key is None:
            key = self._random(RANDOM_KEY_BYTES).hex()
        elif not 0 < len(key) <= MAX_KEY_LENGTH:
            why = f"an idempotency key has 1 to {MAX_KEY_LENGTH} characters"
            raise Refused("bad_request", why)
        service = wire.service(operation.name)
        await self._require_service(peer, service)
        body = self._body(peer, operation.name, params)
        if isinstance(params, Hire | Do) and params.actor is not None:
            for file in params.files or ():
                stage = partial(self._stage, peer, params.actor, file.ref)
                await self._uploader.upload_file(peer, file.ref, stage)
        parts = wire.sign(self._identity, peer, service, body, key, self._now() + LIFE_NS)
        call = _SignedCall(self._mesh, peer, service, parts)
        try:
            answer = await call.run()
            if isinstance(answer, Done):
                return load(answer.reply, operation.reply)
            code, why = answer.code, answer.message
            in_doubt = answer.not_attempted and call.attempts > 1
        except Malformed as error:
            code, why = "bad_reply", f"the market's reply cannot be read: {error}"
            in_doubt = call.attempts > 0
        except CallFailed as error:
            code, why, in_doubt = "unreachable", str(error), call.attempts > 0
        if in_doubt and key is not None:
            raise OutcomeUnknown(why, key)
        raise Refused(code, why)

    def _body(self, peer: int, operation: str, params: object) -> bytes:
        """Null fields are left out, so that an older market does not refuse a field that is new."""
        members = msgspec.to_builtins(params, builtin_types=(bytes,))
        members = {name: value for name, value in members.items() if value is not None}
        if not self.is_current(peer):
            members.pop("peek", None)  # Such a market never marks anything as read.
            if members.keys() & NEWER_FIELDS.get(operation, ()):
                lacks = (
                    "no work deadlines, and no files but one artifact of up to 512 KiB at a time"
                )
                raise Refused("not_served", f"that market runs tallynode 0.1.0, which has {lacks}")
        if len(body := dump(members)) > wire.MAX_BODY_BYTES:
            why = f"the request has {len(body)} bytes; the limit is {wire.MAX_BODY_BYTES}"
            raise Refused("too_long", why)
        return body

    def is_linked(self, peer: int) -> bool:
        return self._mesh.announces(peer, wire.service("info"))

    def is_current(self, peer: int) -> bool:
        """Return whether a linked peer's market has the features that 0.1.0 lacks."""
        return self._mesh.announces(peer, wire.service(STAGE_FILE.name))

    async def _stage(self, peer: int, actor: str, ref: str, size: int) -> UploadProgress:
        try:
            return await self.perform(peer, STAGE_FILE, StageFile(actor=actor, ref=ref, size=size))
        except OutcomeUnknown:  # Reserving room again is harmless, so the upload just retries.
            raise Refused("unreachable", "the market did not answer") from None

    async def _require_service(self, peer: int, service: str) -> None:
        """Wait for a link to the peer, and raise Refused unless the peer serves `service`."""
        mesh = self._mesh
        if not mesh.knows(peer):
            raise Refused(
                "unknown_peer", f"node {peer} is not in [[peers]], connected or announced"
            )
        with trio.move_on_after(LINK_TIMEOUT_SECS) as timeout:
            if await mesh.supports(peer, service, math.inf):
                return
            # The peer may have restarted with a market since it last announced its services. A call
            # that every node answers makes the mesh notice a dead link and replace that link.
            with suppress(CallFailed):
                await mesh.call(peer, documents.STATUS, wrap(""), timeout=LINK_TIMEOUT_SECS)
            if await mesh.supports(peer, service, math.inf):
                return
        name = next((known.name for known in mesh.peers() if known.node_id == peer), None) or peer
        if timeout.cancelled_caught:
            raise Refused("unreachable", f"no link to {name} within {LINK_TIMEOUT_SECS:g} s")
        if self.is_linked(peer):
            raise Refused("not_served", f"the market of {name} does not serve {service}")
        raise Refused("no_market", f"{name} hosts no market")


class _SignedCall:
    """Sends one signed request until it is answered. Only the last part makes the market act."""

    def __init__(self, mesh: Mesh, peer: int, service: str, parts: list[RequestPart]) -> None:
        self.attempts = 0  # The number of times that the last part was sent.
        self._mesh = mesh
        self._peer = peer
        self._service = service
        self._parts = parts
        self._deadline = trio.current_time() + REQUEST_TIMEOUT_SECS

    async def run(self) -> Done | MarketRefusal:
        for _ in range(MAX_UPLOAD_ATTEMPTS):
            if refusal := await self._upload():
                # The last part will not be sent. Count this as an attempt that was refused.
                self.attempts += 1
                return MarketRefusal(refusal.code, refusal.message, not_attempted=True)
            if not isinstance(answer := await self._send(self._parts[-1]), More):
                return answer
        raise Malformed("the market keeps asking for parts that were already sent")

    async def _upload(self) -> MarketRefusal | None:
        """Send every part but the last, several at a time, and stop at the first failure."""
        waiting = iter(self._parts[:-1])
        failures: list[MarketRefusal | CallFailed | Malformed] = []

        async def send_parts() -> None:
            try:
                for part in waiting:
                    if isinstance(answer := await self._send(part), MarketRefusal):
                        failures.append(answer)
                        nursery.cancel_scope.cancel()
            except (CallFailed, Malformed) as error:
                failures.append(error)
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for _ in range(min(PARTS_AT_ONCE, len(self._parts) - 1)):
                nursery.start_soon(send_parts)
        if not failures:
            return None
        if isinstance(first := failures[0], MarketRefusal):
            return first
        raise first

    async def _send(self, part: RequestPart) -> MarketAnswer:
        def attempt() -> bytes:
            self.attempts += part.is_last
            return wire.encode(part)

        deadline = min(self._deadline, trio.current_time() + PART_TIMEOUT_SECS)
        while True:
            timeout = max(0.0, round(deadline - trio.current_time()))
            try:
                response = await self._mesh.call(
                    self._peer, self._service, attempt, timeout=timeout
                )
            except NoSuchService as error:
                self.attempts += part.is_last
                return MarketRefusal("no_market", str(error), not_attempted=True)
            except CallFailed:
                # The link may have been replaced, for example because the peer restarted. The
                # idempotency key makes another attempt safe.
                if deadline - trio.current_time() < 1:
                    raise
                await trio.sleep(_RETRY_SECS)
            else:
                if response.status == OK:
                    return wire.read_answer(response.body)
                text = response.body[:200].decode(errors="replace")
                raise CallFailed(f"the market failed: {text!r}", sent=True)

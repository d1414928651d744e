"""One artifact on its way to or from a provider: pieces in parallel, and patience with faults."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

import trio
from attrs import define

from tallynode.node.artifacts.store import RESYNC
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.support.aio import backoff
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.artifacts import SERVICE, BlobRefusal
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import OK

T = TypeVar("T")

PIECE_BYTES = 256 << 10
SMALLEST_PIECE_BYTES = 16 << 10
LANES = 4  # As many pieces as fill a link's window.
LANES_PER_PEER = 8
PIECE_SECS = 5.0
CALL_SECS = 60.0
PATIENCE_SECS = 120.0  # With no byte gained.

UNREACHABLE = "unreachable"


@define(eq=False)
class BlobTransfer:
    peer: int
    task_id: str
    direction: Literal["send", "fetch"]
    size: int = 0
    done: int = 0
    piece_bytes: int = SMALLEST_PIECE_BYTES

    def pace(self, length: int, secs: float) -> None:
        """Size the next piece by how long this one took, so that none times out on a slow path."""
        fitting = int(length * PIECE_SECS / max(secs, 0.001))
        self.piece_bytes = max(SMALLEST_PIECE_BYTES, min(fitting, 4 * length, PIECE_BYTES))


class BlobClient:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.transfers: list[BlobTransfer] = []
        self._lanes: dict[int, trio.Semaphore] = {}

    @contextmanager
    def under_way(self, transfer: BlobTransfer) -> Iterator[BlobTransfer]:
        self.transfers.append(transfer)
        self._lanes.setdefault(transfer.peer, trio.Semaphore(LANES_PER_PEER))
        try:
            yield transfer
        finally:
            self.transfers.remove(transfer)
            if all(other.peer != transfer.peer for other in self.transfers):
                del self._lanes[transfer.peer]

    async def call(self, peer: int, call: object, kind: type[T], timeout: float = CALL_SECS) -> T:
        """Raises Refused: with the provider's code, or UNREACHABLE."""
        try:
            response = await self.mesh.call(peer, SERVICE, dump(call), timeout=timeout)
            if response.status == OK:
                return load(response.body, kind)
            if response.status == STATUS_REFUSED:
                denial = load(response.body, BlobRefusal)
                raise Refused(denial.code, f"the provider says: {shorten(denial.message, 400)}")
        except CallFailed as error:
            raise Refused(UNREACHABLE, str(error)) from None
        except Malformed as error:
            raise Refused("bad_reply", f"the provider's reply cannot be read: {error}") from None
        text = shorten(response.body.decode(errors="replace"))
        code = "rejected" if response.status == STATUS_BAD_REQUEST else UNREACHABLE
        raise Refused(code, f"the provider answered {response.status:#x}: {text}")

    async def pump(
        self,
        transfer: BlobTransfer,
        have: int,
        size: int,
        move: Callable[[int, int], Awaitable[int]],
    ) -> None:
        """`move` takes an offset and a length, and returns how much has come without a gap."""
        base, cursor = transfer.done - have, have
        errors: list[Exception] = []

        async def lane() -> None:
            nonlocal cursor
            while cursor < size:
                offset, cursor = cursor, min(size, cursor + transfer.piece_bytes)
                length = cursor - offset
                try:
                    async with self._lanes[transfer.peer]:
                        began = trio.current_time()
                        came = min(await move(offset, length), size)
                except Exception as error:  # noqa: BLE001 - raised below, and not as a group.
                    errors.append(error)
                    lanes.cancel_scope.cancel()
                    return
                if offset + length < size:
                    transfer.pace(length, trio.current_time() - began)
                cursor = max(cursor, came)
                transfer.done = max(transfer.done, base + came)

        async with trio.open_nursery() as lanes:
            for _ in range(LANES):
                lanes.start_soon(lane)
        if errors:
            raise errors[0]


async def persist(transfer: BlobTransfer, attempt: Callable[[], Awaitable[bool]]) -> None:
    """Repeat `attempt` until it says that all is there, for as long as bytes are gained."""
    best, gained_at, pauses = 0, trio.current_time(), backoff(0.05, 2.0)
    while True:
        transfer.piece_bytes = SMALLEST_PIECE_BYTES
        try:
            if await attempt():
                return
            trouble = "the provider keeps losing what it is sent"
        except Refused as error:
            if error.code not in (UNREACHABLE, RESYNC):
                raise
            trouble = str(error)
        now = trio.current_time()
        if transfer.done > best:
            best, gained_at, pauses = transfer.done, now, backoff(0.05, 2.0)
        elif now - gained_at >= PATIENCE_SECS:
            stands = f"{transfer.done} of {transfer.size} bytes"
            raise Refused(
                UNREACHABLE, f"the transfer stands at {stands}, and can resume: {trouble}"
            )
        await trio.sleep(next(pauses))

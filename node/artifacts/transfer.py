"""What uploads and downloads share: calls to the blob service, parallel pieces, and retries."""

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
PARALLEL_PIECES = 4  # This many pieces fill a link's window.
PARALLEL_PIECES_PER_PEER = 8
TARGET_PIECE_SECS = 5.0
CALL_TIMEOUT_SECS = 60.0
STALL_TIMEOUT_SECS = 120.0  # A transfer is given up after this long without progress.
LINK_TIMEOUT_SECS = 20.0

UNREACHABLE = "unreachable"


@define(eq=False)
class BlobTransfer:
    """The progress of one upload or download, in bytes."""

    peer: int
    task_id: str
    direction: Literal["send", "fetch"]
    size: int = 0
    done: int = 0
    piece_bytes: int = SMALLEST_PIECE_BYTES

    def adjust_piece_size(self, length: int, secs: float) -> None:
        """Size the next piece by how long this one took, so that none times out on a slow path."""
        fitting = int(length * TARGET_PIECE_SECS / max(secs, 0.001))
        self.piece_bytes = max(SMALLEST_PIECE_BYTES, min(fitting, 4 * length, PIECE_BYTES))


class BlobClient:
    """Calls the blob service of providers, and lists the transfers that are in progress."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.transfers: list[BlobTransfer] = []
        self._peer_slots: dict[int, trio.Semaphore] = {}

    @contextmanager
    def tracking(self, transfer: BlobTransfer) -> Iterator[BlobTransfer]:
        """List the transfer in `transfers` for as long as the body runs."""
        self.transfers.append(transfer)
        self._peer_slots.setdefault(transfer.peer, trio.Semaphore(PARALLEL_PIECES_PER_PEER))
        try:
            yield transfer
        finally:
            self.transfers.remove(transfer)
            if all(other.peer != transfer.peer for other in self.transfers):
                del self._peer_slots[transfer.peer]

    async def is_served_by(self, peer: int) -> bool:
        """Say whether the peer has the blob service. Raises Refused if it cannot be reached."""
        try:
            return await self.mesh.supports(peer, SERVICE, LINK_TIMEOUT_SECS)
        except CallFailed as error:
            raise Refused(UNREACHABLE, str(error)) from None

    async def call(
        self, peer: int, call: object, kind: type[T], timeout: float = CALL_TIMEOUT_SECS
    ) -> T:
        """Make one call. Raises Refused, with the provider's error code or with UNREACHABLE."""
        try:
            response = await self.mesh.call(peer, SERVICE, dump(call), timeout=timeout)
            if response.status == OK:
                return load(response.body, kind)
            if response.status == STATUS_REFUSED:
                refusal = load(response.body, BlobRefusal)
                raise Refused(refusal.code, f"the provider says: {shorten(refusal.message, 400)}")
        except CallFailed as error:
            raise Refused(UNREACHABLE, str(error)) from None
        except Malformed as error:
            raise Refused("bad_reply", f"the provider's reply cannot be read: {error}") from None
        text = shorten(response.body.decode(errors="replace"))
        code = "rejected" if response.status == STATUS_BAD_REQUEST else UNREACHABLE
        raise Refused(code, f"the provider answered {response.status:#x}: {text}")

    async def transfer_pieces(
        self,
        transfer: BlobTransfer,
        have: int,
        size: int,
        transfer_piece: Callable[[int, int], Awaitable[int]],
    ) -> None:
        """Transfer the bytes of one artifact from `have` to `size`, several pieces at a time.

        `transfer_piece` takes an offset and a length. It returns how many bytes the receiver then
        has from the start of the artifact, without a gap.
        """
        base, cursor = transfer.done - have, have
        errors: list[Exception] = []

        async def transfer_next_pieces() -> None:
            nonlocal cursor
            while cursor < size:
                offset, cursor = cursor, min(size, cursor + transfer.piece_bytes)
                length = cursor - offset
                try:
                    async with self._peer_slots[transfer.peer]:
                        began = trio.current_time()
                        received = min(await transfer_piece(offset, length), size)
                except Exception as error:  # noqa: BLE001 - it is raised below, not in a group.
                    errors.append(error)
                    nursery.cancel_scope.cancel()
                    return
                if offset + length < size:
                    transfer.adjust_piece_size(length, trio.current_time() - began)
                cursor = max(cursor, received)
                transfer.done = max(transfer.done, base + received)

        async with trio.open_nursery() as nursery:
            for _ in range(PARALLEL_PIECES):
                nursery.start_soon(transfer_next_pieces)
        if errors:
            raise errors[0]


async def retry_transfer(transfer: BlobTransfer, attempt: Callable[[], Awaitable[bool]]) -> None:
    """Repeat `attempt` until it returns True, for as long as the transfer makes progress."""
    best, progressed_at, pauses = 0, trio.current_time(), backoff(0.05, 2.0)
    while True:
        transfer.piece_bytes = SMALLEST_PIECE_BYTES
        try:
            if await attempt():
                return
            cause = "the provider keeps losing what it is sent"
        except Refused as error:
            if error.code not in (UNREACHABLE, RESYNC):
                raise
            cause = str(error)
        now = trio.current_time()
        if transfer.done > best:
            best, progressed_at, pauses = transfer.done, now, backoff(0.05, 2.0)
        elif now - progressed_at >= STALL_TIMEOUT_SECS:
            progress = f"{transfer.done} of {transfer.size} bytes"
            raise Refused(
                UNREACHABLE, f"the transfer stands at {progress}, and can resume: {cause}"
            )
        await trio.sleep(next(pauses))

"""Tracks whether the owner of each finished task has its result.

An outcome that nobody has read is kept for `reservation_retention_secs`, and one that was read only
for `retention_secs`. A reply may be lost, and a requester may crash before it stores a reply, so a
tallynode says when it has stored an outcome: with `tally.task.stored`, or at the end of a download.
Other requesters cannot say so. For them, a status reply that holds the whole result counts.

Reads are recorded in batches, so that they cost a purchase no commit of its own. A read that a
crash loses only makes the result stay longer.
"""

from contextlib import suppress
from functools import partial
from typing import NoReturn

import trio

from tallynode.journal.admissions import Admission, Key
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import NEVER, SECOND
from tallynode.node.access.guard import Access, owned
from tallynode.node.artifacts.tasks import sends_files
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider import events as on
from tallynode.node.provider.lifecycle import is_owed_result
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import extensions
from tallynode.wire.artifacts import digest_of
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc.frames import BACKPRESSURE, BAD_REQUEST, OK, Response

LONGEST_DELAY_SECS = 60
BATCH = 100  # This is small, so that a sale which is queued behind a batch waits little.
MAX_UNRECORDED = 10_000


class ResultTracker:
    """Records which results were read, and keeps a refunded result from being downloaded."""

    def __init__(self, store: AdmissionStore, mesh: Mesh, access: Access) -> None:
        self._store = store
        self._mesh = mesh
        self._access = access
        self._unrecorded: dict[Key, None] = {}  # This is a set that keeps its order.
        self._pause = trio.CancelScope()

    async def handle_stored(self, request: Request) -> Response:
        """Answer `tally.task.stored`. Raises Denied."""
        caller = self._access.checked_caller(request)
        try:
            for task_id in extensions.read_tasks(request.body):
                if admission := owned(caller, self._store.get((caller.owner, task_id))):
                    self.note_read(admission)
        except Malformed:
            return Response(BAD_REQUEST, b"the body is not a list of task ids")
        except JournalUnavailable:
            return Response(BACKPRESSURE, b"the journal is unavailable; try again")
        return Response(OK, b"")

    def note_status_sent(self, peer: int, admission: Admission) -> None:
        if admission.unread_until is None or self._mesh.announces(peer, extensions.STORED):
            return
        result = admission.outcome.result_ref if admission.outcome else None
        if not (digest_of(result) and sends_files(admission.origin)):  # No download will follow.
            self.note_read(admission)

    def note_read(self, admission: Admission) -> None:
        if admission.unread_until is None or len(self._unrecorded) >= MAX_UNRECORDED:
            return
        self._unrecorded[admission.key] = None
        is_full = len(self._unrecorded) >= BATCH
        delay = 0 if is_full else min(LONGEST_DELAY_SECS, admission.retention_secs / 2)
        self._pause.deadline = min(self._pause.deadline, trio.current_time() + delay)

    async def note_owner_refused(self, admission: Admission, refund_after_secs: int) -> None:
        """Have an unread result refunded, unless a session that may read the result does so first.

        The refused caller may be the real owner on a new path, or an impostor. An impostor gains
        nothing, since the refund goes to the payer and the real owner's read calls the refund off.
        """

        def is_due(current: Admission) -> bool:
            return is_owed_result(current) and current.key not in self._unrecorded

        def record(transaction: Transaction) -> None:
            if (current := transaction.find(admission.key)) and is_due(current):
                refund_at = min(transaction.now + refund_after_secs * SECOND, NEVER)
                transaction.apply(current, on.OwnerRefused(refund_at))

        if is_due(admission):
            await self._store.change(record)

    async def allow_download(self, admission: Admission) -> None:
        """Raise Refused if the owner has the money instead. A download ends a refund deadline."""

        def begin(transaction: Transaction) -> Admission:
            current = transaction.require(admission.key)
            if current.undeliverable:
                return transaction.apply(current, on.ResultDownloading())
            return current

        if sends_files(admission.origin):
            return
        current = await self._store.change(begin) if admission.undeliverable else admission
        payment = current.payment
        if payment and payment.state != "settled" and payment.refund == payment.price:
            raise Refused("no_result", "the provider has refunded this task")

    async def run(self) -> NoReturn:
        while True:
            with self._pause:
                await trio.sleep_forever()
            self._pause = trio.CancelScope()
            await self.record_reads()

    async def record_reads(self) -> None:
        while keys := list(self._unrecorded)[:BATCH]:
            for key in keys:
                del self._unrecorded[key]
            with suppress(JournalUnavailable):
                await self._store.change(partial(_record, keys))


def _record(keys: list[Key], transaction: Transaction) -> None:
    for key in keys:
        with suppress(Malformed, Refused):  # The result may have been retired or read already.
            transaction.apply(transaction.require(key), on.ResultRead())

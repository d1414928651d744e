"""Telling buyers that their money is back. A note waits in the journal until its buyer has it."""

from contextlib import suppress
from itertools import count

import trio

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Owner
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.provider import events as on
from tallynode.node.provider.store import AdmissionStore
from tallynode.wire.payments import refund
from tallynode.wire.rpc.frames import OK

LOOK_EVERY_SECS = 1.0
DIAL_EVERY_LOOKS = 60
_BATCH = 32
_CALL_TIMEOUT_SECS = 10


async def deliver_notes(book: AdmissionStore, mesh: Mesh) -> None:
    busy: set[int] = set()

    def waiting_for(peer: int) -> list[Admission]:
        return book.read(lambda db: admissions.undelivered_notes(db, Owner.peer(peer), _BATCH))

    async def deliver(peer: int) -> None:
        with suppress(CallFailed, JournalUnavailable):
            while batch := waiting_for(peer):
                if not all([await _deliver(book, mesh, peer, it) for it in batch]):
                    break
        busy.remove(peer)

    async with trio.open_nursery() as nursery:
        for look in count(1):
            peers = [
                it.node_id for it in mesh.peers() if mesh.announces(it.node_id, refund.SERVICE)
            ]
            if look % DIAL_EVERY_LOOKS == 0:  # A buyer that found us drops its link when idle.
                peers += [it.node_id for it in mesh.providers(refund.SERVICE) if it.reachable]
            for peer in peers:
                with suppress(JournalUnavailable):
                    if peer not in busy and waiting_for(peer):
                        busy.add(peer)
                        nursery.start_soon(deliver, peer)
            await trio.sleep(LOOK_EVERY_SECS)


async def _deliver(book: AdmissionStore, mesh: Mesh, peer: int, it: Admission) -> bool:
    note = it.payment.refund_note if it.payment else None
    body = refund.write_delivery(refund.NoteDelivery(it.task_id, note or ""))
    response = await mesh.call(peer, refund.SERVICE, body, timeout=_CALL_TIMEOUT_SECS)
    if response.status == OK:
        await book.apply(it.key, on.NoteDelivered())
    return response.status == OK

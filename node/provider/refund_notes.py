"""Delivering refund notes. A note waits in the journal until its requester has stored it."""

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

CHECK_EVERY_SECS = 1.0
DIAL_EVERY_CHECKS = 60
_BATCH = 32
_CALL_TIMEOUT_SECS = 10


async def deliver_notes(store: AdmissionStore, mesh: Mesh) -> None:
    """Keep sending each peer the notes that wait for it, for as long as the node runs."""
    busy: set[int] = set()  # The peers to which a delivery is under way.

    async def deliver(peer: int) -> None:
        await _deliver_all(store, mesh, peer)
        busy.remove(peer)

    async with trio.open_nursery() as nursery:
        for check in count(1):
            peers = _linked_peers(mesh)
            # A requester that found this node by a search closes its link when it is idle, so
            # requesters without a link are dialled from time to time.
            if check % DIAL_EVERY_CHECKS == 0:
                peers += [node.node_id for node in mesh.providers(refund.SERVICE) if node.reachable]
            for peer in peers:
                with suppress(JournalUnavailable):
                    if peer not in busy and _waiting_for(store, peer):
                        busy.add(peer)
                        nursery.start_soon(deliver, peer)
            await trio.sleep(CHECK_EVERY_SECS)


async def deliver_to_linked_peers(store: AdmissionStore, mesh: Mesh) -> None:
    """Try once to deliver what waits, without the pause of `deliver_notes`."""
    async with trio.open_nursery() as nursery:
        for peer in _linked_peers(mesh):
            nursery.start_soon(_deliver_all, store, mesh, peer)


def _linked_peers(mesh: Mesh) -> list[int]:
    return [view.node_id for view in mesh.peers() if mesh.announces(view.node_id, refund.SERVICE)]


def _waiting_for(store: AdmissionStore, peer: int) -> list[Admission]:
    return store.read(lambda db: admissions.undelivered_notes(db, Owner.peer(peer), _BATCH))


async def _deliver_all(store: AdmissionStore, mesh: Mesh, peer: int) -> None:
    with suppress(CallFailed, JournalUnavailable):
        while batch := _waiting_for(store, peer):
            # The return of a prepaid balance must not overtake the refunds that are part of it.
            for admission in batch:
                if not await _deliver(store, mesh, peer, admission):
                    return


async def _deliver(store: AdmissionStore, mesh: Mesh, peer: int, admission: Admission) -> bool:
    note = admission.payment.refund_note if admission.payment else None
    body = refund.write_delivery(refund.NoteDelivery(admission.task_id, note or ""))
    response = await mesh.call(peer, refund.SERVICE, body, timeout=_CALL_TIMEOUT_SECS)
    if response.status == OK:
        await store.apply(admission.key, on.NoteDelivered())
    return response.status == OK

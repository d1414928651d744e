"""Tells each provider which outcomes are on this node's disk, by `tally.task.stored`.

One call covers many orders, so a purchase needs no call of its own. A call that fails is not
repeated, because the provider then only keeps those outcomes for longer.
"""

from contextlib import suppress

import trio

from tallynode.journal.orders import Order
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire.a2a import extensions
from tallynode.wire.artifacts import digest_of

DELAY_SECS = 2.0
CALL_TIMEOUT_SECS = 5.0


class OutcomeReceipts:
    """Collects the orders that have ended, and reports them to their providers in batches."""

    def __init__(self, nursery: trio.Nursery, mesh: Mesh) -> None:
        self._nursery = nursery
        self._mesh = mesh
        self._batches: dict[int, list[str]] = {}  # The batch that is being filled, by provider.

    def order_changed(self, old: Order | None, new: Order) -> None:
        """Call this when a change is on disk."""
        state = new.state
        if state is None or not state.ended or (old is not None and old.state == state):
            return
        # A result that is an artifact is reported at the end of its download.
        if digest_of(state.result_ref) or not self._mesh.announces(new.provider, extensions.STORED):
            return
        # The provider's operator may still give an interrupted task another outcome.
        if state.state == "interrupted":
            return
        batch = self._batches.get(new.provider)
        if batch is None or len(batch) == extensions.MAX_STORED_TASKS:
            batch = self._batches[new.provider] = []
            self._nursery.start_soon(self._send, new.provider, batch)
        batch.append(new.brief.task_id)

    async def _send(self, provider: int, batch: list[str]) -> None:
        await trio.sleep(DELAY_SECS)
        if self._batches.get(provider) is batch:
            del self._batches[provider]
        with suppress(CallFailed):
            body = extensions.write_tasks(batch)
            await self._mesh.call(provider, extensions.STORED, body, timeout=CALL_TIMEOUT_SECS)

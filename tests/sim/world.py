"""What stands in for the world around a node: its machine, its disk and its settler."""

import math
import random
import sqlite3
from collections import Counter

import msgpack
import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.node.daemon import World, open_node, own_journal
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.requester.refusals import StepError
from tallynode.node.settlement.settler import Declined, Undecided
from tallynode.node.support.errors import Refused
from tallynode.wire.rpc.frames import Response
from tests.sim import prepaid_checks
from tests.sim.checker import SETTLED_AT_ONCE
from tests.sim.launcher import Launcher
from tests.support.memory import CollectingSettler

_SLOWEST_SYNC_SECS = 0.5
_MAX_CLOCK_READS = 300_000  # A loop that never sleeps would stop the mock clock for good.


class Ledger:
    """The money that really moved, by quote id."""

    def __init__(self):
        self.charged = {}
        self.refunded = set()  # The whole payment went back, and the sale is undone.
        self.remainders = {}  # The unused part of a metered price went back.
        self.void = set()  # Declined, or withdrawn by the payer: these never move money.
        self.committing = {}  # Until this time, a sync that is under way may settle the payment.
        self.has_expired = lambda quote_id: False  # Unused, which only a chain can show.

    def has_returned(self, quote_id):
        return quote_id in self.refunded or quote_id in self.remainders

    def kept(self, quote_id):
        """Return how much of a payment its seller has."""
        is_kept = quote_id in self.charged and quote_id not in self.refunded
        return self.charged[quote_id] - self.remainders.get(quote_id, 0) if is_kept else 0


class FaultySettler(CollectingSettler):
    """Moves money in the ledger, and declines, stalls or crashes as the seed decides."""

    def __init__(self, host):
        self._host, self._sim = host, host.sim

    def settle_at_once(self, payment):
        """Settle as the real mock settler does. The money moves if the commit reaches the disk."""
        if not self._sim.settles_at_once or payment.quote_id in self._sim.ledger.void:
            return None
        self._sim.ledger.committing[payment.quote_id] = trio.current_time() + _SLOWEST_SYNC_SECS
        return SETTLED_AT_ONCE

    async def collect(self, progress):
        payment = progress.payment
        sim, ledger, quote_id = self._sim, self._sim.ledger, payment.quote_id
        await trio.lowlevel.checkpoint_if_cancelled()
        sim.checker.settling(self._host, payment)
        await self._travel("before moving money")
        if quote_id not in ledger.charged:
            if quote_id in ledger.void or sim.injects("settler declines"):
                ledger.void.add(quote_id)
                raise Declined("the payer has no funds")
            ledger.charged[quote_id] = payment.price.units
            sim.checker.charged(self._host, quote_id)
        await self._travel("after moving money")
        return f"charge:{quote_id[:16]}"

    async def refund(self, progress):
        payment = progress.payment
        sim, quote_id = self._sim, payment.quote_id
        await trio.lowlevel.checkpoint_if_cancelled()
        sim.checker.refunding(self._host, quote_id, payment.refund.units)
        await self._travel("before moving money")
        if not sim.ledger.has_returned(quote_id):
            if sim.injects("settler declines"):
                raise Declined("the payee has no funds")
            sim.checker.returned(self._host, quote_id, payment.refund.units)
        await self._travel("after moving money")
        return f"refund:{quote_id[:16]}"

    async def _travel(self, when):
        sim = self._sim
        self._host.may_crash(when)
        await trio.sleep(sim.rng.uniform(0.5, 4) if sim.injects("settler slow") else 0.003)
        await trio.lowlevel.checkpoint_if_cancelled()
        if sim.injects("settler undecided", when):
            raise Undecided("the settler did not answer")


class WatchedMesh(Mesh):
    """The real mesh. The checker reads each message in clear, as it is handed over for sending."""

    def __init__(self, **parts):
        self._host = parts["transport"].host  # The mesh's constructor already calls `serve`.
        super().__init__(**parts)

    def serve(self, service, handler):
        if service == "tally.task.await" and self._host.node_id % 3 == 0:
            return  # Its buyers then take one call for each step, and poll, as they do with Net.
        super().serve(service, self._watched(service, handler))

    def serve_protected(self, service, handler):
        if service.startswith("net."):  # The mesh passes every other service on to `serve`.
            handler = self._watched(service, handler)
        super().serve_protected(service, handler)

    def _watched(self, service, handler):
        host = self._host

        async def watched(request):
            response = await handler(request)
            if not host.dying:
                host.sim.checker.replying(host, service, request, response)
                host.may_crash("before a reply")
            return response

        async def with_copies(request):
            await host.sim.prepaying.copy_voucher(host, watched, request)
            return await watched(request)

        return with_copies if service == prepaid_checks.SERVICE else watched

    async def call(self, node_id, service, body, *, headers=(), **options):
        host = self._host
        await trio.lowlevel.checkpoint_if_cancelled()
        is_series = service == "tally.series"
        calls = msgpack.unpackb(body)["calls"] if is_series else [(service, body, headers)]
        for call in calls:
            host.sim.checker.calling(host, node_id, *call)
        response = await super().call(node_id, service, body, headers=headers, **options)
        answers = [response]
        if is_series and response.status == 0:
            answers = [Response(*fields) for fields in msgpack.unpackb(response.body)["responses"]]
        for (name, *_), answer in zip(calls, answers, strict=False):
            host.sim.checker.answered(host, name, answer)
        host.may_crash("after a reply")
        await trio.lowlevel.checkpoint_if_cancelled()
        return response


async def _offload(call):
    """Stands where a thread for file I/O would, because a thread would make a seed unrepeatable."""
    await trio.sleep(0.001)
    await trio.lowlevel.checkpoint_if_cancelled()
    return call()


class Host:
    """A machine that starts its daemon again whenever it dies. `node` is None while it is down."""

    def __init__(self, sim, name, config, rows):
        self.sim, self.name, self.config, self.rows = sim, name, config, rows
        self.node_id = config.identity.node_id
        self.address = config.listen.host, config.listen.port
        self.node = None
        self.dying = False
        self.starts = 0
        self.skew_ns = 0
        self.disk_full_until = 0.0
        self._ends_tasks_at = None  # This is set during a graceful stop.
        self._life = trio.CancelScope()
        self._up = trio.Event()
        self._clock_reads = 0

    def now_ns(self):
        self._clock_reads += 1
        if self._clock_reads == _MAX_CLOCK_READS:
            self.sim.fail("Settles", f"{self.name} spins")
        return self.sim.epoch_ns + round(trio.current_time() * 1e9) + self.skew_ns

    def crash(self, when):
        if self.dying:
            return
        self.sim.note(self, "fault", f"crash {when}")
        self.sim.network.endpoint(self.address)  # Nothing that it does while unwinding gets out.
        self.dying, self.node = True, None
        self._life.cancel()

    def may_crash(self, when):
        if self.sim.happens(f"crash {when}"):
            self.crash(when)

    async def stop(self, node, hurry_after_secs):
        """Stop gracefully. The second signal comes after `hurry_after_secs`, which may be never."""
        if self._ends_tasks_at is not None:
            return
        limit = node.config.stop_timeout_secs
        waits_secs = min(hurry_after_secs, math.inf if limit is None else limit)
        self._ends_tasks_at, hurry = trio.current_time() + waits_secs, trio.Event()

        async def signal_again():
            await trio.sleep(hurry_after_secs)
            hurry.set()

        node.nursery.start_soon(signal_again)
        if node.provider.running_tasks:
            self.sim.note(self, "stop", "waits for a task")
        await node.provider.drain(hurry)
        await trio.lowlevel.checkpoint_if_cancelled()
        self.sim.checker.fairness.stopped(self)
        self.crash("at the end of a drain")

    def may_end_tasks(self):
        """Whether a graceful stop has waited for as long as its operator wanted."""
        return self._ends_tasks_at is not None and trio.current_time() >= self._ends_tasks_at

    def configure(self, config):
        self.config = config = self.sim.priced(config)
        self.sim.checker.configured(self)
        if self.node is not None:
            self.node.reconfigure(config)

    async def do(self, what, command):
        """Run `command(node)` in the daemon. Returns None if it refuses, or dies meanwhile."""
        while self.node is None:
            await self._up.wait()
        node, done, results = self.node, trio.Event(), [None]

        async def run():
            try:
                await trio.lowlevel.checkpoint_if_cancelled()
                results[0] = await command(node)
            except Refused as refusal:
                self.sim.note(self, "command refused", refusal.code, what)
            except StepError as setback:
                self.sim.note(self, "command refused", setback.refusal.reason, what)
            except JournalUnavailable:
                self.sim.note(self, "command refused", "journal_unavailable", what)
            finally:
                done.set()

        self.sim.note(self, "command", *what.split(": "))
        node.nursery.start_soon(run)
        await done.wait()
        return results[0]

    async def run(self):
        while True:
            self.dying, self._life = False, trio.CancelScope()
            self._ends_tasks_at = None
            self.starts += 1
            try:
                with self._life:
                    async with trio.open_nursery() as workers:
                        await self._live(Launcher(self, workers))
            except* JournalUnavailable:
                self.sim.note(self, "fault", "start fails")
            self.dying, self.node = True, None
            await trio.sleep(self.sim.rng.choice((0.01, 0.1, 0.1, 1.5)))

    async def _live(self, launcher):
        sim, config = self.sim, self.config
        transport = sim.network.endpoint(self.address)
        transport.host = self
        world = World(
            transport=transport,
            now_ns=self.now_ns,
            random=random.Random(sim.rng.random()).randbytes,
            launcher=launcher,
            offload=_offload,
            settler=FaultySettler(self),
            counters=Counter(),
            **sim.world_fields(self),
        )
        with own_journal(config, self._commit) as journal:
            async with open_node(config, journal, world) as node:
                await trio.lowlevel.checkpoint_if_cancelled()
                if self.config is not config:
                    node.reconfigure(self.config)
                self.node = node
                self._up.set()
                self._up = trio.Event()
                sim.note(self, "daemon", "started")
                await trio.sleep_forever()

    async def _commit(self, commit):
        """Stands where the journal's thread would. Until `commit` is called, nothing is on disk."""
        sim = self.sim
        decided_under = self.config, self.now_ns()
        self.may_crash("before a sync")
        await trio.sleep(
            sim.rng.uniform(0.05, _SLOWEST_SYNC_SECS) if sim.injects("disk slow") else 0.001
        )
        await trio.lowlevel.checkpoint_if_cancelled()
        if trio.current_time() < self.disk_full_until or sim.injects("write lost"):
            raise sqlite3.OperationalError("database or disk is full")
        commit()
        sim.checker.synced(self, *decided_under)
        self.may_crash("after a sync")
        if sim.injects("disk slow"):  # Readers see the commit before its writers hear of it.
            await trio.sleep(sim.rng.uniform(0.001, 0.1))
        await trio.lowlevel.checkpoint_if_cancelled()
        if sim.injects("write lands yet fails"):
            raise sqlite3.OperationalError("disk I/O error")

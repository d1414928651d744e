"""One seed: build three nodes, inject faults while they trade, and check that all settles."""

import gc
import hashlib
import logging
import random
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import trio
from attrs import evolve, frozen

from tallynode.config.model import ArtifactSettings, Config, HostPort, Peer
from tallynode.journal import database
from tallynode.node.artifacts import tasks
from tallynode.node.recovery.audit import audit
from tallynode.wire.identity import Identity
from tests.sim import buy_any, faults, final_checks, task_calls, users, work, workers
from tests.sim.checker import DAY_NS, Checker
from tests.sim.event_loop import TimerEndpoint, simulated_clock
from tests.sim.external_work import ExternalSystem
from tests.sim.prepaying import Prepaying
from tests.sim.rows import Rows
from tests.sim.world import Host, Ledger, WatchedMesh
from tests.support.memory import PSK, run_seeded, service
from tests.support.network import Network

NAMES = ("ann", "bob", "cat")
FIRST_CHAIN_SEED = 1_000_000  # From this one on, money is a token on a chain.
FAULT_SECS = 5.0
LONG_FAULT_SECS = 40.0  # For one seed in twenty-five: longer than the deadline of a call.
SETTLE_TIMEOUT_SECS = 180.0  # For each stage of settling; above the longest back-off.
_MOST_REPEATS = 2000  # A retry that never pauses would otherwise take minutes to be found.
_MIDNIGHT_NS = 20_000 * DAY_NS
_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


@cache
def blank_journal():
    with tempfile.TemporaryDirectory(dir=_MEMORY) as directory:
        database.create(path := Path(directory, "journal.db"))
        return path.read_bytes()


@frozen
class Outcome:
    seed: int
    invariant: str | None  # The first one that was broken.
    detail: str
    tallies: Counter
    digest: str  # Of every event and every datagram, with its time.

    def __str__(self):
        return (
            f"seed {self.seed} breaks {self.invariant}: {self.detail}\n"
            f"  replay:  python -m tests.sim --replay {self.seed}"
        )


class Simulation:
    def __init__(self, seed, trace):
        self.rng = random.Random(seed)
        self.network = Network(random.Random(self.rng.random()), TimerEndpoint)
        self.ledger = Ledger()
        self.checker = Checker(self)
        self.external_system = ExternalSystem(self, seed)
        self.hosts, self.names = {}, {}
        self.epoch_ns = _MIDNIGHT_NS - self.rng.randrange(20 * 10**9)  # A spending day may end.
        self.settles_at_once = seed % 3 == 0  # This is ignored in a seed that has a chain.
        self.faults_enabled = True
        self.being_resolved = set()
        self.violation = None
        self.tallies = Counter()
        self.digest = hashlib.sha256()
        self._trace = trace
        self.prepaying = Prepaying(self, seed, NAMES)
        self._chances = faults.chances(self.rng) | self.prepaying.chances
        self._scope = trio.CancelScope()
        self._visitors = 0

    def note(self, host, group, event, detail=""):
        if self._scope.cancel_called:
            return
        self.tallies[group, event] += 1
        if self.tallies[group, event] == _MOST_REPEATS:
            self.fail("Settles", f"`{group}: {event}` happens over and over")
        line = (
            f"{trio.current_time():9.4f} {host.name if host else '':3} {group}: {event}  {detail}"
        )
        self.digest.update(line.encode())
        if self._trace:
            self._trace(line.rstrip())

    def fail(self, invariant, detail):
        """Stops the run. An exception could be swallowed by the code under test."""
        if not self._scope.cancel_called:
            self.note(None, "VIOLATION", invariant, detail)
            self.violation = invariant, detail
            self._scope.cancel()

    def happens(self, fault):
        return (
            self.faults_enabled
            and fault in self._chances
            and self.rng.random() < self._chances[fault]
        )

    def injects(self, fault, when=""):
        if injected := self.happens(fault):
            self.note(None, "fault", f"{fault} {when}".rstrip())
        return injected

    def priced(self, config):
        return config

    def world_fields(self, host):
        """More fields of that host's World."""
        return {}

    def move_clocks(self, by_ns):
        self.epoch_ns += by_ns

    def build(self, directory, stack):
        self.directory = directory
        rng = self.rng
        identities = {name: Identity.from_seed(rng.randbytes(32)) for name in NAMES}
        peers = {
            name: Peer(name, identity.node_id, HostPort(name, 7450), identity.noise_public)
            for name, identity in identities.items()
        }
        for name, peer in peers.items():
            self.names[peer.node_id] = self.names[peer.node_id.to_bytes(8, "big")] = name
        one_way = rng.random() < 0.15
        for name, identity in identities.items():
            (directory / name).mkdir()
            journal = directory / name / "journal.db"
            journal.write_bytes(blank_journal())
            config = Config(
                path=directory / name / "node.toml",
                identity=identity,
                psk=PSK,
                listen=peers[name].address,
                peers=tuple(
                    evolve(peer, address=None) if one_way and peer.name > name else peer
                    for peer in peers.values()
                    if peer.name != name
                ),
                on_unresolved=rng.choice((None, ("alert",))),
                stop_timeout_secs=rng.choice((None, None, 1)),
                # Months can pass in a seed, and the checker expects a buyer to keep its results.
                artifacts=ArtifactSettings(min_free_bytes=0, result_retention_secs=3650 * 86_400),
                settlement="mock",
                spend=(self.prepaying.limit(name, faults.spend_limit(rng)),),
                # A clock that is set back makes an unused reservation hold its slot for a day.
                max_wait_secs=25,
                services=(self._service("free", None), self._service("paid", 1000)),
            )
            rows = stack.enter_context(closing(Rows(journal, self.names)))
            self.hosts[name] = Host(self, name, task_calls.with_may_buy(self.priced(config)), rows)

    def _service(self, name, price):
        choose = self.rng.choice
        plain = service(
            name,
            price and price + self.rng.randrange(100),
            max_in_flight=choose((1, 1, 2, 4)),
            max_reservations_per_peer=choose((1, 2, 16)),
            reservation_ttl_secs=choose((1, 2, 3)),
            reservation_retention_secs=choose((2, 4, 60, 3600)),
            retention_secs=choose((1, 3, 60, 3600)),
            preflight=choose((None, ("preflight",), ("preflight",))),
            refund_on_failure=choose((False, True, True)),
            timeout_secs=choose((1, 3, 600)),
            max_output_bytes=choose((work.JOURNALED_OUTPUT_BYTES, 1 << 16, 1 << 16)),
            sandbox=False,
        )
        adopted = self.external_system.adopt(workers.as_worker(self.rng, plain))
        return workers.with_rate(self.rng, adopted)

    async def run(self):
        with self._scope:
            async with trio.open_nursery() as nursery:
                self.external_system.nursery = nursery
                for host in self.hosts.values():
                    self.checker.configured(host)
                    nursery.start_soon(host.run)
                await self._run_with_faults(nursery)
                await self._settle()
                self._scope.cancel()

    async def _run_with_faults(self, nursery):
        rng = self.rng
        length = LONG_FAULT_SECS if rng.random() < 0.04 else FAULT_SECS
        faults.degrade_network(self)
        # Close together, so that faults and rivals meet orders that are half way.
        moments = [rng.uniform(0, FAULT_SECS - 1) for _ in range(3)]

        def some_time():
            return min(
                rng.choice(moments) + rng.expovariate(rng.choice((1, 30))), FAULT_SECS - 0.01
            )

        # A seed with prepaid balances has fewer other purchases, so that it costs no more CPU time.
        for visit in (visits := self.prepaying.visits()):
            nursery.start_soon(self._run_at, some_time() / 2, *visit)
        for _ in range(rng.randint(0, 3) if visits else rng.randint(3, 7)):
            nursery.start_soon(self._run_at, some_time(), *users.choose_purchase(self))
        for _ in range(rng.randint(0, 4)):
            nursery.start_soon(self._run_at, some_time(), users.act_as_operator, self)
        for _ in range(rng.randint(0, 5)):
            nursery.start_soon(self._run_at, some_time(), faults.inject_one, self)
        if length > FAULT_SECS:
            await trio.sleep_until(some_time())
            await faults.outage(self, length)
        await trio.sleep_until(length)
        faults.stop_faults(self)
        self.note(None, "stage", "faults stop")

    async def _run_at(self, moment, function, *arguments):
        self._visitors += 1
        await trio.sleep_until(moment)
        await function(*arguments)
        self._visitors -= 1

    async def _settle(self):
        fairness = self.checker.fairness
        await self._until(final_checks.under_way)
        await self._until(lambda sim: fairness.uncollected(), invariant="Fair")
        self.note(None, "stage", "retentions pass")
        jumped_at = trio.current_time()
        self.epoch_ns += 30 * DAY_NS

        async def pass_again(sim):
            """A `buy` that nobody watches may reserve after the jump, and earn a new retention."""
            nonlocal jumped_at
            if trio.current_time() > jumped_at + SETTLE_TIMEOUT_SECS / 3:
                jumped_at = trio.current_time()
                self.epoch_ns += 30 * DAY_NS

        await self._until(final_checks.overdue, pass_again)
        await self._until(lambda sim: fairness.unfair(), pass_again, invariant="Fair")
        fairness.tally()
        self.note(None, "stage", "operators empty the queues")
        await self._until(final_checks.unresolved, users.clear_queues)
        self.note(None, "stage", "balances return")
        await self._until(final_checks.unreturned, self.prepaying.return_balances)
        for difference in final_checks.differences(self):
            self.fail("Accounted", difference)
        for purchase in buy_any.bought_twice(self):
            self.fail("One choice", purchase)
        for name, host in self.hosts.items():
            for problem in host.node.journal.read(audit).problems:
                self.fail("Audit", f"{name}: {problem}")

    async def _until(self, unmet, meanwhile=None, invariant="Settles"):
        deadline = trio.current_time() + SETTLE_TIMEOUT_SECS
        while reason := self._still_busy() or next(unmet(self), None):
            if trio.current_time() > deadline:
                self.fail("Settles" if self._still_busy() else invariant, reason)
            if meanwhile:
                await meanwhile(self)
            await trio.sleep(0.5)

    def _still_busy(self):
        if any(host.node is None for host in self.hosts.values()):
            return "a daemon does not start"
        return "a command does not return" if self._visitors else None


class _Log(logging.Handler):
    def __init__(self, sim, trace):
        super().__init__()
        self._sim, self._trace = sim, trace

    def emit(self, record):
        if record.exc_info:
            self._sim.fail("No traceback", self.format(record))
        elif self._trace:
            # The temporary directory has another name in each run, so the trace leaves it out.
            message = record.getMessage().replace(f"{self._sim.directory}/", "")
            self._trace(f"{trio.current_time():9.4f}     log: {message}")


@contextmanager
def _watching(sim, trace):
    with (
        mock.patch.object(logging.root, "handlers", [_Log(sim, trace)]),
        mock.patch("tallynode.node.daemon.Mesh", WatchedMesh),
        mock.patch("tallynode.node.executors.worker.process.wait_for_exit", workers.wait_for_exit),
        mock.patch.object(tasks, "JOURNALED_OUTPUT_BYTES", work.JOURNALED_OUTPUT_BYTES),
    ):
        yield


@contextmanager
def _without_garbage_collection():
    """A seed makes many short-lived objects, and one collection at its end is cheaper than many."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def simulate(seed, trace=None):
    """`trace`, if given, is called with a line for each event."""
    from tests.sim.chain import ChainSimulation  # It builds on this module.

    sim = (Simulation if seed < FIRST_CHAIN_SEED else ChainSimulation)(seed, trace)
    with _without_garbage_collection(), ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="sim-", dir=_MEMORY))
        sim.build(Path(directory), stack)
        try:
            with _watching(sim, trace), simulated_clock() as clock:
                run_seeded(sim.run, seed, clock)
        except Exception:  # noqa: BLE001 - whatever would have ended a daemon is a finding.
            sim.violation = sim.violation or ("No traceback", traceback.format_exc())
    invariant, detail = sim.violation or (None, "")
    return Outcome(
        seed, invariant, detail, sim.tallies, sim.digest.hexdigest() + sim.network.digest
    )

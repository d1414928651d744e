"""Whole nodes on trio's mock clock: the real daemon and a real journal, but no thread or socket."""

import random
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import trio
import trio.testing
from attrs import evolve

from tallynode.config.model import Config, HostPort, Peer, Price, Service, SpendLimit
from tallynode.journal import database
from tallynode.node.daemon import World, open_node, own_journal
from tallynode.node.executors.launcher import Answer, Began, Outcome, ProgramStates, ignore_event
from tallynode.node.settlement.mock import MockSettler
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.identity import Identity
from tests.support.network import Network

EPOCH_NS = 1_800_000_000 * 10**9
PSK = bytes(range(32))
SPEND = SpendLimit("mock:net", "musd", max_per_task=5000, max_per_day=10**9)


def service(name, price=None, **keys):
    defaults = {"revision": "r1", "reservation_retention_secs": 604800, "argv": ("work",)}
    return Service(
        id=name,
        price=None if price is None else Price("mock:net", "musd", price),
        executor="command",
        directory=Path(),
        **(defaults | keys),
    )


class CollectingSettler(MockSettler):
    """A mock settler whose payments go through `collect`, as those in real money do."""

    def settle_at_once(self, payment):
        return None


class MemoryLauncher:
    """A launcher that starts no process.

    The prompt `sleep:SECONDS` waits, and `big:N` gives N bytes. The prompts `fail`, `lost` and
    `not_started` give those outcomes. Any other prompt is returned as the result.
    """

    def __init__(self):
        self.states = ProgramStates()
        self.jobs = []
        self.asked = []
        self.answer = Answer(True, "")  # The answer of every hook, or an exception to raise.

    async def run(self, job, cancel, report=ignore_event):
        if job.prompt == "not_started":
            return Outcome("not_started", error="the program could not be started")
        self.jobs.append(job)
        report(Began())
        verb, _, argument = job.prompt.partition(":")
        with trio.move_on_after(float(argument) if verb == "sleep" else 0.001):
            await cancel.wait()
            return Outcome("cancelled")
        if job.prompt in ("fail", "lost"):
            return Outcome("failed" if job.prompt == "fail" else "lost", error="asked to")
        return Outcome("completed", b"x" * int(argument) if verb == "big" else job.prompt.encode())

    def respond(self, job_id, result):
        pass

    async def ask(self, program, document):
        self.asked.append((program.argv, document))
        await trio.sleep(0.001)
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    def keep(self, programs):
        pass


class Host:
    """A node's machine, which outlives its restarts. `node` is the running daemon, or None."""

    def __init__(self, cluster, name, services, dials, **settings):
        self.cluster, self.name = cluster, name
        self.address = (f"10.0.0.{len(cluster.hosts) + 1}", 7450)  # Not a real address.
        self.identity = Identity.from_seed(cluster.rng.randbytes(32))
        self.node_id = self.identity.node_id
        self.directory = cluster.directory / name
        self.directory.mkdir()
        database.create(self.directory / "journal.db")
        self.config = Config(
            path=self.directory / "node.toml",
            identity=self.identity,
            psk=PSK,
            listen=HostPort(*self.address),
            peers=tuple(host.as_peer() for host in dials),
            services=tuple(services),
            **({"settlement": "mock", "spend": (SPEND,)} | settings),
        )
        self.launcher, self.settler = MemoryLauncher(), MockSettler()
        self.clock_offset_ns = 0
        self.node = None

    def as_peer(self):
        return Peer(self.name, self.node_id, HostPort(*self.address), self.identity.noise_public)

    def now_ns(self):
        return EPOCH_NS + round(trio.current_time() * 1e9) + self.clock_offset_ns

    async def run_blocking(self, call):
        """Replaces the journal's thread. A crash during the pause loses the commit."""
        await trio.sleep(0.0002)
        return call()

    async def offload(self, call):
        await trio.sleep(0.0002)
        return call()

    def runs(self):
        return Counter(job.task_id for job in self.launcher.jobs)

    async def start(self):
        await self.cluster.nursery.start(self._run)
        return self

    async def crash(self):
        self._life.cancel()
        await self._ended.wait()

    async def restart(self):
        await self.crash()
        await self.start()

    def configure(self, **settings):
        self.config = evolve(self.config, **settings)
        if self.node is not None:
            self.node.reconfigure(self.config)

    async def buy(self, seller, service, prompt, task_id="t", wait=True):
        wanted = Brief(task_id, prompt, service=service)
        return await self.node.requester.buy(seller.node_id, wanted, wait=wait)

    async def _run(self, task_status):
        world = World(
            transport=self.cluster.network.endpoint(self.address),
            now_ns=self.now_ns,
            random=random.Random(self.cluster.rng.random()).randbytes,
            launcher=self.launcher,
            settler=self.settler,
            counters=Counter(),
            offload=self.offload,
            chain_at=lambda network, url: self.cluster.chain,
            web=lambda *request, **more: self.cluster.facilitator.request(*request, **more),
        )
        self._ended = trio.Event()
        try:
            with (
                trio.CancelScope() as self._life,
                own_journal(self.config, lambda call: self.run_blocking(call)) as journal,
            ):
                async with open_node(self.config, journal, world) as self.node:
                    task_status.started()
                    await trio.sleep_forever()
        finally:
            self.node = None
            self._ended.set()


class Cluster:
    """The hosts of one test, and the network in memory that joins them."""

    def __init__(self, nursery, directory, seed):
        self.nursery, self.directory = nursery, directory
        self.rng = random.Random(seed)
        self.network = Network(random.Random(self.rng.random()))
        self.hosts = []
        self.chain = None  # A MemoryChain, for hosts whose assets have an `rpc_url`.
        self.facilitator = None  # A MemoryFacilitator, for hosts that name one.

    def host(self, name, services=(), dials=(), kind=Host, **settings):
        self.hosts.append(kind(self, name, services, dials, **settings))
        return self.hosts[-1]


@asynccontextmanager
async def open_cluster(directory, seed=0):
    async with trio.open_nursery() as nursery:
        yield Cluster(nursery, directory, seed)
        nursery.cancel_scope.cancel()


def run_seeded(main, seed, clock=None):
    """Run with a clock that jumps, and with trio's own choice of task order fixed by `seed`."""
    scheduler = trio._core._run
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(seed)
    return trio.run(main, clock=clock or trio.testing.MockClock(autojump_threshold=0))

"""Trading on the mock clock: whole nodes, a requester that sends anything, a scripted provider."""

import inspect
import random
import sqlite3
from collections import Counter, defaultdict
from functools import partial, wraps

import trio

from tallynode.journal import admissions, orders
from tallynode.journal.admissions import ExecutorSpec
from tallynode.journal.queues import ORDERS, TASKS
from tallynode.journal.values import SECOND, Money, Owner, day_of
from tallynode.journal.writer import offline_transaction
from tallynode.node.executors.launcher import Answer
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.recovery import unresolved
from tallynode.node.recovery.audit import audit
from tallynode.node.recovery.offline import quarantine
from tallynode.wire.a2a import documents, hashes, schematic
from tallynode.wire.a2a.bodies import STATUS_PAYMENT, unwrap, wrap
from tallynode.wire.a2a.documents import Ack, Bounds, Brief, Offer, Page, Record, Reservation, State
from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import decode, encode
from tallynode.wire.payments import mock, pay, quote
from tallynode.wire.payments.billing import write_billing
from tallynode.wire.payments.proof import Proof
from tallynode.wire.payments.terms import read_terms, registry_of, write_terms
from tallynode.wire.payments.x402 import Requirements, read_requirements
from tallynode.wire.rpc.frames import OK, Response
from tests.support.memory import (
    PSK,
    CollectingSettler,
    Host,
    MemoryLauncher,
    open_cluster,
    run_seeded,
    service,
)
from tests.support.quotes import write_quote

PRICE = 25
TTL = 600
RETENTION = 86400
KEPT = 604800
DEADLINE = 86400  # The default of refund_unresolved_after_secs.
ACCEPTED = Ack("t", True)
YES, NO = Answer(True, ""), Answer(False, "not allowed")
EXECUTOR_SPEC = ExecutorSpec(
    executor="command",
    argv=(),
    directory="",
    preflight=None,
    timeout_secs=1,
    max_output_bytes=1,
    max_reservations_per_peer=1,
    refund_on_failure=False,
    interrupted_as_failed=False,
)


def free(**keys):
    return service("free", **keys)


def paid(price=PRICE, **keys):
    return service("paid", price, **keys)


def brief(name="paid", prompt="hi", task_id="t", revision="r1", **fields):
    return Brief(task_id, prompt, service=name, revision=revision, **fields)


def template(amount=PRICE, pay_to="seller", network=mock.NETWORK):
    return encode(Requirements(mock.SCHEME, network, str(amount), mock.ASSET, pay_to, 60))


def interrupted(detail):
    return State("interrupted", detail=detail)


def queued(read, table, now):
    """Return every record in one unresolved queue."""
    return [record for _, record in read(lambda db: table.page(db, now, 0, 10**6))]


async def together(*calls):
    """Start all the calls at once. Their results come in the order given."""
    results = [None] * len(calls)

    async def run(index, call):
        results[index] = await call()

    async with trio.open_nursery() as nursery:
        for index, call in enumerate(calls):
            nursery.start_soon(run, index, call)
    return results


async def after(secs, call, *arguments):
    await trio.sleep(secs)
    return await call(*arguments)


async def until(condition, secs=120):
    with trio.fail_after(secs):
        while not condition():  # noqa: ASYNC110 - on the mock clock.
            await trio.sleep(0.05)


class RecordingSettler(CollectingSettler):
    """Records each call that succeeded. `fault` is raised instead, after `delay` seconds."""

    def __init__(self):
        self.charges, self.refunds = [], []
        self.fault, self.delay = None, 0

    async def _move(self, record, payment):
        await trio.sleep(self.delay)
        if self.fault is not None:
            raise self.fault
        record.append((payment.quote_id, payment.price.units))

    async def collect(self, progress):
        await self._move(self.charges, progress.payment)
        return await super().collect(progress)

    async def refund(self, progress):
        await self._move(self.refunds, progress.payment)
        return await super().refund(progress)


class SlowLauncher(MemoryLauncher):
    delay = 0  # The seconds that a preflight or an alert takes.

    async def ask(self, program, document):
        await trio.sleep(self.delay)
        return await super().ask(program, document)


class TradingHost(Host):
    """A whole node. Its `disk` is "sound", "full", or "lying": a commit lands and then fails."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.launcher, self.settler, self.disk = SlowLauncher(), RecordingSettler(), "sound"

    async def run_blocking(self, call):
        if self.disk == "sound":
            return await super().run_blocking(call)
        if self.disk == "lying":
            self.disk = "sound"
            call()
        raise sqlite3.OperationalError("database or disk is full")

    def sell(self, *services):
        self.configure(services=services)

    def key(self, owner, task_id="t"):
        return Owner.peer(owner.node_id), task_id

    def task(self, owner, task_id="t"):
        return self.node.provider.store.get(self.key(owner, task_id))

    def tasks(self):
        return self.node.journal.read(lambda db: list(admissions.everything(db)))

    def order(self, provider, task_id="t"):
        return self.node.requester.orders.find((provider.node_id, task_id))

    def spent(self, network=mock.NETWORK, asset=mock.ASSET):
        today, unit = day_of(self.now_ns()), Money(network, asset, "0")
        return self.node.journal.read(lambda db: orders.spent(db, today, unit))

    def entries(self):
        now, read = self.now_ns(), self.node.journal.read
        return [
            *(unresolved.task_entry(sale, now) for sale in queued(read, TASKS, now)),
            *(unresolved.order_entry(order, now) for order in queued(read, ORDERS, now)),
        ]

    def queue(self):
        return [entry.reason for entry in self.entries()]

    async def prepare(self, provider, name="paid", prompt="hi", task_id="t"):
        wanted = Brief(task_id, prompt, service=name)
        return await self.node.requester.steps.prepare(provider.node_id, wanted)

    async def step(self, name, provider, *arguments, task_id="t"):
        return await getattr(self.node.requester.steps, name)(
            (provider.node_id, task_id), *arguments
        )

    async def pay_for(self, provider, prompt="hi", task_id="t"):
        await self.prepare(provider, prompt=prompt, task_id=task_id)
        return await self.step("purchase", provider, task_id=task_id)


class BareMesh:
    """A mesh with no daemon behind it."""

    as_peer, now_ns = Host.as_peer, Host.now_ns

    def __init__(self, cluster, name, services, dials):
        self.cluster, self.name, self.dials = cluster, name, dials
        self.address = (f"10.0.0.{len(cluster.hosts) + 1}", 7450)  # Not a real address.
        self.identity = Identity.from_seed(cluster.rng.randbytes(32))
        self.node_id, self.clock_offset_ns = self.identity.node_id, 0
        self.mesh = Mesh(
            identity=self.identity,
            psk=PSK,
            peers=[host.as_peer() for host in dials],
            transport=cluster.network.endpoint(self.address),
            now_ns=self.now_ns,
            random=random.Random(cluster.rng.random()).randbytes,
            counters=Counter(),
        )

    async def start(self):
        await self.cluster.nursery.start(self.mesh.run)
        return self


class RawRequester(BareMesh):
    """Sends any call to the one provider that it dials. It has no journal and no spend policy."""

    async def call(self, name, body, headers=()):
        attempt = partial(self.mesh.call, self.dials[0].node_id, name, body, headers=headers)
        try:
            return await attempt()
        except CallFailed:  # The first call after a restart may go to the old session.
            return await attempt()

    async def _ask(self, name, value, kind):
        response = await self.call(name, wrap(value))
        assert response.status == OK, response
        return unwrap(response.body, kind)

    async def describe(self, cursor=None):
        response = await self.call(documents.DESCRIBE, encode(documents.PageRequest(cursor)))
        return decode(response.body, Page)

    async def prepare(self, work):
        return await self._ask(documents.PREPARE, work, documents.ANY_PREPARE_REPLY)

    async def submit(self, work, proof=None, headers=()):
        """Return an Ack, or the schematic of a refusal about money."""
        headers = proof.headers() if proof else headers
        response = await self.call(documents.SUBMIT, wrap(work), headers)
        if response.status != STATUS_PAYMENT:
            assert (response.status, response.headers) == (OK, ())
            return unwrap(response.body, Ack)
        refusal = schematic.read(response.headers)
        assert (len(response.headers), response.body.decode()) == (1, refusal.message)
        return refusal

    async def status(self, task_id="t"):
        return await self._ask(documents.STATUS, task_id, documents.RECORD_OR_NULL)

    async def state(self, task_id="t"):
        """Return the task's state, after a pause in which a quick task can end."""
        await trio.sleep(0.05)
        record = await self.status(task_id)
        return record and record.state

    async def cancel(self, task_id="t"):
        return await self._ask(documents.CANCEL, task_id, bool)

    def quote_call(self, reservation, **changes):
        terms = read_terms(reservation.pricing_terms)
        fields = {
            "provider": terms.provider,
            "capability": reservation.capability,
            "template": terms.accepts[0],
            "input_hash": reservation.purchase_hash,
            "nonce": self.cluster.rng.randbytes(16).hex(),
            "now_ns": self.now_ns(),
        }
        return encode(quote.write_request(self.identity, **fields | changes))

    async def quote(self, reservation, **changes):
        """Return the signed quote, or the text of the refusal."""
        response = await self.call(quote.SERVICE, self.quote_call(reservation, **changes))
        if response.status == OK:
            return decode(response.body, quote.QuoteReply).quote_b64
        assert response.status == 0x8001
        return response.body.decode()

    def payload(self, signed):
        quoted = quote.read_quote(signed)
        required = read_requirements(quoted.requirements)
        return mock.payload(required, quoted.quote_id, self.identity.entity_id)

    async def pay(self, signed, payload=None):
        call = pay.PayCall(signed, payload or self.payload(signed))
        response = await self.call(pay.SERVICE, encode(call))
        assert response.status == OK, response
        return decode(response.body, pay.ANY_VERDICT)

    def proof(self, signed, name="paid"):
        quote_id = quote.read_quote(signed).quote_id
        return Proof.sign(self.identity, quote_id, documents.tool_id(name))

    async def purchase(self, work):
        signed = await self.quote(await self.prepare(work))
        assert isinstance(await self.pay(signed), pay.Served)
        return self.proof(signed, work.service)

    async def run(self, work):
        proof = None if work.service == "free" else await self.purchase(work)
        assert await self.submit(work, proof) == Ack(work.task_id, True)
        return proof


def reply(value):
    return Response(OK, wrap(value))


def verdict(value):
    return Response(OK, encode(value))


def denial(reason):
    refusal = schematic.refusal(reason, documents.tool_id("paid"))
    header = schematic.HEADER, encode(refusal)
    return Response(STATUS_PAYMENT, refusal.message.encode(), (header,))


SILENCE = object()


class ScriptedProvider(BareMesh):
    """A provider that agrees to everything, unless `script` has a Response or SILENCE for a call.

    `quoting` and `billing` override fields of the quotes and billing events that the provider
    signs. `requests` has every request that the provider received, by step.
    """

    plain = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.script, self.quoting, self.billing = {}, {}, {}
        self.requests = defaultdict(list)
        self.briefs, self.state = {}, State("completed", result_ref="done")
        self.capability = documents.capability(self.node_id, "paid")
        self.offer = Offer(
            service_id="paid",
            revision="r1",
            pricing_terms=write_terms(self.identity.entity_id, self.capability, (template(),)),
            bounds=Bounds(1024, 8, 8, 64, 4),
            reservation_ttl_secs=TTL,
            reservation_retention_secs=KEPT,
            retention_secs=RETENTION,
        )
        names = {"submit": documents.SUBMIT, "status": documents.STATUS}
        if not self.plain:
            names |= {"describe": documents.DESCRIBE, "prepare": documents.PREPARE}
            names |= {"quote": quote.SERVICE, "pay": pay.SERVICE}
        for step, name in names.items():
            self.mesh.serve(name, partial(self._handle, step))

    def distinct(self, step):
        return len({(request.body, request.headers) for request in self.requests[step]})

    async def _handle(self, step, request):
        self.requests[step].append(request)
        scripted = self.script.get(step)
        if isinstance(scripted, Response):
            return scripted
        response = getattr(self, f"_{step}")(request.body)
        if scripted is SILENCE:
            await trio.sleep_forever()
        return response

    def _describe(self, body):
        return verdict(Page(offers=(self.offer,), services=1))

    def _prepare(self, body):
        work = unwrap(body, Brief)
        commitment = hashes.commitment(self.offer, work)
        reservation = Reservation(
            task_id=work.task_id,
            admission_id="a" * 32,
            commitment=commitment,
            purchase_hash=hashes.purchase_hash("a" * 32, commitment),
            capability=self.capability,
            pricing_terms=self.offer.pricing_terms,
            expires_at=self.now_ns() // SECOND + TTL,
        )
        return reply(reservation)

    def _quote(self, body):
        call, now = decode(body, quote.QuoteCall), self.now_ns()
        request = quote.read_request(call, self.identity.entity_id, now)
        fields = {
            "provider": self.identity,
            "caller": request.caller,
            "capability": request.capability,
            "input_hash": request.input_hash,
            "requirements": call.template_b64,
            "registry": registry_of(self.identity.entity_id),
            "issued_at_ns": now,
            "expires_at_ns": now + 60 * SECOND,
        }
        return verdict(quote.QuoteReply(write_quote(**fields | self.quoting)))

    def _pay(self, body):
        quoted = quote.read_quote(decode(body, pay.PayCall).quote_b64)
        fields = {
            "payee": self.identity,
            "payer": quoted.caller,
            "capability": quoted.capability,
            "quote_id": quoted.quote_id,
            "network": mock.NETWORK,
            "asset": mock.ASSET,
            "amount": PRICE,
            "transaction": "mock:1",
            "now_ns": self.now_ns(),
        }
        return verdict(pay.Served(write_billing(**fields | self.billing), "mock:1"))

    def _submit(self, body):
        work = unwrap(body, Brief)
        self.briefs[work.task_id] = work
        return reply(Ack(work.task_id, True))

    def _status(self, body):
        work = self.briefs.get(unwrap(body, str))
        return reply(work and Record(work, self.state, self.now_ns() // SECOND))


class PlainProvider(ScriptedProvider):
    """A provider that has no catalog and takes no payments."""

    plain = True


class TradingNodes:
    """Starts the nodes of one `@trading` test."""

    def __init__(self, cluster):
        self.cluster = cluster

    async def start(self, kind, services=(), dials=(), **settings):
        hosts = self.cluster.hosts
        host = self.cluster.host(f"node{len(hosts)}", services, dials, kind=kind, **settings)
        host.clock_offset_ns = hosts[0].clock_offset_ns
        return await host.start()

    async def seller(self, *services, **settings):
        return await self.start(TradingHost, services or (free(), paid()), **settings)

    async def client(self, seller):
        return await self.start(RawRequester, dials=[seller])

    async def buyer(self, *sellers, **settings):
        return await self.start(TradingHost, dials=sellers, **settings)

    async def raw_pair(self, *services, **settings):
        """Start a seller and a RawRequester."""
        seller = await self.seller(*services, **settings)
        return seller, await self.client(seller)

    async def pair(self, *services, **settings):
        """Start a seller, and a whole node that buys."""
        seller = await self.seller(*services)
        return seller, await self.buyer(seller, **settings)

    async def scripted(self, kind=ScriptedProvider):
        provider = await self.start(kind)
        return provider, await self.buyer(provider)

    async def skip(self, secs):
        """Move every wall clock on, and leave the sweep a second to act."""
        for host in self.cluster.hosts:
            host.clock_offset_ns += secs * SECOND
        await trio.sleep(1)

    async def restore(self, host):
        """Start again as from a backup made this instant."""
        await host.crash()
        with offline_transaction(host.directory / "journal.db") as db:
            quarantine(db, host.now_ns())
        await host.start()


def trading(test):
    """Run a test on a clock that jumps, with TradingNodes as its first argument.

    Afterwards every journal must pass the audit, and no admission may have run twice.
    """

    async def main(directory, arguments):
        async with open_cluster(directory) as cluster:
            await test(TradingNodes(cluster), **arguments)
            for host in cluster.hosts:
                if isinstance(host, TradingHost) and host.node is not None:
                    problems = host.node.journal.read(audit).problems
                    assert not problems, problems
                    assert host.node.world.counters["handler_errors"] == 0
                    assert len({job.id for job in host.launcher.jobs}) == len(host.launcher.jobs)

    @wraps(test)
    def run(tmp_path, **arguments):
        run_seeded(partial(main, tmp_path, arguments), seed=0)

    nodes, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([nodes.replace(name="tmp_path"), *others])
    del run.__wrapped__  # Otherwise pytest-trio would run the test, on the real clock.
    return run

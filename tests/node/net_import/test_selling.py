"""What a provider's stores become."""

import base64
import json

import pytest
import trio
from attrs import evolve

from tallynode.config.load import load
from tallynode.journal.queues import TASKS
from tallynode.journal.values import NEVER, Owner
from tallynode.node.recovery import unresolved
from tallynode.node.recovery.audit import audit
from tallynode.wire.a2a.documents import State
from tallynode.wire.identity import Identity
from tallynode.wire.payments.billing import write_billing
from tests.support import memory, trading

JOURNAL, ENGINE, LOG = "a2a-journal.json", "payment-engine.json", "billing.jsonl"
PAID = "paid-never-submitted"


def attempt(migration, task_id):
    attempts = migration.read("a2a-purchases.json")["attempts"].values()
    return next(stored for stored in attempts if stored["key"]["task_id"] == task_id)


def row(journal, task_id):
    return next(record for record in journal["records"] if record["task_id"] == task_id)


def repay(migration, task_id, quote_id=None, **terms):
    """Net's record of this task's payment, had its buyer asked for a quote on other terms."""
    (migration.stores / LOG).write_text("")
    old = attempt(migration, task_id)["quote_id"]
    with migration.editing(ENGINE) as engine:
        record = dict(engine["quotes"][old])
        required = json.loads(base64.b64decode(record["requirements_b64"])) | terms
        record["requirements_b64"] = base64.b64encode(json.dumps(required).encode()).decode()
        billing = write_billing(
            Identity.from_seed(b"\x11" * 32),
            payer=record["caller_hex"],
            capability=record["capability"],
            quote_id=quote_id or old,
            network="mock:net",
            asset="musd",
            amount=int(required["amount"]),
            transaction="mock:1",
            now_ns=migration.now - 10**12,
        )
        fields = {"billing": json.loads(billing), "payload_hash": quote_id or old}
        engine["quotes"][quote_id or old] = record | fields


def edit_payment(task_id, **fields):
    def edit(migration):
        with migration.editing(ENGINE) as engine:
            engine["quotes"][attempt(migration, task_id)["quote_id"]] |= fields

    return edit


def drop_rows(migration, *task_ids, to=None):
    with migration.editing(JOURNAL) as journal:
        for task_id in task_ids:
            journal["records"].remove(gone := row(journal, task_id))
            journal.get(to, []).append(gone)


def test_the_sample_stores(migration_of_each_version):
    seller = migration_of_each_version.node("seller")
    report = migration_of_each_version.into(seller)
    assert {store.kind for store in report.stores} == {
        *("journal", "engine", "billing", "purchases", "policy")
    }
    assert (report.tasks, report.orders, report.unresolved) == (6, 0, 3)
    assert "the purchases of node 3221756434078359521" in report.others[0]
    sold, _ = migration_of_each_version.contents(seller)
    assert {
        n: (admission.phase, admission.launched, bool(admission.payment))
        for n, admission in sold.items()
    } == {
        "completed": ("finished", True, True),
        "free-completed": ("finished", True, False),
        "killed-mid-run": ("interrupted", True, True),
        PAID: ("paid", False, True),
        "quoted-only": ("reserved", False, False),
        "revoked": ("revoked", False, True),
    }
    assert sold["completed"].outcome == State("completed", result_ref="blob://completed")
    receipt = attempt(migration_of_each_version, PAID)["state"]["billing"]
    assert sold[PAID].payment.billing_event == receipt["billing_event"]


def compact(migration, *, log):
    quote_id = attempt(migration, "completed")["quote_id"]
    with migration.editing(ENGINE) as engine:
        engine["redemptions"][quote_id] = engine["quotes"].pop(quote_id)
    if not log:
        (migration.stores / LOG).unlink()


def lose_payment(migration, task_id="completed"):
    with migration.editing(ENGINE) as engine:
        del engine["quotes"][attempt(migration, task_id)["quote_id"]]
    (migration.stores / LOG).unlink()


@pytest.mark.parametrize("result", ["kept", "pruned"])
@pytest.mark.parametrize(
    ("edit", "paid"),
    [
        (lambda migration: repay(migration, "completed", amount="1"), "1"),
        (lambda migration: compact(migration, log=True), "2500"),
        (lambda migration: compact(migration, log=False), None),
        (lose_payment, None),
    ],
    ids=["underpaid", "compacted", "compacted with no log", "payment gone"],
)
def test_what_ran_is_in_the_ledger_however_it_was_paid(migration, edit, paid, result):
    edit(migration)
    if result == "pruned":
        drop_rows(migration, "completed")
    seller = migration.node("seller")
    assert migration.into(seller).tasks == 6
    admission = migration.contents(seller)[0]["completed"]
    assert (admission.launched, admission.queue_from) == (True, None)
    assert admission.phase == {"kept": "finished", "pruned": "retired"}[result]
    assert (admission.payment and admission.payment.price.amount) == paid


class ImportedHost(memory.Host):
    """Runs on the directory of a node that has imported."""

    def take_over(self, node, now):
        config = load(node.config)
        self.identity, self.node_id = config.identity, config.identity.node_id
        self.config = evolve(config, psk=memory.PSK, listen=self.config.listen)
        self.clock_offset_ns = now - self.now_ns()
        return self


class Untouched(memory.CollectingSettler):
    allowed = False

    async def collect(self, progress):
        raise AssertionError("imported money was settled")

    async def refund(self, progress):
        assert self.allowed, "imported money was refunded"
        return await super().refund(progress)


async def both_sides(cluster, migration, **terms):
    hosts = []
    for node in (migration.node("seller", **terms), migration.node("buyer")):
        migration.into(node)
        host = cluster.host(f"host-{node.name}", kind=ImportedHost).take_over(node, migration.now)
        host.configure(peers=tuple(other.as_peer() for other in hosts))
        host.settler = Untouched()
        hosts.append(await host.start())
    await trio.sleep(5)
    return hosts


async def test_an_old_proof_runs_once_and_an_old_payment_is_answered(migration, autojump_clock):
    async with memory.open_cluster(migration.stores.parent) as cluster:
        seller, buyer = await both_sides(cluster, migration)
        assert not seller.runs()
        steps, order = (
            buyer.node.requester.steps,
            buyer.node.requester.orders.require((seller.node_id, PAID)),
        )
        assert order.phase == "paid"
        served = await buyer.node.requester.providers.get(seller.node_id).pay(order.quoted)
        assert served.billing_event == order.billing_event
        for _ in range(2):
            await steps.submit(order.key)
            await trio.sleep(1)
        assert (await steps.status(order.key)).state.state == "completed"
        assert (await steps.status((seller.node_id, "completed"))).state.state == "completed"
        assert seller.runs() == {PAID: 1}


def held_as_paid_with_no_record(migration):
    with migration.editing(JOURNAL) as journal:
        quote_id = attempt(migration, PAID)["quote_id"]
        row(journal, PAID)["state"] = {"admission": "paid", "quote_id": quote_id}
    lose_payment(migration, PAID)


UNHONOURED = {
    "no service in node.toml": lambda migration: {"max_in_flight": 9},
    "1 musd was paid": lambda migration: repay(migration, PAID, amount="1"),
    "went to 'elsewhere'": lambda migration: repay(migration, PAID, payTo="elsewhere"),
    "further": lambda migration: repay(migration, PAID, quote_id="2" * 64),
    "for no task": lambda migration: drop_rows(migration, PAID),
    "dropped its reservation": lambda migration: drop_rows(migration, PAID, to="detached"),
    "froze its payment (reorg)": edit_payment(PAID, frozen="reorg"),
    "froze its payment (late)": edit_payment("completed", frozen="late"),
    "in flight": edit_payment(PAID, billing=None, chain=[], in_flight=True),
    "not yet confirmed": edit_payment(PAID, billing=None),
    "spent on something else": edit_payment(PAID, redeemed=True, redeemed_for="0" * 64),
    "record of that payment is gone": held_as_paid_with_no_record,
}


@pytest.mark.parametrize("why", UNHONOURED)
async def test_money_that_cannot_be_honoured_waits_for_the_operator(migration, autojump_clock, why):
    terms = UNHONOURED[why](migration) or {}
    async with memory.open_cluster(migration.stores.parent) as cluster:
        seller, buyer = await both_sides(cluster, migration, **terms)
        await buyer.node.requester.steps.submit((seller.node_id, PAID))
        seller.clock_offset_ns += 30 * 86400 * 10**9  # Past every deadline.
        await trio.sleep(5)
        still_paid_for = why in ("further", "froze its payment (late)")
        assert seller.runs() == ({PAID: 1} if still_paid_for else {})

        def queue():
            return trading.queued(seller.node.journal.read, TASKS, NEVER)

        [admission] = [
            admission for admission in queue() if why in unresolved.task_entry(admission, 0).known
        ]
        if admission.payment is not None:
            seller.settler.allowed = True
            assert (
                await seller.node.provider.operator.refund(admission.key)
            ).payment.state == "refunded"
        else:
            await seller.node.provider.operator.resolve(
                admission.key, State("failed", error="no money came")
            )
        assert {admission.key for admission in queue()} == {
            (Owner.peer(buyer.node_id), task_id) for task_id in ("killed-mid-run", "revoked")
        }
        assert seller.node.journal.read(audit).problems == []


async def test_an_expired_quote_is_renewed_on_its_imported_reservation(migration, autojump_clock):
    async with memory.open_cluster(migration.stores.parent) as cluster:
        seller, buyer = await both_sides(cluster, migration)
        seller.settler.__class__ = memory.MockSettler
        order = await buyer.buy(seller, "summarize", "just asking the price", "quoted-only")
        assert (order.phase, order.refusal) == ("finished", None)
        assert seller.runs() == {"quoted-only": 1}

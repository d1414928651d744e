"""No request, sweep or start does work that grows with history. Counted in SQLite's own steps."""

from functools import partial

import trio
from attrs import evolve
from msgspec.structs import replace

from tallynode.journal import admissions, database, orders
from tallynode.journal.values import Owner
from tallynode.journal.writer import offline_transaction
from tallynode.node.process import admin_routes
from tallynode.wire.a2a.documents import Brief
from tests.support.memory import open_cluster, run_seeded, service

HISTORY = 300


def repeat_history(host, copies):
    with offline_transaction(host.directory / "journal.db") as db:
        sold, bought = list(admissions.everything(db)), list(orders.everything(db))
        for n in range(copies):
            for admission in sold:
                name = f"{admission.task_id}-{n}"
                payment = replace(
                    admission.payment, state="settled", quote_id=name, replay_key=name
                )
                admissions.save(db, None, replace(admission, task_id=name, payment=payment))
            for order in bought:
                orders.save(
                    db, None, replace(order, brief=Brief(f"{order.brief.task_id}-{n}", "x"))
                )


async def exercise(directory, copies, steps):
    directory.mkdir()
    async with open_cluster(directory) as cluster:
        brief = service("brief", 25, reservation_ttl_secs=10, reservation_retention_secs=10)
        services = [service("work", 25), evolve(brief, retention_secs=1)]
        seller = await cluster.host("seller", services).start()
        buyer = await cluster.host("buyer", dials=[seller]).start()
        owner = Owner.peer(buyer.node_id)
        await buyer.buy(seller, "work", "x", "kept")
        await buyer.buy(seller, "work", "x", "retired")
        await seller.node.provider.operator.forget((owner, "retired"))
        for host in (seller, buyer):
            await host.crash()
            repeat_history(host, copies)

        steps.clear()
        for host in (seller, buyer):
            await host.start()
        assert (await buyer.buy(seller, "brief", "x", "new")).state.state == "completed"
        for task_id in ("dropped", "refunded"):
            await buyer.node.requester.steps.prepare(
                seller.node_id, Brief(task_id, "x", service="brief")
            )
        await buyer.node.requester.steps.purchase((seller.node_id, "refunded"))
        for host in (seller, buyer):
            for route in admin_routes(host.node, host.config.listen, None):
                if route.endpoint.path in ("/v1/status", "/v1/unresolved", "/metrics"):
                    await route.handler(route.endpoint.request())
        await trio.sleep(15)
        assert seller.node.provider.store.get((owner, "new")).phase == "retired"
        assert seller.node.provider.store.get((owner, "dropped")) is None
        assert buyer.node.requester.orders.find((seller.node_id, "refunded")).phase == "refunded"
        return len(steps)


def test_a_start_a_sale_a_purchase_status_and_the_sweep_read_no_history(tmp_path, monkeypatch):
    steps, connect = [], database.connect

    def counted(*arguments):
        db = connect(*arguments)
        db.set_progress_handler(partial(steps.append, None), 1)
        return db

    monkeypatch.setattr(database, "connect", counted)
    short, long = (
        run_seeded(partial(exercise, tmp_path / str(copies), copies, steps), 0)
        for copies in (1, HISTORY)
    )
    # One scan of one table would add several steps for each row.
    assert short > 1000
    assert long - short < HISTORY

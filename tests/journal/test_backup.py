"""`backup` and `restore`."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from threading import Event

import pytest
import trio

from tallynode.journal import admissions, backup
from tallynode.journal.errors import JournalUnusable
from tallynode.journal.queues import ORDERS, TASKS
from tallynode.journal.values import NEVER, Owner
from tallynode.node.recovery import offline
from tallynode.node.recovery.audit import audit
from tallynode.node.requester.events import Resolve
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State
from tests.journal import stored
from tests.support import memory, trading
from tests.support.admin_client import UntypedClient
from tests.support.daemon import eventually, service

UNFINISHED = {"interrupted", "running", "reserved", "paid", "owed", "settling"}


def test_a_backup_under_load_is_whole_and_has_all_that_was_confirmed(daemons, tmp_path):
    seller, buyer = daemons("seller", [service("work", 25)]).start(), daemons("buyer")
    buyer.peers = [seller.as_peer()]
    buyer.start()
    bought, stop = [], Event()

    def load(name):
        with closing(UntypedClient(buyer.directory / "admin.sock")) as api:
            for task_id in (f"{name}{n}" for n in count()):
                if stop.is_set():
                    return
                order = api.post(
                    "/v1/buy", peer="seller", service="work", prompt="x", task_id=task_id
                )
                assert order["state"] == "completed"
                bought.append(task_id)

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, name) for name in "ab"]
        try:
            eventually(lambda: len(bought) >= 10)
            confirmed = set(bought)
            copy = seller.json("backup", tmp_path / "copy")
            during = len(bought)
            eventually(lambda: len(bought) > during)
        finally:
            stop.set()
    for done in loads:
        done.result()
    status = (tmp_path / "copy").stat()
    assert (status.st_size, status.st_mode & 0o777) == (copy["bytes"], 0o600)
    assert seller.json("backup", tmp_path / "copy", exits=1)["code"] == "already_exists"
    with closing(sqlite3.connect(tmp_path / "copy")) as db:
        assert audit(db).problems == []
        assert confirmed <= {
            admission.task_id for admission in admissions.everything(db) if admission.outcome
        }


def test_an_offline_backup_restores_and_the_old_journal_is_kept(daemons, tmp_path):
    node = daemons("node")
    node.write_config()
    journal = stored.load(node.directory / "journal.db")
    node.json("backup", tmp_path / "copy")
    journal.write_bytes(b"damaged")
    restored = node.json("restore", tmp_path / "copy")
    assert (restored["tasks"], restored["orders"]) == (len(UNFINISHED), len(UNFINISHED))
    assert (node.directory / restored["previous"]).read_bytes() == b"damaged"
    assert node.json("verify") == {"ok": True, "tasks": 10, "orders": 10, "problems": []}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: b"text" * 2000,
        lambda data: data[: len(data) // 2],
        lambda data: data[:-8192] + bytes(8192),
    ],
    ids=["empty", "foreign", "truncated", "damaged"],
)
def test_a_bad_backup_replaces_nothing(tmp_path, spoil):
    before = stored.load(tmp_path / "journal.db").read_bytes()
    offline.backup(tmp_path, copy := tmp_path / "copy")
    copy.write_bytes(spoil(copy.read_bytes()))
    with pytest.raises(JournalUnusable, match="copy"):
        offline.restore(tmp_path, copy)
    assert (tmp_path / "journal.db").read_bytes() == before
    assert {file.name for file in tmp_path.iterdir()} == {"copy", "journal.db", "journal.db.owner"}


class Watched(memory.MockSettler):
    def __init__(self):
        self.calls = []

    async def collect(self, progress):
        self.calls.append("settle")
        return await super().collect(progress)

    async def refund(self, progress):
        self.calls.append("refund")
        return await super().refund(progress)


async def test_after_a_restore_nothing_moves_until_it_is_resolved(tmp_path, autojump_clock):
    async with memory.open_cluster(tmp_path) as cluster:
        host, other = await stored.trade(cluster)
        await host.node.journal.scan(lambda db: backup.backup(db, tmp_path / "copy", 1))
        # What the backup cannot know: that this ran since.
        await other.buy(host, "paid", "x", "paid")
        await host.crash()
        offline.restore(host.directory, tmp_path / "copy")
        host.settler = Watched()
        runs = host.runs(), other.runs()
        await host.start()
        read, owner = host.node.journal.read, Owner.peer(other.node_id)

        def queued(now):
            sold = {admission.task_id for admission in trading.queued(read, TASKS, now)}
            return sold, {order.brief.task_id for order in trading.queued(read, ORDERS, now)}

        assert queued(0) == (UNFINISHED, UNFINISHED)
        await trio.sleep(5)
        for task_id in sorted(UNFINISHED):
            with trio.move_on_after(10):
                prompt = other.node.requester.orders.require((host.node_id, task_id)).brief.prompt
                await other.buy(host, "paid", prompt, task_id)
            for attempt in (
                lambda key=(other.node_id, task_id): host.node.requester.steps.purchase(key),
                lambda key=(other.node_id, task_id): host.node.requester.steps.submit(key),
                lambda key=(owner, task_id): host.node.provider.operator.refund(key),
            ):
                with pytest.raises(Refused, match="comes from a backup"):
                    await attempt()
        host.clock_offset_ns = 30 * 86400 * 10**9  # Past every deadline.
        await trio.sleep(5)
        assert ((host.runs(), other.runs()), host.settler.calls) == (runs, [])
        assert queued(0) == (UNFINISHED, UNFINISHED)

        for task_id in sorted(UNFINISHED):
            await host.node.provider.operator.resolve(
                (owner, task_id), State("failed", error="checked")
            )
            await host.node.requester.steps.resolve(
                (other.node_id, task_id), Resolve("closed", "checked")
            )
        await trio.sleep(15)
        assert queued(NEVER) == (set(), set())
        assert host.runs() == runs[0]
        # The refund that was owed; and the payment that was settling, which is sent back.
        assert sorted(host.settler.calls) == ["refund", "refund", "settle"]
        assert read(audit).problems == []

"""`backup` and `restore`."""

import shutil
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
from tests.support.large_files import MIB, make_file, ref_of_file

UNFINISHED = {"interrupted", "running", "reserved", "paid", "owed", "settling"}
LARGE = service(
    "echo",
    command=["/bin/sh", "-c", 'head -c -1 "$TALLYNODE_ATTACHMENT_1"; printf !'],
    max_output_bytes=4 * MIB,
)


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


def test_a_backup_brings_back_large_results_and_inputs_after_a_lost_disk(daemons, tmp_path):
    seller, buyer = daemons("seller", [LARGE]).start(), daemons("buyer")
    buyer.peers = [seller.as_peer()]
    input_ref, result_ref = make_file(tmp_path / "input", 2)
    first = "--task-id", "big", "-o", tmp_path / "first"
    buyer.start().json("buy", "seller", "echo", "x", "--attach", tmp_path / "input", *first)
    buyer.json("order", "prepare", "seller", "echo", "x", "--attach", tmp_path / "input")
    assert seller.json("backup", tmp_path / "small", "--journal-only")["bytes"] < MIB
    assert seller.json("backup", tmp_path / "seller.db")["artifacts"] == 2
    for node in (seller, buyer):
        node.kill()
    assert buyer.json("backup", tmp_path / "buyer.db")["artifacts"] == 2

    for node in (seller, buyer):
        store = node.directory / "artifacts" / "store"
        shutil.rmtree(store.parent)
        assert "is gone or damaged" in node.cli("verify").stdout.decode()
        for file in (*node.directory.glob("journal.db*"), node.directory / "high-water.journal"):
            file.unlink()
        node.json("restore", tmp_path / f"{node.name}.db")
        assert set(map(ref_of_file, store.iterdir())) == {input_ref, result_ref}
        assert (node.directory / "journal.db").stat().st_size < MIB
    buyer.start().json("order", "fetch", "seller", "big", "-o", tmp_path / "result")
    assert ref_of_file(tmp_path / "result") == result_ref and buyer.json("verify")["ok"]

    for change in ("data = zeroblob(9) WHERE piece = 1", "file = '../' || file"):
        with closing(sqlite3.connect(tmp_path / "seller.db")) as db, db:
            db.execute(f"UPDATE backup_file SET {change}")
        with pytest.raises(JournalUnusable, match=r"wrong hash|is not an artifact"):
            offline.restore(seller.directory, tmp_path / "seller.db")
    assert offline.verify(seller.directory).ok
    for file in (seller.directory / "artifacts" / "store").iterdir():
        if ref_of_file(file) == result_ref:
            file.write_bytes(b"damaged")
    assert offline.backup(seller.directory, tmp_path / "partial").missing == [result_ref]


def test_a_backup_by_the_last_release_restores(released_daemons, tmp_path):
    node = released_daemons("node", [service("free")]).start()
    node.json("backup", tmp_path / "copy")
    node.upgrade()
    node.stop()
    node.json("restore", tmp_path / "copy")
    assert node.start().json("verify")["ok"]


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


class Watched(memory.CollectingSettler):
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

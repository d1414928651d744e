"""A node whose disk fails, and then works again."""

import os
import resource
import shutil
import sqlite3
import subprocess
import threading
import time
from contextlib import suppress

import pytest
import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Owner
from tallynode.journal.writer import PROBE_EVERY_SECS
from tallynode.node.recovery.audit import audit
from tallynode.node.settlement.mock import MockSettler
from tests.support import memory
from tests.support.daemon import Daemon, eventually, service


class SizeLimit:
    """The kernel fails every write past the first page of a file, which leaves the log usable."""

    def __init__(self, seller):
        self.pid = seller.process.pid
        self.old = resource.prlimit(self.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (4096, self.old[1]))

    def clear(self):
        resource.prlimit(self.pid, resource.RLIMIT_FSIZE, self.old)


class FullDisk:
    """Like a runaway log, it also takes the room that SQLite frees when it reopens the journal."""

    def __init__(self, seller):
        self.file = seller.directory / "filler"
        with pytest.raises(OSError, match="No space"):
            self.file.write_bytes(bytes(8 << 20))
        self.filling = threading.Thread(target=self._keep_full, daemon=True)
        self.cleared = threading.Event()
        self.filling.start()

    def _keep_full(self):
        with self.file.open("ab", buffering=0) as file:
            while not self.cleared.wait(0.02):
                with suppress(OSError):
                    file.write(bytes(4 << 20))

    def clear(self):
        self.cleared.set()
        self.filling.join()
        self.file.unlink()


@pytest.fixture(params=["full disk", "I/O error"])
def failing(request, tmp_path):
    """A seller, and its fault. Where nothing may be mounted, a size limit stands for the disk."""
    (disk := tmp_path / "disk").mkdir()
    if request.param == "full disk" and shutil.which("mount"):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=False)
    mounted = os.path.ismount(disk)
    seller = Daemon(disk / "seller", [service("work", 25), service("free")])
    try:
        yield seller, FullDisk if mounted else SizeLimit
    finally:
        seller.close()
        if mounted:
            subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.behaviour(62)
def test_a_failing_disk_starts_nothing_and_clears_by_itself(failing, daemons):
    seller, make_fault = failing
    buyer = daemons("buyer")
    buyer.peers = [seller.start().as_peer()]
    buyer.start().json("buy", "seller", "work", "x", "--task-id", "before")
    buyer.json("order", "prepare", "seller", "work", "x", "--task-id", "paid")
    buyer.json("order", "purchase", "seller", "paid")

    fault = make_fault(seller)
    refused = buyer.json("order", "submit", "seller", "paid", exits=1)["refusal"]
    assert (refused["reason"], refused["retryable"]) == ("journal_unavailable", True)
    time.sleep(2 * PROBE_EVERY_SECS)  # The probe must not fit in the little space that is left.
    assert seller.json("status")["journal_error"]
    assert seller.runs() == {"before": 1}

    fault.clear()
    eventually(lambda: seller.json("status")["journal_error"] is None)
    assert buyer.json("buy", "seller", "work", "x", "--task-id", "paid")["state"] == "completed"
    assert seller.runs() == {"before": 1, "paid": 1}
    assert seller.json("verify")["ok"]
    assert "Traceback" not in seller.log()


class FailingCommitHost(memory.Host):
    """Its commit number `fails_at` reports failure, after landing if `lands`."""

    fails_at, lands, commits = None, True, 0

    async def run_blocking(self, call):
        self.commits += 1
        if self.commits != self.fails_at:
            return await super().run_blocking(call)
        if self.lands:
            call()
        raise sqlite3.OperationalError("disk I/O error")


@pytest.mark.behaviour(62)
@pytest.mark.parametrize("lands", [True, False], ids=["landed", "lost"])
@pytest.mark.parametrize(
    ("side", "commit", "settler"),
    [
        *(("seller", number, memory.CollectingSettler) for number in range(1, 5)),
        *((side, number, MockSettler) for side in ("seller", "buyer") for number in range(1, 4)),
    ],
)
async def test_a_task_runs_once_whichever_commit_reports_failure(
    tmp_path, autojump_clock, side, commit, settler, lands
):
    async with memory.open_cluster(tmp_path) as cluster:
        seller = cluster.host("seller", [memory.service("work", 25)], kind=FailingCommitHost)
        seller.settler = settler()
        await seller.start()
        buyer = await cluster.host("buyer", dials=[seller], kind=FailingCommitHost).start()
        host = {"seller": seller, "buyer": buyer}[side]
        host.fails_at, host.lands = host.commits + commit, lands
        with suppress(JournalUnavailable):
            await buyer.buy(seller, "work", "sleep:0.2")
        await trio.sleep(5)
        order = await buyer.buy(seller, "work", "sleep:0.2")
        assert host.commits >= host.fails_at
        assert (order.state.state, seller.runs()) == ("completed", {"t": 1})
        sold = seller.node.provider.store.get((Owner.peer(buyer.node_id), "t"))
        assert sold.payment.quote_id == order.quoted.quote_id
        assert seller.node.journal.read(audit).ok and buyer.node.journal.read(audit).ok

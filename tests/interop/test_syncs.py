"""What one paid task costs the provider in syncs, as the kernel sees them."""

import re
from collections import Counter

from tests.support.daemon import service
from tests.support.external import NET_VERSIONS, program
from tests.support.netnode import NetBuyer, admin, completed, counters, link

COMMITS_PER_TASK = 5  # Reserved, settling, paid, claimed, ended.
SYNCS_PER_CHECKPOINT = 3  # The log, the database, and the header of the reused log.
TASKS_FOR_A_CHECKPOINT = 250
TASKS_FOR_A_BATCH_OF_READS = 25  # One more commit records that many results as read, or more.


def test_a_paid_task_costs_five_commits(rig, tmp_path):
    trace = tmp_path / "trace"
    # With -D the daemon stays our child, so ending it ends the tracer too.
    strace = [program("strace"), "-D", "-f", "-qq", "-y", "--seccomp-bpf", "-o", trace]
    seller = rig.daemon([service("paid", 25)])
    seller.start([*strace, "-e", "trace=fsync,fdatasync,sync,syncfs,sync_file_range,msync"])

    def totals():
        calls = re.findall(r"^\d+ +\w+\((?:\d+<[^>]*/([^/>]+)>)?", trace.read_text(), re.MULTILINE)
        return Counter(calls) + Counter(commits=counters(seller)["journal_commits"])

    at_start, tasks = totals(), 0
    for release in NET_VERSIONS:
        link(seller, net := rig.net(release, f"net-{release}"))
        for _ in range(5):
            tasks += 1
            assert NetBuyer(net, seller).buy(f"t{tasks}") == completed("hi")
    cost = totals() - at_start
    assert cost.keys() == {"commits", "journal.db-wal"}
    assert cost["commits"] <= cost["journal.db-wal"] <= COMMITS_PER_TASK * tasks

    buyer = rig.daemon(name="buyer")
    buyer.peers = [seller.as_peer()]
    with admin(buyer.start()) as client:
        for _ in range(TASKS_FOR_A_CHECKPOINT):
            tasks += 1
            order = client.post("/v1/buy", peer="us", service="paid", prompt="hi")
            assert order["state"] == "completed"
    cost = totals() - at_start
    print(f"{tasks} tasks: {dict(cost)}")
    commits, checkpoints = cost.pop("commits"), cost["journal.db"]
    allowed = COMMITS_PER_TASK * tasks + tasks // TASKS_FOR_A_BATCH_OF_READS
    assert commits <= allowed
    assert 1 <= checkpoints <= tasks / 50
    assert commits <= cost.total() <= allowed + SYNCS_PER_CHECKPOINT * checkpoints

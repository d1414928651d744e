"""Scenarios beside plain throughput: long histories, status calls and idle nodes.

Each scenario prints its table, and returns its rows of the summary.
"""

import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.bench import chart
from tests.bench.cpu import cpu_seconds, process_tree, resident_mb
from tests.bench.history import add_history
from tests.bench.pairs import NET_RELEASE, Net, Sample, Tallynode, fresh, in_turn, load, scratch
from tests.bench.report import Samples, figure, print_table, ratio
from tests.support.daemon import eventually
from tests.support.netnode import link

# For each length of history, the tasks in one of Net's runs. They change that history little.
NET_HISTORIES = {1: 8, 100: 8, 1000: 4, 10_000: 1}
# Up to this length of history, Net's earlier runs would slow its later runs noticeably.
SHORT_HISTORY = 100
STATUS_CALLS = 5000
IDLE_SECS = 3
INTERRUPTED_ORDERS = 20_000
UNRESOLVED_SECS = 30  # The buyer checks on some of its unresolved orders every 10 s.


def _with_history(stack, kind, past, options):
    pair = stack.enter_context(fresh(kind, options))
    if past > 1:
        add_history(pair, past)
        pair.buy("paid", 1, 1)
    if kind is Tallynode:
        pair.warm_up(options.warm_up)
    return pair


def _restart(pair):
    pair.stop()
    pair.start()
    return pair.ready_secs


def history(options):
    """Paid tasks after many past purchases."""
    longest = options.history
    shared = max(past for past in NET_HISTORIES if past <= longest)
    cases = [(past, Tallynode) for past in {1, shared, longest}]
    cases += [(past, Net) for past in NET_HISTORIES if past <= longest and options.with_net]
    cases.sort(key=lambda case: case[0])
    samples, lines = Samples(), {}
    with ExitStack() as stack:
        pairs = {
            (past, kind): _with_history(stack, kind, past, options)
            for past, kind in cases
            if kind is Tallynode or past > SHORT_HISTORY
        }
        for repeat in range(options.repeats):
            for past, kind in in_turn(cases, repeat):
                with ExitStack() as one_run:
                    pair = pairs.get((past, kind)) or _with_history(one_run, kind, past, options)
                    count = options.tasks if kind is Tallynode else NET_HISTORIES[past]
                    samples[f"{past:,}", kind.name].append(pair.measure("paid", count, 1))
        ready_secs = median(_restart(pairs[longest, Tallynode]) for _ in range(options.repeats))
    samples.print("Paid tasks, one at a time, as both sides' history grows", "Past purchases")

    def column(past, kind=Tallynode, field="per_sec"):
        return samples.column(f"{past:,}", kind.name, field)

    def of_empty(field):
        return ratio(column(longest, field=field), column(1, field=field), "that with no history")

    row = f"After {longest:,} purchases"
    summary = [
        (f"{row}: the rate", of_empty("per_sec")),
        (f"{row}: the seller's memory", of_empty("seller_mb")),
        (f"{row}: the buyer's memory", of_empty("buyer_mb")),
        (f"{row}: the time until a daemon is ready", f"{figure(ready_secs)} s"),
    ]
    if not options.with_net:
        return summary
    for past, kind in sorted(cases, key=lambda case: case[1] is Net):
        lines.setdefault(kind.name, {})[past] = median(column(past, kind))
    Path(options.chart).write_text(chart.draw(lines))
    print(f"\nDrawn in {options.chart}.")
    times_net = ratio(column(shared), column(shared, Net), "Net")
    return [(f"Paid for each task, after {shared:,} purchases", times_net), *summary]


def _status_sample(client, seller, at_once):
    pids = seller.process.pid, client.process.pid
    before = [cpu_seconds([pid]) for pid in pids]
    report = load(client, seller, "status", STATUS_CALLS, at_once)
    spent = [cpu_seconds([pid]) - start for pid, start in zip(pids, before, strict=True)]
    seller_ms, client_ms = (1000 * seconds / report["done"] for seconds in spent)
    failed = STATUS_CALLS - report["done"]
    return Sample(report["per_s"], seller_ms, 0, client_ms, 0, *map(resident_mb, pids), failed)


def status(options):
    """A Net client's status calls to each kind of seller. This needs Net."""
    samples, rows = Samples(), {"Status, one at a time": 1, "Status, 16 at once": 16}
    with scratch(options) as rig, fresh(Net, options, "free") as theirs:
        ours, client = Tallynode(rig), rig.net(NET_RELEASE)
        ours.start()
        link(ours.seller, client)
        subjects = [(ours.name, client, ours.seller), (theirs.name, theirs.buyer, theirs.seller)]
        for repeat in range(options.repeats):
            for row, at_once in rows.items():
                for name, *ends in in_turn(subjects, repeat):
                    samples[row, name].append(_status_sample(*ends, at_once))
    samples.print(f"A Net client's {STATUS_CALLS:,} status calls to each seller", "Workload")
    return [
        (row, ratio(samples.column(row, Tallynode.name), samples.column(row, Net.name), "Net"))
        for row in rows
    ]


def idle(options):
    """The memory and CPU time of an idle seller."""
    kinds = [Tallynode, Net] if options.with_net else [Tallynode]
    found = {kind.name: [] for kind in kinds}
    for repeat in range(min(options.repeats, 3)):
        for kind in in_turn(kinds, repeat):
            with fresh(kind, options) as pair:
                pids = process_tree(pair.seller.process.pid)
                before = cpu_seconds(pids)
                time.sleep(IDLE_SECS)
                share = 100 * (cpu_seconds(pids) - before) / IDLE_SECS
                found[kind.name].append((resident_mb(pids[0]), sum(map(resident_mb, pids)), share))
    medians = {name: [median(c) for c in zip(*runs, strict=True)] for name, runs in found.items()}
    print_table(
        "An idle seller with one peer, after one sale",
        ("", "Daemon MB", "With its children MB", "% of a core"),
        [(name, *map(figure, figures)) for name, figures in medians.items()],
    )
    megabytes = [[run[0] for run in runs] for runs in found.values()]
    return [("Idle memory", ratio(*megabytes, "Net"))] if options.with_net else []


def unresolved(options):
    """An idle buyer that has many interrupted orders, with and without their seller."""
    rows = []
    with scratch(options) as rig:
        pair = Tallynode(rig)
        pair.start()
        seller, buyer = pair.seller, pair.buyer
        buyer.json("buy", "seller", "paid", "sleep:600", "--no-wait")
        eventually(seller.runs)
        seller.kill()
        seller.start()
        eventually(lambda: buyer.json("status")["unresolved"]["orders"])
        add_history(pair, INTERRUPTED_ORDERS, sides=("buyer",))
        if (count := buyer.json("status")["unresolved"]["orders"]) != INTERRUPTED_ORDERS:
            raise RuntimeError(f"the buyer has {count} unresolved orders")
        for case in ("answers", "is gone"):
            if case == "is gone":
                seller.stop()
            pid = buyer.process.pid
            before = cpu_seconds([pid])
            time.sleep(UNRESOLVED_SECS)
            share, megabytes = (
                100 * (cpu_seconds([pid]) - before) / UNRESOLVED_SECS,
                resident_mb(pid),
            )
            rows.append((f"The seller {case}", figure(megabytes), figure(share)))
    title = f"An idle buyer with {INTERRUPTED_ORDERS:,} interrupted orders"
    print_table(title, ("", "Daemon MB", "% of a core"), rows)
    return []

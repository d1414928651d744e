"""What is compared. Each scenario prints its table, and returns its verdicts on the targets."""

import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from tests.bench import chart
from tests.bench.cpu import cpu_seconds, process_tree, resident_mb
from tests.bench.history import add_history
from tests.bench.pairs import NET_RELEASE, Net, Sample, Tallynode, load
from tests.bench.report import Samples, at_least, at_most, figure, print_table
from tests.support.daemon import eventually
from tests.support.netnode import Rig, link

KINDS = Tallynode, Net
WORKLOADS = {
    "Paid, one at a time": ("paid", 1, 4),
    "Paid, 16 at once": ("paid", 16, 10),
    "Free, 16 at once": ("free", 16, 4),
}
NET_HISTORIES = 1, 100, 1000, 10_000
STATUS_CALLS = 5000
IDLE_SECS = 3
INTERRUPTED_ORDERS = 20_000
UNRESOLVED_SECS = 30  # The buyer checks on some of its unresolved orders every 10 s.


@contextmanager
def scratch(options):
    with tempfile.TemporaryDirectory(dir=options.directory) as directory, Rig(directory) as rig:
        yield rig


@contextmanager
def fresh(kind, options, service="paid", past=1):
    with scratch(options) as rig:
        pair = kind(rig)
        pair.buy(service, 1, 1)  # The link, the subscriptions and the worker are then up.
        if past > 1:
            add_history(pair, past)
            pair.buy(service, 1, 1)
        yield pair


def in_turn(subjects, repeat):
    """Reverse the order in every other repeat, so that neither subject always goes first."""
    return reversed(subjects) if repeat % 2 else subjects


def _times_net(samples, row):
    return samples.median(row, Tallynode.name) / samples.median(row, Net.name)


def empty(options):
    samples = Samples()
    for repeat in range(options.repeats):
        for row, (service, at_once, _) in WORKLOADS.items():
            for kind in in_turn(KINDS, repeat):
                with fresh(kind, options, service) as pair:
                    samples[row, kind.name].append(pair.measure(service, options.tasks, at_once))
    samples.print(f"From empty stores, {options.tasks} tasks a run", "Workload")
    return [
        at_least(row, _times_net(samples, row), target, "x Net")
        for row, (_, _, target) in WORKLOADS.items()
    ]


def _tasks_at(kind, past, options):
    """Return enough tasks for a steady figure, but too few to change the history much."""
    return 4 * options.tasks if kind is Tallynode else 2 if past > 1000 else 10


def _restart(pair):
    pair.stop()
    pair.start()
    return pair.ready_secs


def history(options):
    longest = options.history
    ours = [past for past in (*NET_HISTORIES, 100_000) if past < longest] + [longest]
    cases = [(past, Tallynode) for past in ours]
    cases = sorted(cases + [(n, Net) for n in NET_HISTORIES if n <= longest], key=lambda c: c[0])
    samples, lines = Samples(), {kind.name: {} for kind in KINDS}
    with ExitStack() as stack:
        pairs = {(n, kind): stack.enter_context(fresh(kind, options, past=n)) for n, kind in cases}
        for repeat in range(options.repeats):
            for past, kind in in_turn(cases, repeat):
                sample = pairs[past, kind].measure("paid", _tasks_at(kind, past, options), 1)
                samples[f"{past:,}", kind.name].append(sample)
        ready_secs = median(_restart(pairs[longest, Tallynode]) for _ in range(options.repeats))
    samples.print("Paid tasks, one at a time, as both sides' history grows", "Past purchases")
    for past, kind in cases:
        lines[kind.name][past] = samples.median(f"{past:,}", kind.name)
    Path(options.chart).write_text(chart.draw(lines))
    print(f"\nDrawn in {options.chart}.")

    def of_empty(field):
        late, early = (samples.median(n, Tallynode.name, field) for n in (f"{longest:,}", "1"))
        return late / early

    shared, row = max(lines[Net.name]), f"{longest:,} past purchases"
    memory = max(of_empty("seller_mb"), of_empty("buyer_mb"))
    return [
        at_least(f"{shared:,} past purchases", _times_net(samples, f"{shared:,}"), 500, "x Net"),
        at_least(f"{row}: rate", 100 * of_empty("per_sec"), 80, "% of empty"),
        at_most(f"{row}: ready in", ready_secs, 2, " s"),
        at_most(f"{row}: memory", memory, 1.5, "x empty"),
    ]


def _status_sample(client, seller, at_once):
    pids = seller.process.pid, client.process.pid
    before = [cpu_seconds([pid]) for pid in pids]
    report = load(client, seller, "status", STATUS_CALLS, at_once)
    spent = [cpu_seconds([pid]) - start for pid, start in zip(pids, before, strict=True)]
    cpu_ms = (1000 * seconds / report["done"] for seconds in spent)
    return Sample(report["per_s"], *cpu_ms, *map(resident_mb, pids), STATUS_CALLS - report["done"])


def status(options):
    samples, rows = Samples(), {"Status, one at a time": 1, "Status, 16 at once": 16}
    with scratch(options) as rig, fresh(Net, options, "free") as theirs:
        ours, client = Tallynode(rig), rig.net(NET_RELEASE)
        link(ours.seller, client)
        subjects = [(ours.name, client, ours.seller), (theirs.name, theirs.buyer, theirs.seller)]
        for repeat in range(options.repeats):
            for row, at_once in rows.items():
                for name, *ends in in_turn(subjects, repeat):
                    samples[row, name].append(_status_sample(*ends, at_once))
    samples.print(f"A Net client's {STATUS_CALLS:,} status calls to each seller", "Workload")
    return [at_least(row, _times_net(samples, row), 0.3, "x Net") for row in rows]


def idle(options):
    found = {kind.name: [] for kind in KINDS}
    for repeat in range(min(options.repeats, 3)):
        for kind in in_turn(KINDS, repeat):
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
    return [at_most("Idle memory", medians[Tallynode.name][0] / medians[Net.name][0], 2, "x Net")]


def unresolved(options):
    """Measure an idle buyer that has many interrupted orders, with and without their seller."""
    rows, verdicts = [], []
    with scratch(options) as rig:
        pair = Tallynode(rig)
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
            what = f"{INTERRUPTED_ORDERS:,} interrupted orders, the seller {case}"
            verdicts += [
                at_most(what, share, 2, "% of a core"),
                at_most(what, megabytes, 100, " MB"),
            ]
    title = f"An idle buyer with {INTERRUPTED_ORDERS:,} interrupted orders"
    print_table(title, ("", "Daemon MB", "% of a core"), rows)
    return verdicts

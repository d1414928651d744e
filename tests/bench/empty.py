"""Throughput with mock money, from empty stores."""

from contextlib import ExitStack

from attrs import frozen

from tests.bench.pairs import Net, Tallynode, fresh, in_turn
from tests.bench.report import Samples, ratio
from tests.support.external import require_sandbox


@frozen
class Workload:
    """One of tallynode's rows. A run has `length` times the tasks that --tasks gives."""

    title: str
    service: str
    at_once: int
    length: float
    prepays: bool = False

    @property
    def for_net(self):
        """Return Net's closest workload. Net has no balances, and runs its tasks in the seller."""
        return WORKLOADS[f"{'free' if self.service == 'free' else 'paid'}-{self.at_once}"]


WORKLOADS = {
    "paid-1": Workload("Paid for each task, one at a time", "paid", 1, 1),
    "prepaid-1": Workload("Prepaid, one at a time", "paid", 1, 1, prepays=True),
    "command-1": Workload("A paid command in its sandbox, one at a time", "command", 1, 0.5),
    "paid-16": Workload("Paid for each task, 16 at once", "paid", 16, 4),
    "prepaid-16": Workload("Prepaid, 16 at once", "paid", 16, 4, prepays=True),
    "command-16": Workload("A paid command in its sandbox, 16 at once", "command", 16, 2),
    "free-16": Workload("Free, 16 at once", "free", 16, 4),
}


def _runs_of_a_repeat(workloads, options):
    """Return each run as (workload, kind), with Net's run next to its counterparts."""
    runs = [(workload, Tallynode) for workload in workloads]
    if options.with_net:
        runs += [(theirs, Net) for theirs in {workload.for_net for workload in workloads}]
    order = list(WORKLOADS.values())
    return sorted(runs, key=lambda run: order.index(run[0]))


def empty(options):
    """Paid, prepaid and free tasks from empty stores."""
    workloads = [
        workload for name, workload in WORKLOADS.items() if {name, "empty"} & set(options.only)
    ]
    if any(workload.service == "command" for workload in workloads):
        require_sandbox()
    samples, pairs = Samples(), {}
    with ExitStack() as stack:
        for prepays in {workload.prepays for workload in workloads}:
            pairs[prepays] = stack.enter_context(fresh(Tallynode, options, prepays=prepays))
            pairs[prepays].warm_up(options.warm_up)
        for workload in workloads:  # The first task of each service starts its executor.
            pairs[workload.prepays].buy(workload.service, 1, 1)
        for repeat in range(options.repeats):
            for workload, kind in in_turn(_runs_of_a_repeat(workloads, options), repeat):
                service, at_once = workload.service, workload.at_once
                if kind is Net:
                    # Each sale slows Net's next sale, so each run is short and has new stores.
                    count = options.net_tasks * (1 if at_once == 1 else 2)
                    with fresh(Net, options, service) as pair:
                        sample = pair.measure(service, count, at_once)
                else:
                    count = max(1, round(workload.length * options.tasks))
                    sample = pairs[workload.prepays].measure(service, count, at_once)
                samples[workload.title, kind.name].append(sample)
    samples.print("From empty stores, with mock money", "Workload")

    def times_net(workload):
        ours = samples.column(workload.title, Tallynode.name)
        return ratio(ours, samples.column(workload.for_net.title, Net.name), "Net")

    return [(workload.title, times_net(workload)) for workload in workloads if options.with_net]

"""What has happened since the start, counted as it happens."""

from bisect import bisect_left
from collections import Counter

from tallynode.node.observe.income import Asset

COMMIT_BOUNDS_SECS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0)


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # The last is for what is over every bound.
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Counters:
    """Every key comes from the config or from our own code, so no peer can add one."""

    def __init__(self) -> None:
        self.tasks: Counter[tuple[str, str]] = Counter()  # By service and outcome.
        self.orders: Counter[str] = Counter()
        self.earned: Counter[Asset] = Counter()
        self.refunded: Counter[Asset] = Counter()
        self.spent: Counter[Asset] = Counter()
        self.returned: Counter[Asset] = Counter()
        self.commits = Histogram(COMMIT_BOUNDS_SECS)

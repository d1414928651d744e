"""Samples as Markdown tables, and as verdicts on the targets."""

from collections import defaultdict
from statistics import median

from attrs import astuple

_HEADINGS = ("Per second", "Seller CPU ms", "Buyer CPU ms", "Seller MB", "Buyer MB", "Failed")


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    return f"{figure(median(values))} ({figure(min(values))}-{figure(max(values))})"


def print_table(title, headings, rows):
    print(f"\n{title}:\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


class Samples(defaultdict):
    """Lists of `Sample`, by row and subject."""

    def __init__(self):
        super().__init__(list)

    def median(self, row, subject, field="per_sec"):
        return median(getattr(sample, field) for sample in self[row, subject])

    def print(self, title, heading):
        rows = []
        for names, runs in self.items():
            rates, *costs, failed = zip(*map(astuple, runs), strict=True)
            rows.append([*names, spread(rates), *(figure(median(c)) for c in costs), sum(failed)])
        print_table(title, (heading, "", *_HEADINGS), rows)


def at_least(what, value, target, unit):
    return what, f"{figure(value)}{unit}", f"at least {target}{unit}", _verdict(value >= target)


def at_most(what, value, target, unit):
    return what, f"{figure(value)}{unit}", f"at most {target}{unit}", _verdict(value <= target)


def _verdict(met):
    return "met" if met else "**missed**"

"""Samples as Markdown tables, and the ratios between samples."""

from collections import defaultdict
from statistics import median

from attrs import astuple

_CPU_HEADINGS = ("Seller CPU ms", "Its children", "Buyer CPU ms", "Client CPU ms")
_HEADINGS = ("Per second", *_CPU_HEADINGS, "Seller MB", "Buyer MB", "Failed")


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    return f"{figure(median(values))} ({figure(min(values))}-{figure(max(values))})"


def ratio(values, baselines, unit):
    """Divide each run by the baseline's run of the same repeat, which had much the same load."""
    ratios = [value / baseline for value, baseline in zip(values, baselines, strict=True)]
    return f"{spread(ratios)} times {unit}"


def print_table(title, headings, rows):
    print(f"\n{title}:\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


class Samples(defaultdict):
    """Lists of `Sample`, by row and subject."""

    def __init__(self):
        super().__init__(list)

    def column(self, row, subject, field="per_sec"):
        return [getattr(sample, field) for sample in self[row, subject]]

    def print(self, title, heading):
        rows = []
        for names, runs in self.items():
            rates, *costs, failed = zip(*map(astuple, runs), strict=True)
            rows.append([*names, spread(rates), *(figure(median(c)) for c in costs), sum(failed)])
        print_table(title, (heading, "", *_HEADINGS), rows)

"""Writes metrics in Prometheus's text format, version 0.0.4."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Literal, TypeVar

from tallynode.node.observe.observer import Histogram

PREFIX = "tallynode_"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

Kind = Literal["counter", "gauge"]
Key = TypeVar("Key", bound=str | tuple[str, ...])


class MetricsPage:
    """The text of one scrape, built metric by metric. `meaning` is a metric's help text."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def one(self, kind: Kind, name: str, meaning: str, value: int) -> None:
        """Add a metric that has no labels."""
        self._add_header(kind, name, meaning)
        self._lines.append(f"{PREFIX}{name} {value}")

    def many(
        self,
        kind: Kind,
        name: str,
        meaning: str,
        labels: str,
        samples: Mapping[Key, int],
    ) -> None:
        """Add a metric with labels.

        `labels` holds the labels' names, separated by spaces. Each key of `samples` holds one value
        for each of those labels.
        """
        self._add_header(kind, name, meaning)
        for key, value in samples.items():
            texts: tuple[str, ...] = (key,) if isinstance(key, str) else key
            pairs = zip(labels.split(), texts, strict=True)
            inner = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in pairs)
            self._lines.append(f"{PREFIX}{name}{{{inner}}} {value}")

    def histogram(self, name: str, meaning: str, histogram: Histogram) -> None:
        self._add_header("histogram", name, meaning)
        for bound, count in zip(
            (*histogram.bounds, "+Inf"), accumulate(histogram.counts), strict=True
        ):
            self._lines.append(f'{PREFIX}{name}_bucket{{le="{bound}"}} {count}')
        self._lines += [
            f"{PREFIX}{name}_sum {histogram.sum}",
            f"{PREFIX}{name}_count {sum(histogram.counts)}",
        ]

    def encode(self) -> bytes:
        return "".join(f"{line}\n" for line in self._lines).encode()

    def _add_header(self, kind: str, name: str, meaning: str) -> None:
        self._lines += [f"# HELP {PREFIX}{name} {meaning}", f"# TYPE {PREFIX}{name} {kind}"]

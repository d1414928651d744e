"""Prometheus's text format, version 0.0.4."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Literal

from tallynode.node.observe.counters import Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PREFIX = "tallynode_"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

Kind = Literal["counter", "gauge"]


class Page:
    def __init__(self) -> None:
        self._lines: list[str] = []

    def one(self, kind: Kind, name: str, meaning: str, value: int) -> None:
        self._head(kind, name, meaning)
        self._lines.append(f"{PREFIX}{name} {value}")

    def many(
        self,
        kind: Kind,
        name: str,
        meaning: str,
        labels: str,
        samples: Mapping[tuple[str, str], int] | Mapping[str, int],
    ) -> None:
        """`labels` are names with spaces between them, and each key has a value for each."""
        self._head(kind, name, meaning)
        for key, value in samples.items():
            pairs = zip(labels.split(), (key,) if isinstance(key, str) else key, strict=True)
            inner = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in pairs)
            self._lines.append(f"{PREFIX}{name}{{{inner}}} {value}")

    def histogram(self, name: str, meaning: str, it: Histogram) -> None:
        self._head("histogram", name, meaning)
        for bound, count in zip((*it.bounds, "+Inf"), accumulate(it.counts), strict=True):
            self._lines.append(f'{PREFIX}{name}_bucket{{le="{bound}"}} {count}')
        self._lines += [f"{PREFIX}{name}_sum {it.sum}", f"{PREFIX}{name}_count {sum(it.counts)}"]

    def encode(self) -> bytes:
        return "".join(f"{line}\n" for line in self._lines).encode()

    def _head(self, kind: str, name: str, meaning: str) -> None:
        self._lines += [f"# HELP {PREFIX}{name} {meaning}", f"# TYPE {PREFIX}{name} {kind}"]

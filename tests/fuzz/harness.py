"""Feeds inputs to a parser, which may raise only its declared error and use bounded memory."""

import random
import tracemalloc
from collections import Counter
from collections.abc import Callable

from attrs import frozen

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tests.fuzz import mutations

ALICE, BOB = Identity.from_seed(b"a" * 32), Identity.from_seed(b"b" * 32)
BASE_BYTES = 256 << 10
BYTES_PER_INPUT_BYTE = 128  # One byte of msgpack can make an empty dict, and a list's slot for it.


@frozen
class Target:
    """A parser, its valid inputs, how to mutate them, and the error that the parser may raise."""

    parse: Callable
    valid: list[bytes]
    mutate: Callable = mutations.as_bytes
    refusal: type | tuple = Malformed
    extra_bytes: int = 0  # Memory that a stated limit allows, whatever the size of the input.


class Finding(AssertionError):
    """A parser raised an undeclared error, or allocated too much memory."""


def feed(target, data, *, again=False):
    """Return whether the parser accepted the input."""
    tracemalloc.reset_peak()
    before, _ = tracemalloc.get_traced_memory()
    try:
        target.parse(data)
        taken = True
    except target.refusal:
        taken = False
    except Exception as error:
        raise Finding(f"{error!r:.300} from {data!r:.2000}") from error
    used = tracemalloc.get_traced_memory()[1] - before
    if used > BASE_BYTES + BYTES_PER_INPUT_BYTE * len(data) + target.extra_bytes:
        if not again:  # Python's table of interned strings may have grown, so measure once more.
            return feed(target, data, again=True)
        raise Finding(f"{used} bytes allocated for the {len(data)} of {data!r:.2000}")
    return taken


def fuzz(target, seed, count):
    """Return how many of `count` inputs were accepted (True) and refused (False)."""
    rng, outcomes = random.Random(seed), Counter()
    for data in target.valid:
        target.parse(data)  # Also loads whatever is loaded on first use.
    tracemalloc.start()
    try:
        for _ in range(count):
            if rng.random() < 0.03:
                data = rng.choice([rng.randbytes(rng.randrange(200)), *mutations.TOKENS])
                data *= rng.choice([1, 1500])
            else:
                data = target.mutate(rng, rng.choice(target.valid))
            outcomes[feed(target, data[: 64 << 10])] += 1
    finally:
        tracemalloc.stop()
    return outcomes

"""The time that this machine takes for operations that no implementation can avoid."""

import os
import tempfile
import time
from statistics import median

from tallynode.wire.identity import Identity, verify
from tests.bench.report import figure, print_table


def _microseconds(action):
    times = []
    for _ in range(500):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return median(times) * 1e6


def floors(options):
    """The time of a sync, of a signature and of checking a signature."""
    identity, message = Identity.from_seed(bytes(32)), bytes(512)
    signature = identity.sign(message)
    with tempfile.TemporaryFile(dir=options.directory, buffering=0) as file:
        actions = {
            "Append 1 KB and sync": lambda: (file.write(bytes(1000)), os.fdatasync(file.fileno())),
            "Ed25519 signature": lambda: identity.sign(message),
            "Ed25519 check": lambda: verify(identity.entity_id, message, signature),
        }
        rows = [(name, figure(_microseconds(action))) for name, action in actions.items()]
    print_table("This machine's floors", ("Operation", "Microseconds"), rows)
    return []

"""The entry point. It imports almost nothing, so that even an early Ctrl-C prints no traceback."""

import gc
import signal
import sys

# Imports allocate many objects and free almost none. With Python's default of a collection after
# every few hundred allocations, a short command would search them for garbage again and again.
_ALLOCATIONS_PER_COLLECTION = 100_000


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        from tallynode.node.cli.program import run

        exit_status = run(sys.argv[1:])
        gc.freeze()  # This spares the interpreter a last search for garbage as it exits.
        sys.exit(exit_status)
    except KeyboardInterrupt:
        # A shell stops a loop of commands only if one is killed by SIGINT. An exit status would let
        # a loop of purchases go on.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)

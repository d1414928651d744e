"""The entry point. It imports almost nothing, so that even an early Ctrl-C prints no traceback."""

import signal
import sys


def main() -> None:
    try:
        from tallynode.node.cli.program import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        # A shell stops a loop of commands only if one is killed by SIGINT. An exit status would let
        # a loop of purchases go on.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)

"""The entry point. It imports next to nothing, so that even an early Ctrl-C ends quietly."""

import signal
import sys


def main() -> None:
    try:
        from tallynode.node.cli.program import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        # Dying of the signal, unlike any exit status, also stops a shell's loop of purchases.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
